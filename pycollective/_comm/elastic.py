"""elastic: calls a function again from the last commit whenever the job loses or gains ranks."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Generic

from pycollective._bootstrap import supervisor_link
from pycollective._bootstrap.settings import JOIN_TIMEOUT, SILENCE_TIMEOUT, resolve
from pycollective._collectives import calls
from pycollective._comm import growth, lifecycle, recovery, start, world
from pycollective._comm import state as states
from pycollective._comm.annotations import T, Transport
from pycollective._comm.communicator import Communicator
from pycollective._comm.group import Group
from pycollective._comm.state import Commits, State
from pycollective._core.polling import Notice, ticks
from pycollective._errors import CollectiveError, CollectiveTimeout, MismatchError, PeerError


def elastic(
    work: Callable[[Communicator, State], T],
    state: Mapping[str, Any],
    *,
    min_size: int = 1,
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> T:
    """Calls `work(comm, state)`, and calls it again whenever the job loses or gains ranks.

    It joins the job as `init` does. A replacement, an added rank, or a process that a scheduler has
    started again joins as a newcomer. Each call of `work` starts from the same state on every rank:
    the last one that `state.commit()` kept, or at first rank 0's. Afterwards, `init` returns the
    last communicator.

    Parameters
    ----------
    work : callable
        The function to call. It should call `state.commit()` on every rank after each step, or
        every few. That keeps a copy of the state, and admits the newcomers that are waiting.
    state : dict
        The initial state, of values that can be copied and broadcast. `work` gets an object that
        has the items as attributes. A newcomer's are ignored.
    min_size : int, default 1
        With fewer ranks than this, the job waits for newcomers, for up to `join_timeout`.
    transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt
        The job's settings, as in `pycollective.init`.

    Returns
    -------
    object
        What `work` returned on this rank, once it has returned on all.

    Raises
    ------
    TypeError
        If `work` is not callable, or `state` is not a dict with strings as keys.
    ValueError
        If `min_size` is less than 1, or a setting is bad.
    PeerError
        If this rank may not go on by the rule of `Communicator.shrink`, or every rank that held
        the state has been lost.
    CollectiveTimeout
        If the job has had fewer than `min_size` ranks for `join_timeout`.
    Exception
        Whatever else `work` raises. The other ranks then go on without this one.

    Examples
    --------
    >>> import pycollective as pc
    >>> def work(comm, state):
    ...     while state.step < 3:
    ...         state.total += comm.allreduce(sum(range(10)[comm.shard(10)]))
    ...         state.step += 1
    ...         state.commit()
    ...     return state.total
    >>> pc.elastic(work, {"total": 0, "step": 0})
    135
    """
    if not callable(work):
        raise TypeError(f"work must be a function, not {type(work).__name__}.")
    states.check(state)
    if (least := calls.integer("min_size", min_size)) < 1:
        raise ValueError(f"min_size={least} must be 1 or more.")
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    return _Run(start.own_job(lambda: settings, rejoining=True), work, state, least).finish()


class _Grown(BaseException):
    """Leaves `work`. It is no Exception, so that the handlers there let it pass."""


class _Run(Generic[T]):
    def __init__(
        self,
        comm: Communicator,
        work: Callable[[Communicator, State], T],
        items: Mapping[str, Any],
        min_size: int,
    ) -> None:
        group = comm._group
        self._comm, self._work, self._min_size = comm, work, min_size
        self._commits = Commits(None if group.port and group.port.was_admitted else items)
        self._state = State(self._commit)
        self._is_world = comm is world.current
        self._has_port = group.port is not None
        self._is_working = False
        self._result: list[T] = []
        self._gives_up_at: float | None = None  # while there are too few ranks
        self._lossless: CollectiveError | None = None  # the last failure, if nobody was lost in it
        self._retried = -1  # the commit from which we last resumed after such a failure

    def finish(self) -> T:
        if not self._has_port:
            return self._run_under_mpi()
        try:
            while self._attempt():
                pass
        except BaseException as error:
            lifecycle.close(self._groups(self._comm), error)
            raise
        group = self._comm._group
        group.job.lost.update(group.members)  # the loss of any is no longer news
        if group.job.supervised:
            supervisor_link.report(supervisor_link.FINISHED)
        assert group.port is not None
        group.port.was_admitted = False  # in a later call of elastic, it is as good as a founder
        group.port.close(finished=True)
        group.announced = False
        return self._result.pop()

    def _run_under_mpi(self) -> T:
        if self._comm.size < self._min_size:
            growth.open_port(self._comm._group)
        warnings.warn(
            "A job that MPI started cannot grow, or go on without a rank. Start it with "
            "pycollective run for that.",
            RuntimeWarning,
            stacklevel=4,
        )
        self._commits.share(self._comm)
        return self._call_work()

    def _call_work(self) -> T:
        self._commits.restore(self._state)
        self._is_working = True
        try:
            return self._work(self._comm, self._state)
        finally:
            self._is_working = False

    def _attempt(self) -> bool:
        """Runs `work` on the ranks that we have. True if those have changed before it was done."""
        comm = self._comm
        try:
            if self._takes_newcomers():
                growth.announce(comm._group)
            if not self._commits.share(comm):
                fatal: CollectiveError = PeerError(
                    "Every rank that held the job's state has been lost, so it cannot go on."
                )
            elif self._lossless and self._retried == self._commits.number:
                fatal = self._lossless  # as it would come back for ever
            elif not self._has_min_size():
                fatal = CollectiveTimeout(
                    f"The job had only {comm.size} of min_size={self._min_size} ranks when "
                    "join_timeout ran out."
                )
            else:
                if self._lossless:
                    self._lossless, self._retried = None, self._commits.number
                self._result = [self._call_work()]
                self._agree_on_return()
                return False
        except _Grown as grown:
            lifecycle.close(self._groups(comm), grown)
            return True
        except (PeerError, CollectiveTimeout) as failure:
            return self._recover(failure)
        with contextlib.suppress(CollectiveError):
            comm.close()  # in good order, so that every rank gets to raise the same
        raise fatal

    def _takes_newcomers(self) -> bool:
        """Nobody knows where a job of one under plain python is, unless it has told them."""
        port = self._comm._group.port
        return port is not None and bool(port.home or port.address or self._comm.size > 1)

    @staticmethod
    def _groups(comm: Communicator) -> list[Group]:
        return [*lifecycle.descendants(comm._group), comm._group]

    def _commit(self) -> None:
        if not self._is_working:
            raise RuntimeError("state.commit() can be called only while elastic is running work.")
        if not self._has_port:
            return
        group, items = self._comm._group, vars(self._state)
        if not self._takes_newcomers():
            return self._commits.add(items)
        self._commits.require_sendable(items, group.engine)
        polls = group.polls
        try:
            self._grow()
        finally:
            # A poll proves that every rank finished the step, even if an admission then failed.
            if group.polls > polls:
                self._commits.add(items)

    def _grow(self) -> None:
        if (grown := self._comm.grow()) is not self._comm:
            self._comm = grown
            raise _Grown("the job has grown")

    def _has_min_size(self) -> bool:
        """Waits for newcomers if need be."""
        comm = self._comm
        if comm.size >= self._min_size:
            self._gives_up_at = None
            return True
        settings = comm._group.job.settings
        self._gives_up_at = self._gives_up_at or time.monotonic() + settings.join_timeout
        notice = Notice(settings.report_after if comm.rank == 0 else math.inf)
        for _ in ticks():
            notice.give(f"the job has {comm.size} of min_size={self._min_size} ranks, and waits")
            self._grow()
            if comm.allreduce(time.monotonic() > self._gives_up_at, "or"):
                break
        return False

    def _agree_on_return(self) -> None:
        try:
            recovery.commit(self._comm._group)
        except MismatchError as error:
            raise MismatchError(
                "elastic: work has returned on this rank, but another made a further call. It must "
                "return on every rank after the same calls.",
                error.ranks,
            ) from error

    def _recover(self, failure: CollectiveError) -> bool:
        """False if it turns out that `work` has returned on every rank."""
        old = self._comm
        was_growing = old._group.prepared or (self._takes_newcomers() and not old._group.announced)
        if (group := recovery.shrink(old._group)) is old._group:
            return False
        self._comm = Communicator(group)
        if self._is_world:
            world.current = self._comm
        lifecycle.close(self._groups(old), failure)
        self._lossless = failure if self._comm.size == old.size and not was_growing else None
        return True
