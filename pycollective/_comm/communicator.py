"""The communicator. Its collectives are compiled (csrc/core); its other methods are here."""

import functools
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, TypeVar

from numpy.typing import DTypeLike, NDArray

from pycollective._collectives import calls
from pycollective._collectives.calls import Call
from pycollective._comm import lifecycle, recovery, shared_arrays, thread_ranks
from pycollective._comm.faults import users_line
from pycollective._comm.group import Group, derive_identity
from pycollective._comm.submit_queue import Future
from pycollective._core import BaseCommunicator, Request
from pycollective._schedules import executor
from pycollective._transports import mpi
from pycollective._values import _keys, arrays, devices, tuples

T = TypeVar("T")


class Stats(NamedTuple):
    """Totals for one rank of one communicator, since it was made."""

    calls: int
    bytes_sent: int
    bytes_received: int
    seconds_waiting: float


class Communicator(BaseCommunicator):
    """A group of ranks that make collective calls together.

    Get one from `init`, `from_mpi`, `connect` or `run`. Every rank makes the same collective calls
    in the same order. Each call returns a new value and leaves `x` as it was, unless `out=` says
    otherwise.
    """

    __module__ = "pycollective"

    def __init__(self, group: Group) -> None:
        super().__init__(group.engine)
        self._group = group
        self._context = group.context

    @property
    def local_rank(self) -> int:
        """This rank's number among those on its host."""
        return self._group.on_host.index(self.rank)

    @property
    def local_size(self) -> int:
        """The number of ranks on this host."""
        return len(self._group.on_host)

    @property
    def transport(self) -> str:
        """The one in use: "shm", "tcp" or "mpi"; or for two levels "shm+tcp" or "shm+mpi"."""
        return self._group.transport

    def shard(self, n: int) -> slice:
        """This rank's part of `n` rows, as np.array_split deals them."""
        if (rows := calls.integer("n", n)) < 0:
            raise ValueError(f"n={rows} must be a number of rows, 0 or more.")
        return slice(*arrays.row_starts(rows, self.size, None)[self.rank : self.rank + 2])

    def owner(self, key: Any) -> int:
        """The rank that scatter and reduce_scatter give a dict's key, or a Sparse's index, to."""
        return _keys.owner(key, self.size)

    def stats(self) -> Stats:
        """This rank's calls, bytes and time spent waiting for others."""
        calls, sent, received, waited = self._engine.counters()
        if len(self._group.in_process) == self.size:
            sent = received = 0
        return Stats(calls, sent, received, waited)

    def alltoall(self, items: Sequence[Any]) -> list[Any]:
        """Sends items[i] to rank i, and returns what the ranks sent here, in rank order."""
        engine = self._engine

        def prepare() -> list[Any]:
            if not isinstance(items, list | tuple):
                raise TypeError(f"items must be a list of {self.size}, not {type(items).__name__}.")
            return [engine.pack(item) for item in tuples.one_for_each_rank(items, self.size, None)]

        packed_values = self._context.or_refuse(prepare)
        packed_values = self._context.run(
            Call("alltoall").codes(), None, lambda: executor.transpose(engine, packed_values)
        )
        return self._context.or_refuse(lambda: [engine.unpack(packed) for packed in packed_values])

    def split(self, color: Any, *, key: int | None = None) -> "Communicator | None":
        """A communicator of the ranks that pass an equal `color`, ordered by `key` and then by
        rank here. A color is anything that can be a dict's key; None gives None."""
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

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float64") -> NDArray[Any]:
        """An uninitialised array that ranks on one host reduce with no staging copy. Every rank
        calls it, with the same shape and dtype, and gets an array of its own."""
        spec = self._context.or_refuse(lambda: shared_arrays.check(self._group, shape, dtype))
        return self._context.run(
            Call("empty").codes(),
            spec.describe(),
            lambda: shared_arrays.allocate(self._group, spec),
        )

    def submit(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Runs call(*args, **kwargs) in the background: a method of this communicator, or a
        function that calls them. Submitted calls run in order, and a direct call runs after them.
        Leave `x` and `out` alone until the future is done. It can be awaited, but not cancelled."""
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
                root = self._context.parse(collective, calls.op_name(op), root, None, algorithm)[
                    0
                ].root
            except (TypeError, ValueError):  # the call itself will say so
                return None
            return self._start_request(collective, x, op, root, out, algorithm)

        run = devices.following_caller(run, [*args, *kwargs.values()])
        return group.submit_queue.add(run, start_request, name, users_line(), self)

    def run_threads(
        self, fn: Callable[..., T], threads: int, *, args: Sequence[Any] = ()
    ) -> list[T]:
        """Calls fn(comm, *args) on `threads` threads of every rank, as one communicator whose ranks
        are numbered by process and then by thread. Returns this process's results, in order."""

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
        """After a CollectiveError: a new communicator of the ranks that are left, in their old
        order. Every survivor must call it. On the smaller side of a partition it raises."""
        return Communicator(recovery.shrink(self._group))

    def close(self) -> None:
        """Delivers pending sends, checks that the other ranks made the same calls, and frees
        everything. Exit does the same, so forgetting it is harmless."""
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
