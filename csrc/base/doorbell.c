#include "base/doorbell.h"

#ifdef __linux__
#include <limits.h>
#include <linux/futex.h>

void pc_doorbell_wake(pc_doorbell *bell, uint32_t count) {
    if (atomic_compare_exchange_strong(&bell->count, &count, count + 1))
        syscall(SYS_futex, &bell->count, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void pc_doorbell_sleep(pc_doorbell *bell, uint32_t *seen, double seconds) {
    uint32_t count = atomic_fetch_or(&bell->count, 1) | 1;
    struct timespec limit = {0, (long)(seconds * 1e9)};
    if (count == *seen) syscall(SYS_futex, &bell->count, FUTEX_WAIT, count, &limit, NULL, 0);
    *seen = count;
}

#else

void pc_doorbell_wake(pc_doorbell *bell, uint32_t count) { (void)bell, (void)count; }

void pc_doorbell_sleep(pc_doorbell *bell, uint32_t *seen, double seconds) {
    (void)bell, (void)seen;
    pc_nap(seconds);
}

#endif
