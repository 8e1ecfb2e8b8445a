/* Stand-ins for streams, events, modules and descriptors: distinct addresses with no state behind them. */
#pragma once
#include <stdlib.h>

#include "status.h"

enum {
    HANDLE_BYTES = 16,
};

static inline int new_handle(void **handle) {
    *handle = calloc(1, HANDLE_BYTES);
    return OK;
}

/* Defines a function whose first parameter receives a new handle. */
#define RETURNS_HANDLE(name)       \
    int name(void **handle) {      \
        return new_handle(handle); \
    }
