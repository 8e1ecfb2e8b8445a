/* Record locks on the file do two jobs: byte 0 guards the table, and a holder lives as long as it locks its own byte.
   The kernel drops them when a process dies (reaped or not) or execs, and a forked child does not inherit them. */
#define _GNU_SOURCE
#include "ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cards.h"
#include "ordinals.h"
#include "status.h"

enum {
    TABLE_BYTE = 0,
    FIRST_HOLDER_BYTE = 1,
};

static pthread_once_t opened = PTHREAD_ONCE_INIT;
static int file;
static Holder *table;          /* MAX_HOLDERS slots for each card */
static Holder *own[MAX_CARDS]; /* this process's slots */

/* Record locks belong to the process, so its threads need a mutex as well. */
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int lock_depth;

static void fail(void) {
    perror("gpusim: ledger");
    abort();
}

/* A child holds nothing, and the thread that held the mutex may not exist in it. */
static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    lock_depth = 0;
    memset(own, 0, sizeof own);
}

static void open_ledger(void) {
    size_t size = sizeof(Holder) * MAX_CARDS * MAX_HOLDERS;
    file = open(ledger_path(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, size) != 0) {
        fail();
    }
    table = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (table == MAP_FAILED) {
        fail();
    }
    pthread_atfork(NULL, NULL, after_fork);
}

/* Returns the lock's type, which F_GETLK sets to F_UNLCK if no other process has the byte. */
static int record_lock(int command, int type, off_t byte) {
    struct flock range = {.l_type = type, .l_start = byte, .l_len = 1};
    while (fcntl(file, command, &range) != 0) {
        if (errno != EINTR) {
            fail();
        }
    }
    return range.l_type;
}

void ledger_lock(void) {
    pthread_once(&opened, open_ledger);
    pthread_mutex_lock(&mutex);
    if (lock_depth++ == 0) {
        record_lock(F_SETLKW, F_WRLCK, TABLE_BYTE);
    }
}

void ledger_unlock(void) {
    if (--lock_depth == 0) {
        record_lock(F_SETLK, F_UNLCK, TABLE_BYTE);
    }
    pthread_mutex_unlock(&mutex);
}

static Holder *slot(int card, int index) {
    return &table[card * MAX_HOLDERS + index];
}

static off_t byte_of(const Holder *holder) {
    return FIRST_HOLDER_BYTE + (holder - table);
}

static bool is_alive(int card, const Holder *holder) {
    /* F_GETLK does not report the caller's own locks. */
    return holder == own[card] || record_lock(F_GETLK, F_WRLCK, byte_of(holder)) != F_UNLCK;
}

int card_holders(int card, Holder out[MAX_HOLDERS]) {
    int count = 0;
    ledger_lock();
    for (int i = 0; i < MAX_HOLDERS; i++) {
        Holder *holder = slot(card, i);
        if (holder->pid && !is_alive(card, holder)) {
            holder->pid = 0;
        }
        if (holder->pid) {
            out[count++] = *holder;
        }
    }
    ledger_unlock();
    return count;
}

uint64_t card_used(int card) {
    Holder holders[MAX_HOLDERS];
    int count = card_holders(card, holders);
    uint64_t used = 0;
    for (int i = 0; i < count; i++) {
        used += holders[i].bytes;
    }
    return used;
}

static bool has_room(int card, uint64_t bytes) {
    return card_used(card) + bytes <= card_total(card);
}

static Holder *claim_slot(int card) {
    for (int i = 0; i < MAX_HOLDERS; i++) {
        Holder *holder = slot(card, i);
        if (!holder->pid) {
            record_lock(F_SETLK, F_WRLCK, byte_of(holder));
            *holder = (Holder){getpid(), context_bytes()};
            return holder;
        }
    }
    return NULL;
}

bool card_has_context(int card) {
    return card != NO_CARD && own[card];
}

int card_open_context(int card) {
    if (card == NO_CARD || forked_after_init()) {
        return no_card_status();
    }
    if (own[card]) {
        return OK;
    }
    ledger_lock();
    if (!own[card] && has_room(card, context_bytes())) {
        own[card] = claim_slot(card);
    }
    ledger_unlock();
    return own[card] ? OK : OUT_OF_MEMORY;
}

int card_charge(int card, int64_t bytes) {
    int status = card_open_context(card);
    if (status != OK) {
        return status;
    }
    ledger_lock();
    if (bytes > 0 && !has_room(card, bytes)) {
        status = OUT_OF_MEMORY;
    } else {
        own[card]->bytes += bytes;
    }
    ledger_unlock();
    return status;
}

int card_memory(int card, size_t *free, size_t *total) {
    int status = card_open_context(card);
    if (status == OK) {
        *total = card_total(card);
        *free = *total - card_used(card);
    }
    return status;
}
