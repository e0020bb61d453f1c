#include "control/wait.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "control/lock.h"

#define YIELD_SECONDS 1e-3
#define BRIEF_YIELD_SECONDS 2e-5
/* A rank with a core of its own keeps it this long, since waking takes tens of microseconds and ranks are often a few
 * milliseconds apart. */
#define AWAKE_SECONDS 0.035
#define OFTEN_SECONDS 2e-4
#define FIRST_PROBE_SECONDS 0.02
#define IDLE_SECONDS 0.05
/* A fault often belongs to a later call than ours, which may still finish. */
#define FINISHING_SECONDS 0.1

static double start_clock(pc_waiter *w) {
    double now = pc_now();
    if (w->polls == w->spins + 1) {
        w->since = w->next_idle = now;
        w->next_probe = now + FIRST_PROBE_SECONDS;
        w->left_early = w->halted = -1;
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

/* Does our call wait for a rank that will do no more? A sleep and a poll come between seeing that it has halted and
 * saying so, for what it did before to reach us. */
static bool waits_in_vain(pc_waiter *w, const int *peers, int count) {
    int earlier = w->halted;
    w->halted = -1;
    for (int i = 0; w->call && i < count && w->halted < 0; i++)
        if (w->monitor->members[peers[i]].halted) w->halted = peers[i];
    return earlier >= 0 && earlier == w->halted;
}

static pc_sleeper *new_sleeper(const pc_waiter *w, double waited) {
    struct timespec wall;
    pc_sleeper *s = malloc(sizeof *s);
    if (!s) return NULL;
    clock_gettime(CLOCK_REALTIME, &wall);
    *s = (pc_sleeper){.thread = pthread_self(), .call = w->call, .tag = w->tag, .has_tag = w->has_tag,
                      .sending = w->sending, .since = w->since, .report_after = w->report_after,
                      .earlier = w->call_waited, .began = (double)wall.tv_sec + 1e-9 * (double)wall.tv_nsec - waited};
    if (w->call) s->signature = *pc_monitor_record(w->monitor, w->call);
    else snprintf(s->name, sizeof s->name, "%s", w->name);
    return s;
}

int pc_wait_announce(pc_waiter *w, int peer) {
    double waited = pc_now() - w->since;
    pc_sleeper *s = w->sleeper;
    if (s ? s->peer != peer : (w->call || w->name) && (s = new_sleeper(w, waited))) {
        pthread_mutex_lock(&pc_lock);
        s->peer = peer;
        if (!w->sleeper) {
            s->next = w->monitor->sleepers;
            w->monitor->sleepers = w->sleeper = s;
        }
        pthread_mutex_unlock(&pc_lock);
    }
    if (!s || waited <= w->report_after || w->reported) return 0;
    w->reported = true;
    int outcome = w->report(w->context, w->call, peer);
    s->silent = !outcome;
    return outcome < 0;
}

void pc_wait_withdraw(pc_waiter *w) {
    if (!w->sleeper) return;
    pthread_mutex_lock(&pc_lock);
    pc_sleeper **link = &w->monitor->sleepers;
    while (*link != w->sleeper) link = &(*link)->next;
    *link = w->sleeper->next;
    pthread_mutex_unlock(&pc_lock);
    free(w->sleeper);
    w->sleeper = NULL;
}

int pc_sleep(pc_waiter *w, const int *peers, int peer_count, struct pollfd *fds, int fd_count) {
    double now = pc_now(), waited = now - w->since;
    bool stop = false, polls = fd_count == peer_count;
    bool awake = waited < AWAKE_SECONDS && w->spins && !w->in_background && !polls;
    pc_doorbell *doorbell = w->doorbell;
    w->doorbell = NULL;
    /* The matcher checks the peers of messages itself. */
    if (w->call && waited > FIRST_PROBE_SECONDS) check_peers(w, peers, peer_count, now);
    if (w->call_waited + waited > w->timeout && !pc_monitor_failed(w->monitor))
        pc_monitor_time_out(w->monitor, w->call, peers[0], w->sending ? "had not received what was sent" : "");
    double idle_every = !w->idles_often ? IDLE_SECONDS : awake && !w->never_sleeps ? OFTEN_SECONDS : 0;
    if (w->idle && now >= w->next_idle + idle_every) {
        w->next_idle = now;
        stop = w->idle();
    }
    if (!stop && waited > YIELD_SECONDS) stop = pc_wait_announce(w, w->any_peer ? -1 : peers[0]);
    if (stop || (pc_monitor_failed(w->monitor) && (waited > FINISHING_SECONDS || waits_in_vain(w, peers, peer_count)))) {
        pc_wait_end(w);
        return -1;
    }
    double nap = fmin(waited / 16, 2e-3); /* by which we oversleep, if nothing wakes us */
    if (w->never_sleeps || awake) sched_yield();
    else if (polls) poll(fds, (nfds_t)fd_count, w->idles_often ? 2 : 10);
    else if (doorbell) pc_doorbell_sleep(doorbell, &w->rings_seen, nap);
    else pc_nap(nap);
    return 0;
}
