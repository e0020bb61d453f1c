#include "control/membership.h"

#include <errno.h>
#include <stdlib.h>

#include "control/internal.h"
#include "base/platform.h"

void pc_peer_cut_off(pc_endpoint *endpoint, int rank, enum pc_fault_kind kind, int error) {
    pc_peer *peer = &endpoint->peers[rank];
    if (peer->cut_off) return;
    peer->cut_off = true;
    pc_monitors_lose(endpoint, rank, kind, error);
    if (peer->route) pc_send_frame(endpoint, rank, PC_CUT, 0, NULL, 0);
}

/* Only a Unix socket proves anything: a firewall can reset or refuse a TCP connection, but nothing
 * stands between two processes of one host. Even then, a process that was itself stopped may have
 * been cut off without a word, since a peer could not connect to it or had filled its buffer. */
static bool proves_death(const pc_endpoint *endpoint, const pc_peer *peer, int error) {
    if (peer->address[PC_CONTROL_ROUTE].storage.ss_family != AF_UNIX) return false;
    if (error != ECONNRESET && error != ECONNREFUSED && error != EPIPE && error != ENOENT) return false;
    double now = pc_now(), resumed = pc_endpoint_is_overdue(endpoint, now) ? now : endpoint->resumed;
    return !resumed || (peer->connected && now > resumed + endpoint->beat);
}

/* From now on only a connection makes us a witness, so we open one to every rank on this host. */
void pc_endpoint_resume(pc_endpoint *endpoint, double now) {
    endpoint->resumed = now;
    for (int rank = 0; rank < endpoint->size; rank++)
        if (endpoint->peers[rank].address[PC_CONTROL_ROUTE].storage.ss_family == AF_UNIX)
            pc_send_frame(endpoint, rank, PC_PING, 0, NULL, 0);
}

void pc_peer_disconnect(pc_endpoint *endpoint, int rank, int error) {
    pc_peer *peer = &endpoint->peers[rank];
    peer->gone = true;
    if (peer->ended) return;
    if ((peer->ended = proves_death(endpoint, peer, error))) {
        if (peer->connected) pc_monitors_lose(endpoint, rank, PC_DIED, 0);
    } else if (error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH) {
        pc_peer_cut_off(endpoint, rank, PC_SILENT, 0);
    } else if (peer->connected) {
        pc_peer_cut_off(endpoint, rank, PC_DISCONNECTED, error);
    } else if (error == EMFILE || error == ENFILE) {
        pc_monitors_lose(endpoint, rank, PC_NO_DESCRIPTORS, 0);
    }
}

enum pc_health pc_member_health(pc_monitor *c, int rank) {
    pthread_mutex_lock(&pc_lock);
    const pc_member *m = &c->members[rank];
    const pc_peer *peer = &c->endpoint->peers[m->job_rank];
    enum pc_health health = peer->connected ? PC_REACHABLE : PC_UNREACHED;
    if (peer->cut_off || peer->gone) health = PC_CUT_OFF;
    if ((peer->ended || m->left || m->closed) && !peer->has_cut_us_off) health = PC_GONE;
    pthread_mutex_unlock(&pc_lock);
    return health;
}

void pc_member_cut_off(pc_monitor *c, int rank) {
    pthread_mutex_lock(&pc_lock);
    pc_peer_cut_off(c->endpoint, c->members[rank].job_rank, PC_DISCONNECTED, 0);
    pthread_mutex_unlock(&pc_lock);
}

void pc_vote_send(pc_monitor *c, int rank, const void *data, size_t size) {
    size_t padded = sizeof(uint64_t) + pc_round_up(size, 8); /* frames stay aligned */
    uint64_t *payload = calloc(1, padded);
    int job_rank = c->members[rank].job_rank;
    pthread_mutex_lock(&pc_lock);
    if (payload) {
        *payload = size;
        memcpy(payload + 1, data, size);
        pc_send_frame(c->endpoint, job_rank, PC_VOTE, c->id, payload, padded);
    } else {
        c->endpoint->peers[job_rank].error = ENOMEM;
    }
    pthread_mutex_unlock(&pc_lock);
    free(payload);
}

void pc_vote_keep(pc_monitor *c, int rank, const pc_frame *frame, const void *payload) {
    const uint64_t *size = payload;
    if (frame->size < sizeof *size || *size > frame->size - sizeof *size) return;
    pc_vote *vote = malloc(sizeof *vote + *size);
    if (!vote) {
        c->endpoint->peers[c->members[rank].job_rank].error = ENOMEM;
        return;
    }
    *vote = (pc_vote){NULL, rank, *size};
    memcpy(vote->data, size + 1, *size);
    *(c->votes ? &c->last_vote->next : &c->votes) = vote;
    c->last_vote = vote;
}

pc_vote *pc_vote_receive(pc_monitor *c) {
    pthread_mutex_lock(&pc_lock);
    pc_vote *vote = c->votes;
    if (vote) c->votes = vote->next;
    pthread_mutex_unlock(&pc_lock);
    return vote;
}
