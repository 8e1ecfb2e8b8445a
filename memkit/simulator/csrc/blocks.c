#include "blocks.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "ordinals.h"

static void *tree;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* The thread that held the mutex may not exist in the child. */
static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, after_fork);
}

/* Overlapping blocks compare equal, so a one-byte key finds the block around it. */
static int compare(const void *left, const void *right) {
    const Block *a = left;
    const Block *b = right;
    if (a->start + a->bytes <= b->start) {
        return -1;
    }
    return b->start + b->bytes <= a->start;
}

static Block *find(const void *pointer) {
    Block key = {.start = (char *)pointer, .bytes = 1};
    Block **node = tfind(&key, &tree, compare);
    return node ? *node : NULL;
}

void block_add(Block block) {
    Block *stored = malloc(sizeof *stored);
    *stored = block;
    pthread_mutex_lock(&mutex);
    tsearch(stored, &tree, compare);
    pthread_mutex_unlock(&mutex);
}

Block block_remove(const void *pointer) {
    Block block = {.kind = UNKNOWN};
    pthread_mutex_lock(&mutex);
    Block *stored = find(pointer);
    if (stored && stored->start == pointer) {
        block = *stored;
        tdelete(stored, &tree, compare);
        free(stored);
    }
    pthread_mutex_unlock(&mutex);
    return block;
}

Kind pointer_kind(const void *pointer, int *ordinal) {
    Kind kind = UNKNOWN;
    pthread_mutex_lock(&mutex);
    const Block *block = find(pointer);
    if (block) {
        kind = block->kind == PINNED ? PINNED : DEVICE;
        *ordinal = ordinal_of(block->card);
    }
    pthread_mutex_unlock(&mutex);
    return kind;
}
