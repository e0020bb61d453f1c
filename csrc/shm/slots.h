/* The slots: shared memory on which each rank posts for all the others to read.
 *
 * All ranks count the same steps. In a step a rank may post once, into the next of its slots, and
 * read any other's post; it then declares the step finished. A slot is reused only when every rank
 * has finished the step that last used it.
 *
 * Ordering: a post's sequence is released after its data and acquired before reading it; `finished` is
 * released after the last read of a step and acquired, directly or through a later sequence, before
 * the slot is written again. */
#pragma once
#include "control/wait.h"
#include "base/copying.h"

#define PC_SLOTS 8
#define PC_SLOT_BYTES ((size_t)64 << 10)
#define PC_MOST_SLOT_RANKS (PC_SLOT_BYTES / 64) /* a slot must hold a cache line for each */

typedef struct {
    /* (step + 1) * PC_SLOTS, plus how far the poster's `finished` is behind the step. That spares
     * readers a cache miss on `finished` when they come to post themselves. */
    _Alignas(PC_LINE) _Atomic uint64_t sequence;
    uint64_t history_hash;
    char close_by[48]; /* a short post starts here, and arrives in the sequence's own cache line */
    char data[PC_SLOT_BYTES];
} pc_slot;

typedef struct {
    _Alignas(PC_LINE) _Atomic uint64_t finished;
    _Alignas(PC_LINE) _Atomic bool withdrawn; /* it gave up on a call in which peers used its arrays */
    _Atomic int core;                         /* 1 + the one on which it last waited a while */
    pc_slot slots[PC_SLOTS];
} pc_column;

typedef struct {
    pc_column *columns; /* by rank */
    int rank, size;
    uint64_t finished;
    bool cross_memory_denied;
    bool streams_out; /* this call's result is too large for the cache */
    pc_copy_tuner tuner;
    uint64_t *guard_page; /* a page for cross_memory.c */
    _Alignas(64) char spare[PC_SLOT_BYTES];
    uint64_t known_finished[];
} pc_slots;

static inline size_t pc_slots_size(int size) { return (size_t)size * sizeof(pc_column); }
static inline bool pc_slots_has_withdrawn(pc_slots *b) { return b->columns[b->rank].withdrawn; }
pc_slots *pc_slots_open(char *memory, int rank, int size); /* `memory` starts as zeros */
void pc_slots_close(pc_slots *b);

int pc_slots_wait_for_finish(pc_slots *b, pc_waiter *w, uint64_t step, int rank);
uint64_t pc_slots_wait_for_publish(pc_slots *b, pc_waiter *w, uint64_t step, int rank);

enum { PC_DECLINED = 1 }; /* a shortcut could not do it, and all ranks know */

/* The last step of a call in which ranks used each other's arrays: 0 once all are `done`,
 * PC_DECLINED if one is not, or -1 on failure. */
int pc_slots_conclude(pc_slots *b, pc_waiter *w, bool done);

static inline pc_slot *pc_slot_of(pc_slots *b, uint64_t step, int rank) {
    return &b->columns[rank].slots[step % PC_SLOTS];
}

/* Poster and readers pass the same `size`: a bound on the post that all of them know. */
static inline char *pc_slot_data(pc_slot *slot, size_t size) {
    return (char *)slot + (size <= 240 ? offsetof(pc_slot, close_by) : offsetof(pc_slot, data));
}

/* Where to write this rank's post, or NULL on failure. */
static inline char *pc_slots_claim(pc_slots *b, pc_waiter *w, uint64_t step, size_t size) {
    for (int rank = 0; rank < b->size; rank++)
        if (b->known_finished[rank] + PC_SLOTS <= step && pc_slots_wait_for_finish(b, w, step - PC_SLOTS, rank))
            return NULL;
    return pc_slot_data(pc_slot_of(b, step, b->rank), size);
}

static inline void pc_slots_publish(pc_slots *b, pc_waiter *w, uint64_t step, size_t written) {
    pc_slot *slot = pc_slot_of(b, step, b->rank);
    slot->history_hash = w->history_hash;
    atomic_store_explicit(&slot->sequence, (step + 1) * PC_SLOTS + (step - b->finished), memory_order_release);
    w->bytes_sent += written;
}

/* Another rank's post, or NULL on failure. */
static inline const char *pc_slots_read(pc_slots *b, pc_waiter *w, uint64_t step, int rank, size_t size) {
    pc_slot *slot = pc_slot_of(b, step, rank);
    uint64_t sequence = atomic_load_explicit(&slot->sequence, memory_order_acquire);
    if (sequence / PC_SLOTS != step + 1 && !(sequence = pc_slots_wait_for_publish(b, w, step, rank))) return NULL;
    if (slot->history_hash != w->history_hash) {
        pc_monitor_mismatch(w->monitor, rank);
        return NULL;
    }
    b->known_finished[rank] = pc_max(b->known_finished[rank], step - sequence % PC_SLOTS);
    return pc_slot_data(slot, size);
}

static inline void pc_slots_finish(pc_slots *b, uint64_t step) {
    b->finished = b->known_finished[b->rank] = step + 1;
    atomic_store_explicit(&b->columns[b->rank].finished, step + 1, memory_order_release);
}
