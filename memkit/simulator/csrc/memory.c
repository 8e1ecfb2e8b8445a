#include "memory.h"

#include <string.h>
#include <sys/mman.h>

#include "ledger.h"
#include "model.h"
#include "ordinals.h"
#include "pool.h"
#include "status.h"

void *untouched_memory(size_t bytes) {
    /* Shared, so that RLIMIT_DATA does not count it. */
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

/* The pool gives up its spare memory before a plain allocation fails. */
static int charge_pages(int card, size_t bytes) {
    int64_t pages = round_up(bytes, PAGE_BYTES);
    ledger_lock();
    int status = card_charge(card, pages);
    if (status != OK) {
        pool_trim(card, 0);
        status = card_charge(card, pages);
    }
    ledger_unlock();
    return status;
}

static int charge(Block block) {
    switch (block.kind) {
        case DEVICE:
            return charge_pages(block.card, block.bytes);
        case POOLED:
            return pool_charge(block.card, block.bytes);
        default:
            return OK;
    }
}

static void refund(Block block) {
    if (block.kind == DEVICE) {
        card_charge(block.card, -(int64_t)round_up(block.bytes, PAGE_BYTES));
    } else if (block.kind == POOLED) {
        pool_charge(block.card, -(int64_t)block.bytes);
    }
}

int memory_alloc(int card, Kind kind, void **pointer, size_t bytes) {
    *pointer = NULL;
    int status = card_open_context(card);
    if (status != OK || bytes == 0) {
        return status;
    }
    Block block = {untouched_memory(bytes), bytes, card, kind};
    if (!block.start) {
        return OUT_OF_MEMORY;
    }
    status = charge(block);
    if (status != OK) {
        munmap(block.start, bytes);
        return status;
    }
    block_add(block);
    *pointer = block.start;
    return OK;
}

int memory_free(void *pointer) {
    if (forked_after_init()) {
        return NOT_INITIALIZED;
    }
    Block block = block_remove(pointer);
    if (block.kind == UNKNOWN) {
        return pointer ? INVALID_VALUE : OK;
    }
    munmap(block.start, block.bytes);
    refund(block);
    return OK;
}

int memory_copy(void *to, const void *from, size_t bytes) {
    if (bytes <= LARGEST_WRITE) {
        memmove(to, from, bytes);
    }
    return OK;
}

int memory_fill_bytes(void *to, uint8_t value, size_t count) {
    if (count <= LARGEST_WRITE) {
        memset(to, value, count);
    }
    return OK;
}

int memory_fill_words(void *to, uint32_t value, size_t count) {
    if (count <= LARGEST_WRITE / sizeof value) {
        for (size_t i = 0; i < count; i++) {
            memcpy((char *)to + i * sizeof value, &value, sizeof value);
        }
    }
    return OK;
}
