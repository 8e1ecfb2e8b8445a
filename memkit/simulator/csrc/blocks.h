/* This process's live allocations, looked up by address. */
#pragma once
#include <stddef.h>

#pragma GCC visibility push(hidden)

/* The first three are cudaMemoryType values. */
typedef enum {
    UNKNOWN,
    PINNED,
    DEVICE,
    POOLED,
    MAPPED,
} Kind;

typedef struct {
    char *start;
    size_t bytes;
    int card;
    Kind kind;
} Block;

void block_add(Block block);

/* Forgets and returns the block that starts at `pointer`. Returns an empty UNKNOWN one if there is none. */
Block block_remove(const void *pointer);

/* The cudaMemoryType of the block around `pointer`. Sets `*ordinal` unless that is UNKNOWN. */
Kind pointer_kind(const void *pointer, int *ordinal);

#pragma GCC visibility pop
