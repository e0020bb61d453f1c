"""Sparse arrays: a value, or a row of values, for each of some int64 indices."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycollective._core import sum_kernel
from pycollective._core.codes import Description, Form
from pycollective._errors import MismatchError
from pycollective._values import _rows, arrays, kind, subclasses


class Sparse:
    """A sparse array: a number, or a row of numbers, for each of some integer indices.

    A reduction ("sum" or "mean") adds up the values of each index over all ranks, and returns the
    indices sorted and unique. Ranks may hold different indices.

    Parameters
    ----------
    indices : array_like of int, of shape (n,)
        Any integers that fit int64. They may repeat, and be in any order.
    values : array_like, of shape (n, ...)
        `values[i]` belongs to `indices[i]`. An array is not copied.

    Raises
    ------
    TypeError
        If the indices are not integers, or the values cannot be added.
    ValueError
        If the shapes do not match, or an index does not fit int64.

    Examples
    --------
    On rank 0 of 2 ranks:

    >>> import pycollective as pc
    >>> comm = pc.init()
    >>> total = comm.allreduce(pc.Sparse([7, comm.rank], [1.0, 5.0]))
    >>> total.indices, total.values
    (array([0, 1, 7]), array([5., 5., 2.]))
    """

    __module__ = "pycollective"
    __slots__ = ("_indices", "_values")

    def __init__(self, indices: ArrayLike, values: ArrayLike) -> None:
        indices = subclasses.as_bare_array(indices, "A Sparse")
        values = subclasses.as_bare_array(values, "A Sparse")
        if indices.size and indices.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers that fit int64, not {indices.dtype}.")
        if indices.ndim != 1 or values.shape[:1] != indices.shape:
            raise ValueError(
                "indices must be 1-d, and values must have a row for each index, but their shapes "
                f"are {indices.shape} and {values.shape}."
            )
        if indices.size and indices.dtype == np.uint64 and indices.max() >= 1 << 63:
            raise ValueError(f"The index {indices.max()} does not fit int64.")
        if "sum" not in arrays.ops_for(values.dtype):
            raise TypeError(f"values must be numbers that can be added, not {values.dtype}.")
        self._indices, self._values = indices.astype(np.int64, copy=False), values

    @property
    def indices(self) -> NDArray[np.int64]:
        """The indices, as a one-dimensional int64 array."""
        return self._indices

    @property
    def values(self) -> NDArray[Any]:
        """The values, as an array with a number or a row for each index."""
        return self._values

    def __repr__(self) -> str:
        return f"Sparse({self._indices!r}, {self._values!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Sparse, (self._indices, self._values)


def coalesce(x: Sparse) -> Sparse:
    """Returns a copy with sorted, unique indices, in which the values of each are added up."""
    values = arrays.plain(x.values, "sum")
    return Sparse(*_rows.coalesce(x.indices, values, sum_kernel(values.dtype)))


def add(a: Sparse, b: Sparse) -> Sparse:
    """Returns the sum of two Sparse arrays whose indices are sorted and unique."""
    return Sparse(
        *_rows.merge(a.indices, a.values, b.indices, b.values, sum_kernel(a.values.dtype))
    )


class SparseArrays(kind.Kind):
    label = "a Sparse"
    ops = ("sum", "mean")

    def claims(self, cls: type) -> bool:
        return issubclass(cls, Sparse)

    def describe(self, x: Sparse, op: str) -> Description:
        return arrays.describe(Form.SPARSE, x.values.dtype, x.values.shape[1:])

    def combine(self, a: Sparse, b: Sparse, op: str) -> Sparse:
        if self.describe(a, op) != self.describe(b, op):
            raise MismatchError(
                f"one rank passed a Sparse of {arrays.label(a.values)} and another of "
                f"{arrays.label(b.values)}."
            )
        return add(a, b)

    def apply(self, x: Sparse, function: Callable[[Any], Any]) -> Sparse:
        return coalesce(Sparse(x.indices, function(x.values)))

    def narrow(self, mean: Sparse, x: Sparse) -> Sparse:
        return Sparse(mean.indices, arrays.ARRAYS.narrow(mean.values, x.values))

    def split(self, x: Sparse, size: int, counts: Any) -> list[Sparse]:
        kind.refuse_counts(counts, self.label)
        shares = _rows.split_by_owner(np.ascontiguousarray(x.indices), size)
        return [Sparse(x.indices.take(share), x.values.take(share, axis=0)) for share in shares]


SPARSE = SparseArrays()
kind.register(SPARSE)
