/* Chooses the algorithm for a collective. The choice depends only on what all ranks know. */
#include "shm/collectives.h"

#include "shm/alltoall.h"
#include "shm/broadcast.h"
#include "shm/cross_memory.h"
#include "shm/gather.h"
#include "shm/one_shot.h"
#include "shm/pieces.h"
#include "shm/reduce_scatter.h"
#include "shm/two_shot.h"
#include "shm/two_shot_in_place.h"
#include "shm/windows.h"

/* With more than two ranks, one-shot costs p - 1 reads of the whole value and one wait, and two-shot
 * costs two reads and two waits. */
#define ONE_SHOT_BYTES ((size_t)16 << 10)

/* Measured on two cores of an AMD EPYC: the second wait of two-shot in place pays from 2 KiB. A copy
 * across processes costs twice one through the slots, but takes the work off the root. That pays
 * from 256 KiB a rank if the root would have several copies to make, and otherwise from 4 MiB. An alltoall
 * saves a copy by it, and gains from the same sizes on an Intel Xeon. */
#define IN_PLACE_BYTES ((size_t)2 << 10)
#define CROSS_MEMORY_BYTES ((size_t)256 << 10)
#define SINGLE_CROSS_MEMORY_BYTES ((size_t)4 << 20)

/* A result of this size does not fit in the cache, so it is written with non-temporal stores. */
#define STREAM_OUT_BYTES ((size_t)12 << 20)

static bool prefers_cross_memory(const pc_slots *slots, const pc_task *task) {
    if (slots->cross_memory_denied || (size_t)slots->size >= PC_SLOT_BYTES / sizeof(char *) / 2) return false;
    size_t least = slots->size > 2 ? CROSS_MEMORY_BYTES : SINGLE_CROSS_MEMORY_BYTES;
    switch (task->collective) {
    case PC_BROADCAST: return task->blocks->size >= SINGLE_CROSS_MEMORY_BYTES;
    case PC_GATHER:
    case PC_SCATTER: return pc_longest_block(task, slots->size) >= least;
    case PC_ALLTOALL: return task->longest >= least;
    default: return false;
    }
}

int pc_shm_collective(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    bool block_per_rank = pc_has_block_per_rank(task->collective);
    bool reduces = pc_is_reduction(task->collective);
    size_t nbytes = task->blocks->size;
    for (int rank = 1; block_per_rank && rank < slots->size; rank++) nbytes += task->blocks[rank].size;
    const pc_block *own = &task->blocks[block_per_rank ? slots->rank : 0];
    slots->nontemporal_out = nbytes >= STREAM_OUT_BYTES && !(reduces && own->in == own->out);

    /* These two use the ranks' own arrays, and may find that they cannot. */
    if (nbytes >= PC_WINDOW_BYTES && reduces && task->collective != PC_SCAN) {
        int status = pc_shm_reduce_windows(slots, w, task);
        if (status != PC_DECLINED) return status;
    }
    if (prefers_cross_memory(slots, task)) {
        int status = pc_shm_cross_memory(slots, w, task);
        if (status != PC_DECLINED) return status;
    }

    switch (task->collective) {
    case PC_ALLREDUCE:
    case PC_REDUCE:
        if (slots->size == 2 && task->collective == PC_ALLREDUCE && nbytes > IN_PLACE_BYTES)
            return pc_shm_two_shot_in_place(slots, w, task);
        if (slots->size > 2 && nbytes * (size_t)(slots->size - 2) > ONE_SHOT_BYTES)
            return pc_shm_two_shot(slots, w, task);
        return pc_shm_one_shot(slots, w, task);
    case PC_SCAN: return pc_shm_one_shot(slots, w, task);
    case PC_REDUCE_SCATTER: return pc_shm_reduce_scatter(slots, w, task);
    case PC_BROADCAST: return pc_shm_broadcast(slots, w, task);
    case PC_SCATTER: return pc_shm_scatter(slots, w, task);
    case PC_ALLTOALL: return pc_shm_alltoall(slots, w, task);
    default: return pc_shm_gather(slots, w, task);
    }
}
