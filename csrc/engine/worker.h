/* A native thread that runs submitted reductions, one after another, and never needs the GIL. */
#pragma once
#include "engine/executor.h"
#include "shm/collectives.h"

/* One submitted call. Where a plan is NULL, a shared-memory collective runs instead. */
typedef struct pc_request {
    pc_signature signature;
    bool synchronizes; /* it starts with a barrier */
    const pc_plan *barrier_plan, *plan;
    pc_task task;
    pc_kernel divide; /* for a mean, or NULL */
    double divisor;
    const pc_block *result;

    /* For a trace. `call` stays 0 unless it starts. */
    uint64_t call;
    double started, ended, waited;

    struct pc_request *next;
    enum pc_outcome { PC_PENDING, PC_COMPLETED, PC_ABANDONED } outcome;
} pc_request;

typedef struct pc_worker pc_worker;

/* While the worker has requests, nothing else may use these three. On failure, returns NULL and sets errno. */
pc_worker *pc_worker_open(pc_waiter *waiter, pc_executor *executor, pc_slots *slots);
void pc_worker_close(pc_worker *worker); /* once it has no requests */

/* Queues a request, which must stay valid until it has an outcome. */
void pc_worker_hand(pc_worker *worker, pc_request *request);

/* Waits for at most `seconds`. It may return PC_PENDING sooner. */
enum pc_outcome pc_worker_await(pc_worker *worker, pc_request *request, double seconds);
