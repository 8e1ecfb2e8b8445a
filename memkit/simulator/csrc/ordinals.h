/* The cards that this process may use. An "ordinal" is CUDA's number for one, after CUDA_VISIBLE_DEVICES. */
#pragma once
#include <stdbool.h>

#pragma GCC visibility push(hidden)

enum {
    NO_ORDINAL = -2, /* cudaInvalidDeviceId */
};

extern __thread int current_ordinal;

int ordinal_count(void);
int card_of(int ordinal); /* NO_CARD if there is no such ordinal */
int ordinal_of(int card); /* NO_ORDINAL if the card is hidden */
int current_card(void);

/* Whether any call has made the driver read CUDA_VISIBLE_DEVICES. */
bool driver_has_started(void);

/* What cuInit returns: OK, NO_DEVICE, or NOT_INITIALIZED after a fork. */
int driver_status(void);

/* The status of a call that was given NO_CARD. */
int no_card_status(void);

/* As with the real driver, the child of a process that has made a CUDA call cannot use CUDA. */
bool forked_after_init(void);

#pragma GCC visibility pop
