"""Declares the collectives that move values without combining them, and the barrier."""

# mypy: disable-error-code="empty-body, overload-overlap"

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from pycollective._comm.annotations import (
    ArrayT,
    Counts,
    Lossless,
    MovementOptions,
    Out,
    RootedOptions,
    ScatterOptions,
    SplitT,
    T,
)
from pycollective._comm.methods import compiled
from pycollective._core import BaseCommunicator

if TYPE_CHECKING:
    from typing_extensions import Unpack


@compiled
class Movement(BaseCommunicator):
    @overload
    def broadcast(self, x: Any, *, out: ArrayT, **options: Unpack[RootedOptions]) -> ArrayT: ...
    @overload
    def broadcast(
        self, x: None, *, out: tuple[Any, ...] | None = None, **options: Unpack[RootedOptions]
    ) -> Any: ...
    @overload
    def broadcast(
        self, x: T | None, *, out: tuple[Any, ...] | None = None, **options: Unpack[RootedOptions]
    ) -> T: ...
    def broadcast(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Out = None,
        compress: Lossless | None = None,
        algorithm: str | None = None,
    ) -> Any:
        """Returns a copy of the root's `x` on every rank.

        Parameters
        ----------
        x : any object
            On the root, the value to send. The other ranks may pass None, so a type checker
            takes an optional `x` to mean that the root's is not None.
        root : int, default 0
            The rank that sends. Every rank must name the same one.
        out : array or tuple of arrays, optional
            Where to write the value, which must have its exact dtype and shape. It may be `x`.
        compress : {"lz4"}, optional
            Compresses the data in transit, without loss. It pays on a network.
        algorithm : str, optional
            Forces one of `pycollective.algorithms("broadcast")`.

        Returns
        -------
        same type as the root's x
            The copy. If `out` is given, it is filled and returned.

        Raises
        ------
        TypeError
            If `x` cannot be sent, or an argument has the wrong type.
        ValueError
            If an option is unknown or out of range, or `out` does not fit the result.
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.broadcast({"rate": 0.1} if comm.rank == 1 else None, root=1)
        {'rate': 0.1}
        """

    @overload
    def scatter(self, x: Any, *, out: ArrayT, **options: Unpack[ScatterOptions]) -> ArrayT: ...
    @overload
    def scatter(
        self, x: None, *, out: tuple[Any, ...] | None = None, **options: Unpack[ScatterOptions]
    ) -> Any: ...
    @overload
    def scatter(
        self,
        x: Sequence[T] | None,
        *,
        out: tuple[Any, ...] | None = None,
        **options: Unpack[ScatterOptions],
    ) -> T: ...
    @overload
    def scatter(
        self,
        x: SplitT | None,
        *,
        out: tuple[Any, ...] | None = None,
        **options: Unpack[ScatterOptions],
    ) -> SplitT: ...
    def scatter(
        self,
        x: Any,
        *,
        root: int = 0,
        counts: Counts = None,
        out: Out = None,
        compress: Lossless | None = None,
        algorithm: str | None = None,
    ) -> Any:
        """Splits the root's `x` among the ranks, and returns this rank's share.

        Parameters
        ----------
        x : array, dict, Sparse, tuple or list
            On the root, the value to split. A tuple or list has one item for each rank. The
            other ranks may pass None.
        root : int, default 0
            The rank that sends. Every rank must name the same one.
        counts : sequence of int, optional
            How many rows of an array each rank gets. By default they are divided as
            `numpy.array_split` divides them.
        out : array or tuple of arrays, optional
            Where to write this rank's share, which must have its exact dtype and shape.
        compress : {"lz4"}, optional
            Compresses the data in transit, without loss. It pays on a network.
        algorithm : str, optional
            Forces one of `pycollective.algorithms("scatter")`.

        Returns
        -------
        array, dict, Sparse or item
            This rank's rows of an array, the keys of a dict or `Sparse` whose `owner` it is, or
            its item of a tuple or list.

        Raises
        ------
        TypeError
            If `x` cannot be split or sent, or an argument has the wrong type.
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
        >>> comm.scatter(np.arange(5) if comm.rank == 0 else None)  # rank 1 gets [3, 4]
        array([0, 1, 2])
        """

    @overload
    def allgather(
        self, x: T, *, out: None = None, **options: Unpack[MovementOptions]
    ) -> list[T]: ...
    @overload
    def allgather(self, x: Any, *, out: ArrayT, **options: Unpack[MovementOptions]) -> ArrayT: ...
    @overload
    def allgather(
        self, x: Any, *, out: tuple[Any, ...], **options: Unpack[MovementOptions]
    ) -> tuple[Any, ...]: ...
    def allgather(
        self,
        x: Any,
        *,
        out: Out = None,
        compress: Lossless | None = None,
        algorithm: str | None = None,
    ) -> Any:
        """Returns a list of every rank's `x`, in rank order, on every rank.

        Parameters
        ----------
        x : any object
            This rank's value. Its type and shape may differ from those of the other ranks.
        out : array or tuple of arrays, optional
            Where to write the ranks' arrays, joined on axis 0. It must have the exact dtype and
            shape of that result. With the shape `(size, *x.shape)`, it gets them stacked.
        compress : {"lz4"}, optional
            Compresses the data in transit, without loss. It pays on a network.
        algorithm : str, optional
            Forces one of `pycollective.algorithms("allgather")`.

        Returns
        -------
        list or array
            One value for each rank. If `out` is given, it is filled and returned instead.

        Raises
        ------
        TypeError
            If `x` cannot be sent, or an argument has the wrong type.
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
        >>> comm.allgather(f"rank {comm.rank}")
        ['rank 0', 'rank 1']
        >>> comm.allgather(np.full(2, comm.rank), out=np.empty(4, int))
        array([0, 0, 1, 1])
        >>> comm.allgather(np.full(2, comm.rank), out=np.empty((2, 2), int))[1]
        array([1, 1])
        """

    @overload
    def gather(
        self, x: T, *, out: None = None, **options: Unpack[RootedOptions]
    ) -> list[T] | None: ...
    @overload
    def gather(self, x: Any, *, out: ArrayT, **options: Unpack[RootedOptions]) -> ArrayT | None: ...
    @overload
    def gather(
        self, x: Any, *, out: tuple[Any, ...], **options: Unpack[RootedOptions]
    ) -> tuple[Any, ...] | None: ...
    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Out = None,
        compress: Lossless | None = None,
        algorithm: str | None = None,
    ) -> Any:
        """Returns a list of every rank's `x`, in rank order, on the root only.

        Parameters
        ----------
        x : any object
            This rank's value. Its type and shape may differ from those of the other ranks.
        root : int, default 0
            The rank that gets the values. Every rank must name the same one.
        out : array or tuple of arrays, optional
            Where the root writes the arrays, as in `allgather`. The other ranks ignore it.
        compress : {"lz4"}, optional
            Compresses the data in transit, without loss. It pays on a network.
        algorithm : str, optional
            Forces one of `pycollective.algorithms("gather")`.

        Returns
        -------
        list, array or None
            On the root, one value for each rank, or `out` if that is given. None elsewhere.

        Raises
        ------
        TypeError
            If `x` cannot be sent, or an argument has the wrong type.
        ValueError
            If an option is unknown or out of range, or `out` does not fit the result.
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.gather(10 * comm.rank)  # rank 1 gets None
        [0, 10]
        """

    @overload
    def alltoall(
        self, items: Any, *, counts: Counts = None, out: ArrayT, compress: Lossless | None = None
    ) -> ArrayT: ...
    @overload
    def alltoall(
        self,
        items: ArrayT,
        *,
        counts: Counts = None,
        out: None = None,
        compress: Lossless | None = None,
    ) -> ArrayT: ...
    @overload
    def alltoall(
        self, items: Sequence[T], *, out: None = None, compress: Lossless | None = None
    ) -> list[T]: ...
    @overload
    def alltoall(
        self, items: Sequence[Any], *, out: tuple[Any, ...], compress: Lossless | None = None
    ) -> tuple[Any, ...]: ...
    def alltoall(
        self,
        items: Any,
        *,
        counts: Counts = None,
        out: Out = None,
        compress: Lossless | None = None,
    ) -> Any:
        """Sends each rank its share of `items`, and returns the shares that came to this one.

        Parameters
        ----------
        items : array, list or tuple
            An array is split on axis 0. The ranks' arrays may differ in length, but not in dtype
            or in their other axes. A list or tuple has one value for each rank, of any type.
        counts : sequence of int, optional
            How many rows of an array go to each rank. Ranks may pass different counts, and need
            not know what they will receive. By default rows are divided as `numpy.array_split`
            divides them.
        out : array or tuple of arrays, optional
            Where to write the rows that came. It must have their exact dtype and shape, and may
            be `items`. The values of a list are written to it as in `allgather`.
        compress : {"lz4"}, optional
            Compresses the data in transit, without loss. It pays on a network.

        Returns
        -------
        array or list
            For an array, the rows that came, joined on axis 0 in rank order. For a list or tuple,
            a list with one value from each rank. If `out` is given, it is filled and returned.

        Raises
        ------
        TypeError
            If `items` cannot be split or sent, or an argument has the wrong type.
        ValueError
            If there is not one item or count for each rank, the counts do not add up to the rows,
            or `out` does not fit the result.
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import numpy as np
        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.alltoall(np.arange(4) + 10 * comm.rank)  # rank 1 gets [2, 3, 12, 13]
        array([ 0,  1, 10, 11])
        >>> comm.alltoall(np.arange(4) + 10 * comm.rank, counts=[1, 3])
        array([ 0, 10])
        >>> comm.alltoall([f"{comm.rank} to {dest}" for dest in range(comm.size)])
        ['0 to 0', '1 to 0']
        """

    def barrier(self) -> None:
        """Waits until every rank has called it.

        Raises
        ------
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.barrier()
        """
