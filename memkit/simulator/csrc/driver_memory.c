/* The driver API's allocations, pools, copies and fills. */
#include "driver.h"
#include "ledger.h"
#include "memory.h"
#include "ordinals.h"
#include "pool.h"
#include "status.h"

/* CUpointer_attribute values. */
enum {
    POINTER_CONTEXT = 1,
    POINTER_MEMORY_TYPE = 2,
    POINTER_DEVICE_ORDINAL = 9,
};

/* Unlike the runtime, the driver does not open a context on demand. */
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    int card = current_card();
    return card_has_context(card) ? card_memory(card, free, total) : INVALID_CONTEXT;
}

int cuMemAlloc_v2(void **pointer, size_t bytes) {
    int card = current_card();
    return card_has_context(card) ? memory_alloc(card, DEVICE, pointer, bytes) : INVALID_CONTEXT;
}

int cuMemFree_v2(void *pointer) {
    return memory_free(pointer);
}

int cuMemHostAlloc(void **pointer, size_t bytes) {
    return memory_alloc(current_card(), PINNED, pointer, bytes);
}

int cuMemFreeHost(void *pointer) {
    return memory_free(pointer);
}

int cuPointerGetAttribute(void *value, int attribute, const void *pointer) {
    int ordinal;
    Kind kind = pointer_kind(pointer, &ordinal);
    if (kind == UNKNOWN) {
        return INVALID_VALUE;
    }
    if (attribute == POINTER_CONTEXT) {
        *(void **)value = context_of(ordinal);
    } else if (attribute == POINTER_MEMORY_TYPE) {
        *(int *)value = kind;
    } else if (attribute == POINTER_DEVICE_ORDINAL) {
        *(int *)value = ordinal;
    }
    return OK;
}

/* Pools. */

static int card_of_pool(const void *pool) {
    return card_of(context_ordinal(pool));
}

int cuDeviceGetDefaultMemPool(void **pool, int ordinal) {
    *pool = context_of(ordinal);
    return OK;
}

int cuMemAllocFromPoolAsync(void **pointer, size_t bytes, void *pool) {
    return memory_alloc(card_of_pool(pool), POOLED, pointer, bytes);
}

int cuMemFreeAsync(void *pointer) {
    return memory_free(pointer);
}

int cuMemPoolTrimTo(void *pool, size_t keep) {
    pool_trim(card_of_pool(pool), keep);
    return OK;
}

int cuMemPoolGetAttribute(void *pool, int attribute, void *value) {
    return pool_get_attribute(card_of_pool(pool), attribute, value);
}

int cuMemPoolSetAttribute(void *pool, int attribute, void *value) {
    return pool_set_attribute(card_of_pool(pool), attribute, value);
}

/* Copies and fills. All memory is host memory, so the direction makes no difference. */

#define COPIES(name)                                     \
    int name(void *to, const void *from, size_t bytes) { \
        return memory_copy(to, from, bytes);             \
    }

COPIES(cuMemcpyAsync)
COPIES(cuMemcpyHtoD_v2)
COPIES(cuMemcpyDtoH_v2)
COPIES(cuMemcpyDtoD_v2)
COPIES(cuMemcpyHtoDAsync_v2)
COPIES(cuMemcpyDtoHAsync_v2)
COPIES(cuMemcpyDtoDAsync_v2)

int cuMemcpyPeerAsync(void *to, void *to_context, const void *from, void *from_context, size_t bytes) {
    return memory_copy(to, from, bytes);
}

int cuMemsetD8_v2(void *to, uint8_t value, size_t count) {
    return memory_fill_bytes(to, value, count);
}

int cuMemsetD8Async(void *to, uint8_t value, size_t count) {
    return memory_fill_bytes(to, value, count);
}

int cuMemsetD32_v2(void *to, uint32_t value, size_t count) {
    return memory_fill_words(to, value, count);
}

int cuMemsetD32Async(void *to, uint32_t value, size_t count) {
    return memory_fill_words(to, value, count);
}
