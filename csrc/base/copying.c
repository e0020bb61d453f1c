#include "base/copying.h"

#include <stdint.h>

#include "base/platform.h"

#ifdef __x86_64__
#include <immintrin.h>

__attribute__((target("avx2"))) static void copy_vectors(char *to, const char *from, size_t size) {
    size_t at = -(uintptr_t)to % 64;
    memcpy(to, from, 64);
    for (; at + 256 <= size; at += 256) {
        __m256i vectors[8];
        for (int i = 0; i < 8; i++) vectors[i] = _mm256_loadu_si256((const __m256i *)(from + at) + i);
        /* Without this, the compiler turns the loop back into a memcpy. */
        __asm__ volatile("" : "+x"(vectors[0]), "+x"(vectors[1]), "+x"(vectors[2]), "+x"(vectors[3]),
                              "+x"(vectors[4]), "+x"(vectors[5]), "+x"(vectors[6]), "+x"(vectors[7]));
        for (int i = 0; i < 8; i++) _mm256_store_si256((__m256i *)(to + at) + i, vectors[i]);
    }
    memcpy(to + at, from + at, size - at);
}

void pc_copy_long(char *to, const char *from, size_t size) {
    if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx2")) copy_vectors(to, from, size);
    else memcpy(to, from, size);
}

void pc_stream(char *to, const char *from, size_t size) {
    size_t at = pc_min(-(uintptr_t)to % 64, size);
    memcpy(to, from, at);
    for (; at + 64 <= size; at += 64) {
        /* The processor's own prefetcher stops at each page's end. This gains about 10%. */
        if (at + 2048 < size) _mm_prefetch(from + at + 2048, _MM_HINT_T0);
        for (int i = 0; i < 4; i++)
            _mm_stream_si128((__m128i *)(to + at) + i, _mm_loadu_si128((const __m128i *)(from + at) + i));
    }
    memcpy(to + at, from + at, size - at);
    _mm_sfence();
}

/* Both are prime, so that samples do not fall on the same slot or part of a call every time. */
enum { TIMED_EVERY = 3, TRIAL_EVERY = 53 };

#define STREAMING_MARGIN 1.5f /* streamed data is slower to read, so it must win by this much */
#define RISE_LIMIT 1.3f       /* on how far one sample, which may have been interrupted, raises an estimate */

void pc_tuned_copy_long(pc_copy_tuner *tuner, char *to, const char *from, size_t size) {
    float *costs = tuner->seconds_per_byte;
    bool trial = tuner->copies++ % TRIAL_EVERY == 0, timed = trial || tuner->copies % TIMED_EVERY == 0;
    bool streams = (costs[false] > STREAMING_MARGIN * costs[true]) != trial;
    double start = timed ? pc_now() : 0;
    if (streams) pc_stream(to, from, size);
    else pc_copy_long(to, from, size);
    if (!timed) return;
    float cost = (float)((pc_now() - start) / (double)size), most = RISE_LIMIT * costs[streams];
    costs[streams] = most > 0 && cost > most ? most : cost;
}

#else

void pc_copy_long(char *to, const char *from, size_t size) { memcpy(to, from, size); }
void pc_stream(char *to, const char *from, size_t size) { memcpy(to, from, size); }
void pc_tuned_copy_long(pc_copy_tuner *tuner, char *to, const char *from, size_t size) {
    (void)tuner;
    memcpy(to, from, size);
}

#endif
