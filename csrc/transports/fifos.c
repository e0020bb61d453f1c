#include "transports/fifos.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/platform.h"
#include "shm/copying.h"

/* The writer releases `written` after the bytes, and the reader releases `read` after copying them
 * out; each acquires the other's counter. Neither wraps in practice. */
typedef struct {
    _Alignas(PC_LINE) _Atomic uint64_t written;
    uint64_t known_read; /* the writer's last look at `read`, which saves most cache misses */
    _Alignas(PC_LINE) _Atomic uint64_t read;
    _Alignas(PC_LINE) char data[];
} ring;

typedef struct {
    pc_link link;
    char *memory;
    size_t capacity;
    int local_rank, local_size, local_ranks[];
} rings;

static size_t ring_count(int local_size) { return 2 * (size_t)local_size * (size_t)(local_size - 1); }

/* The number of rings grows as the square of the ranks, so they shrink to stay near 16 MiB in all. */
static size_t capacity_for(int local_size) {
    size_t capacity = 1 << 18;
    while (capacity > 1 << 11 && capacity * ring_count(local_size) > 1 << 24) capacity /= 2;
    return capacity;
}

size_t pc_rings_size(int local_size) {
    return ring_count(local_size) * (sizeof(ring) + capacity_for(local_size));
}

static ring *ring_for(const rings *all, const pc_message *m) {
    int peer = all->local_ranks[m->peer];
    int from = m->sending ? all->local_rank : peer, to = m->sending ? peer : all->local_rank;
    size_t index = 2 * (size_t)(from * (all->local_size - 1) + to - (to > from)) + (size_t)m->lane;
    return (ring *)(all->memory + index * (sizeof(ring) + all->capacity));
}

static void copy(ring *r, size_t capacity, pc_message *m, uint64_t position, size_t size) {
    while (size) {
        size_t at = position & (capacity - 1);
        size_t part = pc_min(pc_min(size, m->spans->iov_len), capacity - at);
        if (m->sending) pc_copy(r->data + at, m->spans->iov_base, part);
        else pc_copy(m->spans->iov_base, r->data + at, part);
        pc_message_advance(m, part);
        position += part;
        size -= part;
    }
}

/* A quarter of the ring is published at a time, so that both ends copy at once. */
static void move(pc_link *link, pc_message *m) {
    rings *all = (rings *)link;
    ring *r = ring_for(all, m);
    size_t capacity = all->capacity;
    _Atomic uint64_t *own = m->sending ? &r->written : &r->read;
    for (int quarter = 0; quarter < 4 && m->moved < m->total; quarter++) {
        uint64_t position = atomic_load_explicit(own, memory_order_relaxed);
        size_t size = pc_min(m->total - m->moved, capacity / 4);
        if (m->sending) {
            if (position + size > r->known_read + capacity)
                r->known_read = atomic_load_explicit(&r->read, memory_order_acquire);
            size = pc_min(size, r->known_read + capacity - position);
        } else {
            size = pc_min(size, atomic_load_explicit(&r->written, memory_order_acquire) - position);
        }
        if (!size) return;
        copy(r, capacity, m, position, size);
        atomic_store_explicit(own, position + size, memory_order_release);
    }
}

static size_t arrived(pc_link *link, int peer) {
    ring *r = ring_for((rings *)link, &(pc_message){.peer = peer, .lane = PC_MAIL_LANE});
    return atomic_load_explicit(&r->written, memory_order_acquire) -
           atomic_load_explicit(&r->read, memory_order_relaxed);
}

static void close_rings(pc_link *link) { free(link); }

pc_link *pc_rings_open(char *memory, int local_rank, int local_size, const int *local_ranks, int size) {
    rings *all = malloc(sizeof *all + (size_t)size * sizeof(int));
    if (!all) return NULL;
    *all = (rings){{.move = move, .close = close_rings, .arrived = arrived},
                   memory, capacity_for(local_size), local_rank, local_size};
    memcpy(all->local_ranks, local_ranks, (size_t)size * sizeof(int));
    return &all->link;
}
