"""Copies the buffers that cannot be used in place: with gaps, misaligned, or perhaps on a GPU.

MPI itself packs and unpacks them, so they are read just as its own collective would read them.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

MOST_BYTES = 1 << 30  # counts are ints before MPI 4
_DLPACK_CPU = 1
_copying = threading.Lock()


def is_on_host(x: Any) -> bool:
    """Whether `x` declares that it is in host memory.

    An MPI.buffer does not, since programs also use one to pass a device address to CUDA-aware MPI.
    """
    return hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] == _DLPACK_CPU


def is_on_device(x: Any) -> bool:
    if hasattr(x, "__dlpack_device__"):
        return not is_on_host(x)
    return hasattr(x, "__cuda_array_interface__")


@functools.cache
def _self() -> MPI.Intracomm:
    return MPI.COMM_SELF.Dup()


def _copy(data: NDArray[np.uint8], address: int, count: int, kind: MPI.Datatype, out: bool) -> None:
    spread: Any = MPI.buffer.fromaddress(address, 0), count, kind
    with _copying, _packed(data) as packed:
        source, target = (packed, spread) if out else (spread, packed)
        _self().Sendrecv(source, 0, 0, target, 0, 0)


@contextlib.contextmanager
def _packed(data: NDArray[np.uint8]) -> Iterator[Any]:
    runs, rest = divmod(data.size, MOST_BYTES)
    if not runs:
        yield data, MPI.PACKED
        return
    lengths = [MOST_BYTES] * runs + [rest]
    whole = MPI.PACKED.Create_hindexed(lengths, range(0, data.size + 1, MOST_BYTES)).Commit()
    try:
        yield data, 1, whole
    finally:
        whole.Free()


def pack(address: int, count: int, datatype: MPI.Datatype) -> NDArray[np.uint8]:
    data = np.empty(count * datatype.size, np.uint8)
    _copy(data, address, count, datatype, out=False)
    return data


def unpack(data: NDArray[np.uint8], address: int, count: int, datatype: MPI.Datatype) -> None:
    _copy(data, address, count, datatype, out=True)
