"""Dict keys: which are allowed, who owns each, and merging several ranks' lists of them."""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_EQ, PyObject, PyObject_Hash, PyObject_RichCompareBool
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.math cimport floor, isfinite
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

import numpy as np

from pycollective._core.codes import NESTING_LIMIT

include "hashing.pxi"

cdef extern from *:
    void __builtin_prefetch(const void *address) nogil
    PyObject **PySequence_Fast_ITEMS(list items)

cdef int LIMIT = NESTING_LIMIT

cdef enum:
    AHEAD = 32  # probes whose cache misses overlap


cdef uint64_t hash_bytes(const char *data, size_t size, uint64_t seed) noexcept:
    cdef uint64_t word, digest = mix(seed + (size << 3))
    while size:
        word = 0
        memcpy(&word, data, min(size, <size_t>8))
        digest = mix(digest ^ word)
        data += min(size, <size_t>8)
        size -= min(size, <size_t>8)
    return digest


cdef uint64_t hash_float(double value) except? 0:
    if isfinite(value) and value == floor(value):
        return stable_hash(int(value), 0)
    return 1 if value != value else hash_bytes(<const char *>&value, sizeof(value), 3)


cdef uint64_t hash_numpy(key) except? 0:
    if isinstance(key, np.complexfloating):
        return hash_numpy(key.real)
    if isinstance(key, np.timedelta64):
        return 2  # equal ones may have different units, with no unit that all convert to
    if isinstance(key, np.datetime64):
        return mix(<uint64_t><int64_t>key.astype("M8[s]").astype(np.int64))
    if isinstance(key, np.longdouble):
        return stable_hash(int(key) if key.is_integer() else float(key), 0)
    return stable_hash(key.item(), 1)


cdef uint64_t stable_hash(key, int depth) except? 0:
    """Equal for keys that compare equal, such as 1, 1.0, True and np.int8(1)."""
    cdef int overflow = 0
    cdef int64_t integer
    cdef uint64_t digest = 4
    if isinstance(key, str):  # equal strs have the same width
        return hash_bytes(<const char *>PyUnicode_DATA(key), PyUnicode_GET_LENGTH(key) * PyUnicode_KIND(key), 1)
    if isinstance(key, int):
        integer = PyLong_AsLongLongAndOverflow(key, &overflow)
        return stable_hash(hex(key), 0) if overflow else mix(<uint64_t>integer)
    if isinstance(key, float):
        return hash_float(key)
    if isinstance(key, bytes):
        return hash_bytes(<const char *><bytes>key, len(key), 2)
    if key is None:
        return 3
    if isinstance(key, tuple):
        if depth >= LIMIT:
            raise ValueError(f"This key is nested more than {NESTING_LIMIT} levels deep, counting its dict.")
        for item in key:
            digest = mix(digest + 1) ^ stable_hash(item, depth + 1)
        return mix(digest)
    if isinstance(key, np.generic):
        return hash_numpy(key)
    raise TypeError(
        f"A key cannot be a {type(key).__name__}. Use str, bytes, int, float, bool, None, NumPy "
        "scalars, or tuples of those.")


def owner(key, int size):
    return owner_of(stable_hash(key, 0), size)


cdef int check_key(key, int depth, dict odd) except -1:
    kind = type(key)
    if kind is str or kind is int or kind is float or kind is bool or key is None:
        return 0
    if kind is not tuple or depth >= LIMIT:
        stable_hash(key, depth)
        odd[kind if not isinstance(key, np.generic) or key.itemsize else None] = key
    if isinstance(key, tuple):
        for item in <tuple>key:
            check_key(item, depth + 1, odd)
    return 0


def check(keys):
    """Returns a key, or a part of one, of each type that may need pickle; or None."""
    cdef dict odd = None
    for key in keys:
        if type(key) is not str and type(key) is not int:
            odd = {} if odd is None else odd
            check_key(key, 1, odd)  # its dict is the first level
    return list(odd.values()) if odd else None


def split_by_owner(list keys, int size):
    """For each rank, the positions of its keys."""
    cdef int[::1] owners = np.empty(len(keys), np.intc)
    for i in range(len(keys)):
        owners[i] = owner_of(stable_hash(keys[i], 0), size)
    return group_by_owner(owners, size)


cdef bint identical(a, b) except -1:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all([identical(x, y) for x, y in zip(a, b)])
    return PyObject_RichCompareBool(a, b, Py_EQ)


def same(list a, list b):
    """The same keys, of the same types, in the same order?"""
    if len(a) != len(b):
        return False
    for i in range(len(a)):
        if <void *>a[i] != <void *>b[i] and not identical(a[i], b[i]):
            return False
    return True


cdef inline void prefetch_match(const uint32_t *table, uint64_t mask, uint32_t place_mask, uint64_t digest,
                                list united, bint key_itself) noexcept:
    """Fetches the place in `united`, or the key there, with which a coming key will be compared."""
    cdef uint32_t tag = <uint32_t>(digest >> 32) & ~place_mask
    cdef uint64_t at = digest & mask
    while table[at] and table[at] & ~place_mask != tag:
        at = (at + 1) & mask
    if not table[at]:
        return
    cdef PyObject **place = PySequence_Fast_ITEMS(united) + (table[at] & place_mask) - 1
    __builtin_prefetch(<void *>place[0] if key_itself else <void *>place)
    if key_itself:
        __builtin_prefetch(<char *>place[0] + 56)  # a str's text


@cython.boundscheck(False)
def unite(list lists):
    """The distinct keys in order of first appearance; and for each list, its keys' places there."""
    cdef Py_ssize_t i, count, total = sum([len(one) for one in lists])
    if total >= 1 << 31:
        raise ValueError("A rank cannot merge 2**31 keys or more.")
    # Open addressing. An entry is the key's place plus one, with hash bits in whatever is left.
    cdef uint32_t place_mask = (1 << (<object>total).bit_length()) - 1, tag, entry
    cdef uint64_t at, mask = (1 << (<object>(total + total // 4)).bit_length()) - 1
    cdef uint32_t[::1] table = np.zeros(mask + 1, np.uint32)
    cdef uint64_t ahead[AHEAD]
    cdef int64_t[::1] places
    cdef list keys, united = [], all_places = []
    for keys in lists:
        count = len(keys)
        places = np.empty(count, np.int64)
        for i in range(-AHEAD, count):
            if i >= 0:
                at, tag = ahead[i % AHEAD] & mask, <uint32_t>(ahead[i % AHEAD] >> 32) & ~place_mask
                entry = table[at]
                while entry and not (
                        entry & ~place_mask == tag
                        and PyObject_RichCompareBool(united[(entry & place_mask) - 1], keys[i], Py_EQ)):
                    at = (at + 1) & mask
                    entry = table[at]
                if not entry:
                    united.append(keys[i])
                    entry = table[at] = tag | len(united)
                places[i] = (entry & place_mask) - 1
            if all_places and 0 <= i < count - AHEAD:
                prefetch_match(&table[0], mask, place_mask, ahead[(i + AHEAD // 2) % AHEAD], united, False)
                prefetch_match(&table[0], mask, place_mask, ahead[(i + AHEAD // 4) % AHEAD], united, True)
            if i + 2 * AHEAD < count:
                __builtin_prefetch(PySequence_Fast_ITEMS(keys)[i + 2 * AHEAD])
                __builtin_prefetch(<char *>PySequence_Fast_ITEMS(keys)[i + 2 * AHEAD] + 56)
            if i + AHEAD < count:
                at = ahead[(i + AHEAD) % AHEAD] = mix(PyObject_Hash(keys[i + AHEAD]))
                __builtin_prefetch(&table[at & mask])
        all_places.append(np.asarray(places))
    return united, all_places
