#include "model.h"

#include <stdbool.h>

#include "cards.h"

int capability_major(void) {
    return setting_number("GPUSIM_MAJOR", 8);
}

int capability_minor(void) {
    return setting_number("GPUSIM_MINOR", 0);
}

int card_attribute(int attribute, int card) {
    switch (attribute) {
        case ATTRIBUTE_MAX_THREADS_PER_BLOCK:
            return THREADS_PER_BLOCK;
        case ATTRIBUTE_MAX_BLOCK_DIM_X:
            return MAX_BLOCK_XY;
        case ATTRIBUTE_MAX_BLOCK_DIM_Y:
            return MAX_BLOCK_XY;
        case ATTRIBUTE_MAX_BLOCK_DIM_Z:
            return MAX_BLOCK_Z;
        case ATTRIBUTE_MAX_GRID_DIM_X:
            return MAX_GRID_X;
        case ATTRIBUTE_MAX_GRID_DIM_Y:
            return MAX_GRID_YZ;
        case ATTRIBUTE_MAX_GRID_DIM_Z:
            return MAX_GRID_YZ;
        case ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
            return SHARED_BYTES_PER_BLOCK;
        case ATTRIBUTE_WARP_SIZE:
            return WARP_SIZE;
        case ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
            return REGISTERS;
        case ATTRIBUTE_CLOCK_RATE:
            return CLOCK_KHZ;
        case ATTRIBUTE_MULTIPROCESSOR_COUNT:
            return MULTIPROCESSORS;
        case ATTRIBUTE_PCI_BUS_ID:
            return card_pci_bus(card);
        case ATTRIBUTE_MEMORY_CLOCK_RATE:
            return CLOCK_KHZ;
        case ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
            return MEMORY_BUS_BITS;
        case ATTRIBUTE_L2_CACHE_SIZE:
            return L2_BYTES;
        case ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
            return THREADS_PER_MULTIPROCESSOR;
        case ATTRIBUTE_UNIFIED_ADDRESSING:
            return true;
        case ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
            return capability_major();
        case ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
            return capability_minor();
        case ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
            return SHARED_BYTES_PER_MULTIPROCESSOR;
        case ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
            return REGISTERS;
        case ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
            return SHARED_BYTES_PER_BLOCK_OPT_IN;
        case ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
            return true;
        case ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
            return BLOCKS_PER_MULTIPROCESSOR;
        case ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
            return true;
        default:
            return 0;
    }
}
