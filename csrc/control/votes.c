#include "control/votes.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/platform.h"
#include "control/peers.h"

/* The payload is the vote's size, and then its data, padded to a multiple of 8 bytes. */
void pc_votes_send(pc_endpoint *endpoint, int job_rank, uint64_t monitor, const void *data, size_t size) {
    size_t padded = sizeof(uint64_t) + pc_round_up(size, 8);
    uint64_t *payload = calloc(1, padded);
    if (!payload) {
        endpoint->peers[job_rank].error = ENOMEM;
        return;
    }
    *payload = size;
    memcpy(payload + 1, data, size);
    pc_peer_send(endpoint, job_rank, PC_VOTE, monitor, payload, padded);
    free(payload);
}

bool pc_votes_push(pc_votes *votes, int rank, const pc_frame *frame, const void *payload) {
    const uint64_t *size = payload;
    if (frame->size < sizeof *size || *size > frame->size - sizeof *size) return true; /* malformed: ignored */
    pc_vote *vote = malloc(sizeof *vote + *size);
    if (!vote) return false;
    *vote = (pc_vote){.rank = rank, .size = *size};
    memcpy(vote->data, size + 1, *size);
    *(votes->first ? &votes->last->next : &votes->first) = vote;
    votes->last = vote;
    return true;
}

pc_vote *pc_votes_pop(pc_votes *votes) {
    pc_vote *vote = votes->first;
    if (vote) votes->first = vote->next;
    return vote;
}
