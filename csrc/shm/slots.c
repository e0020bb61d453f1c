#define _GNU_SOURCE
#include "shm/slots.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { OVERSUBSCRIBED_SPINS = 150, SAME_CORE_SPINS = 40 };

pc_slots *pc_slots_open(char *memory, int rank, int size, const int *members) {
    size_t known = (size_t)size * sizeof(uint64_t), listed = (size_t)size * sizeof *members;
    pc_slots *slots = aligned_alloc(64, pc_round_up(sizeof *slots + known + listed, 64));
    if (!slots) return NULL;
    memset(slots, 0, sizeof *slots + known);
    slots->guard_page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slots->guard_page == MAP_FAILED) {
        free(slots);
        return NULL;
    }
    slots->ranks = (pc_rank_slots *)memory;
    slots->rank = rank;
    slots->size = size;
    slots->members = memcpy(slots->known_finished + size, members, listed);
    return slots;
}

void pc_slots_close(pc_slots *slots) {
    if (!pc_slots_has_aborted(slots)) munmap(slots->guard_page, 1); /* else it must stay inaccessible */
    free(slots);
}

static int sleep_on(pc_slots *slots, pc_waiter *w, int rank) {
    w->doorbell = &slots->ranks[rank].doorbell;
    return pc_sleep(w, &slots->members[rank], 1, NULL, 0);
}

int pc_slots_wait_for_finish(pc_slots *slots, pc_waiter *w, uint64_t step, int rank) {
    uint64_t *known = &slots->known_finished[rank];
    while ((*known = atomic_load_explicit(&slots->ranks[rank].finished, memory_order_acquire)) <= step)
        if (!pc_spin(w) && sleep_on(slots, w, rank)) return -1;
    pc_wait_end(w);
    return 0;
}

static bool has_published(pc_slots *slots, uint64_t step, int rank) {
    return atomic_load_explicit(&pc_slot_of(slots, step, rank)->sequence, memory_order_relaxed) / PC_SLOTS > step;
}

/* Is there a rank that was last seen on this core and has yet to publish? */
static bool is_core_needed(pc_slots *slots, uint64_t step) {
#ifdef __linux__
    int core = sched_getcpu() + 1;
    _Atomic int *own = &slots->ranks[slots->rank].core;
    if (atomic_load_explicit(own, memory_order_relaxed) != core)
        atomic_store_explicit(own, core, memory_order_relaxed);
    for (int other = 0; other < slots->size; other++)
        if (other != slots->rank && atomic_load_explicit(&slots->ranks[other].core, memory_order_relaxed) == core &&
            !has_published(slots, step, other))
            return true;
    return false;
#else
    (void)slots, (void)step;
    return true;
#endif
}

/* When ranks outnumber cores, yielding to a rank that only waits too costs two context switches. So once
 * all ranks on this core have published, we spin for about that long before we yield. */
uint64_t pc_slots_wait_for_publish(pc_slots *slots, pc_waiter *w, uint64_t step, int rank) {
    pc_slot *slot = pc_slot_of(slots, step, rank);
    uint64_t sequence;
    if (!w->spins && !is_core_needed(slots, step))
        for (int poll = 0; poll < OVERSUBSCRIBED_SPINS && !has_published(slots, step, rank); poll++) pc_relax();
    while ((sequence = atomic_load_explicit(&slot->sequence, memory_order_acquire)) / PC_SLOTS != step + 1) {
        /* The scheduler may put several ranks on one core even if there are enough cores. */
        if (w->polls == SAME_CORE_SPINS && w->spins > SAME_CORE_SPINS && is_core_needed(slots, step))
            w->polls = w->spins;
        if (!pc_spin(w) && sleep_on(slots, w, rank)) return 0;
    }
    pc_wait_end(w);
    return sequence;
}

/* No rank returns before all have published here, unless it fails. Its program may then have changed the
 * array that we were reading, and `aborted` tells us so. */
int pc_slots_confirm(pc_slots *slots, pc_waiter *w, bool done) {
    uint64_t step = slots->finished;
    char *ours = pc_slots_claim(slots, w, step, 1);
    if (!ours) return -1;
    *ours = done;
    pc_slots_publish(slots, w, step, 1);
    for (int rank = 0; rank < slots->size; rank++) {
        const char *theirs = pc_slots_read(slots, w, step, rank, 1);
        if (!theirs) return -1;
        done = done && *theirs;
    }
    pc_slots_finish(slots, step);
    for (int rank = 0; rank < slots->size; rank++)
        while (atomic_load(&slots->ranks[rank].aborted)) /* wait for its fault to reach us */
            if (!pc_spin(w) && sleep_on(slots, w, rank)) return -1;
    return done ? 0 : PC_DECLINED;
}
