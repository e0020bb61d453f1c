#include "control/wait.h"

#include <math.h>
#include <sched.h>

#define YIELD_SECONDS 1e-3
#define BRIEF_YIELD_SECONDS 2e-5
#define FIRST_PROBE_SECONDS 0.02
#define IDLE_SECONDS 0.05
/* A fault often belongs to a later call than ours, which may still finish. */
#define FINISHING_SECONDS 0.1

static double start_clock(pc_waiter *w) {
    double now = pc_now();
    if (w->polls == w->spins + 1) {
        w->since = w->next_idle = now;
        w->next_probe = now + FIRST_PROBE_SECONDS;
        w->left_early = -1;
        w->reported = false;
    }
    w->polls = w->spins + 1; /* so that it cannot wrap */
    return now;
}

void pc_start_sleeping(pc_waiter *w) {
    w->polls = (unsigned)pc_max(w->polls, w->spins) + 1;
    start_clock(w);
}

bool pc_yield(pc_waiter *w, bool briefly) {
    double now = start_clock(w);
    if (w->never_sleeps) return false;
    if (now - w->since > (briefly ? BRIEF_YIELD_SECONDS : YIELD_SECONDS)) return false;
    sched_yield();
    return true;
}

static void check_peers(pc_waiter *w, const int *peers, int count, double now) {
    /* A rank may have published its data and left since our last poll, so one more poll comes
     * between seeing that it has left and blaming it. */
    int suspect = w->left_early;
    w->left_early = -1;
    for (int i = 0; i < count && w->left_early < 0; i++)
        w->left_early = pc_monitor_who_left(w->monitor, w->call, peers[i]);
    if (suspect >= 0 && suspect == w->left_early)
        pc_monitor_fail(w->monitor, PC_LEFT, suspect, w->call, "");
    if (now < w->next_probe) return;
    w->next_probe = now + fmin(now - w->since, 0.5);
    for (int i = 0; i < count; i++) pc_monitor_probe(w->monitor, peers[i]);
}

int pc_sleep(pc_waiter *w, const int *peers, int peer_count, struct pollfd *fds, int fd_count) {
    double now = pc_now(), waited = now - w->since;
    bool stop = false;
    /* The matcher checks the peers of messages itself. */
    if (w->call && waited > FIRST_PROBE_SECONDS) check_peers(w, peers, peer_count, now);
    if (w->call_waited + waited > w->timeout && !pc_monitor_failed(w->monitor))
        pc_monitor_time_out(w->monitor, w->call, peers[0]);
    if (w->idle && (w->idles_often || now > w->next_idle + IDLE_SECONDS)) {
        w->next_idle = now;
        stop = w->idle();
    }
    if (waited > w->report_after && !w->reported && !stop) {
        w->reported = true;
        stop = w->report(w->context, w->call, peers[0]);
    }
    if (stop || (waited > FINISHING_SECONDS && pc_monitor_failed(w->monitor))) {
        pc_wait_end(w);
        return -1;
    }
    /* Without descriptors nothing wakes us, so we oversleep by up to 1/16 of the wait. */
    if (w->never_sleeps) sched_yield();
    else if (fd_count == peer_count) poll(fds, (nfds_t)fd_count, w->idles_often ? 2 : 10);
    else pc_nap(fmin(waited / 16, 2e-3));
    return 0;
}
