/* The part of a long call that stays within a host, when its communicator spans several.
 *
 * In a reduction, the first `owners` ranks of each host's team own a share each of every slice. The team reduces
 * a slice to those owners by a shared-memory collective, each owner runs the schedule with the owners of its share
 * on the other hosts, and the team gathers the results. So several cores and sockets work, and the host sends what one
 * rank would. Within a team operands meet in rank order, so the bits do not depend on how values are sliced. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"

typedef struct {
    pc_slots *slots;
    int owners;
    pc_block *shares; /* room for one for each rank of the team */
} pc_team;

/* This rank's share of `slice`, which is empty unless it is an owner. */
pc_block pc_team_share(const pc_team *team, const pc_block *slice);

/* These return 0, or -1 on failure. The first puts the team's total of this rank's share at `own`. */
int pc_team_reduce(const pc_team *team, pc_waiter *w, const pc_field *fields, const pc_block *slice, char *own);

/* Joins the shares in the slice's output: on the team's rank `root`, or on all if that is negative. */
int pc_team_gather(const pc_team *team, pc_waiter *w, int root, const pc_block *slice, const char *own);

/* Gives the team the bytes at its root's *value. On the other ranks they go to `result`, which becomes *value. */
int pc_team_broadcast(pc_slots *slots, pc_waiter *w, int root, const char **value, char *result, size_t size);
