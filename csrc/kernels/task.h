/* A task describes one collective over raw memory, for the executor or a shared-memory algorithm to run. */
#pragma once
#include <stdbool.h>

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
    pc_block *blocks; /* one for the whole value, or one for each rank */
    const pc_field *fields; /* for reductions */
} pc_task;

static inline bool pc_has_block_per_rank(int collective) {
    return collective == PC_REDUCE_SCATTER || collective == PC_ALLGATHER || collective == PC_GATHER ||
           collective == PC_SCATTER;
}

static inline bool pc_is_reduction(int collective) {
    return collective == PC_ALLREDUCE || collective == PC_REDUCE || collective == PC_SCAN ||
           collective == PC_REDUCE_SCATTER;
}
