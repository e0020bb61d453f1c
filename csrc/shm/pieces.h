/* The steps that the shared-memory algorithms have in common: cutting blocks into pieces that fit in a
 * slot, and publishing, fetching and reducing those. They are inline because a short collective takes
 * only a few hundred instructions. Those that return an int give 0, or -1 on failure. */
#pragma once
#include "kernels/task.h"
#include "shm/slots.h"
#include "shm/strides.h"

/* The piece size for data that goes one way. The reader cannot start before the first piece is there,
 * so even short values go in four. */
static inline size_t pc_one_way_piece(size_t size) {
    return pc_min(pc_max(pc_round_up(size / 4, 64), 2 * PC_TUNED_BYTES), PC_SLOT_BYTES);
}

/* An empty value takes one step too, in which the ranks compare history hashes. */
static inline size_t pc_step_count(size_t size, size_t piece) { return size ? (size + piece - 1) / piece : 1; }

/* The size of the block's piece at `start`: at most `piece`, and 0 past the block's end. */
static inline size_t pc_piece_size(const pc_block *block, size_t start, size_t piece) {
    return start < block->size ? pc_min(block->size - start, piece) : 0;
}

static inline size_t pc_longest_block(const pc_task *task, int count) {
    size_t longest = 0;
    for (int i = 0; i < count; i++) longest = pc_max(longest, task->blocks[i].size);
    return longest;
}

/* A share is the piece for one rank in a slot that holds `count` such pieces. Returns its size. */
static inline size_t pc_share_size(size_t longest, int count) {
    return pc_min(pc_max(pc_round_up(longest, PC_UNIT), PC_UNIT), PC_SLOT_BYTES / (size_t)count / 64 * 64);
}

/* Where the share for `rank` starts in a slot of `writer`, who leaves out its own. */
static inline size_t pc_share_offset(int rank, int writer, size_t share) {
    return (size_t)(rank - (rank > writer)) * share;
}

/* Copies to the caller's output array. */
static inline void pc_write_out(const pc_slots *slots, char *out, const char *from, size_t size) {
    if (!size) return;
    if (slots->nontemporal_out) pc_stream(out, from, size);
    else pc_copy(out, from, size);
}

/* Copies a piece of this rank's own block from its input to its output. */
static inline void pc_keep_own(const pc_slots *slots, const pc_block *block, size_t start, size_t size) {
    if (size && block->out && block->out != block->in) pc_write_out(slots, block->out + start, block->in + start, size);
}

static inline int pc_publish_piece(pc_slots *slots, pc_waiter *w, uint64_t step, const pc_block *block, size_t start,
                                   size_t piece) {
    size_t size = pc_piece_size(block, start, piece);
    char *slot = pc_slots_claim(slots, w, step, size);
    if (!slot) return -1;
    if (size) pc_tuned_copy(&slots->tuner, slot, block->in + start, size);
    pc_slots_publish(slots, w, step, size);
    return 0;
}

/* Copies the piece that `rank` has published to the block's output. */
static inline int pc_fetch_piece(pc_slots *slots, pc_waiter *w, uint64_t step, int rank, const pc_block *block,
                                 size_t start, size_t piece) {
    size_t size = pc_piece_size(block, start, piece);
    const char *slot = pc_slots_read(slots, w, step, rank, size);
    if (!slot) return -1;
    if (size) pc_write_out(slots, block->out + start, slot, size);
    pc_count_bytes(&w->bytes_received, size);
    return 0;
}

/* Publishes, in one slot, a share of each other rank's block. */
static inline int pc_publish_shares(pc_slots *slots, pc_waiter *w, uint64_t step, const pc_task *task, size_t start,
                                    size_t share) {
    size_t written = 0;
    char *slot = pc_slots_claim(slots, w, step, share * (size_t)(slots->size - 1));
    if (!slot) return -1;
    for (int rank = 0; rank < slots->size; rank++) {
        const pc_block *block = &task->blocks[rank];
        size_t size = pc_piece_size(block, start, share);
        if (rank == slots->rank || !size) continue;
        char *to = slot + pc_share_offset(rank, slots->rank, share);
        if (pc_strides_of(task, rank)) pc_copy_runs(to, (char *)block->in, &task->strides[rank], start, size, true);
        else pc_tuned_copy(&slots->tuner, to, block->in + start, size);
        written += size;
    }
    pc_slots_publish(slots, w, step, written);
    return 0;
}

/* Where to find the operands of one piece of a reduction, and where to put its result. */
typedef struct {
    uint64_t step;
    size_t slot_size; /* as the writers passed it to pc_slots_claim */
    size_t at;        /* where the operand starts in another rank's slot */
    size_t left_out;  /* how much earlier it starts in the slots of lower ranks */
    const char *own;  /* this rank's operand */
    char *out;
    size_t offset; /* of the piece among the task's fields */
    size_t size;
} pc_operands;

/* Reduces the operands of ranks 0 to `last`, in rank order. `out` may be `own`, so the partial result is
 * kept in scratch memory until this rank's operand has been used. */
static inline int pc_reduce_piece(pc_slots *slots, pc_waiter *w, const pc_task *task, int last, pc_operands piece) {
    const char *partial = NULL;
    for (int rank = 0; rank <= last; rank++) {
        const char *next = piece.own;
        if (rank != slots->rank) {
            if (!(next = pc_slots_read(slots, w, piece.step, rank, piece.slot_size))) return -1;
            next += piece.at - (rank < slots->rank ? piece.left_out : 0);
            pc_count_bytes(&w->bytes_received, piece.size);
        }
        char *into = rank < slots->rank || slots->nontemporal_out ? slots->scratch : piece.out;
        if (rank) pc_reduce(task->fields, into, partial, next, piece.offset, piece.size);
        partial = rank ? into : next;
    }
    if (partial != piece.out) pc_write_out(slots, piece.out, partial, piece.size);
    return 0;
}
