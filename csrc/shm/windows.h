/* Shared windows hold the arrays of comm.empty. Every rank maps a whole window and uses its own part, so
 * a reduction can read and write the other ranks' arrays directly. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

/* The least size for which the windows are tried. Ranks must first tell each other where their arrays
 * are, which takes as long as 2 KiB through the slots. From this size on, that hardly slows a call whose
 * arrays turn out to be private. */
#define PC_WINDOW_BYTES ((size_t)128 << 10)

typedef struct pc_window {
    uint64_t id; /* the same in every process that maps it; 0 after a failed call */
    char *memory;
    size_t size;
    struct pc_window *next, **link;
} pc_window;

/* The process has one list of windows, for all of its communicators. */
void pc_window_add(pc_window *window);
void pc_window_remove(pc_window *window);

/* An allreduce, reduce or reduce_scatter. Returns as pc_shm_collective does; or PC_DECLINED on every rank,
 * unless all inputs are in one window, and so are the outputs that other ranks would have to write. */
int pc_shm_reduce_windows(pc_slots *slots, pc_waiter *w, const pc_task *task);

/* The same for an allgather in place, in which each rank reads the others' blocks where they lie. */
int pc_shm_allgather_windows(pc_slots *slots, pc_waiter *w, const pc_task *task);
