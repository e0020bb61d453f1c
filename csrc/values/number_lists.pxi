# A list of ints, or one of floats, as machine numbers end to end. Ints take the least width that holds them all.

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t


cdef tuple join_numbers(list numbers):
    """Returns their bytes and their width, which is 0 for floats; or None if they are of other or mixed types."""
    cdef Py_ssize_t i, count = len(numbers)
    cdef int overflow = 0
    cdef int64_t value, magnitudes = 0
    kind = type(numbers[0])
    if kind is not int and kind is not float:
        return None
    wide = PyBytes_FromStringAndSize(NULL, 8 * count)
    cdef int64_t *values = <int64_t *>PyBytes_AS_STRING(wide)
    for i in range(count):
        number = numbers[i]
        if type(number) is not kind:
            return None
        if kind is float:
            (<double *>values)[i] = number
            continue
        value = values[i] = PyLong_AsLongLongAndOverflow(number, &overflow)
        if overflow:
            return None
        magnitudes |= value ^ value >> 63
    if kind is float or magnitudes >> 31:
        return wide, 8 * (kind is int)
    cdef int width = 4 if magnitudes >> 15 else 2 if magnitudes >> 7 else 1
    narrow = PyBytes_FromStringAndSize(NULL, width * count)
    cdef char *data = PyBytes_AS_STRING(narrow)
    for i in range(count):
        if width == 1:
            (<int8_t *>data)[i] = <int8_t>values[i]
        elif width == 2:
            (<int16_t *>data)[i] = <int16_t>values[i]
        else:
            (<int32_t *>data)[i] = <int32_t>values[i]
    return narrow, width


cdef dict NUMBER_DTYPES = {0: np.dtype("f8"), **{width: np.dtype(f"i{width}") for width in (1, 2, 4, 8)}}


cdef list part_numbers(data, width):
    return np.frombuffer(data, NUMBER_DTYPES[width]).tolist()
