/* Every wait for another rank first spins, then yields the core, and then sleeps. Between sleeps it
 * checks for faults, signals and its timeout. A wait looks like this:
 *
 *     while (!ready())
 *         if (!pc_spin(w) && pc_sleep(w, ...)) return -1;
 *     pc_wait_end(w);
 */
#pragma once
#include <poll.h>

#include "base/doorbell.h"
#include "base/platform.h"
#include "control/monitor.h"

typedef struct pc_waiter {
    pc_monitor *monitor;
    uint64_t call, history_hash; /* of the collective in progress; a call of 0 is a recv */
    unsigned spins;              /* polls before the first yield: 0 when ranks outnumber cores */
    double timeout;              /* for the waits of one call together */
    bool in_background;          /* the call was submitted, so the program needs the core for its own work */
    bool between_hosts;          /* sockets cross a network, and their buffers keep it busy during a sleep */
    bool streaming;              /* the call is in passes, so that no message's latency matters */
    int (*idle)(void);           /* if set, runs signal handlers; nonzero ends the wait */
    bool idles_often;            /* call `idle` before every sleep, since it also makes MPI progress */
    bool never_sleeps;           /* wait as MPI does: only yield, and call `idle` before every yield */
    double report_after;         /* seconds of one wait, after which `report` is called, once */
    int (*report)(void *context, uint64_t call, int peer); /* 1 if it did, 0 if not, -1 to end the wait */
    void *context;
    /* Set while the caller holds the GIL, since releasing it would add 10% to a short call. It is
     * called, and cleared, once a wait has lasted about a microsecond. */
    void (*release_gil)(struct pc_waiter *w);
    void *thread_state;
    /* What surveys show of a wait that is no collective's. They leave out one that has no name. */
    const char *name; /* of the method */
    bool sending, any_peer, has_tag;
    uint64_t tag;

    double call_waited; /* seconds, in this call */
    /* Totals. Only the thread that is in a call writes them, but any thread may read them. */
    _Atomic double waited;
    _Atomic uint64_t bytes_sent, bytes_received;

    /* The state of the current wait. */
    unsigned polls;
    double since, next_probe, next_idle;
    int left_early; /* a rank that seems to have left without making this call, or -1 */
    int halted;     /* an awaited rank that had halted by our last sleep, or -1 */
    bool reported;
    pc_doorbell *doorbell; /* set it before a pc_sleep that a rank of this host will end by ringing it */
    uint32_t rings_seen;
    pc_sleeper *sleeper; /* while surveys show it */
} pc_waiter;

/* Adds to one of the totals. With a single writer, this needs no atomic read-modify-write. */
static inline void pc_count_bytes(_Atomic uint64_t *total, size_t size) {
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + size, memory_order_relaxed);
}

/* Gives a call its number, and prepares the waiter for it. */
static inline void pc_wait_for_call(pc_waiter *w, pc_signature *signature) {
    w->history_hash = pc_monitor_enter(w->monitor, signature);
    w->call = pc_monitor_entered(w->monitor);
    w->call_waited = 0;
}

/* Yields the core. Returns false instead once it is time to sleep. */
bool pc_yield(pc_waiter *w, bool briefly);

/* For a wait that sleeps at once, in place of pc_spin. */
void pc_start_sleeping(pc_waiter *w);

static inline void pc_release_gil(pc_waiter *w) {
    w->release_gil(w);
    w->release_gil = NULL;
}

/* Spins once, or yields. Returns false once it is time to sleep. */
static inline bool pc_spin(pc_waiter *w) {
    if (w->release_gil && w->polls >= pc_min(w->spins, 48)) pc_release_gil(w);
    if (++w->polls > w->spins) return pc_yield(w, w->in_background);
    pc_relax();
    return true;
}

/* As pc_spin, for a wait whose latency does not matter: it soon asks to sleep. */
static inline bool pc_spin_briefly(pc_waiter *w) {
    w->polls = (unsigned)pc_max(w->polls, w->spins) + 1;
    return pc_yield(w, true);
}

/* Sleeps until one of `fds` is ready, the doorbell rings or a moment has passed.
 * `peers` are those awaited. Nonzero means that the monitor has failed or that `idle` said to stop. */
int pc_sleep(pc_waiter *w, const int *peers, int peer_count, struct pollfd *fds, int fd_count);

/* Shows surveys that we have waited for `peer` from `since` on, and reports that once it has lasted. Nonzero ends the
 * wait. pc_sleep calls it; a wait that sleeps by itself must do so at each poll, and withdraw at its end. */
int pc_wait_announce(pc_waiter *w, int peer);
void pc_wait_withdraw(pc_waiter *w);

/* The clock starts with the first yield, so a wait that ends while spinning never reads it. */
static inline void pc_wait_end(pc_waiter *w) {
    if (w->polls > w->spins) {
        double seconds = pc_now() - w->since;
        double waited = atomic_load_explicit(&w->waited, memory_order_relaxed);
        atomic_store_explicit(&w->waited, waited + seconds, memory_order_relaxed);
        w->call_waited += seconds;
        if (w->sleeper) pc_wait_withdraw(w);
    }
    w->polls = 0;
}
