#include "control/membership.h"

#include "control/lock.h"
#include "control/peers.h"

enum pc_health pc_member_health(pc_monitor *monitor, int rank) {
    pthread_mutex_lock(&pc_lock);
    const pc_member *member = &monitor->members[rank];
    const pc_peer *peer = &monitor->endpoint->peers[member->job_rank];
    enum pc_health health = peer->connected ? PC_REACHABLE : PC_UNREACHED;
    if (peer->cut_off || peer->gone) health = PC_CUT_OFF;
    if ((peer->ended || member->left || member->closed) && !peer->has_cut_us_off) health = PC_GONE;
    pthread_mutex_unlock(&pc_lock);
    return health;
}

void pc_member_cut_off(pc_monitor *monitor, int rank) {
    pthread_mutex_lock(&pc_lock);
    pc_peer_cut_off(monitor->endpoint, monitor->members[rank].job_rank, PC_DISCONNECTED, 0);
    pthread_mutex_unlock(&pc_lock);
}

void pc_vote_send(pc_monitor *monitor, int rank, const void *data, size_t size) {
    pthread_mutex_lock(&pc_lock);
    pc_votes_send(monitor->endpoint, monitor->members[rank].job_rank, monitor->id, data, size);
    pthread_mutex_unlock(&pc_lock);
}

pc_vote *pc_vote_receive(pc_monitor *monitor) {
    pthread_mutex_lock(&pc_lock);
    pc_vote *vote = pc_votes_pop(&monitor->votes);
    pthread_mutex_unlock(&pc_lock);
    return vote;
}
