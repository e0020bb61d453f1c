#include "shm/collectives.h"

#include "shm/cross_memory.h"
#include "shm/windows.h"

/* With more than two ranks, each folding everything costs size - 1 reads of the whole value and one
 * wait; sharing the work out costs two reads and two waits. */
#define ONE_SHOT_BYTES ((size_t)16 << 10)

/* Measured on two cores of an AMD EPYC: the second wait of two_shot_in_place pays from 2 KiB. A copy
 * across processes costs twice one through the slots, but takes the work off the root: that pays
 * from 256 KiB a rank if the root would have several copies to make, and else from 4 MiB. */
#define IN_PLACE_BYTES ((size_t)2 << 10)
#define CROSS_MEMORY_BYTES ((size_t)256 << 10)
#define LONE_CROSS_MEMORY_BYTES ((size_t)4 << 20)
#define STREAM_OUT_BYTES ((size_t)12 << 20)
#define L1_BYTES ((size_t)4 << 10)

/* Where data goes one way, the reader starts after the first piece, so short values go in four. */
static size_t one_way_piece(size_t size) {
    return pc_min(pc_max(pc_round_up(size / 4, 64), 2 * PC_TUNED_BYTES), PC_SLOT_BYTES);
}

static size_t steps_for(size_t size, size_t piece) { return size ? (size + piece - 1) / piece : 1; }

static size_t piece_of(const pc_block *block, size_t start, size_t piece) {
    return start < block->size ? pc_min(block->size - start, piece) : 0;
}

static size_t longest_block(const pc_task *task, int count) {
    size_t longest = 0;
    for (int i = 0; i < count; i++) longest = pc_max(longest, task->blocks[i].size);
    return longest;
}

/* How much of each block goes into a post that holds `count` of them. */
static size_t share_of_slot(size_t longest, int count) {
    return pc_min(pc_max(pc_round_up(longest, PC_UNIT), PC_UNIT), PC_SLOT_BYTES / (size_t)count / 64 * 64);
}

static void write_out(const pc_slots *b, char *out, const char *from, size_t size) {
    if (!size) return;
    if (b->streams_out) pc_stream(out, from, size);
    else pc_copy(out, from, size);
}

static void keep_own(const pc_slots *b, const pc_block *block, size_t start, size_t size) {
    if (size && block->out && block->out != block->in) write_out(b, block->out + start, block->in + start, size);
}

static int publish_piece(pc_slots *b, pc_waiter *w, uint64_t step, const pc_block *block, size_t start,
                      size_t piece) {
    size_t size = piece_of(block, start, piece);
    char *post = pc_slots_claim(b, w, step, size);
    if (!post) return -1;
    if (size) pc_tuned_copy(&b->tuner, post, block->in + start, size);
    pc_slots_publish(b, w, step, size);
    return 0;
}

static int fetch_piece(pc_slots *b, pc_waiter *w, uint64_t step, int rank, const pc_block *block,
                       size_t start, size_t piece) {
    size_t size = piece_of(block, start, piece);
    const char *post = pc_slots_read(b, w, step, rank, size);
    if (!post) return -1;
    if (size) write_out(b, block->out + start, post, size);
    w->bytes_received += size;
    return 0;
}

typedef struct {
    uint64_t step;
    size_t slot_size, at; /* where our operand lies in the others' posts */
    const char *own;
    char *out;
    size_t offset, size;
    size_t left_out; /* how much earlier it lies in the posts of lower ranks */
} operands;

/* out = the fold of ranks 0 to `last`. `out` may be `own`, so until our turn the sum is kept aside. */
static int fold(pc_slots *b, pc_waiter *w, const pc_task *task, int last, operands o) {
    const char *sum = NULL;
    for (int rank = 0; rank <= last; rank++) {
        const char *next = o.own;
        if (rank != b->rank) {
            if (!(next = pc_slots_read(b, w, o.step, rank, o.slot_size))) return -1;
            next += o.at - (rank < b->rank ? o.left_out : 0);
            w->bytes_received += o.size;
        }
        char *into = rank < b->rank || b->streams_out ? b->spare : o.out;
        if (rank) pc_reduce(task->fields, into, sum, next, o.offset, o.size);
        sum = rank ? into : next;
    }
    if (sum != o.out) write_out(b, o.out, sum, o.size);
    return 0;
}

/* Allreduce, reduce and scan: ranks post all they have, and each that wants a result folds it.
 * Posts run one step ahead, so that a rank rarely finds the next one missing. */
static int one_shot(pc_slots *b, pc_waiter *w, const pc_task *task) {
    const pc_block *block = task->blocks;
    bool scan = task->collective == PC_SCAN, reduce = task->collective == PC_REDUCE;
    bool posts = !(reduce && b->rank == task->root) && !(scan && b->rank == b->size - 1);
    bool folds = !reduce || b->rank == task->root;
    size_t piece = reduce ? one_way_piece(block->size) : PC_SLOT_BYTES, steps = steps_for(block->size, piece);
    uint64_t first = b->finished;
    if (posts && publish_piece(b, w, first, block, 0, piece)) return -1;
    for (size_t i = 0; i < steps; i++) {
        size_t start = i * piece, size = piece_of(block, start, piece);
        if (posts && i + 1 < steps && publish_piece(b, w, first + i + 1, block, start + piece, piece)) return -1;
        if (folds && fold(b, w, task, scan ? b->rank : b->size - 1,
                          (operands){first + i, size, 0, block->in + start, block->out + start, start, size, 0}))
            return -1;
        pc_slots_finish(b, first + i);
    }
    return 0;
}

/* A round of two_shot: `posts` pieces of the value, each with a share for every rank. */
typedef struct {
    uint64_t step;
    size_t start, share, posts;
} round_of_shares;

static round_of_shares round_at(const pc_slots *b, const pc_block *block, uint64_t step, size_t start) {
    size_t ranks = (size_t)b->size, share = share_of_slot((block->size + ranks - 1) / ranks, b->size);
    size_t left = start < block->size ? steps_for(block->size - start, share * ranks) : 0;
    return (round_of_shares){step, start, share, pc_min(left, pc_min(ranks, PC_SLOTS / 2))};
}

static size_t share_start(const pc_slots *b, round_of_shares r, size_t post, int rank) {
    return r.start + (post * (size_t)b->size + (size_t)rank) * r.share;
}

static int publish_inputs(pc_slots *b, pc_waiter *w, const pc_block *block, round_of_shares r) {
    for (size_t i = 0; i < r.posts; i++) {
        size_t start = share_start(b, r, i, 0), size = piece_of(block, start, r.share * (size_t)b->size);
        size_t before = pc_min((size_t)b->rank * r.share, size), after = pc_min(before + r.share, size);
        char *post = pc_slots_claim(b, w, r.step + i, PC_SLOT_BYTES);
        if (!post) return -1;
        pc_tuned_copy(&b->tuner, post, block->in + start, before);
        pc_tuned_copy(&b->tuner, post + after, block->in + start + after, size - after);
        pc_slots_publish(b, w, r.step + i, size - (after - before));
    }
    return 0;
}

static int publish_results(pc_slots *b, pc_waiter *w, const pc_task *task, round_of_shares r) {
    const pc_block *block = task->blocks;
    char *post = pc_slots_claim(b, w, r.step + r.posts, PC_SLOT_BYTES);
    size_t written = 0;
    if (!post) return -1;
    for (size_t i = 0; i < r.posts; i++) {
        size_t start = pc_min(share_start(b, r, i, b->rank), block->size), size = piece_of(block, start, r.share);
        if (fold(b, w, task, b->size - 1,
                 (operands){r.step + i, PC_SLOT_BYTES, (size_t)b->rank * r.share, block->in + start, b->spare, start, size, 0}))
            return -1;
        pc_slots_finish(b, r.step + i);
        pc_tuned_copy(&b->tuner, post + i * r.share, b->spare, size);
        if (block->out) write_out(b, block->out + start, b->spare, size);
        written += size;
    }
    pc_slots_publish(b, w, r.step + r.posts, written);
    return 0;
}

static int fetch_results(pc_slots *b, pc_waiter *w, const pc_block *block, round_of_shares r) {
    for (int rank = 0; block->out && rank < b->size; rank++) {
        if (rank == b->rank) continue;
        const char *post = pc_slots_read(b, w, r.step + r.posts, rank, PC_SLOT_BYTES);
        if (!post) return -1;
        for (size_t i = 0; i < r.posts; i++) {
            size_t start = pc_min(share_start(b, r, i, rank), block->size), size = piece_of(block, start, r.share);
            write_out(b, block->out + start, post + i * r.share, size);
            w->bytes_received += size;
        }
    }
    pc_slots_finish(b, r.step + r.posts);
    return 0;
}

/* Allreduce and reduce: every rank folds its share of each piece, and posts the results. The next
 * round's inputs go ahead of the wait for those, so ranks that share a core switch once a round. */
static int two_shot(pc_slots *b, pc_waiter *w, const pc_task *task) {
    const pc_block *block = task->blocks;
    round_of_shares r = round_at(b, block, b->finished, 0), next;
    if (publish_inputs(b, w, block, r)) return -1;
    for (; r.posts; r = next) {
        next = round_at(b, block, r.step + r.posts + 1, share_start(b, r, r.posts, 0));
        if (publish_results(b, w, task, r) || publish_inputs(b, w, block, next) || fetch_results(b, w, block, r)) return -1;
    }
    return 0;
}

/* As publish_piece, for a reader that will write over it. */
static int lend_piece(pc_slots *b, pc_waiter *w, uint64_t step, const pc_block *block, size_t start, size_t piece) {
    size_t size = piece_of(block, start, piece);
    char *post = pc_slots_claim(b, w, step, size);
    if (!post) return -1;
    if (size) pc_copy(post, block->in + start, size);
    pc_slots_publish(b, w, step, size);
    return 0;
}

/* Allreduce on two ranks: each posts the other's half of a piece, and the other writes the result
 * back over it. A cache line then only ever moves to a core that goes on to write it, which is up to
 * three times as fast as posts that are shared and must be reclaimed. Posts go ahead as above. */
static int two_shot_in_place(pc_slots *b, pc_waiter *w, const pc_task *task) {
    const pc_block *block = task->blocks;
    int peer = 1 - b->rank;
    size_t half = pc_min(pc_round_up((block->size + 1) / 2, 64), PC_SLOT_BYTES);
    size_t steps = steps_for(block->size, 2 * half), own = (size_t)b->rank * half, other = half - own;
    uint64_t first = b->finished;
    if (lend_piece(b, w, first, block, other, half)) return -1;
    for (size_t i = 0; i <= steps; i++) {
        size_t start = 2 * half * i, size = piece_of(block, start + own, half);
        if (i + 1 < steps && lend_piece(b, w, first + i + 1, block, start + 2 * half + other, half)) return -1;
        if (i < steps) {
            char *theirs = (char *)pc_slots_read(b, w, first + i, peer, size);
            if (!theirs) return -1;
            for (size_t at = 0; at < size; at += L1_BYTES) {
                size_t offset = start + own + at, part = pc_min(size - at, L1_BYTES);
                const char *ours = block->in + offset;
                pc_reduce(task->fields, theirs + at, peer ? ours : theirs + at, peer ? theirs + at : ours, offset, part);
                pc_copy(block->out + offset, theirs + at, part);
            }
            pc_slots_finish(b, first + i);
            w->bytes_received += size + piece_of(block, start + other, half);
            w->bytes_sent += size;
        }
        if (!i) continue;
        start -= 2 * half;
        size = piece_of(block, start + other, half);
        if (pc_slots_wait_for_finish(b, w, first + i - 1, peer)) return -1;
        if (size) pc_copy(block->out + start + other, pc_slot_data(pc_slot_of(b, first + i - 1, b->rank), size), size);
    }
    return 0;
}

/* Where the piece for `rank` lies in a post by `poster`, who leaves out its own. */
static size_t place(int rank, int poster, size_t share) { return (size_t)(rank - (rank > poster)) * share; }

static int publish_shares(pc_slots *b, pc_waiter *w, uint64_t step, const pc_task *task, size_t start,
                       size_t share) {
    size_t written = 0;
    char *post = pc_slots_claim(b, w, step, share * (size_t)(b->size - 1));
    if (!post) return -1;
    for (int rank = 0; rank < b->size; rank++) {
        size_t size = piece_of(&task->blocks[rank], start, share);
        if (rank == b->rank || !size) continue;
        pc_tuned_copy(&b->tuner, post + place(rank, b->rank, share), task->blocks[rank].in + start, size);
        written += size;
    }
    pc_slots_publish(b, w, step, written);
    return 0;
}

static int reduce_scatter(pc_slots *b, pc_waiter *w, const pc_task *task) {
    const pc_block *block = &task->blocks[b->rank];
    size_t longest = longest_block(task, b->size), share = share_of_slot(longest, b->size - 1);
    size_t steps = steps_for(longest, share);
    uint64_t first = b->finished;
    if (publish_shares(b, w, first, task, 0, share)) return -1;
    for (size_t i = 0; i < steps; i++) {
        size_t start = pc_min(i * share, block->size);
        if (i + 1 < steps && publish_shares(b, w, first + i + 1, task, (i + 1) * share, share)) return -1;
        if (fold(b, w, task, b->size - 1,
                 (operands){first + i, share * (size_t)(b->size - 1), share * (size_t)b->rank,
                            block->in + start, block->out + start, block->offset + start,
                            piece_of(block, start, share), share}))
            return -1;
        pc_slots_finish(b, first + i);
    }
    return 0;
}

static int scatter(pc_slots *b, pc_waiter *w, const pc_task *task) {
    const pc_block *block = &task->blocks[b->rank];
    size_t longest = longest_block(task, b->size), share = share_of_slot(pc_min(longest, one_way_piece(longest)), b->size - 1);
    for (size_t i = 0, steps = steps_for(longest, share); i < steps; i++) {
        uint64_t step = b->finished;
        size_t start = i * share, size = piece_of(block, start, share);
        if (b->rank == task->root) {
            if (publish_shares(b, w, step, task, start, share)) return -1;
            keep_own(b, block, start, size);
        } else {
            const char *post = pc_slots_read(b, w, step, task->root, share * (size_t)(b->size - 1));
            if (!post) return -1;
            if (size) write_out(b, block->out + start, post + place(b->rank, task->root, share), size);
            w->bytes_received += size;
        }
        pc_slots_finish(b, step);
    }
    return 0;
}

static int broadcast(pc_slots *b, pc_waiter *w, const pc_task *task) {
    const pc_block *block = task->blocks;
    size_t piece = one_way_piece(block->size);
    for (size_t i = 0, steps = steps_for(block->size, piece); i < steps; i++) {
        uint64_t step = b->finished;
        size_t start = i * piece;
        if (b->rank == task->root) {
            if (publish_piece(b, w, step, block, start, piece)) return -1;
            keep_own(b, block, start, piece_of(block, start, piece));
        } else if (fetch_piece(b, w, step, task->root, block, start, piece)) {
            return -1;
        }
        pc_slots_finish(b, step);
    }
    return 0;
}

static int gather(pc_slots *b, pc_waiter *w, const pc_task *task) {
    const pc_block *own = &task->blocks[b->rank];
    bool all = task->collective == PC_ALLGATHER, is_root = b->rank == task->root;
    size_t longest = longest_block(task, b->size), piece = all ? PC_SLOT_BYTES : one_way_piece(longest);
    size_t steps = steps_for(longest, piece);
    if ((all || !is_root) && publish_piece(b, w, b->finished, own, 0, piece)) return -1;
    for (size_t i = 0; i < steps; i++) {
        uint64_t step = b->finished;
        size_t start = i * piece;
        keep_own(b, own, start, piece_of(own, start, piece));
        if ((all || !is_root) && i + 1 < steps && publish_piece(b, w, step + 1, own, start + piece, piece)) return -1;
        for (int rank = 0; (all || is_root) && rank < b->size; rank++)
            if (rank != b->rank && fetch_piece(b, w, step, rank, &task->blocks[rank], start, piece)) return -1;
        pc_slots_finish(b, step);
    }
    return 0;
}

static bool is_worth_copying_across(const pc_slots *b, const pc_task *task) {
    if (b->cross_memory_denied || (size_t)b->size >= PC_SLOT_BYTES / sizeof(char *) / 2) return false;
    switch (task->collective) {
    case PC_BROADCAST: return task->blocks->size >= LONE_CROSS_MEMORY_BYTES;
    case PC_GATHER:
    case PC_SCATTER: return longest_block(task, b->size) >= (b->size > 2 ? CROSS_MEMORY_BYTES : LONE_CROSS_MEMORY_BYTES);
    default: return false;
    }
}

int pc_shm_collective(pc_slots *b, pc_waiter *w, const pc_task *task) {
    size_t size = task->blocks->size;
    for (int rank = 1; task->collective > PC_BROADCAST && rank < b->size; rank++) size += task->blocks[rank].size;
    bool reduces = task->collective <= PC_SCAN || task->collective == PC_REDUCE_SCATTER;
    const pc_block *own = &task->blocks[task->collective > PC_BROADCAST ? b->rank : 0];
    b->streams_out = size >= STREAM_OUT_BYTES && !(reduces && own->in == own->out);
    if (size >= PC_WINDOW_BYTES && reduces && task->collective != PC_SCAN) {
        int status = pc_reduce_windows(b, w, task);
        if (status != PC_DECLINED) return status;
    }
    if (is_worth_copying_across(b, task)) {
        int status = pc_copy_across(b, w, task);
        if (status != PC_DECLINED) return status;
        b->cross_memory_denied = true;
    }
    switch (task->collective) {
    case PC_ALLREDUCE:
    case PC_REDUCE:
        if (b->size == 2 && task->collective == PC_ALLREDUCE && task->blocks->size > IN_PLACE_BYTES)
            return two_shot_in_place(b, w, task);
        if (b->size > 2 && task->blocks->size * (size_t)(b->size - 2) > ONE_SHOT_BYTES)
            return two_shot(b, w, task);
        return one_shot(b, w, task);
    case PC_SCAN: return one_shot(b, w, task);
    case PC_REDUCE_SCATTER: return reduce_scatter(b, w, task);
    case PC_BROADCAST: return broadcast(b, w, task);
    case PC_SCATTER: return scatter(b, w, task);
    default: return gather(b, w, task);
    }
}
