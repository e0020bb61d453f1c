#define _GNU_SOURCE
#include "shm/slots.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { CROWDED_SPINS = 150, STACKED_SPINS = 40 };

pc_slots *pc_slots_open(char *memory, int rank, int size) {
    size_t known = (size_t)size * sizeof(uint64_t);
    pc_slots *b = aligned_alloc(64, pc_round_up(sizeof *b + known, 64));
    if (!b) return NULL;
    memset(b, 0, sizeof *b + known);
    b->guard_page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (b->guard_page == MAP_FAILED) {
        free(b);
        return NULL;
    }
    b->columns = (pc_column *)memory;
    b->rank = rank;
    b->size = size;
    return b;
}

void pc_slots_close(pc_slots *b) {
    if (!pc_slots_has_withdrawn(b)) munmap(b->guard_page, 1); /* else it must stay shut */
    free(b);
}

int pc_slots_wait_for_finish(pc_slots *b, pc_waiter *w, uint64_t step, int rank) {
    uint64_t *known = &b->known_finished[rank];
    while ((*known = atomic_load_explicit(&b->columns[rank].finished, memory_order_acquire)) <= step)
        if (!pc_spin(w) && pc_sleep(w, &rank, 1, NULL, 0)) return -1;
    pc_wait_end(w);
    return 0;
}

static bool has_published(pc_slots *b, uint64_t step, int rank) {
    return atomic_load_explicit(&pc_slot_of(b, step, rank)->sequence, memory_order_relaxed) / PC_SLOTS > step;
}

/* Has a rank that was last seen on this core yet to post? */
static bool is_core_needed(pc_slots *b, uint64_t step) {
#ifdef __linux__
    int core = sched_getcpu() + 1;
    _Atomic int *own = &b->columns[b->rank].core;
    if (atomic_load_explicit(own, memory_order_relaxed) != core) atomic_store_explicit(own, core, memory_order_relaxed);
    for (int other = 0; other < b->size; other++)
        if (other != b->rank && atomic_load_explicit(&b->columns[other].core, memory_order_relaxed) == core &&
            !has_published(b, step, other))
            return true;
    return false;
#else
    return true;
#endif
}

/* When ranks outnumber cores, yielding to a rank that only waits too costs two switches. So once
 * all on this core have posted, we give the other cores about that long. */
uint64_t pc_slots_wait_for_publish(pc_slots *b, pc_waiter *w, uint64_t step, int rank) {
    pc_slot *slot = pc_slot_of(b, step, rank);
    uint64_t sequence;
    if (!w->spins && !is_core_needed(b, step))
        for (int poll = 0; poll < CROWDED_SPINS && !has_published(b, step, rank); poll++) pc_relax();
    while ((sequence = atomic_load_explicit(&slot->sequence, memory_order_acquire)) / PC_SLOTS != step + 1) {
        /* The scheduler may stack ranks on one core even if there are enough. */
        if (w->polls == STACKED_SPINS && w->spins > STACKED_SPINS && is_core_needed(b, step)) w->polls = w->spins;
        if (!pc_spin(w) && pc_sleep(w, &rank, 1, NULL, 0)) return 0;
    }
    pc_wait_end(w);
    return sequence;
}

/* No rank leaves before all have posted here, unless it fails; it may then have changed the array
 * that we were reading, which `withdrawn` tells us. */
int pc_slots_conclude(pc_slots *b, pc_waiter *w, bool done) {
    uint64_t step = b->finished;
    char *verdict = pc_slots_claim(b, w, step, 1);
    if (!verdict) return -1;
    *verdict = done;
    pc_slots_publish(b, w, step, 1);
    for (int rank = 0; rank < b->size; rank++) {
        const char *theirs = pc_slots_read(b, w, step, rank, 1);
        if (!theirs) return -1;
        done = done && *theirs;
    }
    pc_slots_finish(b, step);
    for (int rank = 0; rank < b->size; rank++)
        while (atomic_load(&b->columns[rank].withdrawn)) /* its fault is on its way */
            if (!pc_spin(w) && pc_sleep(w, &rank, 1, NULL, 0)) return -1;
    return done ? 0 : PC_DECLINED;
}
