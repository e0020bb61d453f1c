/* Moves messages to and from one peer, as frames. Call these with the lock. */
#pragma once
#include "messages/queues.h"

void pc_start_send(pc_matcher *matcher, pc_transfer *send);

/* Copies a message to its receive, or to the unexpected queue, as if it had come from its `peer`: one that
 * this rank sends itself, or with `first` one that is put back. Returns false if memory has run out. */
bool pc_deliver_locally(pc_matcher *matcher, const pc_transfer *message, bool first);

/* Each moves what it can without blocking, up to one chunk, and returns whether anything moved. */
bool pc_write_frames(pc_matcher *matcher, int peer);
bool pc_read_frames(pc_matcher *matcher, int peer);

static inline bool pc_is_writing(const pc_channel_state *channel) {
    return !channel->dropped &&
           (channel->sends.first || channel->accepting.first || channel->out.position != PC_BETWEEN_FRAMES);
}

/* Does anything wait for a frame from this peer in particular? Otherwise its messages stay in the transport,
 * which holds the sender back, and lets them go straight into the buffers of later receives. */
static inline bool pc_is_reading(const pc_channel_state *channel) {
    return channel->posted.first || channel->offered.first || channel->accepted.first || channel->arriving ||
           channel->draining;
}

/* Returns an internal copy of what is left of a send, or NULL if memory has run out. */
pc_transfer *pc_copy_send(pc_matcher *matcher, const pc_transfer *send);

/* Replaces a send that is in flight by a copy, and ends it. The second must have said yes when it started. */
void pc_detach_send(pc_matcher *matcher, pc_transfer *send);
bool pc_can_detach_later(pc_matcher *matcher, int peer);

/* These give up on one direction. Nothing more may be moved in it. */
void pc_drop_outgoing(pc_matcher *matcher, int peer, enum pc_transfer_state state);
void pc_drop_incoming(pc_matcher *matcher, int peer);
