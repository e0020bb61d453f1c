/* Applies reduction kernels to a buffer that may hold several dtypes, as a fused tuple does. */
#pragma once
#include <stddef.h>

/* out[i] = left[i] op right[i]. `out` may be either operand. */
typedef void (*pc_kernel)(void *out, const void *left, const void *right, size_t count);

/* Data is only ever cut at multiples of this, the size of the largest element. */
#define PC_UNIT 32

/* A part of the buffer that has one dtype. */
typedef struct {
    size_t end; /* in bytes from the start of the buffer */
    pc_kernel kernel;
    unsigned shift; /* log2 of the element size */
} pc_field;

/* Reduces the `size` bytes that start at `offset` in the buffer. The pointers are to those bytes. */
static inline void pc_reduce(const pc_field *field, char *out, const char *left, const char *right,
                             size_t offset, size_t size) {
    for (size_t done = 0; done < size; field++) {
        if (field->end <= offset + done) continue;
        size_t end = field->end - offset < size ? field->end - offset : size;
        field->kernel(out + done, left + done, right + done, (end - done) >> field->shift);
        done = end;
    }
}
