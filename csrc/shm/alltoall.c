/* All-to-all: in each step every rank publishes a share of its block for each other rank, and copies out
 * the shares for itself. A rank publishes one step ahead of what it copies. Strided blocks are packed
 * straight into the slots, and unpacked straight from them.
 *
 *     alltoall   α + (2p-1)/p · nβ, for n bytes a rank
 */
#include "shm/alltoall.h"

#include "shm/pieces.h"

static void write_piece(const pc_slots *slots, char *out, const pc_strides *strides, const char *from, size_t start,
                        size_t size) {
    if (strides) pc_copy_runs((char *)from, out, strides, start, size, false);
    else pc_write_out(slots, out + start, from, size);
}

static void keep_own(pc_slots *slots, const pc_task *task, size_t start, size_t share) {
    const pc_block *own = &task->blocks[slots->rank];
    const pc_strides *given = pc_strides_of(task, slots->rank), *taken = pc_strides_of(task, slots->size + slots->rank);
    size_t size = pc_piece_size(own, start, share);
    if (!size || (own->in == own->out && !given && !taken)) return;
    if (given) pc_copy_runs(taken ? slots->scratch : own->out + start, (char *)own->in, given, start, size, true);
    if (taken || !given) write_piece(slots, own->out, taken, given ? slots->scratch : own->in + start, start, size);
}

int pc_shm_alltoall(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    size_t share = pc_share_size(task->longest, slots->size - 1), steps = pc_step_count(task->longest, share);
    uint64_t first = slots->finished;
    if (pc_publish_shares(slots, w, first, task, 0, share)) return -1;
    for (size_t i = 0; i < steps; i++) {
        if (i + 1 < steps && pc_publish_shares(slots, w, first + i + 1, task, (i + 1) * share, share)) return -1;
        keep_own(slots, task, i * share, share);
        for (int distance = 1; distance < slots->size; distance++) {
            int rank = (slots->rank + distance) % slots->size, from = slots->size + rank;
            size_t size = pc_piece_size(&task->blocks[from], i * share, share);
            if (!size) continue;
            const char *slot = pc_slots_read(slots, w, first + i, rank, share * (size_t)(slots->size - 1));
            if (!slot) return -1;
            slot += pc_share_offset(slots->rank, rank, share);
            write_piece(slots, task->blocks[from].out, pc_strides_of(task, from), slot, i * share, size);
            pc_count_bytes(&w->bytes_received, size);
        }
        pc_slots_finish(slots, first + i);
    }
    return 0;
}
