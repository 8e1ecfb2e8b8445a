/* Each card's stream-ordered pool (cudaMallocAsync). It keeps freed memory up to its release threshold, and never
   fragments. */
#pragma once
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* Takes memory from the pool, growing it if need be, or gives it back if `bytes` is negative. */
int pool_charge(int card, int64_t bytes);

/* Gives unused memory back to the card until the pool is down to `keep` bytes. */
void pool_trim(int card, uint64_t keep);

int pool_get_attribute(int card, int attribute, void *value);
int pool_set_attribute(int card, int attribute, const void *value);

#pragma GCC visibility pop
