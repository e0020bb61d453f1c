#include "transports/fifos.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/copying.h"
#include "base/platform.h"
#include "transports/inboxes.h"

/* The writer releases `written` after the bytes, and the reader releases `read` after copying them
 * out; each acquires the other's counter. Neither wraps in practice. */
typedef struct {
    _Alignas(PC_LINE) _Atomic uint64_t written;
    uint64_t known_read; /* the writer's cached copy of `read`, which saves most cache misses */
    _Alignas(PC_LINE) _Atomic uint64_t read;
    _Alignas(PC_LINE) char data[];
} fifo;

typedef struct {
    pc_transport transport;
    pc_doorbell (*doorbells)[2]; /* by local rank and channel */
    char *memory;
    size_t capacity;
    pc_copy_tuner tuners[2]; /* by channel, since each has a thread of its own */
    int local_rank, local_size, local_ranks[];
} fifos;

static size_t fifo_count(int local_size) { return 2 * (size_t)local_size * (size_t)(local_size - 1); }

/* The number of FIFOs grows as the square of the ranks. These limits keep them within 16 MiB. */
enum { MOST_FIFO_RANKS = 8 };
static size_t capacity_for(int local_size) { return local_size <= 6 ? 256 << 10 : 128 << 10; }

static size_t doorbells_size(int local_size) { return (size_t)local_size * sizeof(pc_doorbell[2]); }

size_t pc_fifos_size(int local_size) {
    if (local_size > MOST_FIFO_RANKS) return pc_inboxes_size(local_size);
    return doorbells_size(local_size) + fifo_count(local_size) * (sizeof(fifo) + capacity_for(local_size));
}

static fifo *fifo_for(const fifos *all, const pc_message *m) {
    int peer = all->local_ranks[m->peer];
    int from = m->sending ? all->local_rank : peer, to = m->sending ? peer : all->local_rank;
    size_t index = 2 * (size_t)(from * (all->local_size - 1) + to - (to > from)) + (size_t)m->channel;
    return (fifo *)(all->memory + index * (sizeof(fifo) + all->capacity));
}

static void copy(fifos *all, fifo *ring, pc_message *m, uint64_t position, size_t size) {
    size_t capacity = all->capacity;
    while (size) {
        size_t at = position & (capacity - 1);
        size_t part = pc_min(pc_min(size, m->spans->iov_len), capacity - at);
        if (m->sending) pc_tuned_copy(&all->tuners[m->channel], ring->data + at, m->spans->iov_base, part);
        else if (m->nontemporal) pc_stream(m->spans->iov_base, ring->data + at, part);
        else pc_copy(m->spans->iov_base, ring->data + at, part);
        pc_message_advance(m, part);
        position += part;
        size -= part;
    }
}

enum { SHORT_PIECE_BYTES = 16 << 10 };

/* A quarter of the FIFO is published at a time, or less of a short message, so that both ends copy at once. */
static void move(pc_transport *transport, pc_message *m) {
    fifos *all = (fifos *)transport;
    fifo *ring = fifo_for(all, m);
    size_t capacity = all->capacity;
    _Atomic uint64_t *own = m->sending ? &ring->written : &ring->read;
    size_t piece = m->total < capacity / 2 ? pc_min(capacity / 4, SHORT_PIECE_BYTES) : capacity / 4;
    for (size_t budget = capacity; budget && m->moved < m->total; budget -= piece) {
        uint64_t position = atomic_load_explicit(own, memory_order_relaxed);
        size_t size = pc_min(m->total - m->moved, piece);
        if (m->sending) {
            if (position + size > ring->known_read + capacity)
                ring->known_read = atomic_load_explicit(&ring->read, memory_order_acquire);
            size = pc_min(size, ring->known_read + capacity - position);
        } else {
            size = pc_min(size, atomic_load_explicit(&ring->written, memory_order_acquire) - position);
        }
        if (!size) return;
        copy(all, ring, m, position, size);
        atomic_store_explicit(own, position + size, memory_order_release);
        pc_doorbell_ring(&all->doorbells[all->local_ranks[m->peer]][m->channel]);
    }
}

static void close_fifos(pc_transport *transport) { free(transport); }

pc_transport *pc_fifos_open(char *memory, int local_rank, int local_size, const int *local_ranks, int size) {
    if (local_size > MOST_FIFO_RANKS) return pc_inboxes_open(memory, local_rank, local_size, local_ranks, size);
    fifos *all = malloc(sizeof *all + (size_t)size * sizeof(int));
    if (!all) return NULL;
    *all = (fifos){.transport = {.move = move, .close = close_fifos},
                   .doorbells = (void *)memory,
                   .memory = memory + doorbells_size(local_size),
                   .capacity = capacity_for(local_size),
                   .local_rank = local_rank,
                   .local_size = local_size};
    all->transport.doorbells = all->doorbells[local_rank];
    memcpy(all->local_ranks, local_ranks, (size_t)size * sizeof(int));
    return &all->transport;
}
