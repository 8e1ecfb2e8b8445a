/* cuBLAS and cuBLASLt. A handle takes device memory outside the frameworks' allocators; the maths is skipped. */
#include <string.h>

#include "handles.h"
#include "memory.h"
#include "model.h"
#include "ordinals.h"
#include "status.h"

enum {
    CUBLAS_VERSION = 130000,
    CUBLAS_ALLOC_FAILED = 3,
    CUBLAS_HANDLE_BYTES = 8 * MIB,
    POINTER_MODE_HOST = 0,
    DEFAULT_MATH = 0,
    HEURISTIC_RESULT_BYTES = 96, /* sizeof(cublasLtMatmulHeuristicResult_t) */
};

int cublasCreate_v2(void **handle) {
    return memory_alloc(current_card(), DEVICE, handle, CUBLAS_HANDLE_BYTES) == OK ? OK : CUBLAS_ALLOC_FAILED;
}

int cublasDestroy_v2(void *handle) {
    return memory_free(handle);
}

int cublasGetPointerMode_v2(void *handle, int *mode) {
    *mode = POINTER_MODE_HOST;
    return OK;
}

int cublasGetMathMode(void *handle, int *mode) {
    *mode = DEFAULT_MATH;
    return OK;
}

int cublasGetVersion_v2(void *handle, int *version) {
    *version = CUBLAS_VERSION;
    return OK;
}

size_t cublasLtGetVersion(void) {
    return CUBLAS_VERSION;
}

RETURNS_HANDLE(cublasLtCreate)
RETURNS_HANDLE(cublasLtMatmulDescCreate)
RETURNS_HANDLE(cublasLtMatrixLayoutCreate)
RETURNS_HANDLE(cublasLtMatmulPreferenceCreate)

/* Finds one algorithm, which needs no workspace. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    memset(results, 0, HEURISTIC_RESULT_BYTES);
    *found = 1;
    return OK;
}
