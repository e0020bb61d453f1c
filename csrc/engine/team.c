#include "engine/team.h"

#include "shm/broadcast.h"
#include "shm/collectives.h"
#include "shm/gather.h"
#include "shm/windows.h"

static pc_block share_of(const pc_team *team, const pc_block *slice, int rank) {
    size_t owners = (size_t)team->owners, size = pc_round_up((slice->size + owners - 1) / owners, PC_LINE);
    size_t start = pc_min(size * (size_t)rank, slice->size);
    if (!(size = pc_min(size, slice->size - start))) start = 0; /* the end may lie outside a shared window */
    return (pc_block){slice->in + start, slice->out ? slice->out + start : NULL, size, slice->offset + start};
}

pc_block pc_team_share(const pc_team *team, const pc_block *slice) { return share_of(team, slice, team->slots->rank); }

int pc_team_reduce(const pc_team *team, pc_waiter *w, const pc_field *fields, const pc_block *slice, char *own) {
    for (int rank = 0; rank < team->slots->size; rank++) {
        team->shares[rank] = share_of(team, slice, rank);
        team->shares[rank].out = rank == team->slots->rank ? own : NULL;
    }
    pc_task task = {.collective = PC_REDUCE_SCATTER, .blocks = team->shares, .fields = fields};
    return pc_shm_collective(team->slots, w, &task);
}

/* Never by cross-memory attach: a failed reduction frees its output, and a copy to it might still be under way. */
int pc_team_gather(const pc_team *team, pc_waiter *w, int root, const pc_block *slice, const char *own) {
    for (int rank = 0; rank < team->slots->size; rank++) {
        team->shares[rank] = share_of(team, slice, rank);
        team->shares[rank].in = rank == team->slots->rank ? own : NULL;
    }
    bool all = root < 0;
    pc_task task = {.collective = all ? PC_ALLGATHER : PC_GATHER, .root = all ? 0 : root, .blocks = team->shares};
    int status = all && slice->size >= PC_WINDOW_BYTES ? pc_shm_allgather_windows(team->slots, w, &task) : PC_DECLINED;
    return status == PC_DECLINED ? pc_shm_gather(team->slots, w, &task) : status;
}

int pc_team_broadcast(pc_slots *slots, pc_waiter *w, int root, const char **value, char *result, size_t size) {
    pc_block block = slots->rank == root ? (pc_block){*value, NULL, size, 0} : (pc_block){NULL, result, size, 0};
    if (slots->rank != root) *value = result;
    return pc_shm_broadcast(slots, w, &(pc_task){.collective = PC_BROADCAST, .root = root, .blocks = &block});
}
