/* A task describes one collective over raw memory, for the executor or a shared-memory algorithm to run. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "codes.h"
#include "kernels/reducer.h"

/* Every rank knows every block's size. `in` and `out` are the same memory or do not overlap. */
typedef struct {
    const char *in; /* NULL if this rank has no input for the block */
    char *out;      /* NULL if it does not keep the result */
    size_t size;
    size_t offset; /* where the block starts among the fields */
} pc_block;

enum { PC_MOST_AXES = 8 };

/* Where the bytes of a block with gaps lie: in runs, at the places that nested loops reach, the innermost first. */
typedef struct {
    int axes; /* 0 if the block has no gaps */
    size_t run, counts[PC_MOST_AXES];
    ptrdiff_t steps[PC_MOST_AXES];
} pc_strides;

/* An alltoall has a block for each rank, and then one from each rank, and only those two ranks know its size.
 * A rank's block for itself has both `in` and `out`, and its block from itself is empty. */
typedef struct {
    int collective, root;
    pc_block *blocks; /* one for the whole value, or one for each rank */
    const pc_field *fields; /* for reductions */
    bool exclusive;         /* for a scan in shared memory: it leaves out this rank's own value */
    size_t longest;         /* for an alltoall: the size of the longest block of any rank */
    const pc_strides *strides; /* for an alltoall in shared memory: NULL, or one for each block */
} pc_task;

enum { PC_INLINE_SHARE_BYTES = 32 }; /* a header then shares its cache line with its slot's sequence number */

/* What one rank tells another before an alltoall. If no rank has a longer block than fits here, that is all. */
typedef struct {
    size_t length;  /* of the block for the receiver, in a unit that they agree on */
    size_t longest; /* the bytes of the sender's longest block */
    char data[PC_INLINE_SHARE_BYTES];
} pc_share_header;

static inline bool pc_has_block_per_rank(int collective) {
    return collective == PC_REDUCE_SCATTER || collective == PC_ALLGATHER || collective == PC_GATHER ||
           collective == PC_SCATTER || collective == PC_ALLTOALL;
}

static inline bool pc_is_reduction(int collective) {
    return collective == PC_ALLREDUCE || collective == PC_REDUCE || collective == PC_SCAN ||
           collective == PC_REDUCE_SCATTER;
}
