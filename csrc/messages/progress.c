#include "messages/progress.h"

#include <math.h>
#include <sched.h>

#include "base/platform.h"
#include "base/spawn.h"
#include "engine/executor.h"
#include "messages/matching.h"
#include "messages/protocol.h"

#define QUIET_SECONDS 0.02
#define FINISHING_SECONDS 0.1 /* after a fault, in which a message that was sent before it can still arrive */
#define YIELD_SECONDS 2e-4
#define NAP_SECONDS 1e-3
#define PARK_SECONDS 0.05

static bool advance_peer(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    bool progress = pc_read_frames(matcher, peer);
    if (pc_is_writing(channel)) progress |= pc_write_frames(matcher, peer);
    if (progress) channel->quiet_since = 0;
    return progress;
}

bool pc_advance(pc_matcher *matcher) {
    bool progress = false;
    int size = matcher->monitor->size, first = matcher->turn;
    for (int i = 0; i < size && matcher->any_source.first; i++)
        if ((first + i) % size != matcher->monitor->rank) progress |= advance_peer(matcher, (first + i) % size);
    for (int i = 0; i < matcher->active_count;) {
        pc_channel_state *channel = &matcher->peers[matcher->active[i]];
        progress |= advance_peer(matcher, matcher->active[i]);
        channel->active = pc_is_reading(channel) || pc_is_writing(channel);
        if (channel->active) i++;
        else matcher->active[i] = matcher->active[--matcher->active_count];
    }
    return progress;
}

bool pc_has_peer_left(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    double now = pc_now();
    if (!channel->quiet_since) channel->next_check = (channel->quiet_since = now) + QUIET_SECONDS;
    if (now >= channel->next_check) {
        channel->next_check = now + fmin(now - channel->quiet_since, 0.5);
        pc_monitor_probe(matcher->monitor, peer);
    }
    return pc_monitor_has_left(matcher->monitor, peer);
}

/* Has a peer that has left no more messages for us? It may have sent one since our last poll. */
static bool is_exhausted(pc_matcher *matcher, int peer) {
    while (pc_read_frames(matcher, peer)) {}
    return pc_monitor_who_left(matcher->monitor, 0, peer) >= 0;
}

static void report_if_broken(pc_matcher *matcher, pc_channel_state *channel, pc_stream_state *stream) {
    if (!stream->message.error) return;
    if (!stream->broken) stream->broken = pc_now();
    pc_report_broken(matcher->monitor, channel->transport, &stream->message, 0, stream->broken);
}

/* A peer that has left may still hold an offer, and wait in close() for us to accept it. Dropping our sends
 * could cut a frame short, which would bar that. So we first read all that it has sent, to find out. */
static void check_peer(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    if (pc_has_peer_left(matcher, peer)) {
        pc_end_all(matcher, &channel->offered, PC_PEER_LEFT);
        channel->draining = !matcher->monitor->leaving && channel->sends.first;
        bool exhausted = is_exhausted(matcher, peer);
        channel->draining = false;
        if (exhausted) pc_end_all(matcher, &channel->posted, PC_PEER_LEFT);
        if (matcher->monitor->leaving || (exhausted && !matcher->monitor->members[peer].p2p_offered))
            pc_drop_outgoing(matcher, peer, PC_PEER_LEFT);
    }
    if (pc_is_reading(channel)) report_if_broken(matcher, channel, &channel->in);
    if (pc_is_writing(channel)) report_if_broken(matcher, channel, &channel->out);
}

/* It asks one peer after another, so that a rank of a large job opens few control sockets. */
static void check_any_source(pc_matcher *matcher) {
    int size = matcher->monitor->size, rank = matcher->monitor->rank;
    bool all_exhausted = size > 1;
    for (int distance = 1; distance < size; distance++) {
        int peer = (rank + distance) % size;
        pc_channel_state *channel = &matcher->peers[peer];
        if (!all_exhausted && !channel->in.message.error) continue;
        if (pc_has_peer_left(matcher, peer) && is_exhausted(matcher, peer)) continue;
        all_exhausted = false;
        report_if_broken(matcher, channel, &channel->in);
    }
    for (pc_transfer *next, *t = matcher->any_source.first; t && all_exhausted; t = next) {
        next = t->next;
        if (t->outlasts_peers) continue;
        pc_queue_remove(&matcher->any_source, t);
        pc_end_transfer(matcher, t, PC_PEER_LEFT);
    }
}

void pc_check_peers(pc_matcher *matcher) {
    if (pc_monitor_failed(matcher->monitor)) {
        if (!matcher->failed_since) matcher->failed_since = pc_now();
        if (pc_now() - matcher->failed_since > FINISHING_SECONDS) pc_abort_transfers(matcher);
        return;
    }
    for (int i = 0; i < matcher->active_count; i++) check_peer(matcher, matcher->active[i]);
    if (matcher->any_source.first) check_any_source(matcher);
}

void pc_abort_transfers(pc_matcher *matcher) {
    for (int peer = 0; peer < matcher->monitor->size; peer++) {
        pc_drop_outgoing(matcher, peer, PC_ABORTED);
        pc_drop_incoming(matcher, peer);
    }
    pc_end_all(matcher, &matcher->any_source, PC_ABORTED);
}

static void nap(pc_matcher *matcher, double seconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    long nanoseconds = deadline.tv_nsec + (long)(seconds * 1e9);
    deadline = (struct timespec){deadline.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_cond_timedwait(&matcher->wake, &matcher->lock, &deadline);
}

/* Waking a thread costs more than a short message. So the thread naps for a while before it parks, and a
 * program that waits for its requests as soon as it has made them never has to wake it. */
static void *run_progress_thread(void *argument) {
    pc_matcher *matcher = argument;
    double moved = 0;
    uint64_t known_id = 0;
    pc_matcher_lock(matcher);
    for (double posted = pc_now(); !matcher->closing;) {
        double now = pc_now();
        if (known_id != matcher->next_id || matcher->unattended) known_id = matcher->next_id, posted = now;
        if (now - posted > PARK_SECONDS) {
            matcher->parked = true;
            pthread_cond_wait(&matcher->wake, &matcher->lock);
            matcher->parked = false;
        } else if (!matcher->unattended || matcher->spinners || matcher->polled) {
            nap(matcher, NAP_SECONDS);
        } else if (now - (moved = pc_advance(matcher) ? now : moved) < YIELD_SECONDS) {
            pc_matcher_unlock(matcher);
            do sched_yield();
            while (matcher->contenders);
            pc_matcher_lock(matcher);
        } else {
            pc_check_peers(matcher);
            nap(matcher, fmin((now - moved) / 8, 2 * NAP_SECONDS));
        }
    }
    pc_matcher_unlock(matcher);
    return NULL;
}

void pc_call_progress_thread(pc_matcher *matcher, bool at_once) {
    if (!matcher->unattended) return;
    if (matcher->started) {
        if (at_once || matcher->parked) pthread_cond_signal(&matcher->wake);
        return;
    }
    matcher->started = !pc_spawn(&matcher->progress_thread, run_progress_thread, matcher);
    if (!matcher->started)
        pc_monitor_fail(matcher->monitor, PC_FAILED, matcher->monitor->rank, 0, "it could not start a thread");
}
