/* Allocation. Device memory is host address space that is charged to a card and hardly ever touched. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "blocks.h"

#pragma GCC visibility push(hidden)

enum {
    LARGEST_WRITE = 4 << 20,
};

static inline uint64_t round_up(uint64_t bytes, uint64_t step) {
    return (bytes + step - 1) / step * step;
}

void *untouched_memory(size_t bytes); /* NULL on failure */
int memory_alloc(int card, Kind kind, void **pointer, size_t bytes);
int memory_free(void *pointer);

/* These skip large ranges, so that an 80 GiB card costs almost no RAM. They always return OK. */
int memory_copy(void *to, const void *from, size_t bytes);
int memory_fill_bytes(void *to, uint8_t value, size_t count);
int memory_fill_words(void *to, uint32_t value, size_t count);

#pragma GCC visibility pop
