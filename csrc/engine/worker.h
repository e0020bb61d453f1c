/* A native thread that runs submitted reductions, one after another, and never needs the GIL. */
#pragma once
#include "engine/executor.h"
#include "shm/collectives.h"

/* A whole call. A plan of NULL means the slots's shortcut. */
typedef struct pc_request {
    pc_signature signature;
    bool synchronizes; /* it starts with a barrier */
    const pc_plan *barrier_plan, *plan;
    pc_task task;
    pc_kernel divide; /* for a mean, or NULL */
    double divisor;
    const pc_block *result;

    struct pc_request *next;
    enum pc_outcome { PC_PENDING, PC_COMPLETED, PC_ABANDONED } outcome;
} pc_request;

typedef struct pc_worker pc_worker;

/* While it has requests, nothing else may use these three. NULL sets errno. */
pc_worker *pc_worker_open(pc_waiter *waiter, pc_executor *executor, pc_slots *slots);
void pc_worker_close(pc_worker *r); /* once it has no requests */

void pc_worker_hand(pc_worker *r, pc_request *request);
enum pc_outcome pc_worker_await(pc_worker *r, pc_request *request, double seconds);
