/* All-to-all: in each step every rank publishes a share of its block for each other rank, and copies out
 * the shares for itself. A rank publishes ahead of what it copies. Strided blocks are packed straight into
 * the slots, and unpacked straight from them.
 *
 *     alltoall   α + (2p-1)/p · nβ, for n bytes a rank
 */
#include "shm/alltoall.h"

#include "shm/pieces.h"

static const pc_strides *strides_of(const pc_task *task, int block) {
    return task->strides && task->strides[block].axes ? &task->strides[block] : NULL;
}

/* Copies `size` bytes of a strided block, from its `start`th on, to `flat` if `packing` and else from it. */
static void copy_runs(char *flat, char *base, const pc_strides *strides, size_t start, size_t size, bool packing) {
    size_t index[PC_MOST_AXES], run = strides->run, skipped = start % run, runs = start / run;
    for (int axis = 0; axis < strides->axes; runs /= strides->counts[axis++]) {
        index[axis] = runs % strides->counts[axis];
        base += (ptrdiff_t)index[axis] * strides->steps[axis];
    }
    for (const char *end = flat + size; flat < end; skipped = 0) {
        size_t part = pc_min(run - skipped, (size_t)(end - flat));
        pc_copy(packing ? flat : base + skipped, packing ? base + skipped : flat, part);
        flat += part;
        for (int axis = 0; axis < strides->axes; index[axis++] = 0) {
            base += strides->steps[axis];
            if (++index[axis] < strides->counts[axis]) break;
            base -= (ptrdiff_t)strides->counts[axis] * strides->steps[axis];
        }
    }
}

static void write_piece(const pc_slots *slots, char *out, const pc_strides *strides, const char *from, size_t start,
                        size_t size) {
    if (strides) copy_runs((char *)from, out, strides, start, size, false);
    else pc_write_out(slots, out + start, from, size);
}

static int publish(pc_slots *slots, pc_waiter *w, uint64_t step, const pc_task *task, size_t start, size_t share) {
    if (!task->strides) return pc_publish_shares(slots, w, step, task, start, share);
    size_t written = 0;
    char *slot = pc_slots_claim(slots, w, step, share * (size_t)(slots->size - 1));
    if (!slot) return -1;
    for (int rank = 0; rank < slots->size; rank++) {
        const pc_block *block = &task->blocks[rank];
        size_t size = pc_piece_size(block, start, share);
        if (rank == slots->rank || !size) continue;
        char *to = slot + pc_share_offset(rank, slots->rank, share);
        if (strides_of(task, rank)) copy_runs(to, (char *)block->in, strides_of(task, rank), start, size, true);
        else pc_tuned_copy(&slots->tuner, to, block->in + start, size);
        written += size;
    }
    pc_slots_publish(slots, w, step, written);
    return 0;
}

static void keep_own(pc_slots *slots, const pc_task *task, size_t start, size_t share) {
    const pc_block *own = &task->blocks[slots->rank];
    const pc_strides *given = strides_of(task, slots->rank), *taken = strides_of(task, slots->size + slots->rank);
    size_t size = pc_piece_size(own, start, share);
    if (!size || (own->in == own->out && !given && !taken)) return;
    if (given) copy_runs(taken ? slots->scratch : own->out + start, (char *)own->in, given, start, size, true);
    if (taken || !given) write_piece(slots, own->out, taken, given ? slots->scratch : own->in + start, start, size);
}

int pc_shm_alltoall(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    size_t share = pc_share_size(task->longest, slots->size - 1), steps = pc_step_count(task->longest, share);
    /* Ranks that share a core take turns less often if each goes as far as its slots allow. */
    size_t ahead = w->spins ? 1 : PC_SLOTS / 2, published = 0;
    uint64_t first = slots->finished;
    for (size_t i = 0; i < steps; i++) {
        for (; published < steps && published <= i + ahead; published++)
            if (publish(slots, w, first + published, task, published * share, share)) return -1;
        keep_own(slots, task, i * share, share);
        for (int distance = 1; distance < slots->size; distance++) {
            int rank = (slots->rank + distance) % slots->size, from = slots->size + rank;
            size_t size = pc_piece_size(&task->blocks[from], i * share, share);
            if (!size) continue;
            const char *slot = pc_slots_read(slots, w, first + i, rank, share * (size_t)(slots->size - 1));
            if (!slot) return -1;
            slot += pc_share_offset(slots->rank, rank, share);
            write_piece(slots, task->blocks[from].out, strides_of(task, from), slot, i * share, size);
            pc_count_bytes(&w->bytes_received, size);
        }
        pc_slots_finish(slots, first + i);
    }
    return 0;
}
