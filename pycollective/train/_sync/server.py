"""A parameter server whose shards live on the ranks that use it.

The clocks are those of stale-synchronous parallel training (Ho and others, 2013).
"""

import contextlib
import math
import secrets
import threading
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pycollective as pc
from pycollective.train._base.arguments import check_integer
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._sync.server_rows import Ownership, as_array, checked_delta
from pycollective.train._sync.server_shard import Shard, SynchronousShard
from pycollective.train._sync.server_thread import (
    AWAIT,
    CALL_ALLREDUCE,
    CLOCK,
    CLOSING,
    PULL,
    PUSH,
    ShardServer,
)

# `send` never waits, so a rank that only pushes must now and then let a slower owner catch up.
MOST_UNCONFIRMED_BYTES = 1 << 23
MESSAGE_BYTES = 1 << 10  # about what a message takes beyond its data


def _check_threads(comm: pc.Communicator) -> None:
    if comm.size > 1 and "mpi" in comm.transport:
        from mpi4py import MPI

        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise ValueError(
                "ParameterServer serves from a thread, but MPI was started without "
                "MPI_THREAD_MULTIPLE. Leave mpi4py.rc.thread_level alone, or use transport='tcp'."
            )


def _not_all_closed(error: pc.MismatchError, where: str = "") -> pc.MismatchError:
    message = f"{where}it is collective, but not every rank called it. On `comm`, it is {error}"
    return pc.MismatchError(message, error.ranks)


class ParameterServer:
    """An array that all ranks read and add to, each at its own pace.

    Its rows are sharded over the ranks, and a thread on each serves them while the rank computes.
    Creating one is collective, and so is `close`, which the end of a `with` block calls. The other
    methods are not.

    Parameters
    ----------
    initial : array-like
        The first values: numbers, in at least one dimension. Rank 0's are used.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.
    staleness : int or None, default=None
        A pull at clock c sees every push made before clock c − staleness, and waits for that. With
        0 it sees no later pushes but this rank's own, so results do not depend on timing. With None
        it waits for no rank's clock.

    Raises
    ------
    TypeError
        If `initial` is not an array of numbers, or has units or a mask.
    ValueError
        If `initial` has no dimension, `staleness` is negative, or the transport is MPI without
        MPI_THREAD_MULTIPLE.
    MismatchError
        If the ranks differ in `staleness`, or in the shape or dtype of `initial`.

    Examples
    --------
    >>> import numpy as np
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> with train.ParameterServer(np.zeros(2), comm, staleness=0) as server:
    ...     for _ in range(30):
    ...         w = server.pull()
    ...         server.push(0.5 * ([1, 2] - w) / comm.size)
    ...         server.clock()
    >>> server.close().round(6).tolist()
    [1.0, 2.0]
    """

    __module__ = "pycollective.train"

    def __init__(
        self, initial: ArrayLike, comm: pc.Communicator | None, *, staleness: int | None = None
    ) -> None:
        def check() -> NDArray[Any]:
            self._staleness = (
                None if staleness is None else check_integer("staleness", staleness, 0)
            )
            _check_threads(self._comm)
            if (array := as_array(initial)).dtype.kind not in "fciu":
                raise TypeError(f"initial must be an array of numbers, not of {array.dtype}.")
            if not array.ndim:
                raise ValueError("initial must have a dimension to shard. Pass [number] for one.")
            return array.astype(array.dtype.newbyteorder("="), copy=False)

        self._comm = comm = comm_or_serial(comm)
        array = all_or_raise(comm, check)
        self._shape, self._dtype = array.shape, array.dtype
        settings = {"staleness": self._staleness, "initial": f"{array.dtype}{list(array.shape)}"}
        require_same(comm, "ParameterServer", settings)

        self._name = comm.broadcast(secrets.randbits(62))
        self._ownership = Ownership(array.shape, comm)
        self._owners = self._ownership.owners
        kind = SynchronousShard if staleness == 0 else Shard
        self._service = ShardServer(kind(np.array(comm.scatter(array), order="C"), comm.size), comm)
        self._clock, self._unconfirmed = 0, [0] * comm.size
        self._calling = threading.Lock()
        self._allreduce_called = False
        self._final: NDArray[Any] | None = None

    def pull(self, indices: ArrayLike | slice | None = None) -> NDArray[Any]:
        """Return a copy of the parameters, or of some of their rows.

        It includes all of this rank's pushes. It waits for slower ranks as `staleness` requires.

        Parameters
        ----------
        indices : array-like of int or slice, optional
            Which rows, counted from 0 along the first axis. The default is all.

        Returns
        -------
        ndarray
            The values of `parameters[indices]`.

        Raises
        ------
        IndexError
            If an index is negative or too large.
        TypeError
            If `indices` are not integers or a slice.
        ValueError
            If the server is closed.
        CollectiveError
            If another rank has failed.

        Examples
        --------
        >>> from pycollective import train
        >>> with train.ParameterServer([0.0, 1.0, 2.0], None) as server:
        ...     server.pull([2, 0]).tolist()
        [2.0, 0.0]
        """
        shape, order, parts = self._ownership.divide(indices)
        found = np.empty(shape if order is None else (len(order), *self._shape[1:]), self._dtype)
        with self._call("pull") as service:
            due = 0 if self._staleness is None else self._clock - self._staleness
            remote = [part for part in parts if part.owner != self._comm.rank]
            for owner, rows, _ in remote:
                service.submit(owner, (PULL, due, rows))
            # The owners wait too. Waiting here makes a timeout or an exit name the right rank.
            if due > service.shard.slowest:
                self._await([r for r in self._owners[:-1] if service.shard.clocks[r] < due], due)
            for _, rows, places in parts[len(remote) :]:
                service.read(due, rows, found[places])
            for owner, _, places in remote:
                service.receive(owner, PULL, found[places])
                self._unconfirmed[owner] = 0
        if order is None:
            return found
        result = np.empty_like(found)
        result[order] = found
        return result.reshape(shape)

    def push(self, delta: ArrayLike | pc.Sparse, indices: ArrayLike | slice | None = None) -> None:
        """Add to the parameters, or to some of their rows.

        It does not wait for the addition, and `delta` may be changed as soon as it returns.

        Parameters
        ----------
        delta : array-like, number or Sparse
            What to add, in the shape of `parameters[indices]`. A `Sparse` has its own indices.
        indices : array-like of int or slice, optional
            Which rows, counted from 0 along the first axis. The default is all. A repeated index is
            added to each time.

        Raises
        ------
        IndexError
            If an index is negative or too large.
        TypeError
            If `delta` cannot be added to the parameters' dtype, or has units or a mask.
        ValueError
            If `delta` has the wrong shape, or the server is closed.
        CollectiveError
            If another rank has failed.

        Examples
        --------
        >>> from pycollective import train
        >>> with train.ParameterServer([0.0, 1.0, 2.0], None) as server:
        ...     server.push([10, 10], indices=[0, 0])
        ...     server.pull().tolist()
        [20.0, 1.0, 2.0]
        """
        if isinstance(delta, pc.Sparse):
            if indices is not None:
                raise TypeError("delta is a Sparse, which has its own indices. Pass no others.")
            indices, delta = delta.indices, delta.values
        shape, order, parts = self._ownership.divide(indices)
        change = checked_delta(delta, self._dtype)
        if change.shape not in (shape, ()):
            target = "the parameters have" if order is None else "parameters[indices] has"
            raise ValueError(f"delta has shape {change.shape}, but {target} shape {shape}.")
        if not change.ndim:
            change = np.broadcast_to(change, shape)
        if order is not None:
            change = change.reshape(len(order), *self._shape[1:]).take(order, axis=0)
        with self._call("push") as service:
            self._await([o for o, *_ in parts if self._unconfirmed[o] > MOST_UNCONFIRMED_BYTES], 0)
            for owner, rows, places in parts:
                part = change[places]
                service.submit(owner, part if rows is None else (PUSH, rows, part))
                if owner != self._comm.rank:
                    self._unconfirmed[owner] += part.nbytes + MESSAGE_BYTES

    def clock(self) -> None:
        """End this rank's iteration, by adding 1 to its clock.

        The clock starts at 0. This call never waits.

        Raises
        ------
        ValueError
            If the server is closed.
        CollectiveError
            If another rank has failed.

        Examples
        --------
        >>> from pycollective import train
        >>> with train.ParameterServer([0.0, 1.0, 2.0], None, staleness=0) as server:
        ...     server.push(1)
        ...     server.clock()
        ...     server.pull().tolist()
        [1.0, 2.0, 3.0]
        """
        with self._call("clock") as service:
            self._clock += 1
            for owner in self._owners if self._staleness is not None else ():
                service.submit(owner, (CLOCK, self._clock))

    def close(self) -> NDArray[Any]:
        """Wait until all ranks have called this, and return the final parameters.

        Collective. While it waits, this rank's rows are still served, and no pull waits for its
        clock. A second call returns the same array.

        Returns
        -------
        ndarray
            The parameters with every rank's pushes, the same on every rank.

        Raises
        ------
        MismatchError
            If a rank makes another collective call instead, or closes another server.
        CollectiveError
            If another rank has failed.

        Examples
        --------
        >>> from pycollective import train
        >>> server = train.ParameterServer([0.0, 1.0], None)
        >>> server.push(1)
        >>> server.close().tolist()
        [1.0, 2.0]
        """
        if self._final is None:
            with self._finding_mismatch(), self._call("close") as service:
                service.announce(CLOSING)
                for owner in self._owners:
                    service.submit(owner, (CLOCK, math.inf))
                self._closing_allreduce()
                final = np.empty(self._shape, self._dtype)
                service.collect(final)
                self._final = final
        return self._final

    def __enter__(self) -> "ParameterServer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        elif self._final is None:
            try:
                if not self._service.refuse_closing():
                    with contextlib.suppress(pc.CollectiveError, ValueError):  # it has ended anyway
                        self._service.announce(CLOSING)
                        self._service.announce(CALL_ALLREDUCE)
            finally:
                self._fail(error)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A ParameterServer cannot be pickled or copied. Its pull() can.")

    @contextlib.contextmanager
    def _call(self, name: str) -> Iterator[ShardServer]:
        """Guards a public call. One that fails halfway ends the server: its messages are out of
        step.
        """
        with self._calling:
            if self._final is not None:
                raise ValueError("This ParameterServer is closed.")
            if self._service.error is not None:
                self._fail(self._service.error)
                self._service.check()
            try:
                yield self._service
            except BaseException as error:
                if isinstance(error, pc.CollectiveError):
                    error.args = (f"ParameterServer.{name}: {error}",)
                self._fail(error)
                if isinstance(error, ValueError) and error is not self._service.error:
                    self._service.check()  # the thread has failed, and closed our communicators
                raise

    def _fail(self, error: BaseException) -> None:
        """Ends the server. If other ranks wait in the allreduce of `close`, it joins that call.

        They would not hear of the failure otherwise. It does not wait for the call to end.
        """
        self._service.fail(error)
        if self._service.must_call_allreduce and not self._allreduce_called:
            self._allreduce_called = True
            with contextlib.suppress(pc.CollectiveError, ValueError):
                self._comm.submit(self._comm.allreduce, self._bounds(), "max")

    def _bounds(self) -> NDArray[np.int64]:
        """Returns ± this server's id. The ranks' maxima cancel only if all ids are equal."""
        return np.array([[[self._name, -self._name]]])

    def _await(self, ranks: list[int], clock: int) -> None:
        """Returns once these ranks have reached `clock`, and have handled all that we sent them."""
        for rank in ranks:
            self._service.submit(rank, (AWAIT, clock))
        for rank in ranks:
            self._service.receive(rank, AWAIT)
            self._unconfirmed[rank] = 0

    @contextlib.contextmanager
    def _finding_mismatch(self) -> Iterator[None]:
        """Reports the MismatchError behind a PeerError, if that is why other ranks have left."""
        try:
            yield
        except pc.PeerError:
            try:
                if not self._allreduce_called:
                    self._comm.probe()
            except pc.MismatchError as error:
                raise _not_all_closed(error, "ParameterServer.close: ") from None
            except (RuntimeError, ValueError):  # another fault, or it is closed or in use
                pass
            raise

    def _closing_allreduce(self) -> None:
        """Checks that all ranks are closing this server.

        It uses the caller's communicator, so that a rank in another collective causes a
        MismatchError.
        """
        self._allreduce_called = True
        try:
            bounds = self._comm.allreduce(self._bounds(), "max")
        except pc.MismatchError as error:
            raise _not_all_closed(error) from None
        if bounds.sum():
            raise pc.MismatchError(
                "the ranks are closing different servers. All must close them in the same order."
            )
