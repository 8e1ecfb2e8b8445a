/* Which process holds how much of each card, in a file that all of them map. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum {
    MAX_HOLDERS = 64, /* on one card */
};

typedef struct {
    int pid; /* 0 marks a free slot */
    uint64_t bytes;
} Holder;

/* Excludes other threads and other processes. Calls may nest. */
void ledger_lock(void);
void ledger_unlock(void);

/* Copies out the card's living holders and returns their number. */
int card_holders(int card, Holder out[MAX_HOLDERS]);
uint64_t card_used(int card);

/* A context makes this process a holder until it ends. The three calls that return a status open one if need be. */
bool card_has_context(int card);
int card_open_context(int card);
int card_charge(int card, int64_t bytes); /* negative to give memory back */
int card_memory(int card, size_t *free, size_t *total);

#pragma GCC visibility pop
