"""Declares the collectives that combine values: allreduce, reduce, reduce_scatter and scan."""

# mypy: disable-error-code="empty-body, overload-overlap"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from pycollective._comm.annotations import (
    Arithmetic,
    ArrayT,
    ClosedOp,
    Compression,
    Counts,
    FloatT,
    K,
    Mean,
    Op,
    Out,
    ReduceOptions,
    ReduceScatterOptions,
    ReductionOptions,
    ScanOptions,
    Shape,
    SplitT,
    T,
)
from pycollective._comm.methods import compiled
from pycollective._core import BaseCommunicator

if TYPE_CHECKING:
    from decimal import Decimal

    from typing_extensions import Unpack

    Subclass = np.memmap[Any, Any] | np.matrix[Any, Any] | np.recarray[Any, Any]  # become plain
    Integers = np.ndarray[Shape, np.dtype[np.integer[Any] | np.bool_]]
    Doubles = np.ndarray[Shape, np.dtype[np.float64]]
    # The other values that have a mean. This is not `object`, since mypy gives Any for an array
    # that matches two overloads with different results.
    Mixed = Mapping[Any, Any] | Sequence[Any] | complex | Number | Decimal


@compiled
class Reductions(BaseCommunicator):
    @overload
    def allreduce(
        self,
        x: Any,
        op: Op = "sum",
        *,
        out: ArrayT,
        compress: Compression | None = None,
        algorithm: str | None = None,
    ) -> ArrayT: ...
    @overload
    def allreduce(
        self, x: Subclass, op: Op = "sum", **options: Unpack[ReductionOptions]
    ) -> Any: ...
    @overload
    def allreduce(
        self, x: int, op: Arithmetic = "sum", **options: Unpack[ReductionOptions]
    ) -> int: ...
    @overload
    def allreduce(self, x: T, op: ClosedOp = "sum", **options: Unpack[ReductionOptions]) -> T: ...
    @overload
    def allreduce(self, x: FloatT, op: Mean, **options: Unpack[ReductionOptions]) -> FloatT: ...
    @overload
    def allreduce(
        self, x: Integers[Shape], op: Mean, **options: Unpack[ReductionOptions]
    ) -> Doubles[Shape]: ...
    @overload
    def allreduce(
        self, x: float | np.integer[Any] | np.bool_, op: Mean, **options: Unpack[ReductionOptions]
    ) -> float: ...
    @overload
    def allreduce(
        self, x: Mapping[K, float], op: Mean, **options: Unpack[ReductionOptions]
    ) -> dict[K, float]: ...
    @overload
    def allreduce(self, x: Mixed, op: Mean, **options: Unpack[ReductionOptions]) -> Any: ...
    def allreduce(
        self,
        x: Any,
        op: Op = "sum",
        *,
        out: Out = None,
        compress: Compression | None = None,
        algorithm: str | None = None,
    ) -> Any:
        """Combines every rank's `x` with `op`, and returns the result on every rank.

        Every rank gets the same bits, and `x` is left as it was.

        Parameters
        ----------
        x : array, number, tuple, dict, Sparse or any object
            This rank's value. Arrays (NumPy's, torch's or CuPy's) are combined by element, and
            need the same dtype and shape on every rank. Tuples are combined by position. Dicts
            and `Sparse` arrays are merged by key, and ranks may hold different keys.
        op : str or callable, default "sum"
            How to combine two values:

            - "sum", "prod", "min", "max", "mean", "and", "or" or "xor" for arrays and numbers.
              The mean of integers is a float.
            - "concat" for lists, strings, bytes, and arrays, which are joined on axis 0.
            - "union" or "intersection" for sets.
            - "first", "last" or a function `f(a, b)` for any value. The function must be
              associative, and return the type that it is given. It is applied in rank order,
              and may change and return `a`.
        out : array or tuple of arrays, optional
            Where to write the result, which must have its exact dtype and shape. It may be `x`.
            In a tuple, None stands for an item to return as usual.
        compress : {"lz4", "float16", "bfloat16"}, optional
            How to compress the data in transit, which pays on a network. "lz4" is lossless. The
            others send 16 bits a value, and apply to sums and means of float arrays.
        algorithm : str, optional
            Forces one of `pycollective.algorithms("allreduce")`.

        Returns
        -------
        same type as x
            The combined value. If `out` is given, it is filled and returned.

        Raises
        ------
        TypeError
            If `op` does not apply to `x`, or an argument has the wrong type.
        ValueError
            If an option is unknown or out of range, or `out` does not fit the result.
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import numpy as np
        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.allreduce(np.array([1.0, comm.rank]))
        array([2., 1.])
        >>> comm.allreduce({"loss": 0.5 * comm.rank}, "mean")
        {'loss': 0.25}
        """

    @overload
    def reduce(
        self,
        x: Any,
        op: Op = "sum",
        *,
        root: int = 0,
        out: ArrayT,
        compress: Compression | None = None,
        algorithm: str | None = None,
    ) -> ArrayT | None: ...
    @overload
    def reduce(
        self, x: Subclass, op: Op = "sum", **options: Unpack[ReduceOptions]
    ) -> Any | None: ...
    @overload
    def reduce(
        self, x: int, op: Arithmetic = "sum", **options: Unpack[ReduceOptions]
    ) -> int | None: ...
    @overload
    def reduce(self, x: T, op: ClosedOp = "sum", **options: Unpack[ReduceOptions]) -> T | None: ...
    @overload
    def reduce(self, x: FloatT, op: Mean, **options: Unpack[ReduceOptions]) -> FloatT | None: ...
    @overload
    def reduce(
        self, x: Integers[Shape], op: Mean, **options: Unpack[ReduceOptions]
    ) -> Doubles[Shape] | None: ...
    @overload
    def reduce(
        self, x: float | np.integer[Any] | np.bool_, op: Mean, **options: Unpack[ReduceOptions]
    ) -> float | None: ...
    @overload
    def reduce(
        self, x: Mapping[K, float], op: Mean, **options: Unpack[ReduceOptions]
    ) -> dict[K, float] | None: ...
    @overload
    def reduce(self, x: Mixed, op: Mean, **options: Unpack[ReduceOptions]) -> Any | None: ...
    def reduce(
        self,
        x: Any,
        op: Op = "sum",
        *,
        root: int = 0,
        out: Out = None,
        compress: Compression | None = None,
        algorithm: str | None = None,
    ) -> Any:
        """Combines every rank's `x` with `op`, and returns the result on the root only.

        Parameters
        ----------
        x : array, number, tuple, dict, Sparse or any object
            This rank's value, as in `allreduce`.
        op : str or callable, default "sum"
            How to combine two values, as in `allreduce`.
        root : int, default 0
            The rank that gets the result. Every rank must name the same one.
        out : array or tuple of arrays, optional
            Where the root writes the result, as in `allreduce`. The other ranks ignore it.
        compress : {"lz4", "float16", "bfloat16"}, optional
            How to compress the data in transit, as in `allreduce`.
        algorithm : str, optional
            Forces one of `pycollective.algorithms("reduce")`.

        Returns
        -------
        same type as x, or None
            The combined value on the root, and None on the other ranks.

        Raises
        ------
        TypeError
            If `op` does not apply to `x`, or an argument has the wrong type.
        ValueError
            If an option is unknown or out of range, or `out` does not fit the result.
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.reduce(10 * comm.rank, "max")
        10
        >>> print(comm.reduce(10 * comm.rank, "max", root=1))
        None
        """

    @overload
    def reduce_scatter(
        self,
        x: Any,
        op: Op = "sum",
        *,
        counts: Counts = None,
        out: ArrayT,
        compress: Compression | None = None,
        algorithm: str | None = None,
    ) -> ArrayT: ...
    @overload
    def reduce_scatter(
        self, x: Subclass, op: Op = "sum", **options: Unpack[ReduceScatterOptions]
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self, x: Sequence[int], op: Arithmetic = "sum", **options: Unpack[ReduceScatterOptions]
    ) -> int: ...
    @overload
    def reduce_scatter(
        self, x: Sequence[T], op: ClosedOp = "sum", **options: Unpack[ReduceScatterOptions]
    ) -> T: ...
    @overload
    def reduce_scatter(
        self, x: SplitT, op: ClosedOp = "sum", **options: Unpack[ReduceScatterOptions]
    ) -> SplitT: ...
    @overload
    def reduce_scatter(
        self, x: FloatT, op: Mean, **options: Unpack[ReduceScatterOptions]
    ) -> FloatT: ...
    @overload
    def reduce_scatter(
        self, x: Integers[Shape], op: Mean, **options: Unpack[ReduceScatterOptions]
    ) -> Doubles[Shape]: ...
    @overload
    def reduce_scatter(
        self, x: Mixed, op: Mean, **options: Unpack[ReduceScatterOptions]
    ) -> Any: ...
    def reduce_scatter(
        self,
        x: Any,
        op: Op = "sum",
        *,
        counts: Counts = None,
        out: Out = None,
        compress: Compression | None = None,
        algorithm: str | None = None,
    ) -> Any:
        """Combines every rank's `x` with `op`, and returns this rank's share of the result.

        Parameters
        ----------
        x : array, dict, Sparse, tuple or list
            This rank's value. A tuple or list has one item for each rank, and each item is
            reduced on its own.
        op : str or callable, default "sum"
            How to combine two values, as in `allreduce`.
        counts : sequence of int, optional
            How many rows of an array each rank gets. By default they are divided as
            `numpy.array_split` divides them.
        out : array or tuple of arrays, optional
            Where to write this rank's share, which must have its exact dtype and shape.
        compress : {"lz4", "float16", "bfloat16"}, optional
            How to compress the data in transit, as in `allreduce`.
        algorithm : str, optional
            Forces one of `pycollective.algorithms("reduce_scatter")`.

        Returns
        -------
        array, dict, Sparse or item
            This rank's rows of an array, the keys of a dict or `Sparse` whose `owner` it is, or
            its item of a tuple or list.

        Raises
        ------
        TypeError
            If `op` does not apply to `x`, or an argument has the wrong type.
        ValueError
            If an option is unknown or out of range, or `out` does not fit the result.
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import numpy as np
        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.reduce_scatter(np.array([1, 2, 3, 4]))  # rank 1 gets [6, 8]
        array([2, 4])
        """

    @overload
    def scan(
        self,
        x: Any,
        op: Op = "sum",
        *,
        exclusive: Literal[False] = False,
        out: ArrayT,
        compress: Compression | None = None,
        algorithm: str | None = None,
    ) -> ArrayT: ...
    @overload
    def scan(self, x: Subclass, op: Op = "sum", **options: Unpack[ScanOptions]) -> Any: ...
    @overload
    def scan(self, x: int, op: Arithmetic = "sum", **options: Unpack[ScanOptions]) -> int: ...
    @overload
    def scan(self, x: T, op: ClosedOp = "sum", **options: Unpack[ScanOptions]) -> T: ...
    @overload
    def scan(self, x: FloatT, op: Mean, **options: Unpack[ScanOptions]) -> FloatT: ...
    @overload
    def scan(
        self, x: Integers[Shape], op: Mean, **options: Unpack[ScanOptions]
    ) -> Doubles[Shape]: ...
    @overload
    def scan(
        self, x: float | np.integer[Any] | np.bool_, op: Mean, **options: Unpack[ScanOptions]
    ) -> float: ...
    @overload
    def scan(
        self, x: Mapping[K, float], op: Mean, **options: Unpack[ScanOptions]
    ) -> dict[K, float]: ...
    @overload
    def scan(self, x: Mixed, op: Mean, **options: Unpack[ScanOptions]) -> Any: ...
    @overload
    def scan(
        self,
        x: Any,
        op: Op = "sum",
        *,
        exclusive: bool,
        out: ArrayT,
        compress: Compression | None = None,
        algorithm: str | None = None,
    ) -> ArrayT | None: ...
    @overload
    def scan(
        self,
        x: int,
        op: Arithmetic = "sum",
        *,
        exclusive: bool,
        **options: Unpack[ReductionOptions],
    ) -> int | None: ...
    @overload
    def scan(
        self, x: T, op: ClosedOp = "sum", *, exclusive: bool, **options: Unpack[ReductionOptions]
    ) -> T | None: ...
    @overload
    def scan(
        self, x: Any, op: Mean, *, exclusive: bool, **options: Unpack[ReductionOptions]
    ) -> Any: ...
    def scan(
        self,
        x: Any,
        op: Op = "sum",
        *,
        exclusive: bool = False,
        out: Out = None,
        compress: Compression | None = None,
        algorithm: str | None = None,
    ) -> Any:
        """Combines `x` over the ranks from 0 up to and including this one: a prefix sum.

        Parameters
        ----------
        x : array, number, tuple, dict, Sparse or any object
            This rank's value, as in `allreduce`.
        op : str or callable, default "sum"
            How to combine two values, as in `allreduce`. "mean" divides by their number.
        exclusive : bool, default False
            If True, this rank's own `x` is left out. Rank 0 then gets None, and ignores `out`.
        out : array or tuple of arrays, optional
            Where to write the result, as in `allreduce`.
        compress : {"lz4", "float16", "bfloat16"}, optional
            How to compress the data in transit, as in `allreduce`.
        algorithm : str, optional
            Forces one of `pycollective.algorithms("scan")`.

        Returns
        -------
        same type as x
            The combination of the values of ranks 0 to `rank`, or to `rank - 1` if `exclusive`.

        Raises
        ------
        TypeError
            If `op` does not apply to `x`, or an argument has the wrong type.
        ValueError
            If an option is unknown or out of range, or `out` does not fit the result.
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> rows = 5 + comm.rank
        >>> first_row = comm.scan(rows, exclusive=True) or 0
        >>> comm.allgather(first_row)
        [0, 5]
        """
