/* The parts of the driver API that other files build on.

   Throughout the simulator, a function declares its parameters only up to the last one that it uses, which the x86-64
   calling convention allows. Functions defined nowhere get a generated stub if functions.txt lists them. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* The handle of a device's context, which doubles as that of its pool. */
void *context_of(int ordinal);
int context_ordinal(const void *context);

#pragma GCC visibility pop

int cuDeviceGetAttribute(int *value, int attribute, int ordinal);
int cuDeviceGetPCIBusId(char *id, int size, int ordinal);
int cuDeviceCanAccessPeer(int *can);
int cuCtxGetStreamPriorityRange(int *least, int *greatest);
int cuStreamIsCapturing(void *stream, int *status);
int cuEventElapsedTime(float *milliseconds);
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data);
int cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks);
int cuDeviceGetDefaultMemPool(void **pool, int ordinal);
int cuMemPoolTrimTo(void *pool, size_t keep);
int cuMemPoolGetAttribute(void *pool, int attribute, void *value);
int cuMemPoolSetAttribute(void *pool, int attribute, void *value);
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *result);
