#include "messages/matching.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/platform.h"

void *pc_allocate(pc_matcher *matcher, size_t size) {
    char *memory = malloc(size);
    if (!memory) pc_monitor_fail(matcher->monitor, PC_FAILED, matcher->monitor->rank, 0, "it ran out of memory");
#ifdef MADV_HUGEPAGE /* as NumPy does: page faults would cost more than the copy */
    if (memory && size >= 4 << 20) madvise((void *)pc_round_up((uintptr_t)memory, 4096), size - 4096, MADV_HUGEPAGE);
#endif
    return memory;
}

char *pc_body_of(pc_matcher *matcher, pc_transfer *t) {
    if (!t->buffer && !t->data) t->buffer = pc_allocate(matcher, t->size);
    return t->buffer ? t->buffer : t->data;
}

void pc_activate(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    matcher->polled = false;
    if (channel->active || peer == matcher->monitor->rank) return;
    channel->active = true;
    channel->quiet_since = 0;
    matcher->active[matcher->active_count++] = peer;
}

void pc_end_transfer(pc_matcher *matcher, pc_transfer *t, enum pc_transfer_state state) {
    if (t->internal) {
        matcher->unattended -= t->sending;
        free(t->buffer);
        return free(t);
    }
    if (t->owner) {
        matcher->unattended--;
        pc_queue_push(&matcher->ended, t);
        atomic_store_explicit(&matcher->has_ended, true, memory_order_relaxed);
    }
    atomic_store_explicit(&t->state, state, memory_order_release);
}

void pc_end_all(pc_matcher *matcher, pc_queue *queue, enum pc_transfer_state state) {
    while (queue->first) pc_end_transfer(matcher, pc_queue_pop(queue), state);
}

static bool wants(const pc_transfer *receive, uint64_t tag) { return receive->any_tag || receive->tag == tag; }

static void describe(pc_matcher *matcher, pc_transfer *receive, int source, uint64_t tag, size_t size,
                     const char *description) {
    if (receive->data && !matcher->fits(description, receive->description)) receive->data = NULL;
    memcpy(receive->description, description, PC_DESCRIPTION_BYTES);
    if (receive->peer == PC_ANY_SOURCE) matcher->turn = (source + 1) % matcher->monitor->size;
    receive->peer = source;
    receive->tag = tag;
    receive->size = size;
}

static bool take_unexpected(pc_matcher *matcher, pc_transfer *receive, int source) {
    pc_channel_state *channel = &matcher->peers[source];
    pc_transfer *previous = NULL, *message = channel->unexpected.first;
    for (; message && !wants(receive, message->tag); message = message->next) previous = message;
    if (!message) return false;
    describe(matcher, receive, source, message->tag, message->size, message->description);
    if (receive->peeks) return pc_end_transfer(matcher, receive, PC_DELIVERED), true;
    pc_queue_cut(&channel->unexpected, previous);
    receive->buffer = message->buffer;
    receive->moved = message->moved;
    receive->id = message->id;
    if (message->waits) {
        matcher->monitor->members[source].p2p_offered--;
        pc_queue_push(&channel->accepting, receive);
        pc_activate(matcher, source);
    } else if (channel->arriving == message) {
        channel->arriving = receive;
        matcher->unattended--;
        pc_activate(matcher, source);
    } else {
        pc_end_transfer(matcher, receive, PC_DELIVERED);
    }
    free(message);
    return true;
}

void pc_match_receive(pc_matcher *matcher, pc_transfer *receive) {
    int size = matcher->monitor->size;
    receive->id = matcher->next_id++;
    if (receive->peer != PC_ANY_SOURCE) {
        if (take_unexpected(matcher, receive, receive->peer)) return;
        pc_queue_push(&matcher->peers[receive->peer].posted, receive);
        return pc_activate(matcher, receive->peer);
    }
    for (int i = 0; i < size; i++)
        if (take_unexpected(matcher, receive, (matcher->turn + i) % size)) return;
    pc_queue_push(&matcher->any_source, receive);
    matcher->polled = false;
}

static pc_transfer *first_wanting(pc_queue *queue, uint64_t tag, bool peeks) {
    pc_transfer *receive = queue->first;
    while (receive && !(wants(receive, tag) && receive->peeks == peeks)) receive = receive->next;
    return receive;
}

static pc_transfer *queue_unexpected(pc_matcher *matcher, int source, const pc_envelope *envelope, bool first) {
    pc_queue *queue = &matcher->peers[source].unexpected;
    pc_transfer *message = pc_allocate(matcher, sizeof *message);
    if (!message) return NULL;
    *message = (pc_transfer){.internal = true, .waits = envelope->kind == PC_OFFER, .next = queue->first};
    if (first && queue->first) queue->first = message;
    else pc_queue_push(queue, message);
    for (pc_transfer *probe; (probe = first_wanting(&matcher->any_source, envelope->tag, true));) {
        pc_queue_remove(&matcher->any_source, probe);
        describe(matcher, probe, source, envelope->tag, envelope->size, envelope->description);
        pc_end_transfer(matcher, probe, PC_DELIVERED);
    }
    return message;
}

pc_transfer *pc_match_message(pc_matcher *matcher, int source, const pc_envelope *envelope, bool first) {
    pc_queue *posted = &matcher->peers[source].posted;
    pc_transfer *t = first_wanting(posted, envelope->tag, false);
    pc_transfer *from_any = first_wanting(&matcher->any_source, envelope->tag, false);
    if (from_any && (!t || from_any->id < t->id)) pc_queue_remove(&matcher->any_source, t = from_any);
    else if (t) pc_queue_remove(posted, t);
    else if (!(t = queue_unexpected(matcher, source, envelope, first))) return NULL;
    describe(matcher, t, source, envelope->tag, envelope->size, envelope->description);
    t->id = envelope->id;
    return t;
}
