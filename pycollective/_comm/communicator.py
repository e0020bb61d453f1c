"""The communicator. Its compiled methods are declared in `methods`, and the others are here."""

import functools
from collections.abc import Callable, Hashable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycollective._collectives import calls
from pycollective._collectives.calls import Call
from pycollective._comm import growth, lifecycle, recovery, shared_arrays, thread_ranks, world
from pycollective._comm.annotations import Key, T
from pycollective._comm.group import Group, derive_identity
from pycollective._comm.methods.messages import Messages
from pycollective._comm.methods.movement import Movement
from pycollective._comm.methods.reductions import Reductions
from pycollective._comm.submit_queue import Future
from pycollective._core import Request, users_line
from pycollective._diagnostics import tracing
from pycollective._transports import mpi
from pycollective._values import _keys, arrays, devices

P = ParamSpec("P")
Scalar = TypeVar("Scalar", bound=np.generic)


class Stats(NamedTuple):
    """One rank's totals on one communicator since it was made, from `Communicator.stats`.

    Attributes
    ----------
    calls : int
        The number of calls, counting `send` and `recv`.
    bytes_sent : int
        The bytes sent to other processes, after any compression.
    bytes_received : int
        The bytes received from other processes.
    seconds_waiting : float
        The time spent waiting for other ranks.

    Examples
    --------
    On rank 0 of 2 ranks:

    >>> import pycollective as pc
    >>> comm = pc.init()
    >>> comm.stats().seconds_waiting >= 0
    True
    """

    calls: int
    bytes_sent: int
    bytes_received: int
    seconds_waiting: float


class Communicator(Reductions, Movement, Messages):
    """A group of ranks that make collective calls together.

    Do not construct one: get it from `init`, `run`, `from_mpi` or `connect`. Every rank must make
    the same collective calls in the same order, from one thread at a time. Each call returns a new
    value and leaves its input as it was, unless you pass `out`.

    After a `CollectiveError`, every call but `shrink` and `close` raises. A communicator is a
    context manager that closes it, and cannot be pickled.

    Examples
    --------
    On rank 0 of 2 ranks:

    >>> import numpy as np
    >>> import pycollective as pc
    >>> comm = pc.init()
    >>> comm.rank, comm.size
    (0, 2)
    >>> rows = np.arange(10)[comm.shard(10)]
    >>> int(comm.allreduce(rows.sum()))
    45
    """

    __module__ = "pycollective"

    def __init__(self, group: Group) -> None:
        super().__init__(group.engine)
        self._group = group
        self._context = group.context
        if group.job.trace is not None:
            self.__class__ = tracing.traced_class(Communicator)

    @property
    def local_rank(self) -> int:
        """This rank's number among the ranks on its host, from 0 to local_size - 1."""
        return self._group.on_host.index(self.rank)

    @property
    def local_size(self) -> int:
        """The number of the communicator's ranks that are on this host."""
        return len(self._group.on_host)

    @property
    def transport(self) -> str:
        """The transport in use: "shm", "tcp", "mpi", "shm+tcp" or "shm+mpi".

        The last two use shared memory within each host, and TCP or MPI between hosts.
        """
        return self._group.transport

    @property
    def address(self) -> str:
        """Where this rank takes newcomers, as "host:port", for `pycollective.join`.

        Reading it opens the port. Rank 0's is the address given to `connect` or `--listen`.
        """
        return growth.open_port(self._group).address

    def shard(self, n: int) -> slice:
        """Returns the slice of `n` rows that belongs to this rank.

        Rows are divided as `numpy.array_split` and `scatter` divide them. It sends nothing.

        Parameters
        ----------
        n : int
            The number of rows in all.

        Returns
        -------
        slice
            Consecutive rows. The ranks' slices differ in length by one at most.

        Raises
        ------
        TypeError
            If `n` is not an integer.
        ValueError
            If `n` is negative.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> list("abcde")[comm.shard(5)]  # rank 1 gets ['d', 'e']
        ['a', 'b', 'c']
        """
        if (rows := calls.integer("n", n)) < 0:
            raise ValueError(f"n={rows} must be a number of rows, 0 or more.")
        return slice(*arrays.row_starts(rows, self.size, None)[self.rank : self.rank + 2])

    def owner(self, key: Hashable) -> int:
        """Returns the rank to which `scatter` and `reduce_scatter` give a key.

        It sends nothing. The answer is the same in every process and every run, for one version
        of pycollective and one number of ranks.

        Parameters
        ----------
        key : str, bytes, int, float, bool, None, NumPy scalar, or a tuple of those
            A key of a dict, or an index of a `Sparse`.

        Returns
        -------
        int
            The rank that owns the key.

        Raises
        ------
        TypeError
            If `key` is of another type.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> counts = comm.reduce_scatter({"a": 1, "b": 2, "c": 3})
        >>> all(comm.owner(word) == comm.rank for word in counts)
        True
        """
        return _keys.owner(key, self.size)

    def stats(self) -> Stats:
        """Returns this rank's totals of calls, bytes, and time spent waiting for other ranks.

        Returns
        -------
        Stats
            A named tuple of `calls`, `bytes_sent`, `bytes_received` and `seconds_waiting`.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> before = comm.stats()
        >>> comm.barrier()
        >>> comm.stats().calls - before.calls
        1
        """
        calls, sent, received, waited = self._engine.counters()
        if len(self._group.in_process) == self.size:
            sent = received = 0
        return Stats(calls, sent, received, waited)

    @overload
    def split(self, color: Key, *, key: int | None = None) -> "Communicator": ...
    @overload
    def split(self, color: Hashable, *, key: int | None = None) -> "Communicator | None": ...
    def split(self, color: Hashable, *, key: int | None = None) -> "Communicator | None":
        """Divides the ranks into new communicators, one for each color.

        Every rank must call it. `split(0)` gives a second communicator of the same ranks, for
        example for another thread.

        Parameters
        ----------
        color : str, bytes, int, float, bool, None, NumPy scalar, or a tuple of those
            Ranks that pass equal colors join the same communicator. With None, a rank joins none.
        key : int, optional
            Orders the ranks of the new communicator. Those with equal keys keep their order.

        Returns
        -------
        Communicator or None
            The communicator of this rank's color, or None if the color is None.

        Raises
        ------
        TypeError
            If `color` is of another type, or `key` is not an integer.
        ValueError
            If `color` is NaN.
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> with comm.split(comm.rank % 2) as even_or_odd:
        ...     print(even_or_odd.rank, even_or_odd.size)
        0 1
        """
        parent, engine = self._group, self._engine

        def prepare() -> tuple[Any, int]:
            engine.pack(_keys.check([color]))
            if color != color:
                raise ValueError("color cannot be NaN, which equals nothing.")
            return color, 0 if key is None else calls.integer("key", key)

        def run() -> Communicator | None:
            choices = engine.allgather(choice)
            ranks = [rank for rank in range(self.size) if choices[rank][0] == color]
            members = [parent.members[rank] for rank in sorted(ranks, key=lambda r: choices[r][1])]
            parent.children += 1
            if color is None:
                engine.synchronize()
                self._split_mpi(None, 0)
                engine.synchronize()
                return None
            identity = derive_identity(parent.identity, parent.children, ranks[0])
            group = Group(parent.job, identity, members, (*parent.ancestors, parent.identity))
            with lifecycle.opening(group):
                engine.synchronize()
                leader = ranks[0] if group.spans_network else None
                group.connect(self._split_mpi(leader, group.engine.rank))
                engine.synchronize()
            return Communicator(group)

        choice = self._context.or_refuse(prepare)
        return self._context.run(Call("split").codes(), None, run)

    def _split_mpi(self, color: int | None, key: int) -> Any:
        comm = self._group.mpi_comm
        if comm is None or self._group.job.threads > 1:
            return None
        return comm.Split(mpi.load().UNDEFINED if color is None else color, key) or None

    @overload
    def empty(self, shape: int | Sequence[int]) -> NDArray[np.float64]: ...
    @overload
    def empty(
        self, shape: int | Sequence[int], dtype: type[Scalar] | np.dtype[Scalar]
    ) -> NDArray[Scalar]: ...
    @overload
    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]: ...
    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float64") -> NDArray[Any]:
        """Returns an uninitialised array that the ranks of one host can reduce without copying it.

        Every rank must call it with the same arguments, and gets an array of its own, in shared
        memory. From 128 KiB, reductions of such arrays run up to twice as fast. Across hosts, and
        on TCP or MPI, it is a plain array.

        Parameters
        ----------
        shape : int or sequence of int
            The array's shape.
        dtype : data-type, default "float64"
            The array's dtype.

        Returns
        -------
        numpy.ndarray
            The array. It remains valid after the communicator is closed.

        Raises
        ------
        TypeError
            If `shape` or `dtype` is not one that an array in shared memory can have.
        ValueError
            If a dimension is negative.
        CollectiveError
            If the ranks' calls differ, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import numpy as np
        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> weights = comm.empty(100_000, np.float32)
        >>> weights[:] = 1
        >>> comm.allreduce(weights, out=weights)[:3]
        array([2., 2., 2.], dtype=float32)
        """
        spec = self._context.or_refuse(lambda: shared_arrays.check(self._group, shape, dtype))
        return self._context.run(
            Call("empty").codes(),
            spec.describe(),
            lambda: shared_arrays.allocate(self._group, spec),
        )

    def submit(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Starts a call in the background, and returns a future of its result.

        Submitted calls run in order, and a direct call waits for them. Do not touch the call's
        `x` or `out` until the future is done.

        Parameters
        ----------
        call : callable
            A method of this communicator, or a function that calls its methods.
        *args
            The call's positional arguments.
        **kwargs
            The call's keyword arguments.

        Returns
        -------
        Future
            A `concurrent.futures.Future` that can be awaited, but not cancelled. It holds the
            call's result, or its exception.

        Raises
        ------
        TypeError
            If `call` is not callable.
        ValueError
            If `call` is a method of another communicator.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import numpy as np
        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> future = comm.submit(comm.allreduce, np.ones(3))
        >>> squares = [i * i for i in range(1000)]  # computed meanwhile
        >>> future.result()
        array([2., 2., 2.])
        """
        group, owner = self._group, getattr(call, "__self__", None)
        if not callable(call):
            raise TypeError(
                "submit takes a method and its arguments, as in comm.submit(comm.allreduce, x), "
                f"not {type(call).__name__}."
            )
        if isinstance(owner, Communicator) and owner is not self:
            raise ValueError("submit was given another communicator's method. Use its own submit.")
        if self._engine.closed:
            self._engine.check()
        run: Callable[[], T] = functools.partial(call, *args, **kwargs)
        name = getattr(call, "__name__", "") if owner is self else ""
        if self._engine.failed or (group.mpi_comm is not None and not mpi.is_thread_safe()):
            return group.submit_queue.run_now(run, name)

        def start_request() -> Request | None:
            if not (bound := calls.bind_reduction(name, args, kwargs)):
                return None
            collective, x, op, root, out, algorithm = bound
            try:
                parsed = self._context.parse(collective, op, root, (None, algorithm))
            except (TypeError, ValueError):  # the call raises this again when it runs
                return None
            return self._start_request(collective, x, op, parsed[0].root, out, algorithm)

        run = devices.following_caller(run, [*args, *kwargs.values()])
        return group.submit_queue.add(run, start_request, name, users_line(), self)

    def run_threads(
        self, fn: Callable[..., T], threads: int, *, args: Sequence[Any] = ()
    ) -> list[T]:
        """Calls `fn(comm, *args)` on several threads of every process, with each thread as a rank.

        Every rank must call it. The threads share one new communicator, whose ranks are numbered
        by process and then by thread. Starting them takes time, so put the loop inside `fn`.

        Parameters
        ----------
        fn : callable
            The function to call. Its first argument is the thread's communicator.
        threads : int
            The number of threads in each process.
        args : tuple, optional
            Further arguments for `fn`.

        Returns
        -------
        list
            The results of this process's threads, in order.

        Raises
        ------
        TypeError
            If `fn` is not callable, or `threads` is not an integer.
        ValueError
            If `threads` is less than 1, or this communicator's ranks are already threads.
        Exception
            The first exception that `fn` raised in this process.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.run_threads(lambda comm: (comm.rank, comm.allreduce(1)), 3)
        [(0, 6), (1, 6), (2, 6)]
        """

        def prepare() -> int:
            if not callable(fn):
                raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
            if self._group.job.threads > 1:
                raise ValueError("run_threads cannot be called on a communicator of threads.")
            if (count := calls.integer("threads", threads)) < 1:
                raise ValueError(f"threads={count} must be 1 or more.")
            return count

        count = self._context.or_refuse(prepare)
        return thread_ranks.run(self._group, self.allgather, Communicator, fn, count, tuple(args))

    def shrink(self) -> "Communicator":
        """Returns a new communicator of the ranks that survive a failure, in their old order.

        Every survivor must call it, after a `CollectiveError`. Survivors may differ on whether
        the last call completed, so they should then agree on where to resume. A communicator
        that uses MPI, or one of threads, cannot be shrunk.

        Returns
        -------
        Communicator
            The same group of ranks on every survivor.

        Raises
        ------
        PeerError
            If this rank is on the smaller side of a network partition. That side may not go
            on, so that a job never splits in two.
        CollectiveTimeout
            If a survivor has not called it within `join_timeout`.

        Examples
        --------
        >>> import os
        >>> import pycollective as pc
        >>> def work(comm):
        ...     if comm.rank == 2:
        ...         os._exit(1)
        ...     try:
        ...         return comm.allreduce(1)
        ...     except pc.PeerError:
        ...         return comm.shrink().allreduce(1)
        >>> pc.run(work, nprocs=3)
        [2, 2, None]
        """
        return Communicator(recovery.shrink(self._group))

    def grow(self) -> "Communicator":
        """Admits the newcomers that are waiting, and returns the communicator to go on with.

        Every rank must call it. Members keep their order, and newcomers follow them. With nobody
        waiting, it costs about as much as an allreduce of one number.

        Returns
        -------
        Communicator
            This one, if nobody was admitted. Otherwise a new one, and this one is closed.

        Raises
        ------
        CollectiveError
            If MPI started the job, or this communicator is from `split` or `run_threads`. Also if
            the ranks' calls differ or a member has failed, after which you can `shrink`.

        Examples
        --------
        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.grow() is comm  # nobody has called pc.join(comm.address)
        True
        """
        if (group := growth.grow(self._group)) is self._group:
            return self
        grown = Communicator(group)
        if world.current is self:
            world.current = grown
        return grown

    def close(self) -> None:
        """Finishes pending calls and sends, and frees the communicator's resources.

        It also checks that the other ranks made the same calls. Leaving a `with` block closes a
        communicator, and so does the end of the program, so this call is optional.

        Raises
        ------
        CollectiveError
            If a failure has occurred that no call has raised yet.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> second = comm.split(0)
        >>> second.close()
        """
        lifecycle.close([self._group])

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        orderly = isinstance(error, GeneratorExit) or (
            isinstance(error, SystemExit) and not error.code
        )
        lifecycle.close([self._group], None if orderly else error)

    def __del__(self, forget: Callable[[Group], None] = lifecycle.forget) -> None:
        if not self._engine.closed:
            forget(self._group)

    def __copy__(self) -> "Communicator":
        return self

    def __deepcopy__(self, memo: object) -> "Communicator":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A communicator cannot be pickled: it belongs to its process. Call pc.init() in each."
        )

    def __repr__(self) -> str:
        closed = ", closed" if self._engine.closed else ""
        return f"<Communicator: rank {self.rank} of {self.size}, {self.transport}{closed}>"
