/* A doorbell in shared memory wakes the ranks that sleep on it, by a futex. Elsewhere than on Linux they only nap.
 *
 * Its count is odd while somebody means to sleep. A ringer has no fence between its store of what the sleeper awaits
 * and its load of the count, which would cost every call. So a ring can be missed, and a sleep has a time limit. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

#include "base/platform.h"

typedef struct {
    _Alignas(PC_LINE) _Atomic uint32_t count;
} pc_doorbell;

void pc_doorbell_wake(pc_doorbell *bell, uint32_t count);

static inline void pc_doorbell_ring(pc_doorbell *bell) {
    uint32_t count = atomic_load_explicit(&bell->count, memory_order_relaxed);
    if (count % 2) pc_doorbell_wake(bell, count);
}

/* Sleeps until the bell rings, for less than a second. If it has rung since `*seen` was set, this only sets that
 * again, so that the caller looks once more at what it awaits before it sleeps. */
void pc_doorbell_sleep(pc_doorbell *bell, uint32_t *seen, double seconds);
