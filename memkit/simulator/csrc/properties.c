/* cudaGetDeviceProperties. CUDA 12 calls it by the suffix _v2, and CUDA 13 moved the structure's later members. */
#include <stdio.h>
#include <string.h>

#include "cards.h"
#include "model.h"
#include "ordinals.h"
#include "status.h"

typedef enum {
    CUDA_12,
    CUDA_13,
} Layout;

enum {
    NAME_BYTES = 256,
    UUID_OFFSET = 256,
    TOTAL_OFFSET = 288,
};

static const size_t structure_bytes[] = {1032, 1008};

/* The members that repeat a device attribute, with their offsets in each layout. Some are 8 bytes wide, but every value
   fits in the first 4. */
static const struct {
    int attribute;
    size_t offsets[2];
} members[] = {
    {ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, {296, 296}},
    {ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, {304, 304}},
    {ATTRIBUTE_WARP_SIZE, {308, 308}},
    {ATTRIBUTE_MAX_THREADS_PER_BLOCK, {320, 320}},
    {ATTRIBUTE_MAX_BLOCK_DIM_X, {324, 324}},
    {ATTRIBUTE_MAX_BLOCK_DIM_Y, {328, 328}},
    {ATTRIBUTE_MAX_BLOCK_DIM_Z, {332, 332}},
    {ATTRIBUTE_MAX_GRID_DIM_X, {336, 336}},
    {ATTRIBUTE_MAX_GRID_DIM_Y, {340, 340}},
    {ATTRIBUTE_MAX_GRID_DIM_Z, {344, 344}},
    {ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, {360, 360}},
    {ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, {364, 364}},
    {ATTRIBUTE_MULTIPROCESSOR_COUNT, {388, 384}},
    {ATTRIBUTE_PCI_BUS_ID, {584, 568}},
    {ATTRIBUTE_UNIFIED_ADDRESSING, {604, 588}},
    {ATTRIBUTE_L2_CACHE_SIZE, {616, 596}},
    {ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, {624, 604}},
    {ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, {640, 624}},
    {ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, {648, 632}},
    {ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, {696, 672}},
    {ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, {712, 688}},
};

static int describe(char *properties, int ordinal, Layout layout) {
    int card = card_of(ordinal);
    if (card == NO_CARD) {
        return no_card_status();
    }
    memset(properties, 0, structure_bytes[layout]);
    snprintf(properties, NAME_BYTES, CARD_NAME);
    card_uuid(card, properties + UUID_OFFSET);
    *(size_t *)(properties + TOTAL_OFFSET) = card_total(card);
    for (size_t i = 0; i < sizeof members / sizeof *members; i++) {
        *(int *)(properties + members[i].offsets[layout]) = card_attribute(members[i].attribute, card);
    }
    return OK;
}

int cudaGetDeviceProperties_v2(char *properties, int ordinal) {
    return describe(properties, ordinal, CUDA_12);
}

int cudaGetDeviceProperties(char *properties, int ordinal) {
    return describe(properties, ordinal, CUDA_13);
}
