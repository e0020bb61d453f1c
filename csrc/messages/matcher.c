#include "messages/matcher.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>

#include "messages/matching.h"
#include "messages/progress.h"
#include "messages/protocol.h"

enum { MOST_POLLED = 256, BULK_BYTES = 128 << 10 };

pc_matcher *pc_matcher_open(pc_monitor *monitor, pc_transport *const *transports,
                            bool (*fits)(const void *message, const void *receive)) {
    size_t size = (size_t)monitor->size;
    pc_matcher *matcher = calloc(1, sizeof *matcher + size * (sizeof(pc_channel_state) + sizeof(int)));
    if (!matcher) return NULL;
    matcher->monitor = monitor;
    matcher->fits = fits;
    matcher->active = (int *)(matcher->peers + size);
    for (size_t peer = 0; peer < size; peer++) matcher->peers[peer].transport = transports[peer];
    pthread_mutex_init(&matcher->lock, NULL);
    pthread_cond_init(&matcher->wake, NULL);
    return matcher;
}

void pc_matcher_abort(pc_matcher *matcher) {
    pc_matcher_lock(matcher);
    pc_abort_transfers(matcher);
    pc_matcher_unlock(matcher);
}

void pc_matcher_close(pc_matcher *matcher) {
    pc_matcher_lock(matcher);
    matcher->closing = true;
    pthread_cond_signal(&matcher->wake);
    pc_matcher_unlock(matcher);
    if (matcher->started) pthread_join(matcher->progress_thread, NULL);
    pc_abort_transfers(matcher);
    pthread_cond_destroy(&matcher->wake);
    pthread_mutex_destroy(&matcher->lock);
    free(matcher);
}

static bool is_over(const pc_transfer *t) { return atomic_load_explicit(&t->state, memory_order_acquire); }

bool pc_matcher_post(pc_matcher *matcher, pc_transfer *t, void *owner) {
    pc_matcher_lock(matcher);
    if (t->sending) pc_start_send(matcher, t);
    else pc_match_receive(matcher, t);
    bool kept = owner && !is_over(t);
    if (kept) {
        t->owner = owner;
        matcher->unattended++;
        pc_call_progress_thread(matcher, false);
    }
    pc_matcher_unlock(matcher);
    return kept;
}

void *pc_matcher_collect(pc_matcher *matcher) {
    if (!atomic_load_explicit(&matcher->has_ended, memory_order_relaxed)) return NULL;
    pc_matcher_lock(matcher);
    pc_transfer *t = pc_queue_pop(&matcher->ended);
    atomic_store_explicit(&matcher->has_ended, matcher->ended.first, memory_order_relaxed);
    pc_matcher_unlock(matcher);
    return t ? t->owner : NULL;
}

/* Lets other threads have the lock between two polls. */
static void relock(pc_matcher *matcher) {
    while (matcher->contenders) sched_yield();
    pc_matcher_lock(matcher);
}

/* A receiver on this host that is reading saves us the copy, and one that is not costs us a part of it: we
 * wait for it for about half the time that the copy would take. */
static void feed(pc_matcher *matcher, const pc_waiter *w, pc_transfer *t) {
    matcher->spinners++;
    for (double stalled = 0; !is_over(t);) {
        if (pc_advance(matcher)) stalled = 0;
        else if (!stalled) stalled = pc_now();
        else if (pc_now() - stalled > 1e-5 + fmin((double)(t->size - t->moved) / 16e9, 5e-4)) break;
        pc_matcher_unlock(matcher);
        if (stalled && !w->spins) sched_yield();
        relock(matcher);
    }
    matcher->spinners--;
}

void pc_matcher_send(pc_matcher *matcher, const pc_waiter *w, pc_transfer *t) {
    pc_matcher_lock(matcher);
    if (pc_can_detach_later(matcher, t->peer)) {
        pc_start_send(matcher, t);
        if (!is_over(t) && !(w->between_hosts && matcher->peers[t->peer].transport->descriptor)) feed(matcher, w, t);
        if (!is_over(t)) pc_detach_send(matcher, t);
    } else {
        pc_transfer *copy = pc_copy_send(matcher, t);
        if (copy) pc_start_send(matcher, copy);
        t->state = copy ? PC_DELIVERED : PC_ABORTED;
    }
    pc_call_progress_thread(matcher, matcher->peers[t->peer].sends.first);
    pc_matcher_unlock(matcher);
}

bool pc_matcher_cancel(pc_matcher *matcher, pc_transfer *t) {
    pc_matcher_lock(matcher);
    bool posted = pc_queue_remove(t->peer == PC_ANY_SOURCE ? &matcher->any_source : &matcher->peers[t->peer].posted, t);
    if (posted) pc_end_transfer(matcher, t, PC_CANCELLED);
    pc_matcher_unlock(matcher);
    return posted;
}

void pc_matcher_put_back(pc_matcher *matcher, pc_transfer *t) {
    pc_matcher_lock(matcher);
    pc_deliver_locally(matcher, t, true);
    pc_matcher_unlock(matcher);
}

/* Lists the sockets that the transfers in flight wait on. Returns 0 unless all of them wait on one. */
static int list_sockets(pc_matcher *matcher, struct pollfd *fds, int *peers) {
    int count = 0, any = matcher->any_source.first != NULL;
    for (int i = 0; i < (any ? matcher->monitor->size : matcher->active_count); i++) {
        int peer = any ? i : matcher->active[i];
        pc_channel_state *channel = &matcher->peers[peer];
        for (int sending = 0; sending < 2 && peer != matcher->monitor->rank; sending++) {
            bool awaited = sending ? pc_is_writing(channel) : any || pc_is_reading(channel);
            if (!awaited || (sending ? &channel->out : &channel->in)->message.error) continue;
            pc_message message = {.peer = peer, .channel = PC_P2P_CHANNEL, .sending = sending};
            int fd = channel->transport->descriptor ? channel->transport->descriptor(channel->transport, &message) : -1;
            if (fd < 0 || count == MOST_POLLED - 1) return 0;
            peers[count] = peer;
            fds[count++] = (struct pollfd){fd, sending ? POLLOUT : POLLIN, 0};
        }
    }
    return count;
}

/* It is entered and left without the lock. Only one thread sleeps on the sockets, since another could take
 * the message that would wake it. */
static int sleep_on(pc_matcher *matcher, pc_waiter *w, pc_transfer *t, double seconds, bool ends_at_close) {
    struct pollfd fds[MOST_POLLED];
    int peers[MOST_POLLED];
    pc_matcher_lock(matcher);
    pc_check_peers(matcher);
    int count = matcher->waiters == 1 && seconds > 0.01 ? list_sockets(matcher, fds, peers) : 0;
    peers[0] = t->peer == PC_ANY_SOURCE ? (matcher->monitor->rank + 1) % matcher->monitor->size : t->peer;
    bool stop = ends_at_close && matcher->monitor->leaving;
    matcher->polled = count;
    matcher->spinners--;
    pc_matcher_unlock(matcher);
    if (!stop && !is_over(t)) stop = pc_sleep(w, peers, count ? count : 1, fds, count);
    pc_matcher_lock(matcher);
    matcher->polled = false;
    matcher->spinners++;
    pc_matcher_unlock(matcher);
    return -stop;
}

/* Spins or yields once, or returns false if it is time to sleep.
 *
 * A probe does neither: its caller is often a server thread beside one that computes, and the scheduler gives a
 * core back at once to a thread that slept, but not to one that yielded. */
static bool spin(pc_waiter *w, bool peeks, bool bulk) {
    if (peeks) return pc_start_sleeping(w), false;
    return w->in_background || bulk ? pc_spin_briefly(w) : pc_spin(w);
}

int pc_matcher_wait(pc_matcher *matcher, pc_waiter *w, pc_transfer *t, bool or_any_kept, double seconds) {
    double deadline = isinf(seconds) || !seconds ? seconds : pc_now() + seconds;
    int status = 0;
    pc_matcher_lock(matcher);
    matcher->waiters++;
    matcher->spinners++;
    for (unsigned moves = 0; !status;) {
        bool progress = !is_over(t) && pc_advance(matcher);
        if (is_over(t) || (or_any_kept && matcher->ended.first)) break;
        double left = isinf(deadline) || !deadline ? deadline : deadline - pc_now();
        if (left <= 0 && !(progress && t->peeks)) break;
        bool bulk = w->between_hosts && t->size >= BULK_BYTES && t->peer != PC_ANY_SOURCE &&
                    matcher->peers[t->peer].transport->descriptor;
        pc_matcher_unlock(matcher);
        if (progress) pc_wait_end(w);
        if (w->release_gil && (progress ? ++moves > 1 : bulk)) pc_release_gil(w);
        if (!progress && !spin(w, t->peeks, bulk)) status = sleep_on(matcher, w, t, left, t->peeks || or_any_kept);
        relock(matcher);
    }
    matcher->waiters--;
    matcher->spinners--;
    pc_call_progress_thread(matcher, false);
    pc_matcher_unlock(matcher);
    pc_wait_end(w);
    return status;
}

int pc_matcher_flush(pc_matcher *matcher) {
    int awaited = -1;
    pc_matcher_lock(matcher);
    while (pc_advance(matcher)) {}
    pc_check_peers(matcher);
    for (int peer = 0; peer < matcher->monitor->size; peer++) {
        pc_channel_state *channel = &matcher->peers[peer];
        if (!channel->unflushed) continue;
        pc_transport *transport = channel->transport;
        channel->unflushed = channel->sends.first || channel->offered.first ||
                             (transport->flushed && !transport->flushed(transport, peer) &&
                              !pc_has_peer_left(matcher, peer));
        if (channel->unflushed) awaited = peer;
    }
    pc_matcher_unlock(matcher);
    return awaited;
}
