/* libcudnn.so.8, for TensorFlow 2.16, which refuses any other major version. This is a library of its own that only
   reports the version; looking up any other function in it falls through to the simulator, on which it depends. */
#include <stddef.h>

#include "status.h"

enum {
    MAJOR = 8,
    MINOR = 9,
    PATCH = 7,
};

size_t cudnnGetVersion(void) {
    return MAJOR * 1000 + MINOR * 100 + PATCH;
}

int cudnnGetProperty(int part, int *value) {
    const int major_minor_patch[] = {MAJOR, MINOR, PATCH};
    *value = major_minor_patch[part];
    return OK;
}
