#include "pool.h"

#include <string.h>

#include "cards.h"
#include "ledger.h"
#include "memory.h"
#include "model.h"
#include "status.h"

enum {
    GROWTH_STEP = 32 * MIB,
};

/* CUmemPool_attribute values. Those below THRESHOLD are int flags, which are stored and have no effect. */
enum {
    THRESHOLD = 4,
    RESERVED,
    RESERVED_PEAK,
    USED,
    USED_PEAK,
    ATTRIBUTE_COUNT,
};

static uint64_t pools[MAX_CARDS][ATTRIBUTE_COUNT];

static uint64_t larger(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static int resize(int card, uint64_t bytes) {
    uint64_t *pool = pools[card];
    uint64_t reserved = round_up(bytes, GROWTH_STEP);
    int status = card_charge(card, reserved - pool[RESERVED]);
    if (status == OK) {
        pool[RESERVED] = reserved;
    }
    return status;
}

void pool_trim(int card, uint64_t keep) {
    if (!card_has_context(card)) {
        return;
    }
    uint64_t *pool = pools[card];
    ledger_lock();
    keep = larger(keep, pool[USED]);
    if (keep < pool[RESERVED]) {
        resize(card, keep);
    }
    ledger_unlock();
}

int pool_charge(int card, int64_t bytes) {
    uint64_t *pool = pools[card];
    ledger_lock();
    uint64_t used = pool[USED] + bytes;
    int status = used > pool[RESERVED] ? resize(card, used) : OK;
    if (status == OK) {
        pool[USED] = used;
        pool[USED_PEAK] = larger(pool[USED_PEAK], used);
        pool[RESERVED_PEAK] = larger(pool[RESERVED_PEAK], pool[RESERVED]);
        pool_trim(card, pool[THRESHOLD]);
    }
    ledger_unlock();
    return status;
}

static bool is_attribute(int card, int attribute) {
    return card != NO_CARD && attribute >= 0 && attribute < ATTRIBUTE_COUNT;
}

static size_t attribute_size(int attribute) {
    return attribute < THRESHOLD ? sizeof(int) : sizeof(uint64_t);
}

int pool_get_attribute(int card, int attribute, void *value) {
    if (!is_attribute(card, attribute)) {
        return INVALID_VALUE;
    }
    memcpy(value, &pools[card][attribute], attribute_size(attribute));
    return OK;
}

int pool_set_attribute(int card, int attribute, const void *value) {
    if (!is_attribute(card, attribute)) {
        return INVALID_VALUE;
    }
    memcpy(&pools[card][attribute], value, attribute_size(attribute));
    return OK;
}
