"""Maps MPI's datatypes and ops to pycollective's codes, by handle since they are unhashable."""

import sys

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


def _is_dense(datatype: MPI.Datatype) -> bool:
    """Whether a datatype is contiguous bytes in order. One with no gaps may still reorder them."""
    if datatype.is_predefined:
        return datatype.size == datatype.extent
    if datatype.envelope[-1] not in (MPI.COMBINER_DUP, MPI.COMBINER_CONTIGUOUS):
        return False
    (inner,) = datatype.contents[-1]
    try:
        return _is_dense(inner)
    finally:
        inner.free()


def describe(datatype: MPI.Datatype) -> tuple[int, int, bool, int, dict[int, int]]:
    """Its size and extent, whether it is dense, its dtype's code, and its ops' codes by handle."""
    ops = _OPS_OF.get(datatype.handle, {})
    code = dtype_code(np.dtype(datatype.typestr)) if ops else -1
    return datatype.size, datatype.extent, _is_dense(datatype), code, ops


def of_format(text: str) -> MPI.Datatype:
    """Returns the datatype for a format string of the buffer protocol."""
    native = ("@", "<" if sys.byteorder == "little" else ">")
    return MPI.Datatype.fromcode(text[1:] if text.startswith(native) else text)


def of_typestr(text: str) -> MPI.Datatype:
    """Returns the datatype for a typestr such as "f8". As in mpi4py, a non-number is bytes."""
    return MPI.Datatype.fromcode(np.dtype(text).char) if text[0] in "biufc" else MPI.BYTE
