/* The products of long rows with a few directions.
 *
 * BLAS first copies the rows into its own layout, which with ten directions takes as long as the
 * arithmetic. This reads them in place, four rows against two directions at a time, and meanwhile
 * fetches the next four, `stride` bytes a step. It needs AVX2 and FMA. */
#pragma once

#include <stddef.h>

#ifdef __x86_64__
#include <immintrin.h>

static inline int pc_has_products(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

/* Sets out[i][k] to x[i]·directions[k]. At the ends, the last row or direction is taken again. */
#define PC_PRODUCTS(name, real, vector, op)                                                       \
    __attribute__((target("avx2,fma"))) static void name(                                         \
        const real *x, ptrdiff_t rows, ptrdiff_t width, const real *directions, ptrdiff_t count,  \
        real *out) {                                                                              \
        enum { LANES = sizeof(vector) / sizeof(real) };                                           \
        const ptrdiff_t whole = width - width % LANES, stride = 8 * 32 / (count + count % 2);     \
        for (ptrdiff_t i = 0; i < rows; i += 4) {                                                 \
            size_t ahead = (size_t)(x + i * width) + 4 * width * sizeof(real);                    \
            ptrdiff_t at[4];                                                                      \
            for (int r = 0; r < 4; r++) at[r] = i + r < rows ? i + r : rows - 1;                  \
            for (ptrdiff_t k = 0; k < count; k += 2) {                                            \
                const ptrdiff_t pair[2] = {k, k + 1 < count ? k + 1 : k};                         \
                vector sums[4][2] = {0};                                                          \
                for (ptrdiff_t j = 0; j < whole; j += LANES, ahead += stride) {                   \
                    __builtin_prefetch((const void *)ahead, 0, 2);                                \
                    vector first = _mm256_loadu_##op(directions + pair[0] * width + j);           \
                    vector second = _mm256_loadu_##op(directions + pair[1] * width + j);          \
                    for (int r = 0; r < 4; r++) {                                                 \
                        vector row = _mm256_loadu_##op(x + at[r] * width + j);                    \
                        __asm__("" : "+x"(row)); /* or it is loaded twice */                      \
                        sums[r][0] = _mm256_fmadd_##op(row, first, sums[r][0]);                   \
                        sums[r][1] = _mm256_fmadd_##op(row, second, sums[r][1]);                  \
                    }                                                                             \
                }                                                                                 \
                _Pragma("GCC unroll 8") for (int n = 0; n < 8; n++) {                             \
                    const real *row = x + at[n / 2] * width;                                      \
                    real sum = 0;                                                                 \
                    for (int lane = 0; lane < LANES; lane++) sum += sums[n / 2][n % 2][lane];     \
                    for (ptrdiff_t j = whole; j < width; j++)                                     \
                        sum += row[j] * directions[pair[n % 2] * width + j];                      \
                    out[at[n / 2] * count + pair[n % 2]] = sum;                                   \
                }                                                                                 \
            }                                                                                     \
        }                                                                                         \
    }

PC_PRODUCTS(pc_double_products, double, __m256d, pd)
PC_PRODUCTS(pc_float_products, float, __m256, ps)
#else
#define pc_has_products() 0
static inline void pc_double_products(const void *x, ...) { (void)x; }
#define pc_float_products pc_double_products
#endif
