# Reduction kernels: out[i] = a[i] op b[i], where `out` may be `a` or `b`. They are plain loops for
# the C compiler to vectorise, and give NumPy's results.

from libc.stdint cimport int8_t, int16_t, int64_t, uint8_t, uint64_t
from libc.string cimport memset

include "halves.pxi"

cdef extern from "<float.h>":
    const int LDBL_MANT_DIG

cdef extern from *:
    """
    #ifdef __x86_64__
    #define PC_X86 1
    #else
    #define PC_X86 0
    #endif
    """
    const bint PC_X86

ctypedef long double longdouble

ctypedef fused uint:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

ctypedef fused real:
    float
    double
    longdouble

ctypedef fused ordered:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t


# Integers. Signed ones share the unsigned kernels, except for min and max.

cdef void uint_sum(uint *out, const uint *a, const uint *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = a[i] + b[i]

cdef void uint_prod(uint *out, const uint *a, const uint *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = <uint>(<uint64_t>a[i] * b[i])

cdef void uint_and(uint *out, const uint *a, const uint *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = a[i] & b[i]

cdef void uint_or(uint *out, const uint *a, const uint *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = a[i] | b[i]

cdef void uint_xor(uint *out, const uint *a, const uint *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = a[i] ^ b[i]

cdef void ordered_min(ordered *out, const ordered *a, const ordered *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = a[i] if a[i] < b[i] else b[i]

cdef void ordered_max(ordered *out, const ordered *a, const ordered *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = a[i] if a[i] > b[i] else b[i]


# Bools. A view of other bytes may hold any nonzero value for True.

cdef void bool_and(uint8_t *out, const uint8_t *a, const uint8_t *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = <uint8_t>(a[i] != 0) & <uint8_t>(b[i] != 0)

cdef void bool_or(uint8_t *out, const uint8_t *a, const uint8_t *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = (a[i] | b[i]) != 0

cdef void bool_xor(uint8_t *out, const uint8_t *a, const uint8_t *b, size_t n) noexcept nogil:
    for i in range(n):
        out[i] = <uint8_t>(a[i] != 0) ^ <uint8_t>(b[i] != 0)


# Floats. Of two NaNs the hardware returns the first operand, and a compiler may swap operands
# differently in each copy of a loop. `first_nan` removes that choice, so all ranks get the same bits.

cdef inline real first_nan(real a, real b) noexcept nogil:
    return a if a != a else b

cdef inline real settled(real result, real operand) noexcept nogil:
    """Of inf - inf and 0 * inf, x86-64 makes a negative NaN and arm64 a positive one. This gives the first."""
    if PC_X86:
        return result
    return <real>as_float(0xffc00000U) if (result != result) & (operand == operand) else result

cdef inline real plus(real a, real b) noexcept nogil:
    cdef real other = first_nan(a, b)
    return settled(a + other, other)

cdef inline real times(real a, real b) noexcept nogil:
    cdef real other = first_nan(a, b)
    return settled(a * other, other)

cdef inline real smaller(real a, real b) noexcept nogil:
    return first_nan(a, a if a < b else b)

cdef inline real larger(real a, real b) noexcept nogil:
    return first_nan(a, a if a > b else b)

cdef inline void store(real *out, real value) noexcept nogil:
    out[0] = value
    if real is longdouble:
        if LDBL_MANT_DIG == 64:  # x87 leaves six bytes of padding as they were
            memset(<char *>out + 10, 0, sizeof(longdouble) - 10)

cdef void real_sum(real *out, const real *a, const real *b, size_t n) noexcept nogil:
    for i in range(n):
        store[real](out + i, plus[real](a[i], b[i]))

cdef void real_prod(real *out, const real *a, const real *b, size_t n) noexcept nogil:
    for i in range(n):
        store[real](out + i, times[real](a[i], b[i]))

cdef void real_min(real *out, const real *a, const real *b, size_t n) noexcept nogil:
    for i in range(n):
        store[real](out + i, smaller[real](a[i], b[i]))

cdef void real_max(real *out, const real *a, const real *b, size_t n) noexcept nogil:
    for i in range(n):
        store[real](out + i, larger[real](a[i], b[i]))

cdef void real_divide(real *out, const real *a, const double *divisor, size_t n) noexcept nogil:
    cdef real by = <real>divisor[0]
    for i in range(n):
        store[real](out + i, a[i] / by)


cdef void half_sum(half *out, const half *a, const half *b, size_t n) noexcept nogil:
    for i in range(n):
        narrow[half](out + i, plus[float](widen[half](a + i), widen[half](b + i)))

cdef void half_prod(half *out, const half *a, const half *b, size_t n) noexcept nogil:
    for i in range(n):
        narrow[half](out + i, times[float](widen[half](a + i), widen[half](b + i)))

cdef void half_min(half *out, const half *a, const half *b, size_t n) noexcept nogil:
    for i in range(n):
        narrow[half](out + i, smaller[float](widen[half](a + i), widen[half](b + i)))

cdef void half_max(half *out, const half *a, const half *b, size_t n) noexcept nogil:
    for i in range(n):
        narrow[half](out + i, larger[float](widen[half](a + i), widen[half](b + i)))


# Complex numbers, as pairs. They are ordered by real part and then imaginary part.

cdef void complex_sum(real *out, const real *a, const real *b, size_t n) noexcept nogil:
    real_sum[real](out, a, b, 2 * n)

cdef void complex_divide(real *out, const real *a, const double *divisor, size_t n) noexcept nogil:
    real_divide[real](out, a, divisor, 2 * n)

cdef inline real unfused_product(real a, real b) noexcept nogil:
    """Without the test for NaN, gcc 12 fuses this with the sum on AVX-512, despite -ffp-contract=off."""
    cdef real product = a * b
    return product if product == product else <real>as_float(0x7fc00000U)

cdef void complex_prod(real *out, const real *a, const real *b, size_t n) noexcept nogil:
    cdef real re, im, nan = <real>as_float(0x7fc00000U)
    for i in range(n):
        re = unfused_product[real](a[2 * i], b[2 * i]) - unfused_product[real](a[2 * i + 1], b[2 * i + 1])
        im = unfused_product[real](a[2 * i], b[2 * i + 1]) + unfused_product[real](a[2 * i + 1], b[2 * i])
        store[real](out + 2 * i, re if re == re else nan)
        store[real](out + 2 * i + 1, im if im == im else nan)

cdef inline void keep_one(real *out, const real *a, const real *b, const real *low,
                          const real *high) noexcept nogil:
    """Keeps `a` if it has a NaN, or if `b` has none and low <= high."""
    cdef const real *kept = b
    if a[0] != a[0] or a[1] != a[1]:
        kept = a
    elif b[1] == b[1] and (low[0] < high[0] or low[0] == high[0] and low[1] <= high[1]):
        kept = a
    store[real](out, kept[0])
    store[real](out + 1, kept[1])

cdef void complex_min(real *out, const real *a, const real *b, size_t n) noexcept nogil:
    for i in range(n):
        keep_one[real](out + 2 * i, a + 2 * i, b + 2 * i, a + 2 * i, b + 2 * i)

cdef void complex_max(real *out, const real *a, const real *b, size_t n) noexcept nogil:
    for i in range(n):
        keep_one[real](out + 2 * i, a + 2 * i, b + 2 * i, b + 2 * i, a + 2 * i)


# The table of kernels. Each function's unused last argument picks its specialisation.

ctypedef void *address

cdef dict integer_row(uint *unsigned_type, ordered *own_type):
    return {
        "sum": <size_t><address>uint_sum[uint], "prod": <size_t><address>uint_prod[uint],
        "and": <size_t><address>uint_and[uint], "or": <size_t><address>uint_or[uint],
        "xor": <size_t><address>uint_xor[uint],
        "min": <size_t><address>ordered_min[ordered], "max": <size_t><address>ordered_max[ordered],
    }

cdef dict real_row(real *own_type):
    return {
        "sum": <size_t><address>real_sum[real], "prod": <size_t><address>real_prod[real],
        "min": <size_t><address>real_min[real], "max": <size_t><address>real_max[real],
        "mean": <size_t><address>real_divide[real],
    }

cdef dict complex_row(real *part_type):
    return {
        "sum": <size_t><address>complex_sum[real], "prod": <size_t><address>complex_prod[real],
        "min": <size_t><address>complex_min[real], "max": <size_t><address>complex_max[real],
        "mean": <size_t><address>complex_divide[real],
    }

cdef dict half_row(half *own_type):
    return {
        "sum": <size_t><address>half_sum[half], "prod": <size_t><address>half_prod[half],
        "min": <size_t><address>half_min[half], "max": <size_t><address>half_max[half],
    }


def table():
    """Returns the kernels' addresses by dtype and op. The kernel for "mean" divides a sum by a double."""
    cdef size_t both = <size_t><address>bool_and, either = <size_t><address>bool_or
    return {
        "bool": {"and": both, "min": both, "or": either, "max": either,
                 "xor": <size_t><address>bool_xor},
        "int8": integer_row(<uint8_t *>NULL, <int8_t *>NULL),
        "int16": integer_row(<uint16_t *>NULL, <int16_t *>NULL),
        "int32": integer_row(<uint32_t *>NULL, <int32_t *>NULL),
        "int64": integer_row(<uint64_t *>NULL, <int64_t *>NULL),
        "uint8": integer_row(<uint8_t *>NULL, <uint8_t *>NULL),
        "uint16": integer_row(<uint16_t *>NULL, <uint16_t *>NULL),
        "uint32": integer_row(<uint32_t *>NULL, <uint32_t *>NULL),
        "uint64": integer_row(<uint64_t *>NULL, <uint64_t *>NULL),
        "float16": half_row(<float16 *>NULL),
        "bfloat16": half_row(<bfloat16 *>NULL),
        "float32": real_row(<float *>NULL),
        "float64": real_row(<double *>NULL),
        "longdouble": real_row(<longdouble *>NULL),
        "complex64": complex_row(<float *>NULL),
        "complex128": complex_row(<double *>NULL),
        "clongdouble": complex_row(<longdouble *>NULL),
    }
