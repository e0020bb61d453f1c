/* A native thread that runs submitted reductions, one after another, and never needs the GIL. */
#pragma once
#include "engine/executor.h"
#include "shm/collectives.h"

/* A whole call. A plan of NULL means the board's shortcut. */
typedef struct pc_errand {
    pc_signature signature;
    bool synchronizes; /* it starts with a barrier */
    const pc_plan *barrier_plan, *plan;
    pc_task task;
    pc_kernel divide; /* for a mean, or NULL */
    double divisor;
    const pc_block *result;

    struct pc_errand *next;
    enum pc_outcome { PC_PENDING, PC_COMPLETED, PC_ABANDONED } outcome;
} pc_errand;

typedef struct pc_runner pc_runner;

/* While it has errands, nothing else may use these three. NULL sets errno. */
pc_runner *pc_runner_open(pc_waiter *waiter, pc_executor *executor, pc_board *board);
void pc_runner_close(pc_runner *r); /* once it has no errands */

void pc_runner_hand(pc_runner *r, pc_errand *errand);
enum pc_outcome pc_runner_await(pc_runner *r, pc_errand *errand, double seconds);
