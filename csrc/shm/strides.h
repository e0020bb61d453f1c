/* Copies to and from blocks with gaps, such as a subarray that an MPI datatype describes. */
#pragma once
#include "kernels/task.h"

/* Returns NULL if the block has no gaps. */
static inline const pc_strides *pc_strides_of(const pc_task *task, int block) {
    return task->strides && task->strides[block].axes ? &task->strides[block] : NULL;
}

/* Copies `size` bytes of a strided block, from its `start`th on, to `flat` if `packing` and else from it. */
void pc_copy_runs(char *flat, char *base, const pc_strides *strides, size_t start, size_t size, bool packing);
