/* A task describes one collective over raw memory, for the executor or a shared-memory algorithm to run. */
#pragma once
#include "codes.h"
#include "kernels/reducer.h"

/* Every rank knows every block's size. `in` and `out` are the same memory or do not overlap. */
typedef struct {
    const char *in; /* NULL if this rank has no input for the block */
    char *out;      /* NULL if it does not keep the result */
    size_t size;
    size_t offset; /* where the block starts among the fields */
} pc_block;

typedef struct {
    int collective, root;
    pc_block *blocks; /* one for the whole value up to PC_BROADCAST; for later collectives, one for each rank */
    const pc_field *fields; /* for reductions */
} pc_task;
