/* One-shot: every rank publishes its whole value, and each rank that needs a result reduces them all.
 *
 * It waits only once, so it has the lowest latency. But the work is repeated on every rank, so it suits
 * short values. A rank publishes one step ahead of what it reduces, so it rarely has to wait again.
 *
 *     allreduce, reduce, scan   α + nβ + (p-1)nγ
 */
#include "shm/one_shot.h"

#include "shm/pieces.h"

int pc_shm_one_shot(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    const pc_block *block = task->blocks;
    bool scan = task->collective == PC_SCAN, reduce = task->collective == PC_REDUCE;
    bool publishes = !(reduce && slots->rank == task->root) && !(scan && slots->rank == slots->size - 1);
    int last = scan ? slots->rank - task->exclusive : slots->size - 1;
    bool keeps_result = reduce ? slots->rank == task->root : last >= 0;
    size_t piece = reduce ? pc_one_way_piece(block->size) : PC_SLOT_BYTES, steps = pc_step_count(block->size, piece);
    uint64_t first = slots->finished;
    if (publishes && pc_publish_piece(slots, w, first, block, 0, piece)) return -1;
    for (size_t i = 0; i < steps; i++) {
        size_t start = i * piece, size = pc_piece_size(block, start, piece);
        if (publishes && i + 1 < steps && pc_publish_piece(slots, w, first + i + 1, block, start + piece, piece))
            return -1;
        if (keeps_result) {
            pc_operands operands = {.step = first + i, .slot_size = size, .own = block->in + start,
                                    .out = block->out + start, .offset = start, .size = size};
            if (pc_reduce_piece(slots, w, task, last, operands)) return -1;
        }
        pc_slots_finish(slots, first + i);
    }
    return 0;
}
