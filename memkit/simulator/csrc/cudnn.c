/* cuDNN. A handle takes device memory outside the frameworks' allocators; the maths is skipped and needs no workspace.
 */
#include <stdlib.h>

#include "handles.h"
#include "memory.h"
#include "model.h"
#include "ordinals.h"
#include "status.h"

enum {
    CUDNN_VERSION = 99900, /* 9.99, since a framework refuses a minor version below the one that it was built with */
    CUDNN_NOT_SUPPORTED = 3000,
    CUDNN_INTERNAL_ERROR = 4000,
    CUDNN_HANDLE_BYTES = 8 * MIB,
};

/* cudnnBackendAttributeName_t and cudnnBackendAttributeType_t values. */
enum {
    HEURISTIC_RESULTS = 202,
    ENGINE_OF_CONFIG = 300,
    CONFIG_OF_PLAN = 401,
    TYPE_INT64 = 3,
};

int cudnnCreate(void **handle) {
    return memory_alloc(current_card(), DEVICE, handle, CUDNN_HANDLE_BYTES) == OK ? OK : CUDNN_INTERNAL_ERROR;
}

int cudnnDestroy(void *handle) {
    return memory_free(handle);
}

size_t cudnnGetVersion(void) {
    return CUDNN_VERSION;
}

int cudnnGetProperty(int part, int *value) {
    const int major_minor_patch[] = {CUDNN_VERSION / 10000, CUDNN_VERSION / 100 % 100, CUDNN_VERSION % 100};
    *value = major_minor_patch[part];
    return OK;
}

const char *cudnnGetErrorString(int status) {
    switch (status) {
        case OK:
            return "CUDNN_STATUS_SUCCESS";
        case CUDNN_NOT_SUPPORTED:
            return "CUDNN_STATUS_NOT_SUPPORTED";
        default:
            return "CUDNN_STATUS_INTERNAL_ERROR";
    }
}

void cudnnGetLastErrorString(char *text, size_t size) {
    if (size > 0) {
        *text = '\0';
    }
}

RETURNS_HANDLE(cudnnCreateTensorDescriptor)
RETURNS_HANDLE(cudnnCreateFilterDescriptor)
RETURNS_HANDLE(cudnnCreateConvolutionDescriptor)

/* The graph API. Every operation gets one engine, with no knobs, notes or workspace. */

int cudnnBackendCreateDescriptor(int kind, void **descriptor) {
    return new_handle(descriptor);
}

int cudnnBackendDestroyDescriptor(void *descriptor) {
    free(descriptor);
    return OK;
}

int cudnnBackendGetAttribute(void *descriptor, int attribute, int type, int64_t wanted, int64_t *count, void *values) {
    bool leads_to_engine =
        attribute == HEURISTIC_RESULTS || attribute == ENGINE_OF_CONFIG || attribute == CONFIG_OF_PLAN;
    if (count) {
        *count = leads_to_engine || type == TYPE_INT64 ? 1 : 0;
    }
    if (type == TYPE_INT64 && values && wanted) {
        *(int64_t *)values = 0;
    }
    return OK;
}

/* The older convolution API, to which TensorFlow 2.16's XLA falls back. */

#define NEEDS_NO_WORKSPACE(name)                                                                         \
    int name(void *handle, void *a, void *b, void *convolution, void *c, int algorithm, size_t *bytes) { \
        *bytes = 0;                                                                                      \
        return OK;                                                                                       \
    }

NEEDS_NO_WORKSPACE(cudnnGetConvolutionForwardWorkspaceSize)
NEEDS_NO_WORKSPACE(cudnnGetConvolutionBackwardDataWorkspaceSize)
NEEDS_NO_WORKSPACE(cudnnGetConvolutionBackwardFilterWorkspaceSize)

int cudnnSetConvolutionMathType(int *descriptor, int type) {
    *descriptor = type;
    return OK;
}

int cudnnGetConvolutionMathType(int *descriptor, int *type) {
    *type = *descriptor;
    return OK;
}

/* Batch normalisation. */

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void *handle, int mode, int operations, void *x, void *z,
                                                             void *y, void *scale, void *activation, size_t *bytes) {
    *bytes = 0;
    return OK;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *handle, int mode, int operations, void *x, void *y,
                                                      void *dy, void *dz, void *dx, void *scale, void *activation,
                                                      size_t *bytes) {
    *bytes = 0;
    return OK;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *handle, int mode, int operations, void *activation,
                                                         void *x, size_t *bytes) {
    *bytes = 0;
    return OK;
}
