"""algorithm="native" on MPI: the library's own non-blocking collectives."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from pycollective._core.codes import COLLECTIVES, DTYPES, OPS, REDUCTIONS

Bytes = NDArray[np.uint8]
Block = tuple[Any, Any, int]  # what this rank gives and gets, as Bytes or None; the size

MOST_BYTES = 1 << 30  # counts are ints before MPI 4

_ARITHMETIC = {"sum": MPI.SUM, "mean": MPI.SUM, "prod": MPI.PROD}
_BITWISE = {"and": MPI.BAND, "or": MPI.BOR, "xor": MPI.BXOR}


def _operation(op: str, dtype: str) -> MPI.Op | None:
    """Returns MPI's op, or None where MPI lacks the dtype or need not give NumPy's result: NaN in
    min and max, the order of unsigned integers, and the wrapping of short ones."""
    if dtype in ("int32", "int64") and op in ("min", "max"):
        return MPI.MIN if op == "min" else MPI.MAX
    if "int" in dtype and op in _BITWISE:
        return _BITWISE[op]
    wide = dtype.endswith(("32", "64", "128"))
    return _ARITHMETIC.get(op) if wide else None


def requests(
    comm: MPI.Intracomm, collective: int, op: int, code: int, root: int, blocks: list[Block]
) -> Iterator[MPI.Request] | None:
    """Starts MPI's collective, as requests to finish in turn; or returns None on all ranks."""
    name = COLLECTIVES[collective]
    if len(blocks) > 1 and sum(size for _, _, size in blocks) > MOST_BYTES:
        return None
    if name not in REDUCTIONS:
        return (
            _broadcast(comm, root, *blocks[0])
            if name == "broadcast"
            else _deal(comm, name, root, blocks)
        )
    operation = _operation(OPS[op], DTYPES[code]) if code >= 0 else None
    if operation is None:
        return None
    if name == "reduce_scatter":
        return _reduce_scatter(comm, operation, np.dtype(DTYPES[code]), blocks)
    return _reduce(comm, name, operation, np.dtype(DTYPES[code]), root, *blocks[0])


def _same(a: Bytes, b: Bytes | None) -> bool:
    return b is not None and a.ctypes.data == b.ctypes.data


def _broadcast(
    comm: MPI.Intracomm, root: int, own: Any, out: Bytes, size: int
) -> Iterator[MPI.Request]:
    if comm.rank == root and not _same(own, out):
        out[:] = own
    for start in range(0, size, MOST_BYTES):
        yield comm.Ibcast(out[start : start + MOST_BYTES], root)


def _reduce(
    comm: MPI.Intracomm,
    name: str,
    operation: MPI.Op,
    dtype: np.dtype[Any],
    root: int,
    own: Bytes,
    out: Bytes | None,
    size: int,
) -> Iterator[MPI.Request]:
    for start in range(0, size, MOST_BYTES):
        part = slice(start, start + MOST_BYTES)
        source: Any = MPI.IN_PLACE if _same(own, out) else own[part].view(dtype)
        target: Any = None if out is None else out[part].view(dtype)
        if name == "reduce":
            yield comm.Ireduce(source, target, operation, root)
        else:
            yield (comm.Iscan if name == "scan" else comm.Iallreduce)(source, target, operation)


def _reduce_scatter(
    comm: MPI.Intracomm, operation: MPI.Op, dtype: np.dtype[Any], blocks: list[Block]
) -> Iterator[MPI.Request]:
    own, out, _ = blocks[comm.rank]
    target = np.empty_like(out) if _same(own, out) else out
    source = _joined([given for given, _, _ in blocks])
    counts = [size // dtype.itemsize for _, _, size in blocks]
    yield comm.Ireduce_scatter(source.view(dtype), target.view(dtype), counts, operation)
    if target is not out:
        out[:] = target


def _adjoin(parts: list[Bytes]) -> Bytes | None:
    """Returns one view of all the parts, if they are contiguous in memory."""
    parts = [part for part in parts if part.size] or parts[:1]
    ends = np.cumsum([parts[0].ctypes.data] + [part.size for part in parts]).tolist()
    if ends[:-1] != [part.ctypes.data for part in parts]:
        return None
    return np.lib.stride_tricks.as_strided(parts[0], (ends[-1] - ends[0],), (1,))


def _joined(parts: list[Bytes]) -> Bytes:
    whole = _adjoin(parts)
    return np.concatenate(parts) if whole is None else whole


def _deal(comm: MPI.Intracomm, name: str, root: int, blocks: list[Block]) -> Iterator[MPI.Request]:
    own, out, _ = blocks[comm.rank]
    sizes = [size for _, _, size in blocks]
    if name == "scatter":
        shares = (_joined([given for given, _, _ in blocks]), sizes) if comm.rank == root else None
        in_place = comm.rank == root and _same(own, out)
        yield comm.Iscatterv(shares, MPI.IN_PLACE if in_place else out, root)
        return
    if name == "gather" and comm.rank != root:
        yield comm.Igatherv(own, None, root)
        return
    outs = [target for _, target, _ in blocks]
    whole = _adjoin(outs)
    target = (np.empty(sum(sizes), np.uint8) if whole is None else whole, sizes)
    source = MPI.IN_PLACE if whole is not None and _same(own, out) else own
    yield (
        comm.Igatherv(source, target, root)
        if name == "gather"
        else comm.Iallgatherv(source, target)
    )
    if whole is None:
        for part, received in zip(outs, np.split(target[0], np.cumsum(sizes)[:-1]), strict=True):
            part[:] = received
