/* Votes are the messages of the agreement after a failure: see membership.h. This file puts them into
 * frames, and queues those that arrive. The caller holds pc_lock. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "control/handlers.h"

typedef struct pc_vote {
    struct pc_vote *next;
    int rank; /* the sender's, in the communicator */
    size_t size;
    char data[];
} pc_vote;

typedef struct {
    pc_vote *first, *last;
} pc_votes;

void pc_votes_send(pc_endpoint *endpoint, int job_rank, uint64_t monitor, const void *data, size_t size);

/* Queues the vote in a frame from `rank`. Returns false if memory runs out. */
bool pc_votes_push(pc_votes *votes, int rank, const pc_frame *frame, const void *payload);

/* The oldest vote, for the caller to free; or NULL. */
pc_vote *pc_votes_pop(pc_votes *votes);
