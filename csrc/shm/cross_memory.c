/* Cross-memory attach: ranks copy straight between each other's arrays, with Linux's process_vm_readv and
 * process_vm_writev. The slots carry only addresses.
 *
 * Data is copied once, and by the other ranks in parallel rather than by the root. The last wait keeps
 * each array valid until all copies are done. Here β is the kernel's copy, which costs twice a plain one.
 *
 *     broadcast         2α + nβ, or 2α + (p-1)/p · nβ if the root's output is its input
 *     gather, scatter   2α + n/p · β
 *     alltoall          2α + (p-1)/p · nβ, for n bytes a rank
 */
#define _GNU_SOURCE
#include "shm/cross_memory.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __linux__

#define STRIDE ((size_t)4 << 20) /* bytes between checks for a fault */

/* What a rank publishes, so that others can reach its arrays. */
typedef struct {
    pid_t pid;
    /* In another PID namespace `pid` is some other process, which will not have the cookie in its guard page. */
    uint64_t *guard_page;
    uint64_t cookie;
    bool needs_slots;
    char *data[]; /* a broadcast's input and output; else the block for each rank */
} peer_info;

/* Every copy starts with 8 bytes of the peer's guard page, which the peer makes inaccessible if it fails.
 * So a rank that was stopped, and wakes long after the others have moved on, cannot write to them. */
static bool copy(pc_waiter *w, const peer_info *peer, bool write, char *local, char *remote, size_t size) {
    uint64_t guard = 0;
    for (size_t at = 0; at < size; at += STRIDE) {
        size_t part = pc_min(size - at, STRIDE);
        struct iovec local_parts[] = {{&guard, sizeof guard}, {local + at, part}};
        struct iovec remote_parts[] = {{peer->guard_page + 1, sizeof guard}, {remote + at, part}};
        if (pc_monitor_failed(w->monitor)) return false;
        ssize_t copied = (write ? process_vm_writev : process_vm_readv)(peer->pid, local_parts, 2, remote_parts, 2, 0);
        if (copied != (ssize_t)(sizeof guard + part)) return false;
    }
    return true;
}

static bool has_cookie(pc_waiter *w, const peer_info *peer) {
    uint64_t cookie = 0;
    return copy(w, peer, false, (char *)&cookie, (char *)peer->guard_page, sizeof cookie) && cookie == peer->cookie;
}

/* A root that broadcasts in place has nothing to copy for itself, so it writes this much of each
 * rank's copy while they read the rest. */
static size_t written_by_root(const pc_slots *slots, const peer_info *root, size_t size) {
    return root->data[0] == root->data[1] ? size / (size_t)slots->size / 4096 * 4096 : 0;
}

static bool copy_with(pc_slots *slots, pc_waiter *w, const pc_task *task, int rank, const peer_info *ours,
                      const peer_info *peer) {
    const pc_block *whole = task->blocks;
    if (task->collective == PC_BROADCAST) {
        bool is_root = slots->rank == task->root;
        size_t head = written_by_root(slots, is_root ? ours : peer, whole->size);
        pc_count_bytes(is_root ? &w->bytes_sent : &w->bytes_received, whole->size);
        return is_root ? copy(w, peer, true, (char *)whole->in, peer->data[1], head)
                       : copy(w, peer, false, whole->out + head, peer->data[0] + head, whole->size - head);
    }
    const pc_block *own = &task->blocks[slots->rank], *theirs = &task->blocks[rank];
    if (task->collective == PC_ALLTOALL) {
        const pc_block *taken = &task->blocks[slots->size + rank];
        pc_count_bytes(&w->bytes_sent, theirs->size);
        pc_count_bytes(&w->bytes_received, taken->size);
        return copy(w, peer, false, taken->out, peer->data[slots->rank], taken->size);
    }
    bool gathers = task->collective == PC_GATHER;
    if (slots->rank == task->root) {
        pc_count_bytes(gathers ? &w->bytes_received : &w->bytes_sent, theirs->size);
        return true;
    }
    pc_count_bytes(gathers ? &w->bytes_sent : &w->bytes_received, own->size);
    return copy(w, peer, gathers, gathers ? (char *)own->in : own->out, peer->data[slots->rank], own->size);
}

/* An alltoall in place would overwrite what others have yet to read, and the kernel cannot follow strides. */
static bool needs_slots(const pc_slots *slots, const pc_task *task) {
    for (int rank = 0; rank < slots->size; rank++) {
        const pc_block *given = &task->blocks[rank], *taken = &task->blocks[slots->size + rank];
        if (rank != slots->rank && given->size && given->in == taken->out) return true;
    }
    return task->strides;
}

static void fill_info(pc_slots *slots, pc_waiter *w, const pc_task *task, peer_info *ours) {
    *slots->guard_page = pc_mix(w->history_hash, (uint64_t)slots->rank);
    *ours = (peer_info){.pid = getpid(), .guard_page = slots->guard_page, .cookie = *slots->guard_page};
    ours->needs_slots = task->collective == PC_ALLTOALL && needs_slots(slots, task);
    if (task->collective == PC_BROADCAST) {
        ours->data[0] = (char *)task->blocks->in;
        ours->data[1] = task->blocks->out;
        return;
    }
    for (int rank = 0; rank < slots->size; rank++)
        ours->data[rank] = task->collective == PC_GATHER ? task->blocks[rank].out : (char *)task->blocks[rank].in;
}

static int publish_and_copy(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    bool alltoall = task->collective == PC_ALLTOALL, done = true;
    size_t size = sizeof(peer_info) + (size_t)slots->size * sizeof(char *);
    uint64_t step = slots->finished;
    peer_info *ours = (peer_info *)pc_slots_claim(slots, w, step, size);
    if (!ours) return -1;
    fill_info(slots, w, task, ours);
    pc_slots_publish(slots, w, step, size);

    for (int rank = 0; alltoall && rank < slots->size; rank++) {
        const peer_info *peer = (const peer_info *)pc_slots_read(slots, w, step, rank, size);
        if (!peer) return -1;
        if (peer->needs_slots) {
            pc_slots_finish(slots, step);
            return PC_DECLINED;
        }
    }
    const pc_block *own = &task->blocks[task->collective == PC_BROADCAST ? 0 : slots->rank];
    if (own->in && own->out && own->in != own->out) memcpy(own->out, own->in, own->size);
    for (int distance = 1; distance < slots->size; distance++) {
        int rank = (slots->rank + distance) % slots->size;
        if (!alltoall && slots->rank != task->root && rank != task->root) continue;
        const peer_info *peer = (const peer_info *)pc_slots_read(slots, w, step, rank, size);
        if (!peer) return -1;
        done = done && has_cookie(w, peer) && copy_with(slots, w, task, rank, ours, peer);
    }
    pc_slots_finish(slots, step);
    int status = pc_slots_confirm(slots, w, done);
    slots->cross_memory_denied = status == PC_DECLINED; /* the system would refuse later calls too */
    return status;
}

int pc_shm_cross_memory(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    int status = publish_and_copy(slots, w, task);
    if (status < 0) {
        atomic_store(&slots->ranks[slots->rank].aborted, true);
        mprotect(slots->guard_page, 1, PROT_NONE);
    }
    return status;
}

#else

int pc_shm_cross_memory(pc_slots *slots, pc_waiter *w, const pc_task *task) {
    (void)slots, (void)w, (void)task;
    return PC_DECLINED;
}

#endif
