/* One collective over raw memory, as the executor and the shared-memory shortcuts take it. */
#pragma once
#include "codes.h"
#include "kernels/reducer.h"

/* Every rank knows every block's size. `in` and `out` are the same memory or do not overlap. */
typedef struct {
    const char *in; /* NULL if this rank has nothing to give */
    char *out;      /* NULL if it does not keep the result */
    size_t size;
    size_t offset; /* where the block starts among the fields */
} pc_block;

typedef struct {
    int collective, root;
    pc_block *blocks;
    const pc_field *fields; /* for reductions */
} pc_task;
