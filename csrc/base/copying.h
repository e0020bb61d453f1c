/* Copies to and from shared memory.
 *
 * Between cores that share a last-level cache, ordinary stores into a slot are twice as fast as streaming
 * (non-temporal) stores, which bypass the cache. Between cores that do not (two sockets, or two of an AMD
 * EPYC's core complexes) they are up to four times as slow, as each cache line must first be taken from its
 * reader. Ranks move between cores, and a virtual machine hides which, so a writer's copy tuner times both
 * kinds as it goes. The choice changes no result. */
#pragma once
#include <stdbool.h>
#include <string.h>

void pc_copy_long(char *to, const char *from, size_t size);

/* As memcpy, which on AMD's Zen 3 runs at a tenth of its speed for some distances between the two
 * addresses (glibc bug 30994). */
static inline void pc_copy(char *to, const char *from, size_t size) {
    if (size >= 2048) pc_copy_long(to, from, size);
    else if (size) memcpy(to, from, size);
}

/* As memcpy, but with streaming stores where the processor has them. Later stores are ordered after it. */
void pc_stream(char *to, const char *from, size_t size);

typedef struct {
    float seconds_per_byte[2]; /* for ordinary and for streaming stores; 0 until measured */
    unsigned copies;
} pc_copy_tuner;

#define PC_TUNED_BYTES ((size_t)4 << 10)

void pc_tuned_copy_long(pc_copy_tuner *tuner, char *to, const char *from, size_t size);

/* Copies to memory that another rank will read next. */
static inline void pc_tuned_copy(pc_copy_tuner *tuner, char *to, const char *from, size_t size) {
    if (size >= PC_TUNED_BYTES) pc_tuned_copy_long(tuner, to, from, size);
    else pc_copy(to, from, size);
}
