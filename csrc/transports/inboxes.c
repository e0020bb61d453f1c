/* An inbox is a pool of cells. A sender takes empty cells, fills them and marks them full. The owner sorts them by
 * sender, reads each sender's in order, and marks them empty again. No rank waits for a lock, so one that stops
 * holds up only its own cells.
 *
 * A sender may have WINDOW cells unread, so a few senders can fill an inbox with data that its owner does not want
 * yet. If that shuts out a sender that it does want, it moves those cells to private memory. They still count towards
 * their senders' windows, which bounds that memory. So each pair behaves as if it had a FIFO of its own. */
#include "transports/inboxes.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/copying.h"
#include "base/platform.h"

enum { CELLS = 64, CELL_BYTES = 4096, WINDOW = 32, BATCH = 8 };

typedef struct {
    int sender;
    uint32_t sequence, size;
    _Alignas(64) char data[CELL_BYTES];
} cell;

/* The only shared state that grows with the pairs of ranks. */
typedef struct {
    _Atomic uint8_t unread; /* cells */
    _Atomic bool shut_out;  /* it has found no empty cell */
} sender_state;

/* Both sets have a bit for each cell. The owner releases `taken` after copying out, and a sender acquires it before
 * copying in; the sender releases `full` after that, and the owner acquires it. The rest orders no data. */
typedef struct {
    _Alignas(PC_LINE) _Atomic uint64_t taken;
    _Alignas(PC_LINE) _Atomic uint64_t full;
    _Alignas(PC_LINE) cell cells[CELLS];
    sender_state senders[];
} inbox;

/* What this rank knows of one peer on one channel. */
typedef struct {
    uint32_t sent, read;   /* cells */
    uint32_t offset;       /* into the cell being read */
    uint64_t starved_at;   /* `emptied` + 1 when we last found it shut out */
    cell *arrived[WINDOW]; /* by sequence: in our inbox, or set aside */
} pair;

typedef struct {
    _Alignas(PC_LINE) pair *pairs; /* by local rank */
    uint64_t sorted;               /* the cells of our inbox that `pairs` point to */
    uint64_t emptied;              /* how often we have emptied some */
    pc_copy_tuner tuner;
} channel_state;

typedef struct {
    pc_transport transport;
    char *memory;
    channel_state channels[2];
    int local_rank, local_size, local_ranks[];
} inboxes;

static size_t inbox_size(int local_size) {
    return pc_round_up(sizeof(inbox) + (size_t)local_size * sizeof(sender_state), PC_LINE);
}

static size_t doorbells_size(int local_size) { return (size_t)local_size * sizeof(pc_doorbell[2]); }

size_t pc_inboxes_size(int local_size) {
    return doorbells_size(local_size) + 2 * (size_t)local_size * inbox_size(local_size);
}

static inbox *inbox_of(const inboxes *all, int rank, int channel) {
    size_t index = 2 * (size_t)rank + (size_t)channel;
    return (inbox *)(all->memory + doorbells_size(all->local_size) + index * inbox_size(all->local_size));
}

static void ring(const inboxes *all, int rank, int channel) {
    pc_doorbell_ring((pc_doorbell *)all->memory + 2 * rank + channel);
}

/* Takes up to `count` empty cells, and returns their set. */
static uint64_t take(inbox *box, size_t count) {
    uint64_t taken = atomic_load_explicit(&box->taken, memory_order_relaxed), ours;
    do {
        uint64_t rest = ~taken;
        for (size_t i = 0; i < count; i++) rest &= rest - 1;
        ours = ~taken & ~rest;
    } while (ours && !atomic_compare_exchange_weak_explicit(&box->taken, &taken, taken | ours, memory_order_acquire,
                                                            memory_order_relaxed));
    return ours;
}

/* Copies up to `size` bytes between `data` and the message, and returns how many. */
static size_t copy(inboxes *all, pc_message *m, char *data, size_t size) {
    size = pc_min(size, m->total - m->moved);
    for (size_t done = 0, part; done < size; done += part) {
        part = pc_min(size - done, m->spans->iov_len);
        if (m->sending) pc_tuned_copy(&all->channels[m->channel].tuner, data + done, m->spans->iov_base, part);
        else if (m->nontemporal) pc_stream(m->spans->iov_base, data + done, part);
        else pc_copy(m->spans->iov_base, data + done, part);
        pc_message_advance(m, part);
    }
    return size;
}

static bool send_batch(inboxes *all, int peer, pc_message *m) {
    inbox *box = inbox_of(all, peer, m->channel);
    sender_state *own = &box->senders[all->local_rank];
    size_t needed = (m->total - m->moved + sizeof box->cells->data - 1) / sizeof box->cells->data;
    size_t room = WINDOW - (size_t)atomic_load_explicit(&own->unread, memory_order_relaxed);
    if (!room) return false;
    uint64_t ours = take(box, pc_min(pc_min(needed, room), BATCH));
    if (atomic_load_explicit(&own->shut_out, memory_order_relaxed) != !ours) {
        atomic_store_explicit(&own->shut_out, !ours, memory_order_relaxed);
        if (!ours) ring(all, peer, m->channel);
    }
    if (!ours) return false;
    for (uint64_t left = ours; left; left &= left - 1) {
        cell *c = &box->cells[__builtin_ctzll(left)];
        c->sender = all->local_rank;
        c->sequence = all->channels[m->channel].pairs[peer].sent++;
        c->size = (uint32_t)copy(all, m, c->data, sizeof c->data);
    }
    atomic_fetch_add_explicit(&own->unread, (uint8_t)__builtin_popcountll(ours), memory_order_relaxed);
    atomic_fetch_or_explicit(&box->full, ours, memory_order_release);
    ring(all, peer, m->channel);
    return true;
}

static cell **place_of(channel_state *channel, const cell *c) {
    return &channel->pairs[c->sender].arrived[c->sequence % WINDOW];
}

static void sort_arrivals(channel_state *channel, inbox *box) {
    if (!atomic_load_explicit(&box->full, memory_order_relaxed)) return;
    uint64_t full = atomic_exchange_explicit(&box->full, 0, memory_order_acquire);
    channel->sorted |= full;
    for (; full; full &= full - 1) {
        cell *c = &box->cells[__builtin_ctzll(full)];
        *place_of(channel, c) = c;
    }
}

static void empty(channel_state *channel, inbox *box, uint64_t cells) {
    if (!cells) return;
    channel->sorted &= ~cells;
    channel->emptied++;
    atomic_fetch_and_explicit(&box->taken, ~cells, memory_order_release);
}

/* Returns the cell's bit, or frees it and returns 0 if it was set aside. */
static uint64_t finish_with(inbox *box, cell *c) {
    uintptr_t index = ((uintptr_t)c - (uintptr_t)box->cells) / sizeof *c;
    if (index < CELLS) return (uint64_t)1 << index;
    free(c);
    return 0;
}

/* Moves the cells that have arrived to private memory. Returns false if that has run out. */
static bool set_aside(channel_state *channel, inbox *box) {
    while (channel->sorted) {
        int index = __builtin_ctzll(channel->sorted);
        const cell *c = &box->cells[index];
        cell *private = aligned_alloc(_Alignof(cell), sizeof *c);
        if (!private) return false;
        pc_copy((char *)private, (const char *)c, offsetof(cell, data) + c->size);
        *place_of(channel, c) = private;
        empty(channel, box, (uint64_t)1 << index);
    }
    return true;
}

/* Helps a peer that we wait for to an empty cell. Our caller's other receives may be about to empty some, which costs
 * no copy, so cells are set aside only if it has come back to this peer with none emptied. */
static void make_room(inboxes *all, inbox *box, int peer, pc_message *m) {
    channel_state *channel = &all->channels[m->channel];
    if (!~atomic_load_explicit(&box->taken, memory_order_relaxed)) {
        bool again = channel->pairs[peer].starved_at == channel->emptied + 1;
        channel->pairs[peer].starved_at = channel->emptied + 1;
        if (!again) return;
        if (!set_aside(channel, box)) m->error = ENOMEM;
    }
    ring(all, peer, m->channel);
}

static bool receive_batch(inboxes *all, int peer, pc_message *m) {
    inbox *box = inbox_of(all, all->local_rank, m->channel);
    channel_state *channel = &all->channels[m->channel];
    pair *from = &channel->pairs[peer];
    if (!from->arrived[from->read % WINDOW]) sort_arrivals(channel, box);
    if (!from->arrived[from->read % WINDOW]) {
        if (atomic_load_explicit(&box->senders[peer].shut_out, memory_order_relaxed)) make_room(all, box, peer, m);
        return false;
    }
    uint64_t finished = 0;
    uint8_t count = 0;
    for (cell *c; count < BATCH && (c = from->arrived[from->read % WINDOW]); count++) {
        from->offset += (uint32_t)copy(all, m, c->data + from->offset, c->size - from->offset);
        if (from->offset < c->size) break;
        from->arrived[from->read++ % WINDOW] = NULL;
        from->offset = 0;
        finished |= finish_with(box, c);
    }
    if (count) {
        empty(channel, box, finished);
        atomic_fetch_sub_explicit(&box->senders[peer].unread, count, memory_order_relaxed);
        ring(all, peer, m->channel);
    }
    return true;
}

static void move(pc_transport *transport, pc_message *m) {
    inboxes *all = (inboxes *)transport;
    int peer = all->local_ranks[m->peer];
    for (int batch = 0; batch < WINDOW / BATCH && m->moved < m->total; batch++)
        if (!(m->sending ? send_batch : receive_batch)(all, peer, m)) return;
}

static void close_inboxes(pc_transport *transport) {
    inboxes *all = (inboxes *)transport;
    for (int channel = 0; channel < 2; channel++) {
        pair *pairs = all->channels[channel].pairs;
        for (int peer = 0; pairs && peer < all->local_size; peer++)
            for (int i = 0; i < WINDOW; i++)
                finish_with(inbox_of(all, all->local_rank, channel), pairs[peer].arrived[i]);
        free(pairs);
    }
    free(all);
}

pc_transport *pc_inboxes_open(char *memory, int local_rank, int local_size, const int *local_ranks, int size) {
    inboxes *all = aligned_alloc(PC_LINE, pc_round_up(sizeof *all + (size_t)size * sizeof(int), PC_LINE));
    if (!all) return NULL;
    *all = (inboxes){.transport = {.move = move, .close = close_inboxes},
                     .memory = memory,
                     .local_rank = local_rank,
                     .local_size = local_size};
    all->transport.doorbells = (pc_doorbell *)memory + 2 * local_rank;
    memcpy(all->local_ranks, local_ranks, (size_t)size * sizeof(int));
    for (int channel = 0; channel < 2; channel++)
        if (!(all->channels[channel].pairs = calloc((size_t)local_size, sizeof(pair)))) {
            close_inboxes(&all->transport);
            return NULL;
        }
    return &all->transport;
}
