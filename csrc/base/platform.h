/* What differs between the supported systems and processors, and a little arithmetic on sizes. */
#pragma once
#include <stddef.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#ifndef MSG_NOSIGNAL /* macOS sets SO_NOSIGPIPE on the socket instead */
#define MSG_NOSIGNAL 0
#endif

#define PC_LINE 128 /* x86 prefetches cache lines in pairs, and Apple's cores have 128-byte ones */

static inline double pc_now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

/* Sleeps for less than a second. */
static inline void pc_nap(double seconds) {
    struct timespec t = {0, (long)(seconds * 1e9)};
    nanosleep(&t, NULL);
}

/* Creates a file in memory with no name, or returns -1. Old C libraries lack memfd_create, and so do the
 * Pythons that are built to run on them, such as conda's. */
static inline int pc_memory_file(void) {
#ifdef SYS_memfd_create
    return (int)syscall(SYS_memfd_create, "pycollective", 1u /* MFD_CLOEXEC */);
#else
    return -1;
#endif
}

/* Tells the processor that this is a spin loop. */
static inline void pc_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* 2 for AVX-512, 1 for AVX2, 0 for what every processor of this architecture has. */
static inline int pc_simd_level(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return 2;
    return __builtin_cpu_supports("avx2") ? 1 : 0;
#else
    return 0;
#endif
}

static inline size_t pc_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t pc_max(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t pc_round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }
