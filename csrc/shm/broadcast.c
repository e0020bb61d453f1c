/* Broadcast and scatter: the root publishes its data a piece at a time, and the others copy their parts
 * out while it publishes the next. The root waits only when it has run out of free slots.
 *
 *     broadcast, scatter   α + nβ; a broadcast takes nβ more if the root has a separate output
 */
#include "shm/broadcast.h"

#include "shm/pieces.h"

int pc_shm_broadcast(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    const pc_block *block = task->blocks;
    size_t piece = pc_one_way_piece(block->size);
    for (size_t i = 0, steps = pc_step_count(block->size, piece); i < steps; i++) {
        uint64_t step = slots->finished;
        size_t start = i * piece;
        if (slots->rank == task->root) {
            if (pc_publish_piece(slots, w, step, block, start, piece)) return -1;
            pc_keep_own(slots, block, start, pc_piece_size(block, start, piece));
        } else if (pc_fetch_piece(slots, w, step, task->root, block, start, piece)) {
            return -1;
        }
        pc_slots_finish(slots, step);
    }
    return 0;
}

int pc_shm_scatter(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    const pc_block *block = &task->blocks[slots->rank];
    size_t longest = pc_longest_block(task, slots->size);
    size_t share = pc_share_size(pc_min(longest, pc_one_way_piece(longest)), slots->size - 1);
    for (size_t i = 0, steps = pc_step_count(longest, share); i < steps; i++) {
        uint64_t step = slots->finished;
        size_t start = i * share, size = pc_piece_size(block, start, share);
        if (slots->rank == task->root) {
            if (pc_publish_shares(slots, w, step, task, start, share)) return -1;
            pc_keep_own(slots, block, start, size);
        } else {
            const char *slot = pc_slots_read(slots, w, step, task->root, share * (size_t)(slots->size - 1));
            if (!slot) return -1;
            slot += pc_share_offset(slots->rank, task->root, share);
            if (size) pc_write_out(slots, block->out + start, slot, size);
            pc_count_bytes(&w->bytes_received, size);
        }
        pc_slots_finish(slots, step);
    }
    return 0;
}
