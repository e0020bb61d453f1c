# Converts float16 and bfloat16 to and from float32, rounding to nearest even. There are no branches,
# only selects, so that loops over these vectorise on any processor.

from libc.stdint cimport int32_t, uint16_t, uint32_t

ctypedef struct float16:
    uint16_t bits

ctypedef struct bfloat16:
    uint16_t bits

ctypedef fused half:
    float16
    bfloat16

cdef union FloatBits:
    uint32_t bits
    float value


cdef inline float as_float(uint32_t bits) noexcept nogil:
    cdef FloatBits both
    both.bits = bits
    return both.value


cdef inline uint32_t as_bits(float value) noexcept nogil:
    cdef FloatBits both
    both.value = value
    return both.bits


cdef inline float widen(const half *x) noexcept nogil:
    cdef uint32_t bits = x.bits
    cdef uint32_t magnitude, normal, subnormal
    if half is bfloat16:
        return as_float(bits << 16)
    else:
        magnitude = (bits & 0x7fffU) << 13
        normal = magnitude + (0x70000000U if magnitude >= 0x0f800000U else 0x38000000U)
        subnormal = as_bits(as_float(magnitude + 0x38800000U) - as_float(0x38800000U))
        return as_float((subnormal if magnitude < 0x00800000U else normal) | (bits & 0x8000U) << 16)


cdef inline void narrow(half *out, float value) noexcept nogil:
    cdef uint32_t bits = as_bits(value)
    cdef uint32_t magnitude = bits & 0x7fffffffU
    cdef uint32_t result, subnormal
    if half is bfloat16:
        result = (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16
        out.bits = <uint16_t>(bits >> 16 | 0x40U if <int32_t>magnitude > 0x7f800000 else result)
    else:
        # Adding 0.5 leaves a subnormal's bits, rounded by the hardware, at the bottom.
        subnormal = as_bits(as_float(magnitude) + as_float(0x3f000000U)) - 0x3f000000U
        result = (magnitude - 0x38000000U + 0xfffU + (magnitude >> 13 & 1U)) >> 13
        result = subnormal if <int32_t>magnitude < 0x38800000 else result
        result = 0x7c00U if <int32_t>magnitude >= 0x47800000 else result
        result = 0x7e00U if <int32_t>magnitude > 0x7f800000 else result
        out.bits = <uint16_t>(result | (bits >> 16 & 0x8000U))
