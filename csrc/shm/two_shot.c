/* Two-shot: a reduce-scatter and then an allgather. Every rank publishes its value, reduces its own share
 * of all the values, and publishes that part of the result for the others to copy.
 *
 * It waits twice, but no work is repeated. A rank publishes the next round's inputs before it waits for
 * this round's results, so ranks that share a core switch only once a round.
 *
 *     allreduce, reduce   2α + 2nβ + (p-1)/p · nγ
 */
#include "shm/two_shot.h"

#include "shm/pieces.h"

/* A round takes `pieces` steps for inputs, each with a share for every rank, and one step for results. */
typedef struct {
    uint64_t step; /* its first */
    size_t start, share, pieces;
} round_layout;

static round_layout round_at(const pc_slots *slots, const pc_block *block, uint64_t step, size_t start) {
    size_t ranks = (size_t)slots->size, share = pc_share_size((block->size + ranks - 1) / ranks, slots->size);
    size_t left = start < block->size ? pc_step_count(block->size - start, share * ranks) : 0;
    return (round_layout){step, start, share, pc_min(left, pc_min(ranks, PC_SLOTS / 2))};
}

static size_t share_start(const pc_slots *slots, round_layout round, size_t piece, int rank) {
    return round.start + (piece * (size_t)slots->size + (size_t)rank) * round.share;
}

static int publish_inputs(pc_slots *slots, pc_waiter *w, const pc_block *block, round_layout round) {
    for (size_t i = 0; i < round.pieces; i++) {
        size_t start = share_start(slots, round, i, 0);
        size_t size = pc_piece_size(block, start, round.share * (size_t)slots->size);
        size_t before = pc_min((size_t)slots->rank * round.share, size), after = pc_min(before + round.share, size);
        char *slot = pc_slots_claim(slots, w, round.step + i, PC_SLOT_BYTES);
        if (!slot) return -1;
        pc_tuned_copy(&slots->tuner, slot, block->in + start, before); /* nobody else reads our own share */
        pc_tuned_copy(&slots->tuner, slot + after, block->in + start + after, size - after);
        pc_slots_publish(slots, w, round.step + i, size - (after - before));
    }
    return 0;
}

static int publish_results(pc_slots *slots, pc_waiter *w, const pc_task *task, round_layout round) {
    const pc_block *block = task->blocks;
    char *slot = pc_slots_claim(slots, w, round.step + round.pieces, PC_SLOT_BYTES);
    size_t written = 0;
    if (!slot) return -1;
    for (size_t i = 0; i < round.pieces; i++) {
        size_t start = pc_min(share_start(slots, round, i, slots->rank), block->size);
        size_t size = pc_piece_size(block, start, round.share);
        pc_operands operands = {.step = round.step + i, .slot_size = PC_SLOT_BYTES,
                                .at = (size_t)slots->rank * round.share, .own = block->in + start,
                                .out = slots->scratch, .offset = start, .size = size};
        if (pc_reduce_piece(slots, w, task, slots->size - 1, operands)) return -1;
        pc_slots_finish(slots, round.step + i);
        pc_tuned_copy(&slots->tuner, slot + i * round.share, slots->scratch, size);
        if (block->out) pc_write_out(slots, block->out + start, slots->scratch, size);
        written += size;
    }
    pc_slots_publish(slots, w, round.step + round.pieces, written);
    return 0;
}

static int fetch_results(pc_slots *slots, pc_waiter *w, const pc_block *block, round_layout round) {
    for (int rank = 0; block->out && rank < slots->size; rank++) {
        if (rank == slots->rank) continue;
        const char *slot = pc_slots_read(slots, w, round.step + round.pieces, rank, PC_SLOT_BYTES);
        if (!slot) return -1;
        for (size_t i = 0; i < round.pieces; i++) {
            size_t start = pc_min(share_start(slots, round, i, rank), block->size);
            size_t size = pc_piece_size(block, start, round.share);
            pc_write_out(slots, block->out + start, slot + i * round.share, size);
            pc_count_bytes(&w->bytes_received, size);
        }
    }
    pc_slots_finish(slots, round.step + round.pieces);
    return 0;
}

int pc_shm_two_shot(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    const pc_block *block = task->blocks;
    round_layout round = round_at(slots, block, slots->finished, 0), next;
    if (publish_inputs(slots, w, block, round)) return -1;
    for (; round.pieces; round = next) {
        next = round_at(slots, block, round.step + round.pieces + 1, share_start(slots, round, round.pieces, 0));
        if (publish_results(slots, w, task, round) || publish_inputs(slots, w, block, next) ||
            fetch_results(slots, w, block, round))
            return -1;
    }
    return 0;
}
