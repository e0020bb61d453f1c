"""What a value holds twice. A reduction combines in place, key by key and position by position, so
each place that it may change must have an object of its own."""

cimport cython

import copy

import numpy as np

from pycollective._values import dicts, tuples
from pycollective._values.libraries import library_of

include "identity.pxi"

# Containers that hold each other twice over can have more places than any memory could.
cdef enum:
    FREE_PLACES = 1 << 22
    PLACES_FOR_A_REFERENCE = 100

cdef type ndarray = np.ndarray


@cython.final
cdef class Census:
    cdef bint in_tuples
    cdef dict known
    cdef double references

    cdef double places(self, x, int depth) except -1:
        """The dicts and tuples in `x`, each counted as often as a walk would meet it."""
        cdef double total = 1
        if depth > LIMIT:
            raise too_deep()
        for item in x.values() if isinstance(x, dict) else x:
            if not (isinstance(item, dict) or self.in_tuples and isinstance(item, tuple)):
                continue
            self.references += 1
            if not may_recur(<PyObject *>item):
                total += self.places(item, depth + 1)
                continue
            if address(item) not in self.known:
                self.known[address(item)] = self.places(item, depth + 1), item
            total += self.known[address(item)][0]
        return total


def check(x, bint in_tuples):
    """Raises if there would be no end to going through the dicts in `x`, and perhaps its tuples."""
    if not (isinstance(x, dict) or in_tuples and isinstance(x, tuple)):
        return
    cdef Census census = Census.__new__(Census)
    census.in_tuples, census.known = in_tuples, {}
    cdef double places = census.places(x, 1)
    if places > FREE_PLACES + PLACES_FOR_A_REFERENCE * census.references:
        raise ValueError(
            f"This value holds the same dicts or tuples over and over, in {places:.3g} places that "
            "would each be reduced on their own. Put it in a list, and pass a function as op.")


cdef inline bint is_constant(x) noexcept:
    return type(x) is float or type(x) is int or type(x) is str or x is None or type(x) is bool


cdef inline bint is_array(x) except -1:
    return isinstance(x, ndarray) or library_of(x) is not None


cdef object with_items(x, list items):
    """The tuple `x`, or one like it if these are not its items."""
    for i in range(len(items)):
        if items[i] is not (<tuple>x)[i]:
            return tuples.like(x, items)
    return x


cdef object copy_of(x, clone):
    """One level deep."""
    if isinstance(x, dict):
        return dicts.filled(dicts.empty_like(x), dict(x))
    return clone(x) if is_array(x) else copy.copy(x)


@cython.final
cdef class Separator:
    cdef dict seen
    cdef object clone
    cdef bint is_function, is_choice

    cdef bint meets_again(self, x) except -1:
        cdef Py_ssize_t before = len(self.seen)
        self.seen[address(x)] = x
        return len(self.seen) == before

    cdef object place(self, x):
        """`x` is at a place that is reduced on its own."""
        if isinstance(x, dict):
            x = copy_of(x, None) if self.meets_again(x) else x
            for key, value in x.items():
                if not is_constant(value) and (own := self.place(value)) is not value:
                    x[key] = own
            return x
        if self.is_choice or is_constant(x):
            return x
        if self.is_function:
            return self.clone(x) if address(x) in self.seen else self.operand(x, {})
        if isinstance(x, tuple):
            return with_items(x, [self.place(item) for item in x])
        is_mutable = isinstance(x, (list, set, bytearray)) or is_array(x)
        return copy_of(x, self.clone) if is_mutable and self.meets_again(x) else x

    cdef object operand(self, x, dict own):
        """`x` with no container or array of an earlier operand's. `own` has those of this one."""
        if is_constant(x):
            return x
        key = address(x)
        if key in own:
            return own[key]
        again = self.meets_again(x)
        if isinstance(x, tuple):
            x = with_items(x, [self.operand(item, own) for item in x])
        elif again and (isinstance(x, (dict, list, set, bytearray)) or is_array(x)):
            x = copy_of(x, self.clone)
        own[key] = x
        if isinstance(x, (dict, list)):
            for place, item in x.items() if isinstance(x, dict) else enumerate(x):
                if (changed := self.operand(item, own)) is not item:
                    x[place] = changed
        return x


def separate(list values not None, str op, clone):
    """`values`, which are our own copies and may be changed, with nothing in two places that `op`
    could change. `clone` makes a deep copy."""
    cdef Separator separator = Separator.__new__(Separator)
    separator.seen, separator.clone = {}, clone
    separator.is_function, separator.is_choice = op == "function", op in ("first", "last")
    return [separator.place(x) for x in values]
