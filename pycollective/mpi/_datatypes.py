"""Maps MPI's datatypes and ops to pycollective's codes, by handle since they are unhashable."""

import functools
import math
import sys
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from pycollective._core import dtype_code
from pycollective._core.codes import OPS


def _handles(names: str) -> set[int]:
    return {getattr(MPI, name).handle for name in names.split() if getattr(MPI, name, None)}


def _codes(**ops: str) -> dict[int, int]:
    return {getattr(MPI, name).handle: OPS.index(op) for name, op in ops.items()}


OBJECT_OPS = frozenset(
    _handles("SUM PROD MIN MAX BAND BOR BXOR LAND LOR LXOR MINLOC MAXLOC REPLACE NO_OP")
)

_ARITHMETIC = _codes(SUM="sum", PROD="prod")
_ORDERED = _ARITHMETIC | _codes(MIN="min", MAX="max")
_BITWISE = _codes(BAND="and", BOR="or", BXOR="xor")

# The pairs that MPI defines and that we have kernels for.
_GROUPS = {
    "SIGNED_CHAR SHORT INT LONG LONG_LONG UNSIGNED_CHAR UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG "
    "UNSIGNED_LONG_LONG INT8_T INT16_T INT32_T INT64_T UINT8_T UINT16_T UINT32_T UINT64_T AINT "
    "OFFSET COUNT INTEGER INTEGER1 INTEGER2 INTEGER4 INTEGER8": _ORDERED | _BITWISE,
    "FLOAT DOUBLE LONG_DOUBLE REAL DOUBLE_PRECISION REAL4 REAL8": _ORDERED,
    "C_FLOAT_COMPLEX C_DOUBLE_COMPLEX C_LONG_DOUBLE_COMPLEX CXX_FLOAT_COMPLEX CXX_DOUBLE_COMPLEX "
    "CXX_LONG_DOUBLE_COMPLEX COMPLEX DOUBLE_COMPLEX COMPLEX8 COMPLEX16": _ARITHMETIC,
    "C_BOOL CXX_BOOL": _codes(LAND="and", LOR="or", LXOR="xor"),
    "BYTE": _BITWISE,
}
_OPS_OF = {handle: ops for names, ops in _GROUPS.items() for handle in _handles(names)}

_REGULAR = {
    getattr(MPI, f"COMBINER_{name}")
    for name in ("DUP", "RESIZED", "CONTIGUOUS", "VECTOR", "HVECTOR", "SUBARRAY")
}


@functools.cache
def key() -> int:
    """The attribute under which a derived datatype keeps what we have found out about it."""
    return MPI.Datatype.Create_keyval()


def describe(datatype: MPI.Datatype) -> tuple[int, int, int, dict[int, int]]:
    """Its size and extent, its dtype's code, and its ops' codes by handle."""
    ops = _OPS_OF.get(datatype.handle, {})
    code = dtype_code(np.dtype(datatype.typestr)) if ops else -1
    return datatype.size, datatype.extent, code, ops


class Runs(NamedTuple):
    """Runs of `length` bytes, at the places that nested loops reach from `offset`."""

    offset: int
    length: int
    loops: tuple[tuple[int, int], ...]  # each one's count and step in bytes, the innermost first

    def repeated(self, count: int, step: int, start: int = 0) -> "Runs":
        """Adds an outer loop, merged with the last if it goes on where that ends."""
        offset, length, loops = self.offset + start, self.length, self.loops
        if count == 1:
            return Runs(offset, length, loops)
        if not loops and step == length:
            return Runs(offset, length * count, ())
        if loops and step == math.prod(loops[-1]):
            return Runs(offset, length, (*loops[:-1], (loops[-1][0] * count, loops[-1][1])))
        return Runs(offset, length, (*loops, (count, step)))


def runs_of(datatype: MPI.Datatype) -> Runs | None:
    """Says where one entry's bytes lie, in order; or returns None if that is irregular."""
    if datatype.is_predefined:
        return Runs(0, datatype.size, ()) if datatype.size == datatype.extent else None
    if datatype.combiner not in _REGULAR:
        return None
    inner, combiner, given = datatype.decode()
    try:
        runs, step = runs_of(inner), inner.extent
    finally:
        inner.free()
    if runs is None or combiner in ("DUP", "RESIZED"):
        return runs
    if combiner == "CONTIGUOUS":
        return runs.repeated(given["count"], step)
    if combiner != "SUBARRAY":
        stride = given["stride"] * (step if combiner == "VECTOR" else 1)
        return runs.repeated(given["blocklength"], step).repeated(given["count"], stride)
    axes = list(zip(given["sizes"], given["subsizes"], given["starts"], strict=True))
    for whole, count, start in axes[::-1] if given["order"] == MPI.ORDER_C else axes:
        runs = runs.repeated(count, step, start * step)
        step *= whole
    return runs


def of_format(text: str) -> MPI.Datatype:
    """Returns the datatype for a format string of the buffer protocol."""
    native = ("@", "<" if sys.byteorder == "little" else ">")
    return MPI.Datatype.fromcode(text[1:] if text.startswith(native) else text)


def of_typestr(text: str) -> MPI.Datatype:
    """Returns the datatype for a typestr such as "f8". As in mpi4py, a non-number is bytes."""
    return MPI.Datatype.fromcode(np.dtype(text).char) if text[0] in "biufc" else MPI.BYTE
