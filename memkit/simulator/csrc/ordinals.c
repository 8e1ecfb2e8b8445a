#define _GNU_SOURCE
#include "ordinals.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "cards.h"
#include "status.h"

#define SHORTEST_UUID_PREFIX strlen("GPU-01234567")

__thread int current_ordinal;

static pthread_once_t enumerated = PTHREAD_ONCE_INIT;
static int visible[MAX_CARDS];
static int count;
static bool started;
static bool forked;

static void after_fork(void) {
    forked = true;
}

/* An entry of CUDA_VISIBLE_DEVICES is an index or the start of a UUID. */
static int card_named(const char *name) {
    size_t length = strlen(name);
    for (int card = 0; card < card_count(); card++) {
        char uuid[UUID_TEXT_BYTES];
        card_uuid_text(card, uuid);
        if (length >= SHORTEST_UUID_PREFIX && strncmp(uuid, name, length) == 0) {
            return card;
        }
    }
    char *end;
    long index = strtol(name, &end, 10);
    return end != name && index >= 0 && index < card_count() ? index : NO_CARD;
}

int ordinal_of(int card) {
    for (int ordinal = 0; ordinal < count; ordinal++) {
        if (visible[ordinal] == card) {
            return ordinal;
        }
    }
    return NO_ORDINAL;
}

/* Like the driver: read CUDA_VISIBLE_DEVICES once, at the first CUDA call, up to the first bad entry. */
static void enumerate(void) {
    started = true;
    if (card_count() == 0) {
        return;
    }
    pthread_atfork(NULL, NULL, after_fork);
    const char *chosen = getenv("CUDA_VISIBLE_DEVICES");
    if (!chosen) {
        for (int card = 0; card < card_count(); card++) {
            visible[count++] = card;
        }
        return;
    }
    char *rest = strdupa(chosen);
    while (rest) {
        int card = card_named(strsep(&rest, ","));
        if (card == NO_CARD) {
            return;
        }
        if (ordinal_of(card) != NO_ORDINAL) {
            count = 0; /* a repeated entry hides every card */
            return;
        }
        visible[count++] = card;
    }
}

int ordinal_count(void) {
    pthread_once(&enumerated, enumerate);
    return forked ? 0 : count;
}

int card_of(int ordinal) {
    return ordinal >= 0 && ordinal < ordinal_count() ? visible[ordinal] : NO_CARD;
}

int current_card(void) {
    return card_of(current_ordinal);
}

bool driver_has_started(void) {
    return started;
}

int driver_status(void) {
    if (ordinal_count() > 0) {
        return OK;
    }
    return forked ? NOT_INITIALIZED : NO_DEVICE;
}

int no_card_status(void) {
    int status = driver_status();
    return status == OK ? INVALID_DEVICE : status;
}

bool forked_after_init(void) {
    return forked;
}
