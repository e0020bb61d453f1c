/* Two-shot in place, for two ranks: each publishes the other's half of a piece, and the other writes the
 * result over it, in the same slot.
 *
 * A cache line then only ever moves to a core that goes on to write it. That is up to three times as fast
 * as a slot that both cores hold and the writer must take back. A rank publishes one step ahead.
 *
 *     allreduce   2α + 3/2 · nβ + 1/2 · nγ
 */
#include "shm/two_shot_in_place.h"

#include "shm/pieces.h"

#define L1_BYTES ((size_t)4 << 10) /* stays in the first-level cache between the reduction and the copy */

/* As pc_publish_piece, but never with non-temporal stores, since the reader will write over the piece. */
static int publish_half(pc_slots *slots, pc_waiter *w, uint64_t step, const pc_block *block, size_t start,
                        size_t half) {
    size_t size = pc_piece_size(block, start, half);
    char *slot = pc_slots_claim(slots, w, step, size);
    if (!slot) return -1;
    if (size) pc_copy(slot, block->in + start, size);
    pc_slots_publish(slots, w, step, size);
    return 0;
}

int pc_shm_two_shot_in_place(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    const pc_block *block = task->blocks;
    int peer = 1 - slots->rank;
    size_t half = pc_min(pc_round_up((block->size + 1) / 2, 64), PC_SLOT_BYTES);
    size_t steps = pc_step_count(block->size, 2 * half), own = (size_t)slots->rank * half, other = half - own;
    uint64_t first = slots->finished;
    if (publish_half(slots, w, first, block, other, half)) return -1;
    for (size_t i = 0; i <= steps; i++) {
        size_t start = 2 * half * i, size = pc_piece_size(block, start + own, half);
        if (i + 1 < steps && publish_half(slots, w, first + i + 1, block, start + 2 * half + other, half)) return -1;
        if (i < steps) { /* reduce our half of this piece in the peer's slot */
            char *slot = (char *)pc_slots_read(slots, w, first + i, peer, size);
            if (!slot) return -1;
            for (size_t at = 0; at < size; at += L1_BYTES) {
                size_t offset = start + own + at, part = pc_min(size - at, L1_BYTES);
                const char *ours = block->in + offset;
                char *theirs = slot + at;
                pc_reduce(task->fields, theirs, peer ? ours : theirs, peer ? theirs : ours, offset, part);
                pc_copy(block->out + offset, theirs, part);
            }
            pc_slots_finish(slots, first + i);
            pc_count_bytes(&w->bytes_received, size + pc_piece_size(block, start + other, half));
            pc_count_bytes(&w->bytes_sent, size);
        }
        if (!i) continue;
        /* Copy the peer's half of the previous piece out of our own slot. */
        start -= 2 * half;
        size = pc_piece_size(block, start + other, half);
        if (pc_slots_wait_for_finish(slots, w, first + i - 1, peer)) return -1;
        const char *result = pc_slot_data(pc_slot_of(slots, first + i - 1, slots->rank), size);
        if (size) pc_copy(block->out + start + other, result, size);
    }
    return 0;
}
