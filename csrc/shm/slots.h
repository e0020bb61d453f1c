/* Shared-memory slots: each rank has a ring of buffers, in which it publishes data for all the others.
 *
 * All ranks count the same steps. In a step a rank may publish once, in the next of its slots, and read
 * what any other has published; it then declares the step finished. A slot is reused only when every
 * rank has finished the step that last used it.
 *
 * Ordering: a slot's sequence number is released after its data is written, and acquired before the data
 * is read. `finished` is released after the last read of a step, and acquired, directly or through a
 * later sequence number, before the slot is written again. */
#pragma once
#include "base/copying.h"
#include "control/wait.h"

#define PC_SLOTS 8
#define PC_SLOT_BYTES ((size_t)64 << 10)
#define PC_SHORT_BYTES 240 /* short data runs on into `data`, up to the end of the slot's fourth cache line */
#define PC_MOST_SLOT_RANKS (PC_SLOT_BYTES / 64) /* a slot must hold a cache line for each rank */

typedef struct {
    /* (step + 1) * PC_SLOTS, plus how far the writer's `finished` is behind the step. That spares
     * readers a cache miss on `finished` when they come to publish. */
    _Alignas(PC_LINE) _Atomic uint64_t sequence;
    uint64_t history_hash;
    char short_data[48]; /* short data starts here, so it arrives in the sequence number's cache line */
    char data[PC_SLOT_BYTES];
} pc_slot;

/* One rank's part of the shared memory. */
typedef struct {
    _Alignas(PC_LINE) _Atomic uint64_t finished; /* how many steps it has finished */
    _Alignas(PC_LINE) _Atomic bool aborted; /* it failed in a call in which peers used its arrays */
    _Atomic int core; /* 1 + the core on which it last had to wait */
    pc_doorbell doorbell; /* it rings when the rank publishes or finishes */
    pc_slot ring[PC_SLOTS];
} pc_rank_slots;

/* This rank's private view of the slots. */
typedef struct {
    pc_rank_slots *ranks; /* in shared memory */
    int rank, size;
    const int *members; /* their ranks in the communicator, which may have more on other hosts */
    uint64_t finished;
    bool cross_memory_denied;
    bool nontemporal_out; /* this call's result is too large for the cache */
    pc_copy_tuner tuner;
    uint64_t *guard_page; /* see cross_memory.c */
    _Alignas(64) char scratch[PC_SLOT_BYTES];
    uint64_t known_finished[]; /* for each rank, a lower bound on its `finished` */
} pc_slots;

static inline size_t pc_slots_size(int size) { return (size_t)size * sizeof(pc_rank_slots); }
static inline bool pc_slots_has_aborted(pc_slots *slots) { return slots->ranks[slots->rank].aborted; }
pc_slots *pc_slots_open(char *memory, int rank, int size, const int *members); /* `memory` starts as zeros */
void pc_slots_close(pc_slots *slots);

/* These wait until `rank` has finished `step`, or published in it. The first returns 0, or -1 on failure;
 * the second returns the sequence number, or 0 on failure. */
int pc_slots_wait_for_finish(pc_slots *slots, pc_waiter *w, uint64_t step, int rank);
uint64_t pc_slots_wait_for_publish(pc_slots *slots, pc_waiter *w, uint64_t step, int rank);

enum { PC_DECLINED = 1 }; /* the algorithm cannot do this call, and all ranks know that */

/* The last step of a call in which ranks used each other's arrays. Returns 0 once all are `done`,
 * PC_DECLINED if one is not, or -1 on failure. */
int pc_slots_confirm(pc_slots *slots, pc_waiter *w, bool done);

static inline pc_slot *pc_slot_of(pc_slots *slots, uint64_t step, int rank) {
    return &slots->ranks[rank].ring[step % PC_SLOTS];
}

/* The writer and its readers pass the same `size`: a bound on the data that all of them know. */
static inline char *pc_slot_data(pc_slot *slot, size_t size) {
    return (char *)slot + (size <= PC_SHORT_BYTES ? offsetof(pc_slot, short_data) : offsetof(pc_slot, data));
}

/* Waits until this rank's slot for `step` is free. Returns where to write, or NULL on failure. */
static inline char *pc_slots_claim(pc_slots *slots, pc_waiter *w, uint64_t step, size_t size) {
    for (int rank = 0; rank < slots->size; rank++)
        if (slots->known_finished[rank] + PC_SLOTS <= step && pc_slots_wait_for_finish(slots, w, step - PC_SLOTS, rank))
            return NULL;
    return pc_slot_data(pc_slot_of(slots, step, slots->rank), size);
}

static inline void pc_slots_publish(pc_slots *slots, pc_waiter *w, uint64_t step, size_t written) {
    pc_slot *slot = pc_slot_of(slots, step, slots->rank);
    slot->history_hash = w->history_hash;
    atomic_store_explicit(&slot->sequence, (step + 1) * PC_SLOTS + (step - slots->finished), memory_order_release);
    pc_doorbell_ring(&slots->ranks[slots->rank].doorbell);
    pc_count_bytes(&w->bytes_sent, written);
}

/* Waits until `rank` has published in `step`. Returns its data, or NULL on failure. */
static inline const char *pc_slots_read(pc_slots *slots, pc_waiter *w, uint64_t step, int rank, size_t size) {
    pc_slot *slot = pc_slot_of(slots, step, rank);
    uint64_t sequence = atomic_load_explicit(&slot->sequence, memory_order_acquire);
    if (sequence / PC_SLOTS != step + 1 && !(sequence = pc_slots_wait_for_publish(slots, w, step, rank))) return NULL;
    if (slot->history_hash != w->history_hash) {
        pc_monitor_mismatch(w->monitor, slots->members[rank]);
        return NULL;
    }
    slots->known_finished[rank] = pc_max(slots->known_finished[rank], step - sequence % PC_SLOTS);
    return pc_slot_data(slot, size);
}

static inline void pc_slots_finish(pc_slots *slots, uint64_t step) {
    slots->finished = slots->known_finished[slots->rank] = step + 1;
    atomic_store_explicit(&slots->ranks[slots->rank].finished, step + 1, memory_order_release);
    pc_doorbell_ring(&slots->ranks[slots->rank].doorbell);
}
