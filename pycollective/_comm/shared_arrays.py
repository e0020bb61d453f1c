"""comm.empty: arrays in memory that all ranks of a host have mapped."""

import math
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycollective._collectives import calls
from pycollective._comm.group import Group, derive_identity
from pycollective._core import WINDOW_BYTES, Window
from pycollective._core.codes import Description, Form
from pycollective._values import arrays

PAGE_BYTES = 4096


class SharedArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def describe(self) -> Description:
        return arrays.describe(Form.ARRAY, self.dtype, self.shape)


def check(group: Group, shape: Any, dtype: DTypeLike) -> SharedArraySpec:
    lengths = shape if np.iterable(shape) else [shape]
    spec = SharedArraySpec(
        tuple(calls.integer("shape", length) for length in lengths), np.dtype(dtype)
    )
    if min(spec.shape, default=0) < 0:
        raise ValueError(f"shape={shape} has a negative length.")
    if spec.dtype.hasobject or spec.dtype.subdtype:
        raise TypeError(f"empty makes arrays of plain values, such as float64, not {spec.dtype}.")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if spec.size * len(group.on_host) > memory:
        raise MemoryError(
            f"{len(group.on_host)} arrays of {spec.size >> 20:,} MiB, one for each rank here, "
            f"exceed this host's {memory >> 20:,} MiB."
        )
    np.broadcast_to(np.empty((), spec.dtype), spec.shape)  # NumPy has limits of its own
    return spec


def allocate(group: Group, spec: SharedArraySpec) -> NDArray[Any]:
    engine = group.engine
    engine.synchronize()
    if spec.size < WINDOW_BYTES or not (group.has_slots or group.context.selector.teams_have_slots):
        return np.empty(spec.shape, spec.dtype)  # sharing would gain nothing
    group.children += 1
    identity = derive_identity(group.identity, group.children, "empty")
    stride = -(-spec.size // PAGE_BYTES) * PAGE_BYTES
    ranks, start = len(group.sharing), stride * group.sharing.index(engine.rank)
    with group.shared_memory(identity, stride * ranks, "timeout") as fd:
        window = Window(fd, identity, stride * ranks)
    engine.synchronize()
    return window.part(start, spec.size).view(spec.dtype).reshape(spec.shape)
