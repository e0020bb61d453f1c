/* Windows hold the arrays of comm.empty. Every rank maps a whole window and uses its own part, so
 * a reduction can read and write the other ranks' arrays where they lie. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

/* Ranks must first tell each other where their arrays lie, which takes as long as staging 2 KiB. From
 * this size on, private arrays hardly notice. */
#define PC_WINDOW_BYTES ((size_t)128 << 10)

typedef struct pc_window {
    uint64_t id; /* the same in every process that maps it; 0 after a failed call */
    char *memory;
    size_t size;
    struct pc_window *next, **link;
} pc_window;

/* The process has one list of them, for all of its communicators. */
void pc_window_add(pc_window *window);
void pc_window_remove(pc_window *window);

/* Allreduce, reduce or reduce_scatter, as pc_shm_collective; or PC_DECLINED on every rank, unless all
 * inputs lie in one window, and so do the outputs that other ranks would have to write. */
int pc_reduce_windows(pc_slots *b, pc_waiter *w, const pc_task *task);
