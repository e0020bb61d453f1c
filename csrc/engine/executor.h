/* Runs schedules, and single exchanges, over whichever transport reaches each peer. */
#pragma once
#include "kernels/task.h"
#include "control/wait.h"
#include "shm/slots.h"
#include "transports/transport.h"

/* A schedule, encoded as integers. For each round, its number of steps; for each step, its action, peer,
 * number of blocks and those blocks. */
typedef struct {
    const int *code;
    int length, blocks;
    int most_steps, most_spans; /* in any one round, counting a span for each header */
    size_t slice;               /* the most bytes of a block that one pass moves */
    int owners;                 /* 0, or as in team.h; the rounds then move only this rank's share of a slice */
    /* A rank in this team, or -1. With `owners` it is a reduce's root; without, it broadcasts each pass's result. */
    int team_root;
    bool in_step; /* each socket should hold back only one slice, so that no branch of a pipeline runs ahead */
} pc_plan;

/* A buffer that is reused from call to call. */
typedef struct {
    char *data;
    size_t capacity;
} pc_arena;

/* Returns at least `size` bytes, aligned for any dtype, or NULL. The contents are lost if it grows. */
void *pc_arena_reserve(pc_arena *arena, size_t size);

typedef struct {
    pc_transport **transports; /* by peer */
    pc_slots *team;            /* of this host's ranks, if it has several and there are other hosts */
    pc_arena tables, scratch, staging;
    /* If set, it is called instead of pc_exchange, to compress what is sent. */
    int (*exchange_compressed)(void *context, pc_message *messages, int count);
    void *context;
} pc_executor;

/* Fails the monitor for a message with an error, once it has been stuck for a while: a broken
 * connection is usually the result of a fault that the control plane is about to name. */
void pc_report_broken(pc_monitor *monitor, pc_transport *transport, const pc_message *m, uint64_t call,
                      double since);

/* These two return 0, or -1 when the monitor has failed or the wait was interrupted.
 *
 * The first moves all the messages at once, until the first `awaited` are done. The others must then be passed to
 * it again, or to pc_abandon. The second runs a schedule. */
int pc_exchange(pc_transport **transports, pc_waiter *w, pc_message *messages, int count, int awaited);
int pc_execute(pc_executor *executor, pc_waiter *w, const pc_plan *plan, const pc_task *task);

/* Gives up on the messages that are under way. Returns -1. */
int pc_abandon(pc_transport **transports, pc_message *messages, int count);
