/* A frame is an envelope, and perhaps a chunk of a message's body.
 *
 *     EAGER    a message, with its first chunk
 *     OFFER    a message whose body waits at the sender (MPI's request to send)
 *     ACCEPT   a receive has matched that offer (clear to send)
 *     CHUNK    the next chunk of the body under way, or else the first of the oldest that was accepted
 *
 * Bodies follow one another, and only an ACCEPT comes between two chunks, so that a long message does not hold
 * up one in the other direction. An offer costs a round trip. In return its body goes straight into the receive's
 * buffer, however late that is posted, and messages behind it can be received first. */
#include "messages/protocol.h"

#include <stdlib.h>

#include "base/copying.h"
#include "base/platform.h"
#include "messages/matching.h"

#define MOST_EAGER_BYTES ((size_t)64 << 10) /* of a send that may wait */
#define CHUNK_BYTES ((size_t)256 << 10)
#define NONTEMPORAL_BYTES ((size_t)8 << 20)
#define MPI_CHUNK_BYTES ((size_t)16 << 20) /* MPI takes a round trip of its own for each */

/* Is the transport a stream of bytes? MPI's is not: it keeps messages apart, and uses their memory between moves. */
static bool is_stream(const pc_channel_state *channel) { return !channel->transport->abandon; }

static size_t next_chunk(const pc_channel_state *channel, const pc_transfer *t) {
    return pc_min(t->size - t->moved, is_stream(channel) ? CHUNK_BYTES : MPI_CHUNK_BYTES);
}

static void start_message(pc_matcher *matcher, int peer, pc_stream_state *stream, void *data, size_t size) {
    bool sending = stream == &matcher->peers[peer].out;
    stream->spans[1] = (struct iovec){data, size};
    pc_message_start(&stream->message, peer, PC_P2P_CHANNEL, sending, matcher->monitor->id, stream->spans, 2);
}

/* Returns true once the stream's message is through. */
static bool move(pc_channel_state *channel, pc_stream_state *stream, bool *progress) {
    pc_message *m = &stream->message;
    size_t before = m->moved;
    if (!m->error) channel->transport->move(channel->transport, m);
    *progress |= m->moved != before;
    return m->moved == m->total;
}

static void fill_envelope(pc_envelope *envelope, const pc_transfer *send) {
    envelope->kind = send->announced ? PC_CHUNK : send->waits ? PC_OFFER : PC_EAGER;
    envelope->tag = send->tag;
    envelope->size = send->size;
    envelope->id = send->id;
    memcpy(envelope->description, send->description, PC_DESCRIPTION_BYTES);
}

static void start_frame(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    pc_stream_state *out = &channel->out;
    pc_transfer *t = pc_queue_pop(&channel->accepting);
    if (t) {
        pc_queue_push(&channel->accepted, t);
        out->envelope = (pc_envelope){.kind = PC_ACCEPT, .id = t->id};
    } else {
        fill_envelope(&out->envelope, t = channel->sends.first);
    }
    out->chunk = out->envelope.kind == PC_EAGER || out->envelope.kind == PC_CHUNK ? next_chunk(channel, t) : 0;
    out->position = PC_IN_ENVELOPE;
    start_message(matcher, peer, out, &out->envelope, sizeof out->envelope);
    if (!out->chunk || !is_stream(channel)) return;
    /* The chunk is a message of its own to the reader, but leaves in the same write. */
    out->chunk_header = (pc_message_header){matcher->monitor->id, out->chunk};
    out->spans[2] = (struct iovec){&out->chunk_header, sizeof out->chunk_header};
    out->spans[3] = (struct iovec){t->data + t->moved, out->chunk};
    out->message.span_count = 4;
    out->message.total += sizeof out->chunk_header + out->chunk;
    out->position = PC_IN_CHUNK;
}

bool pc_write_frames(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    pc_stream_state *out = &channel->out;
    bool progress = false;
    while (pc_is_writing(channel)) {
        if (out->position == PC_BETWEEN_FRAMES) start_frame(matcher, peer);
        if (!move(channel, out, &progress)) break;
        pc_transfer *send = channel->sends.first;
        if (out->position == PC_IN_ENVELOPE && out->chunk) {
            start_message(matcher, peer, out, send->data + send->moved, out->chunk);
            out->position = PC_IN_CHUNK;
            continue;
        }
        out->position = PC_BETWEEN_FRAMES;
        if (out->envelope.kind == PC_ACCEPT) continue;
        send->announced = true;
        if (out->envelope.kind == PC_OFFER) pc_queue_push(&channel->offered, pc_queue_pop(&channel->sends));
        else if ((send->moved += out->chunk) < send->size) break;
        else pc_end_transfer(matcher, pc_queue_pop(&channel->sends), PC_DELIVERED);
    }
    return progress;
}

static void finish_arrival(pc_matcher *matcher, int source, pc_transfer *t) {
    matcher->monitor->members[source].p2p_received++;
    matcher->peers[source].arriving = NULL;
    if (t->internal) matcher->unattended--;
    else pc_end_transfer(matcher, t, PC_DELIVERED);
}

/* Returns false if the envelope makes no sense, or memory has run out. */
static bool open_envelope(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    const pc_envelope *envelope = &channel->in.envelope;
    pc_transfer *t;
    channel->in.position = PC_BETWEEN_FRAMES;
    if (envelope->kind == PC_ACCEPT) {
        for (t = channel->offered.first; t && t->id != envelope->id;) t = t->next;
        if (!t) return true; /* it was dropped when the peer left */
        pc_queue_remove(&channel->offered, t);
        pc_queue_push(&channel->sends, t);
        return true;
    }
    if (envelope->kind == PC_CHUNK) t = channel->arriving ? channel->arriving : pc_queue_pop(&channel->accepted);
    else t = pc_match_message(matcher, peer, envelope, false);
    if (!t) return false;
    pc_activate(matcher, peer);
    if (envelope->kind == PC_OFFER) {
        if (t->internal) matcher->monitor->members[peer].p2p_offered++;
        else pc_queue_push(&channel->accepting, t);
        return true;
    }
    matcher->unattended += t->internal && !channel->arriving;
    channel->arriving = t;
    if (t->size) channel->in.position = PC_BEFORE_CHUNK;
    else finish_arrival(matcher, peer, t);
    return true;
}

bool pc_read_frames(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    pc_stream_state *in = &channel->in;
    bool progress = false;
    while (pc_is_reading(channel) || matcher->any_source.first) {
        pc_transfer *t = channel->arriving;
        if (in->position == PC_BETWEEN_FRAMES) {
            /* MPI could not take back a receive that it had been given. */
            if (!is_stream(channel) && !channel->transport->arrived(channel->transport, peer)) break;
            start_message(matcher, peer, in, &in->envelope, sizeof in->envelope);
            in->position = PC_IN_ENVELOPE;
        } else if (in->position == PC_BEFORE_CHUNK) {
            /* This leaves time for the receive that follows a probe to take the body straight. */
            if (progress && t->internal && t->size > MOST_EAGER_BYTES) break;
            char *body = pc_body_of(matcher, t);
            if (!body) break;
            start_message(matcher, peer, in, body + t->moved, in->chunk = next_chunk(channel, t));
            in->message.nontemporal = t->size >= NONTEMPORAL_BYTES;
            in->position = PC_IN_CHUNK;
        }
        bool through = move(channel, in, &progress), in_envelope = in->position == PC_IN_ENVELOPE;
        if (pc_message_is_mismatched(&in->message) || (through && in_envelope && !open_envelope(matcher, peer))) {
            pc_monitor_fail(matcher->monitor, PC_FAILED, peer, 0, "a message from it was garbled");
            pc_drop_incoming(matcher, peer);
            break;
        }
        if (!through) break;
        if (in_envelope) continue;
        in->position = PC_BETWEEN_FRAMES;
        if ((t->moved += in->chunk) < t->size) break;
        finish_arrival(matcher, peer, t);
    }
    return progress;
}

bool pc_deliver_locally(pc_matcher *matcher, const pc_transfer *message, bool first) {
    pc_envelope envelope;
    fill_envelope(&envelope, message);
    envelope.kind = PC_EAGER;
    pc_transfer *t = pc_match_message(matcher, message->peer, &envelope, first);
    char *body = t && t->size ? pc_body_of(matcher, t) : NULL;
    bool copied = body || (t && !t->size);
    if (body) memmove(body, message->data, t->size);
    if (t && !t->internal) pc_end_transfer(matcher, t, copied ? PC_DELIVERED : PC_ABORTED);
    return copied;
}

void pc_start_send(pc_matcher *matcher, pc_transfer *send) {
    if (send->peer == matcher->monitor->rank)
        return pc_end_transfer(matcher, send, pc_deliver_locally(matcher, send, false) ? PC_DELIVERED : PC_ABORTED);
    pc_channel_state *channel = &matcher->peers[send->peer];
    if (channel->dropped) return pc_end_transfer(matcher, send, PC_PEER_LEFT);
    matcher->monitor->members[send->peer].p2p_sent++;
    send->id = matcher->next_id++;
    send->waits &= send->size > MOST_EAGER_BYTES;
    channel->unflushed = true;
    int peer = send->peer; /* `send` may be freed */
    pc_queue_push(&channel->sends, send);
    pc_write_frames(matcher, peer);
    if (channel->sends.first || channel->offered.first) pc_activate(matcher, peer);
}

bool pc_can_detach_later(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    return peer == matcher->monitor->rank || (is_stream(channel) && !channel->sends.first);
}

pc_transfer *pc_copy_send(pc_matcher *matcher, const pc_transfer *send) {
    size_t left = send->size - send->moved;
    char *body = pc_allocate(matcher, left + 1);
    pc_transfer *copy = body ? pc_allocate(matcher, sizeof *copy) : NULL;
    if (!copy) return free(body), NULL;
    memcpy(copy, send, sizeof *copy);
    if (left) pc_copy(body, send->data + send->moved, left);
    copy->internal = true;
    copy->data = copy->buffer = body;
    copy->size = left;
    copy->moved = 0;
    matcher->unattended++;
    return copy;
}

void pc_detach_send(pc_matcher *matcher, pc_transfer *send) {
    pc_channel_state *channel = &matcher->peers[send->peer];
    pc_transfer *copy = pc_copy_send(matcher, send);
    if (!copy) return pc_drop_outgoing(matcher, send->peer, PC_ABORTED);
    struct iovec *rest = &channel->out.spans[3];
    if (channel->out.position == PC_IN_CHUNK)
        rest->iov_base = copy->data + ((char *)rest->iov_base - (send->data + send->moved));
    channel->sends.first = copy;
    if (channel->sends.last == send) channel->sends.last = copy;
    pc_end_transfer(matcher, send, PC_DELIVERED);
}

/* Returns true if MPI may go on using the memory of the stream's chunk. */
static bool abandon(pc_channel_state *channel, pc_stream_state *stream) {
    bool in_use = stream->message.state;
    if (in_use) channel->transport->abandon(channel->transport, &stream->message);
    stream->position = PC_BETWEEN_FRAMES;
    return in_use;
}

void pc_drop_outgoing(pc_matcher *matcher, int peer, enum pc_transfer_state state) {
    pc_channel_state *channel = &matcher->peers[peer];
    if (abandon(channel, &channel->out) && channel->sends.first) channel->sends.first->buffer = NULL;
    pc_end_all(matcher, &channel->sends, state);
    pc_end_all(matcher, &channel->offered, state);
    channel->unflushed = false;
    channel->dropped = true;
}

void pc_drop_incoming(pc_matcher *matcher, int peer) {
    pc_channel_state *channel = &matcher->peers[peer];
    pc_transfer *arriving = channel->arriving;
    if (abandon(channel, &channel->in) && arriving) arriving->buffer = NULL;
    channel->arriving = NULL;
    if (arriving && arriving->internal) matcher->unattended--;
    else if (arriving) pc_end_transfer(matcher, arriving, PC_ABORTED);
    pc_end_all(matcher, &channel->posted, PC_ABORTED);
    pc_end_all(matcher, &channel->accepting, PC_ABORTED);
    pc_end_all(matcher, &channel->accepted, PC_ABORTED);
    pc_end_all(matcher, &channel->unexpected, PC_ABORTED);
}
