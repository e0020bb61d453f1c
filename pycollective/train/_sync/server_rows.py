"""Checks the indices and deltas that a ParameterServer is given, and groups them by owner."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective._values.subclasses import as_bare_array, require_bare
from pycollective.train._sync.server_shard import Rows


class Part(NamedTuple):
    """The rows of a pull or a push that one rank owns."""

    owner: int
    rows: Rows
    places: slice  # among the call's rows, once they are sorted by owner


def as_array(x: Any) -> NDArray[Any]:
    """Converts to a NumPy array. Refuses an array with units, a mask or the like."""
    if hasattr(x, "detach"):
        require_bare(x, "A ParameterServer")
        x = x.detach()
    return as_bare_array(x, "A ParameterServer")


def _what(x: Any, array: NDArray[Any]) -> str:
    return type(x).__name__ if array.dtype == object and not array.ndim else str(array.dtype)


def checked_delta(delta: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    change = as_array(delta)
    kind = np.int64 if dtype.kind == "u" else dtype  # 1 and -1 are signed
    if change.size and not np.can_cast(change.dtype, kind, "same_kind"):
        raise TypeError(f"delta is of {_what(delta, change)}, which cannot be added to {dtype}.")
    if change.size and dtype.kind in "iu" and not np.can_cast(change.dtype, dtype):
        limits = np.iinfo(dtype)
        for value in (int(change.min()), int(change.max())):
            if not (limits.min or -limits.max) <= value <= limits.max:
                raise ValueError(f"delta holds {value}, which is too large to add to {dtype}.")
    return change.astype(dtype, copy=False)


def _checked_rows(indices: Any, count: int) -> NDArray[Any]:
    if isinstance(indices, tuple):
        if len(indices) != 1:
            raise TypeError(
                f"indices is a tuple of {len(indices)}, which NumPy would take as one for each "
                "axis, but only whole rows can be chosen. Pass a list or an array of rows."
            )
        (indices,) = indices
    if isinstance(indices, slice):
        return np.arange(*indices.indices(count))
    given = as_array(indices)
    if given.size and given.dtype.kind not in "iu":
        hint = " For a mask, use np.flatnonzero." * (given.dtype.kind == "b")
        raise TypeError(f"indices must be integers or a slice, not {_what(indices, given)}.{hint}")
    if given.size and not 0 <= given.min() <= given.max() < count:
        index = given.min() if given.min() < 0 else given.max()
        raise IndexError(f"index {index} is not a row. They are 0 to {count - 1}.")
    return given


class Ownership:
    """Which rank owns which rows. Creating one is collective."""

    def __init__(self, shape: tuple[int, ...], comm: pc.Communicator) -> None:
        self._shape = shape
        self._starts = [0, *comm.allgather(comm.shard(shape[0]).stop)]
        # Our own shard is last, so that the others work meanwhile. Each rank starts elsewhere.
        self.owners = [(comm.rank + step) % comm.size for step in range(1, comm.size + 1)]
        self._all_rows = [
            Part(owner, None, slice(*self._starts[owner : owner + 2]))
            for owner in self.owners
            if self._starts[owner] < self._starts[owner + 1]
        ]

    def divide(self, indices: Any) -> tuple[tuple[int, ...], NDArray[np.intp] | None, list[Part]]:
        """Returns the shape of parameters[indices], their order by owner, and the parts."""
        if indices is None:
            return self._shape, None, self._all_rows
        given, size = _checked_rows(indices, self._shape[0]), len(self.owners)
        rows = given.astype(np.int64, copy=False).reshape(-1)
        owners = np.searchsorted(self._starts[1:], rows, "right")
        order = np.argsort(owners.astype(np.min_scalar_type(size)), kind="stable")
        ends = [0, *itertools.accumulate(np.bincount(owners, minlength=size).tolist())]
        places = [(owner, slice(*ends[owner : owner + 2])) for owner in self.owners]
        parts = [
            Part(owner, rows[order[at]] - self._starts[owner], at)
            for owner, at in places
            if at.start < at.stop
        ]
        return (*given.shape, *self._shape[1:]), order, parts
