#define _GNU_SOURCE
#include "shm/cross_memory.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __linux__

#define STRIDE ((size_t)4 << 20) /* between looks at whether the peer is still there */

typedef struct {
    pid_t pid;
    /* In another PID namespace that number is some other process, which has not got the cookie at the guard_page. */
    uint64_t *guard_page;
    uint64_t cookie;
    char *data[]; /* the root's blocks in a gather or scatter; else the one block */
} offer;

/* Every copy starts with a word of the peer's guard_page, which the peer shuts if it gives up. So a rank
 * that was stopped, and wakes when the others have long gone on, can no longer write to them. */
static bool copy(pc_waiter *w, const offer *peer, bool write, char *local, char *remote, size_t size) {
    uint64_t knock = 0;
    for (size_t at = 0; at < size; at += STRIDE) {
        size_t part = pc_min(size - at, STRIDE);
        struct iovec here[] = {{&knock, sizeof knock}, {local + at, part}};
        struct iovec there[] = {{peer->guard_page + 1, sizeof knock}, {remote + at, part}};
        if (pc_monitor_failed(w->monitor) ||
            (write ? process_vm_writev : process_vm_readv)(peer->pid, here, 2, there, 2, 0) != (ssize_t)(sizeof knock + part))
            return false;
    }
    return true;
}

static bool is_genuine(pc_waiter *w, const offer *peer) {
    uint64_t cookie = 0;
    return copy(w, peer, false, (char *)&cookie, (char *)peer->guard_page, sizeof cookie) && cookie == peer->cookie;
}

/* A root that broadcasts in place has nothing to copy for itself, so it writes this much of each
 * rank's copy while they read the rest. */
static size_t written_by_root(const pc_slots *b, const offer *root, size_t size) {
    return root->data[0] == root->data[1] ? size / (size_t)b->size / 4096 * 4096 : 0;
}

static bool copy_with(pc_slots *b, pc_waiter *w, const pc_task *task, int rank, const offer *ours, const offer *peer) {
    const pc_block *whole = task->blocks;
    if (task->collective == PC_BROADCAST) {
        bool is_root = b->rank == task->root;
        size_t head = written_by_root(b, is_root ? ours : peer, whole->size);
        *(is_root ? &w->bytes_sent : &w->bytes_received) += whole->size;
        return is_root ? copy(w, peer, true, (char *)whole->in, peer->data[1], head)
                       : copy(w, peer, false, whole->out + head, peer->data[0] + head, whole->size - head);
    }
    const pc_block *own = &task->blocks[b->rank], *theirs = &task->blocks[rank];
    bool gathers = task->collective == PC_GATHER;
    if (b->rank == task->root) {
        *(gathers ? &w->bytes_received : &w->bytes_sent) += theirs->size;
        return true;
    }
    *(gathers ? &w->bytes_sent : &w->bytes_received) += own->size;
    return copy(w, peer, gathers, gathers ? (char *)own->in : own->out, peer->data[b->rank], own->size);
}

static int offer_and_copy(pc_slots *b, pc_waiter *w, const pc_task *task) {
    bool is_root = b->rank == task->root, done = true;
    const pc_block *own = &task->blocks[task->collective == PC_BROADCAST ? 0 : b->rank];
    size_t size = sizeof(offer) + (size_t)b->size * sizeof(char *);
    uint64_t step = b->finished;
    offer *ours = (offer *)pc_slots_claim(b, w, step, size);
    if (!ours) return -1;
    *ours = (offer){getpid(), b->guard_page, *b->guard_page = pc_mix(w->history_hash, (uint64_t)b->rank)};
    ours->data[0] = (char *)own->in;
    ours->data[1] = own->out;
    for (int rank = 0; is_root && task->collective != PC_BROADCAST && rank < b->size; rank++)
        ours->data[rank] = task->collective == PC_GATHER ? task->blocks[rank].out : (char *)task->blocks[rank].in;
    pc_slots_publish(b, w, step, size);

    if (own->in && own->out && own->in != own->out) memcpy(own->out, own->in, own->size);
    for (int distance = 1; distance < b->size; distance++) {
        int rank = (b->rank + distance) % b->size;
        if (!is_root && rank != task->root) continue;
        const offer *peer = (const offer *)pc_slots_read(b, w, step, rank, size);
        if (!peer) return -1;
        done = done && is_genuine(w, peer) && copy_with(b, w, task, rank, ours, peer);
    }
    pc_slots_finish(b, step);
    return pc_slots_conclude(b, w, done);
}

int pc_copy_across(pc_slots *b, pc_waiter *w, const pc_task *task) {
    int status = offer_and_copy(b, w, task);
    if (status < 0) {
        atomic_store(&b->columns[b->rank].withdrawn, true);
        mprotect(b->guard_page, 1, PROT_NONE);
    }
    return status;
}

#else

int pc_copy_across(pc_slots *b, pc_waiter *w, const pc_task *task) { return PC_DECLINED; }

#endif
