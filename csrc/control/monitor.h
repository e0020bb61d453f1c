/* A monitor is one communicator's part of the control plane. It numbers the communicator's calls, tracks
 * the other members' progress, and records the first fault.
 *
 * A member keeps control sockets to its neighbours, which are the ranks at distances of ±1, 2, 4, ...,
 * and opens one to any other rank that it has waited for. So a neighbour notices each death. Each rank
 * forwards a fault to all that it is connected to, and compares each status that it gets with its own.
 *
 * Ranks here are those of the communicator, unless they are named `job_rank`. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "codes.h"
#include "control/endpoint.h"
#include "control/signature.h"
#include "control/votes.h"

#define PC_HISTORY_LENGTH 256
#define PC_FAULT_RANKS 256

/* The first failure of a communicator. Fault in _core/codes.py says what each kind holds. */
typedef struct {
    int32_t kind, cause, reporter, rank_count, ranks[PC_FAULT_RANKS];
    uint64_t call;
    pc_signature calls[2]; /* a size of 0 means that it has dropped out of the history */
    char text[1024];
} pc_fault;

typedef struct {
    int job_rank;
    bool neighbour;
    bool uncounted; /* a thread of this process, left out of the byte counts */
    /* Each of these has one writer at a time, a calling thread that takes no lock. The control thread, or a
     * thread that closes the communicator, may read them meanwhile. */
    _Atomic bool exchanged; /* collective data has gone to or from it */
    _Atomic uint64_t p2p_sent, p2p_received;
    _Atomic uint64_t p2p_offered; /* messages that it has offered, and that no receive has matched */
    /* What its frames have told us. These are written under pc_lock. */
    bool heard;        /* a status has come since pc_monitor_time_out asked */
    bool left;         /* it has called pc_monitor_leave */
    bool closed;       /* it has closed its monitor */
    bool saw_us_leave;
    _Atomic bool halted; /* it has died, or has voted after a fault, so it will do no more in any call */
    bool suspected;    /* of a mismatch, so we have sent it our history */
    uint64_t entered, completed;
    uint64_t p2p_promised; /* how many it had sent us when it left */
} pc_member;

/* A wait that has lasted a millisecond, as surveys show it. pc_waiter explains the fields that it shares. */
typedef struct pc_sleeper {
    struct pc_sleeper *next;
    pthread_t thread;
    int peer; /* -1 if any rank will do */
    uint64_t call, tag;
    bool sending, has_tag;
    _Atomic bool silent; /* its report was due, but another's told of it */
    char name[24];
    pc_signature signature;
    double since, report_after;
    double earlier; /* seconds of the call's earlier waits */
    double began;   /* by the wall clock, so that all ranks put the waits of a job in one order */
} pc_sleeper;

typedef struct pc_monitor {
    /* The numbers of the last call begun and the last completed. The calling thread writes a call's
     * signature and then, with release, `entered`. */
    _Atomic uint64_t entered, completed;
    _Atomic bool failed; /* released after `fault`, which then never changes */
    int rank, size;
    pc_signature history[PC_HISTORY_LENGTH];

    struct pc_monitor *next;
    pc_endpoint *endpoint;
    uint64_t id;
    uint64_t announced; /* `entered` at the last heartbeat */
    bool leaving;
    pc_fault fault;
    pc_votes votes;
    pc_sleeper *sleepers;
    pc_member members[];
} pc_monitor;

/* For pc_endpoint_open. */
extern const pc_handlers pc_monitor_handlers;

/* Every member opens its monitor before any calls pc_monitor_greet, so a frame for an unknown id means
 * that the monitor has been closed. */
pc_monitor *pc_monitor_open(pc_endpoint *endpoint, uint64_t id, const int *job_ranks, int size, int rank);
/* Dials the neighbours; call it until true, when all are connected. A TLS handshake can take milliseconds, so between
 * hosts only the lower rank dials. Once `impatient` the higher one does too, and so finds out if the other is dead. */
bool pc_monitor_greet(pc_monitor *monitor, bool impatient);
void pc_monitor_close(pc_monitor *monitor);

static inline bool pc_monitor_failed(pc_monitor *monitor) {
    return atomic_load_explicit(&monitor->failed, memory_order_acquire);
}

static inline uint64_t pc_monitor_entered(pc_monitor *monitor) {
    return atomic_load_explicit(&monitor->entered, memory_order_acquire);
}

static inline pc_signature *pc_monitor_record(pc_monitor *monitor, uint64_t call) {
    return &monitor->history[call % PC_HISTORY_LENGTH];
}

/* Gives a call its number, adds it to the history, and returns the new history hash. */
static inline uint64_t pc_monitor_enter(pc_monitor *monitor, pc_signature *signature) {
    uint64_t call = pc_monitor_entered(monitor) + 1;
    signature->history_hash = pc_mix(pc_monitor_record(monitor, call - 1)->history_hash, signature->history_hash);
    /* A reader that sees any of these bytes must also see the `entered` before them: see read_history. */
    atomic_thread_fence(memory_order_release);
    memcpy(pc_monitor_record(monitor, call), signature, offsetof(pc_signature, bytes) + signature->size);
    atomic_store_explicit(&monitor->entered, call, memory_order_release);
    return signature->history_hash;
}

static inline void pc_monitor_complete(pc_monitor *monitor) {
    atomic_store_explicit(&monitor->completed, pc_monitor_entered(monitor), memory_order_release);
}

/* Each of these four fails the communicator on all ranks, unless it has failed already. */
void pc_monitor_fail(pc_monitor *monitor, enum pc_fault_kind kind, int rank, uint64_t call, const char *text);
/* This rank has raised an exception. */
void pc_monitor_raise(pc_monitor *monitor, enum pc_cause cause, uint64_t call, const char *text);
/* A wait has timed out. Finding the ranks that are late takes up to 0.5 s. `text` may say what they failed to do. */
void pc_monitor_time_out(pc_monitor *monitor, uint64_t call, int awaited, const char *text);
/* Data from `rank` had another history hash. Finding the first call that differs takes up to 2 s. */
void pc_monitor_mismatch(pc_monitor *monitor, int rank);

/* Fails the communicator on this rank only, to end its waits once it has left. */
void pc_monitor_stop(pc_monitor *monitor);

/* Sends our status and asks for the member's, so that one of the two compares them. */
void pc_monitor_probe(pc_monitor *monitor, int rank);

/* For a wait on `rank` in `call`: returns a member that has left without making that call, or else -1.
 * For a recv, `call` is 0, and it returns `rank` if that has left and all its messages have been received
 * or offered. */
int pc_monitor_who_left(pc_monitor *monitor, uint64_t call, int rank);
bool pc_monitor_has_left(pc_monitor *monitor, int rank);

/* Tells the members that this rank is leaving. Returns one that has yet to confirm our last call, so call
 * it until it returns -1. */
int pc_monitor_leave(pc_monitor *monitor);
