/* Reduce-scatter: in each step every rank publishes a share of each other rank's block, and reduces the
 * shares of its own block. A rank publishes one step ahead of what it reduces.
 *
 *     reduce_scatter   α + (p-1)/p · n(β + γ)
 */
#include "shm/reduce_scatter.h"

#include "shm/pieces.h"

int pc_shm_reduce_scatter(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    const pc_block *block = &task->blocks[slots->rank];
    size_t longest = pc_longest_block(task, slots->size), share = pc_share_size(longest, slots->size - 1);
    size_t steps = pc_step_count(longest, share);
    uint64_t first = slots->finished;
    if (pc_publish_shares(slots, w, first, task, 0, share)) return -1;
    for (size_t i = 0; i < steps; i++) {
        size_t start = pc_min(i * share, block->size);
        if (i + 1 < steps && pc_publish_shares(slots, w, first + i + 1, task, (i + 1) * share, share)) return -1;
        pc_operands operands = {.step = first + i, .slot_size = share * (size_t)(slots->size - 1),
                                .at = share * (size_t)slots->rank, .left_out = share,
                                .own = block->in + start, .out = block->out + start,
                                .offset = block->offset + start, .size = pc_piece_size(block, start, share)};
        if (pc_reduce_piece(slots, w, task, slots->size - 1, operands)) return -1;
        pc_slots_finish(slots, first + i);
    }
    return 0;
}
