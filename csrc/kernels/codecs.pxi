# The loops of compression: shuffling bytes, and rounding floats to 16 or 8 bits.

from libc.math cimport INFINITY, NAN, ceil, frexp, ldexp
from libc.string cimport memcpy

ctypedef fused wide:
    float
    double

cdef enum:
    GROUP = 256  # values that share one scale
    TOP = 15     # a group's largest finite magnitude is scaled to just under 2**TOP
    STEPS = 126  # from 0 to a group's largest magnitude, in 8 bits. Beyond them ±127 is infinite, and -128 NaN

SCALE_GROUP = GROUP


cdef inline void transpose(uint8_t *out, const uint8_t *data, size_t n, size_t width,
                           bint back) noexcept nogil:
    for i in range(n):
        for byte in range(width):
            if back:
                out[i * width + byte] = data[byte * n + i]
            else:
                out[byte * n + i] = data[i * width + byte]


def shuffle(const uint8_t[::1] data, uint8_t[::1] out, size_t width, bint back=False):
    """Puts the first bytes of all elements together, then the second bytes, and so on; or back."""
    cdef size_t size = data.shape[0], n = size // width
    assert size and size == <size_t>out.shape[0]
    cdef const uint8_t *source = &data[0]
    cdef uint8_t *target = &out[0]
    with nogil:
        if width == 8:  # constant widths unroll
            transpose(target, source, n, 8, back)
        elif width == 4:
            transpose(target, source, n, 4, back)
        else:
            transpose(target, source, n, width, back)
        for i in range(n * width, size):
            target[i] = source[i]


cdef inline double largest_finite(const wide *values, size_t n) noexcept nogil:
    """Magnitudes order as their bits do, and a maximum of integers vectorises."""
    cdef int32_t short_bits, short_top = 0
    cdef int64_t long_bits, long_top = 0
    cdef double top
    if wide is float:
        for i in range(n):
            short_bits = as_bits(values[i]) & 0x7fffffffU
            short_bits = short_bits & -<int32_t>(short_bits < 0x7f800000)
            short_top = short_bits if short_bits > short_top else short_top
        return as_float(short_top)
    else:
        for i in range(n):
            memcpy(&long_bits, values + i, 8)
            long_bits &= 0x7fffffffffffffffLL
            long_bits = long_bits & -<int64_t>(long_bits < 0x7ff0000000000000LL)
            long_top = long_bits if long_bits > long_top else long_top
        memcpy(&top, &long_top, 8)
        return top


cdef void round_groups(half *out, const wide *values, size_t n) noexcept nogil:
    cdef int16_t *exponents = <int16_t *>(out + n)
    cdef int exponent, limit = 128 if wide is float else 1024
    cdef size_t count
    cdef wide scale
    cdef half ceiling
    narrow[half](&ceiling, 1 << TOP)
    while n:
        count = min(n, <size_t>GROUP)
        frexp(largest_finite[wide](values, count), &exponent)
        exponents[0] = min(TOP - exponent, limit - 2)
        scale = <wide>ldexp(1, exponents[0])
        for i in range(count):
            narrow[half](out + i, <float>(values[i] * scale))
        for i in range(count if exponent == limit else 0):  # rounding up would make these infinite
            out[i].bits -= (out[i].bits & 0x7fff) == ceiling.bits
        out, values, exponents, n = out + count, values + count, exponents + 1, n - count


cdef void restore_groups(wide *out, const half *rounded, size_t n, bint add) noexcept nogil:
    cdef const int16_t *exponents = <const int16_t *>(rounded + n)
    cdef size_t count
    cdef wide scale
    while n:
        count = min(n, <size_t>GROUP)
        scale = <wide>ldexp(1, -exponents[0])
        if add:
            for i in range(count):
                out[i] += widen[half](rounded + i) * scale
        else:
            for i in range(count):
                out[i] = widen[half](rounded + i) * scale
        out, rounded, exponents, n = out + count, rounded + count, exponents + 1, n - count


cdef void quantize_groups(uint16_t *out, const wide *values, size_t n) noexcept nogil:
    """Each group has an exponent as above, and its largest magnitude after that scaling, rounded up."""
    cdef int8_t *codes = <int8_t *>out
    cdef int16_t *scales = <int16_t *>(out + (n + 1) // 2)
    cdef int exponent, limit = 128 if wide is float else 1024
    cdef size_t count
    cdef double top
    cdef wide scale, per_step
    cdef float steps, special, magic = 3 << 22  # adding it rounds to an integer
    if n % 2:
        codes[n] = 0
    while n:
        count = min(n, <size_t>GROUP)
        top = largest_finite[wide](values, count)
        frexp(top, &exponent)
        scales[0] = min(TOP - exponent, limit - 2)
        scales[1] = <int16_t>max(min(ceil(ldexp(top, scales[0])), (1 << TOP) - 1), 1)
        scale, per_step = <wide>ldexp(1, scales[0]), <wide>STEPS / scales[1]
        for i in range(count):
            steps = <float>(values[i] * scale * per_step)
            special = STEPS + 1 if steps > 0 else -STEPS - 1 if steps < 0 else -STEPS - 2
            steps = steps + magic - magic
            codes[i] = <int8_t><int32_t>(steps if steps * steps <= STEPS * STEPS else special)
        codes, values, scales, n = codes + count, values + count, scales + 2, n - count


cdef void dequantize_groups(wide *out, const uint16_t *rounded, size_t n, bint add) noexcept nogil:
    cdef const int8_t *codes = <const int8_t *>rounded
    cdef const int16_t *scales = <const int16_t *>(rounded + (n + 1) // 2)
    cdef size_t count
    cdef wide scale, step, code, infinity = INFINITY, nan = NAN
    while n:
        count = min(n, <size_t>GROUP)
        scale, step = <wide>ldexp(1, -scales[0]), <wide>scales[1] / STEPS
        for i in range(count):
            code = codes[i]
            code = code * (1 if code * code <= STEPS * STEPS else infinity if code > -STEPS - 2 else nan)
            out[i] = (out[i] if add else 0) + code * step * scale
        out, codes, scales, n = out + count, codes + count, scales + 2, n - count


def rounded_length(size_t n, str form):
    """How many 16-bit integers n values take in a `form`, which is "float16", "bfloat16" or "int8"."""
    cdef size_t groups = (n + GROUP - 1) // GROUP
    return (n + 1) // 2 + 2 * groups if form == "int8" else n + groups


def round_values(const wide[::1] values, uint16_t[::1] rounded, str form):
    """Scales each group of values, and rounds it to the `form`."""
    cdef size_t n = values.shape[0]
    cdef bint quantizes = form == "int8", brain = form == "bfloat16"
    assert rounded.shape[0] == rounded_length(n, form)
    with nogil:
        if n and quantizes:
            quantize_groups(&rounded[0], <wide *>&values[0], n)
        elif n and brain:
            round_groups(<bfloat16 *>&rounded[0], <wide *>&values[0], n)
        elif n:
            round_groups(<float16 *>&rounded[0], <wide *>&values[0], n)


def restore_values(wide[::1] values, const uint16_t[::1] rounded, str form, bint add):
    """Undoes round_values, into `values`; or with `add`, adds to them."""
    cdef size_t n = values.shape[0]
    cdef bint quantizes = form == "int8", brain = form == "bfloat16"
    assert rounded.shape[0] == rounded_length(n, form)
    with nogil:
        if n and quantizes:
            dequantize_groups(&values[0], &rounded[0], n, add)
        elif n and brain:
            restore_groups(&values[0], <bfloat16 *>&rounded[0], n, add)
        elif n:
            restore_groups(&values[0], <float16 *>&rounded[0], n, add)
