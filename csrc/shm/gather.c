/* Gather and allgather: every rank publishes its block a piece at a time, and the root, or every rank,
 * copies all the blocks out. A rank publishes one step ahead of what it copies.
 *
 *     gather      α + nβ
 *     allgather   α + (p+1)/p · nβ
 */
#include "shm/gather.h"

#include "shm/pieces.h"

int pc_shm_gather(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    const pc_block *own = &task->blocks[slots->rank];
    bool all = task->collective == PC_ALLGATHER, is_root = slots->rank == task->root;
    bool publishes = all || !is_root, fetches = all || is_root;
    size_t longest = pc_longest_block(task, slots->size), piece = all ? PC_SLOT_BYTES : pc_one_way_piece(longest);
    size_t steps = pc_step_count(longest, piece);
    if (publishes && pc_publish_piece(slots, w, slots->finished, own, 0, piece)) return -1;
    for (size_t i = 0; i < steps; i++) {
        uint64_t step = slots->finished;
        size_t start = i * piece;
        pc_keep_own(slots, own, start, pc_piece_size(own, start, piece));
        if (publishes && i + 1 < steps && pc_publish_piece(slots, w, step + 1, own, start + piece, piece)) return -1;
        for (int rank = 0; fetches && rank < slots->size; rank++)
            if (rank != slots->rank && pc_fetch_piece(slots, w, step, rank, &task->blocks[rank], start, piece))
                return -1;
        pc_slots_finish(slots, step);
    }
    return 0;
}
