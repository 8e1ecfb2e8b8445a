/* What every simulated card claims to be: an A100-class card under a CUDA 13 driver. */
#pragma once

#pragma GCC visibility push(hidden)

#define CARD_NAME "Simulated GPU"
#define DRIVER_RELEASE "580.0.0"

enum {
    KIB = 1 << 10,
    MIB = 1 << 20,
};

enum {
    DRIVER_CUDA_VERSION = 13000,
    CAPABILITY_MAJOR = 8,
    CAPABILITY_MINOR = 0,
    MULTIPROCESSORS = 108,
    WARP_SIZE = 32,
    THREADS_PER_BLOCK = 1024,
    THREADS_PER_MULTIPROCESSOR = 2048,
    BLOCKS_PER_MULTIPROCESSOR = 32,
    MAX_BLOCK_XY = 1024,
    MAX_BLOCK_Z = 64,
    MAX_GRID_X = 0x7fffffff,
    MAX_GRID_YZ = 65535,
    REGISTERS = 65536,
    SHARED_BYTES_PER_BLOCK = 48 * KIB,
    SHARED_BYTES_PER_BLOCK_OPT_IN = 163 * KIB,
    SHARED_BYTES_PER_MULTIPROCESSOR = 164 * KIB,
    L2_BYTES = 40 * MIB,
    CLOCK_KHZ = 1400000,
    MEMORY_BUS_BITS = 5120,
    PCIE_GENERATION = 4,
    PCIE_LANES = 16,
    PAGE_BYTES = 2 * MIB, /* the unit in which the driver hands out device memory */
};

/* The value of a CUdevice_attribute, whose numbers cudaDeviceAttr shares. Those not modelled are 0. */
int card_attribute(int attribute, int card);

#pragma GCC visibility pop
