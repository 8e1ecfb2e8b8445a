/* The driver API's virtual memory, on which PyTorch builds expandable segments. Only cuMemCreate costs memory. */
#include <stdlib.h>
#include <sys/mman.h>

#include "cards.h"
#include "ledger.h"
#include "memory.h"
#include "model.h"
#include "ordinals.h"
#include "status.h"

/* The start of CUmemAllocationProp. */
typedef struct {
    int type;
    int handle_types;
    int location_type;
    int ordinal;
} AllocationProperties;

/* What a CUmemGenericAllocationHandle points to. */
typedef struct {
    int card;
    size_t bytes;
} Physical;

int cuMemGetAllocationGranularity(size_t *bytes) {
    *bytes = PAGE_BYTES;
    return OK;
}

int cuMemAddressReserve(void **pointer, size_t bytes) {
    void *start = untouched_memory(bytes + PAGE_BYTES); /* a page to spare, for alignment */
    *pointer = (void *)round_up((uintptr_t)start, PAGE_BYTES);
    return start ? OK : OUT_OF_MEMORY;
}

int cuMemAddressFree(void *pointer, size_t bytes) {
    munmap(pointer, bytes);
    return OK;
}

int cuMemCreate(Physical **handle, size_t bytes, const AllocationProperties *properties) {
    int card = card_of(properties->ordinal);
    int status = bytes > card_total(card) ? OUT_OF_MEMORY : card_charge(card, bytes);
    if (status == OK) {
        *handle = malloc(sizeof **handle);
        **handle = (Physical){card, bytes};
    }
    return status;
}

int cuMemRelease(Physical *handle) {
    card_charge(handle->card, -(int64_t)handle->bytes);
    free(handle);
    return OK;
}

int cuMemMap(void *pointer, size_t bytes, size_t offset, Physical *handle) {
    block_add((Block){pointer, bytes, handle->card, MAPPED});
    return OK;
}

/* One call may cover several adjacent mappings. */
int cuMemUnmap(char *pointer, size_t bytes) {
    size_t offset = 0;
    while (offset < bytes) {
        Block block = block_remove(pointer + offset);
        if (block.kind == UNKNOWN) {
            break;
        }
        offset += block.bytes;
    }
    madvise(pointer, bytes, MADV_REMOVE); /* gives back any RAM that copies touched */
    return OK;
}
