/* The names and texts of status codes, in NVIDIA's words, since the frameworks quote them in their exceptions. */
#include <stddef.h>

#include "status.h"

typedef struct {
    int status;
    const char *driver_name;
    const char *runtime_name;
    const char *text;
} Error;

static const Error errors[] = {
    {OK, "CUDA_SUCCESS", "cudaSuccess", "no error"},
    {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "cudaErrorInvalidValue", "invalid argument"},
    {OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation", "out of memory"},
    {NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "cudaErrorInitializationError", "initialization error"},
    {NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "cudaErrorNoDevice", "no CUDA-capable device is detected"},
    {INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "cudaErrorInvalidDevice", "invalid device ordinal"},
    {INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT", "cudaErrorDeviceUninitialized", "invalid device context"},
    {NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "cudaErrorNotSupported", "operation not supported"},
};
static const Error unknown = {-1, "CUDA_ERROR_UNKNOWN", "cudaErrorUnknown", "unknown error"};

static const Error *describe(int status) {
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++) {
        if (errors[i].status == status) {
            return &errors[i];
        }
    }
    return &unknown;
}

int cuGetErrorName(int status, const char **name) {
    *name = describe(status)->driver_name;
    return OK;
}

int cuGetErrorString(int status, const char **text) {
    *text = describe(status)->text;
    return OK;
}

const char *cudaGetErrorName(int status) {
    return describe(status)->runtime_name;
}

const char *cudaGetErrorString(int status) {
    return describe(status)->text;
}
