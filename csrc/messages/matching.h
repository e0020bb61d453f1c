/* Which receive gets which message: the oldest that fits, in both directions. Call these with the lock. */
#pragma once
#include "messages/queues.h"

/* Matches a receive or a probe with an unexpected message, or else queues it. */
void pc_match_receive(pc_matcher *matcher, pc_transfer *receive);

/* Returns where a new message goes: the receive that it matches, or a new entry of the unexpected queue,
 * at its front if `first`. Returns NULL if memory has run out. */
pc_transfer *pc_match_message(pc_matcher *matcher, int source, const pc_envelope *envelope, bool first);

/* Returns the memory for a message's body, or NULL if it has run out. */
char *pc_body_of(pc_matcher *matcher, pc_transfer *t);

void pc_end_transfer(pc_matcher *matcher, pc_transfer *t, enum pc_transfer_state state);
void pc_end_all(pc_matcher *matcher, pc_queue *queue, enum pc_transfer_state state);

/* Puts a peer on the list of those that are polled. */
void pc_activate(pc_matcher *matcher, int peer);

/* As malloc, but it fails the communicator when it returns NULL. */
void *pc_allocate(pc_matcher *matcher, size_t size);
