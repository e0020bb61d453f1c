# What the parsers share: numbers, line ends and a table of names.
#
# A parser is fed blocks that end with a line end, so a scan that stops at one needs no other bound.

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE, PyByteArray_Resize
from libc.float cimport LDBL_MANT_DIG
from libc.math cimport NAN, isinf
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy

import numpy as np

ctypedef const unsigned char* Text

cdef double TENS[23]
cdef long double LONG_TENS[28]
LONG_TENS[0] = TENS[0] = 1
for _power in range(1, 28):
    LONG_TENS[_power] = LONG_TENS[_power - 1] * 10
for _power in range(1, 23):
    TENS[_power] = TENS[_power - 1] * 10


cdef inline bint is_digit(unsigned char c) noexcept:
    return <unsigned char>(c - 48) < 10


cdef inline bint is_blank(unsigned char c) noexcept:
    return c == c' ' or c == c'\t'


cdef inline bint is_line_end(unsigned char c) noexcept:
    return c == c'\n' or c == c'\r'


cdef inline Text skip_blanks(Text p) noexcept:
    while is_blank(p[0]):
        p += 1
    return p


cdef inline Text next_line(Text p, Text end) noexcept:
    while not is_line_end(p[0]):
        p += 1
    return p + (2 if p[0] == c'\r' and p + 1 < end and p[1] == c'\n' else 1)


cdef str shown(Text start, Text stop):
    text = (<const char*>start)[:min(stop - start, 60)].decode("utf-8", "replace")
    return repr(text + "..." * (stop - start > 60))


cdef bint scale_exactly(uint64_t digits, int64_t power, double* out) noexcept:
    """digits × 10^power, where one operation on exact operands gives it (Clinger, 1990)."""
    cdef long double wide, mirror
    if digits <= <uint64_t>1 << 53 and -22 <= power <= 22:
        out[0] = <double>digits / TENS[-power] if power < 0 else <double>digits * TENS[power]
        return True
    if LDBL_MANT_DIG not in (64, 113) or not -27 <= power <= 27:
        return False
    wide = digits
    wide = wide / LONG_TENS[-power] if power < 0 else wide * LONG_TENS[power]
    out[0] = <double>wide
    # Rounding twice can go wrong only from exactly halfway between two doubles.
    mirror = wide + (wide - out[0])
    return mirror == wide or <double>mirror != mirror


cdef inline Text scan_number(Text start, double* out, unsigned char point) except? NULL:
    """Parses a finite number. Returns its end, or NULL."""
    cdef Text p = start + (start[0] == c'-' or start[0] == c'+')
    cdef Text first = p
    cdef uint64_t digits = 0
    cdef int64_t power = 0, exponent = 0, count
    cdef bint negative
    cdef Text mark = NULL
    while is_digit(p[0]):
        digits = digits * 10 + (p[0] - 48)
        p += 1
    count = p - first
    if p[0] == point:
        mark = p
        p += 1
        while is_digit(p[0]):
            digits = digits * 10 + (p[0] - 48)
            p += 1
        power = mark + 1 - p
        count -= power
    if count == 0:
        return NULL
    while count > 19 and (first[0] == c'0' or first == mark):
        count -= first[0] == c'0'
        first += 1
    if p[0] == c'e' or p[0] == c'E':
        negative = p[1] == c'-'
        p += 1 + (negative or p[1] == c'+')
        if not is_digit(p[0]):
            return NULL
        while is_digit(p[0]):
            exponent = min(exponent * 10 + (p[0] - 48), 1000000000)
            p += 1
        power += -exponent if negative else exponent
    if count <= 15 and power == 0:
        out[0] = <int64_t>digits
    elif count > 19 or not scale_exactly(digits, power, out):
        out[0] = float((<const char*>start)[:p - start].replace(b",", b"."))
        if isinf(out[0]):
            return NULL
        return p
    if start[0] == c'-':
        out[0] = -out[0]
    return p


cdef class Buffer:
    """A growing array, which becomes NumPy's without a copy."""

    cdef bytearray storage
    cdef char* data
    cdef Py_ssize_t used, room

    def __cinit__(self):
        self.storage = bytearray()

    cdef int grow(self, Py_ssize_t more) except -1:
        PyByteArray_Resize(self.storage, self.used + more + self.used // 2 + 256)
        self.data = PyByteArray_AS_STRING(self.storage)
        self.room = PyByteArray_GET_SIZE(self.storage)
        return 0

    cdef inline char* extend(self, Py_ssize_t size) except NULL:
        if self.used + size >= self.room:
            self.grow(size)
        self.used += size
        return self.data + self.used - size

    cdef inline int add_double(self, double value) except -1:
        (<double*>self.extend(8))[0] = value
        return 0

    cdef inline int add_int64(self, int64_t value) except -1:
        (<int64_t*>self.extend(8))[0] = value
        return 0

    cdef inline int add_int32(self, int32_t value) except -1:
        (<int32_t*>self.extend(4))[0] = value
        return 0

    cdef take(self, dtype):
        storage, self.storage = self.storage, bytearray()
        PyByteArray_Resize(storage, self.used)
        self.used = self.room = 0
        return np.frombuffer(storage, dtype)


cdef class Vocabulary:
    """Numbers names in order of first appearance, with no Python object for each."""

    cdef Buffer text, starts  # a NUL follows each name
    cdef uint64_t[::1] slots  # open addressing; high bits: the hash, low bits: number + 1
    cdef Py_ssize_t count

    def __init__(self, bytes names=b""):
        self.text, self.starts = Buffer(), Buffer()
        self.starts.add_int64(0)
        self.slots = np.zeros(64, np.uint64)
        self.look_up(names, True)

    def __len__(self):
        return self.count

    def names(self):
        return self.text.data[:self.text.used] if self.count else b""

    def look_up(self, bytes names, bint add):
        """Returns the number of each name, or -1 for one that is absent and not to be added."""
        cdef Buffer numbers = Buffer()
        cdef Text text = names
        cdef Py_ssize_t start = 0, i
        for i in range(len(names)):
            if text[i] == 0:
                numbers.add_int32(self.find(text + start, i - start, add))
                start = i + 1
        return numbers.take(np.int32)

    cdef int32_t find(self, Text name, Py_ssize_t size, bint add) except -2:
        cdef uint64_t code = 14695981039346656037ULL, mask = self.slots.shape[0] - 1, slot, at
        cdef int64_t* starts = <int64_t*>self.starts.data
        cdef Py_ssize_t i
        for i in range(size):
            code = (code ^ name[i]) * 1099511628211ULL
        code = (code ^ (code >> 32)) * 0x9E3779B97F4A7C15ULL >> 32
        at = code & mask
        while self.slots[at]:
            slot = self.slots[at]
            i = <uint32_t>slot - 1
            if slot >> 32 == code and starts[i + 1] - starts[i] - 1 == size:
                if memcmp(self.text.data + starts[i], name, size) == 0:
                    return i
            at = (at + 1) & mask
        if not add:
            return -1
        if self.count == 2147483646:
            raise ValueError("there are more than 2**31 different names")
        memcpy(self.text.extend(size + 1), name, size)
        self.text.data[self.text.used - 1] = 0
        self.starts.add_int64(self.text.used)
        self.count += 1
        self.slots[at] = code << 32 | self.count
        if 2 * self.count > self.slots.shape[0]:
            self.spread()
        return self.count - 1

    cdef int spread(self) except -1:
        cdef uint64_t[::1] old = self.slots
        cdef uint64_t mask = 2 * old.shape[0] - 1, at
        cdef Py_ssize_t i
        self.slots = np.zeros(mask + 1, np.uint64)
        for i in range(old.shape[0]):
            if old[i]:
                at = old[i] >> 32 & mask
                while self.slots[at]:
                    at = (at + 1) & mask
                self.slots[at] = old[i]
        return 0


cdef class Parser:
    cdef public int64_t line  # the lines passed so far; after a ValueError, those before the bad one

    def feed(self, bytes block, Py_ssize_t limit):
        """Parses the whole rows that start before `limit`, and returns the bytes that they take."""
        cdef Text start = block
        cdef Text p = start
        cdef Text end = start + len(block)
        cdef Text after
        if p < end and not is_line_end((end - 1)[0]):
            raise AssertionError("a block must end with a line end")
        while p < end and p - start < limit:
            after = self.row(p, end)
            if after == NULL:
                break
            p = after
            self.line += 1
        return p - start

    cdef Text row(self, Text p, Text end) except? NULL:
        """Returns where the next row starts, or NULL if this one goes on beyond the block."""
        raise NotImplementedError
