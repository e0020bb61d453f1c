/* A monitor is one communicator's side of the control plane: its numbered calls, what it knows of
 * the other members, and the first fault.
 *
 * A member keeps control sockets to its neighbours, the ranks at distances of ±1, 2, 4, ..., and
 * opens one to any other rank that it has waited for. Neighbours notice a death, faults are
 * flooded, and statuses are compared wherever they arrive. */
#pragma once
#include <stdatomic.h>
#include <string.h>

#include "codes.h"
#include "control/endpoint.h"
#include "control/signature.h"

#define PC_HISTORY_LENGTH 256
#define PC_FAULT_RANKS 256

/* The first failure of a communicator. Fault in _core/codes.py says what each kind holds. */
typedef struct {
    int32_t kind, cause, reporter, rank_count, ranks[PC_FAULT_RANKS];
    uint64_t call;
    pc_signature calls[2]; /* a size of 0 means no longer on record */
    char text[1024];
} pc_fault;

typedef struct {
    int job_rank;
    bool neighbour;
    bool uncounted; /* a thread of this process, left out of the byte counts */
    /* Written by the calling threads, read once they are done. */
    bool exchanged;                        /* collective data has gone to or from it */
    uint64_t messages_sent, messages_received;
    /* From its last status. */
    bool heard, left, closed, saw_us_leave, suspected;
    uint64_t entered, completed, messages_promised;
} pc_member;

/* A message of the agreement that follows a failure; see membership.h. */
typedef struct pc_vote {
    struct pc_vote *next;
    int rank; /* the sender */
    size_t size;
    char data[];
} pc_vote;

typedef struct pc_monitor {
    /* The calling thread writes a call's signature and then, with release, `entered`. */
    _Atomic uint64_t entered, completed;
    _Atomic bool failed; /* released after `fault`, which then never changes */
    int rank, size;
    pc_signature history[PC_HISTORY_LENGTH];

    struct pc_monitor *next;
    pc_endpoint *endpoint;
    uint64_t id, announced;
    bool leaving;
    pc_fault fault;
    pc_vote *votes, *last_vote; /* unread, oldest first */
    pc_member members[];
} pc_monitor;

/* Every member opens its monitor before any greets, so an unknown id means a closed monitor. */
pc_monitor *pc_monitor_open(pc_endpoint *endpoint, uint64_t id, const int *job_ranks, int size, int rank);
bool pc_monitor_greet(pc_monitor *c); /* poll it: true once all neighbours are connected */
void pc_monitor_close(pc_monitor *c);

static inline bool pc_monitor_failed(pc_monitor *c) {
    return atomic_load_explicit(&c->failed, memory_order_acquire);
}

static inline uint64_t pc_monitor_entered(pc_monitor *c) {
    return atomic_load_explicit(&c->entered, memory_order_acquire);
}

static inline pc_signature *pc_monitor_record(pc_monitor *c, uint64_t call) {
    return &c->history[call % PC_HISTORY_LENGTH];
}

/* Gives the call its number, and returns its history_hash. */
static inline uint64_t pc_monitor_enter(pc_monitor *c, pc_signature *s) {
    uint64_t call = pc_monitor_entered(c) + 1;
    s->history_hash = pc_mix(pc_monitor_record(c, call - 1)->history_hash, s->history_hash);
    /* A reader that sees any of these bytes must also see the `entered` before them: see recall. */
    atomic_thread_fence(memory_order_release);
    memcpy(pc_monitor_record(c, call), s, offsetof(pc_signature, bytes) + s->size);
    atomic_store_explicit(&c->entered, call, memory_order_release);
    return s->history_hash;
}

static inline void pc_monitor_complete(pc_monitor *c) {
    atomic_store_explicit(&c->completed, pc_monitor_entered(c), memory_order_release);
}

/* Each of these makes the monitor fail on all ranks, unless it has failed already. */
void pc_monitor_fail(pc_monitor *c, enum pc_fault_kind kind, int rank, uint64_t call, const char *text);
void pc_monitor_raise(pc_monitor *c, enum pc_cause cause, uint64_t call, const char *text); /* our own exception */
void pc_monitor_time_out(pc_monitor *c, uint64_t call, int awaited); /* takes up to 0.5 s */
void pc_monitor_dispute(pc_monitor *c, int rank); /* its frame had another history_hash; takes up to 2 s */

void pc_monitor_stop(pc_monitor *c); /* fails it here only, after the goodbye */

/* Brings every member's status up to date, as far as it can in 0.5 s. */
void pc_monitor_survey(pc_monitor *c);

/* Sends our status and asks for the member's, so that one of the two compares them. */
void pc_monitor_probe(pc_monitor *c, int rank);

/* A member that has left without making `call`, for which we await `rank`; else -1. With a `call`
 * of 0, `rank` if it has left and all its messages are here. */
int pc_monitor_who_left(pc_monitor *c, uint64_t call, int rank);
bool pc_monitor_has_left(pc_monitor *c, int rank);

/* Says goodbye. Poll it: it returns a member that has yet to confirm our last call, else -1. */
int pc_monitor_leave(pc_monitor *c);
