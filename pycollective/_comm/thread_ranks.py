"""run_threads: makes every thread a rank of a new job.

So threads have every collective and every check that processes have. Two-level schedules combine a
process's data in its own memory first, and one thread sends that to the other processes.
"""

import secrets
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from pycollective._bootstrap import job
from pycollective._comm import lifecycle
from pycollective._comm.group import Group
from pycollective._core import Endpoint
from pycollective._diagnostics import answering
from pycollective._errors import Blame, MismatchError, root_cause

T = TypeVar("T")


class _ThreadBootstrap:
    """Exchanges peer info among threads. Thread 0, the caller, talks to the other processes."""

    def __init__(self, threads: int, allgather: Callable[[Any], Any], addresses: list[str]) -> None:
        self.barrier = threading.Barrier(threads)
        self._allgather, self._addresses = allgather, addresses
        self._own: list[Any] = [None] * threads
        self._all: list[Any] = []
        self.thread = threading.local()

    def exchange(self, info: Any) -> list[Any]:
        self._own[self.thread.index] = info
        self.barrier.wait()
        if self.thread.index == 0:
            self._all = [info for infos in self._allgather(self._own) for info in infos]
        self.barrier.wait()
        return self._all

    def addresses(self) -> list[str]:
        return self._addresses


def _blame(error: BaseException) -> Blame:
    return Blame.SECONDARY if isinstance(error, threading.BrokenBarrierError) else Blame.of(error)


def run(
    parent: Group,
    allgather: Callable[[Any], Any],
    communicator: Callable[[Group], Any],
    fn: Callable[..., T],
    threads: int,
    args: tuple[Any, ...],
) -> list[T]:
    engine, settings = parent.engine, parent.job.settings
    counts, keys = zip(*allgather((threads, secrets.token_bytes(32))), strict=True)
    for rank, count in enumerate(counts):
        if count != counts[0]:
            raise MismatchError(
                f"run_threads: rank 0 asked for {counts[0]} threads, but rank {rank} for {count}. "
                "Every rank must ask for the same number.",
                [0, rank],
            )
    mpi_comm = None if parent.mpi_comm is None else parent.mpi_comm.Dup()
    bootstrap = _ThreadBootstrap(threads, allgather, parent.job.addresses)
    results: list[Any] = [None] * threads
    errors: list[BaseException] = []
    groups: list[Group] = []

    def join(index: int) -> Group:
        bootstrap.thread.index = index
        endpoint = Endpoint(
            keys[0],
            engine.rank * threads + index,
            engine.size * threads,
            settings.silence_timeout,
            settings.encrypt,
        )
        try:
            joined = job.join(endpoint, bootstrap, settings, threads)
            joined = joined._replace(trace=parent.job.trace)
            answering.take_part(joined)
            group = Group(joined, joined.identity, list(range(endpoint.size)))
            with lifecycle.opening(group):
                groups.append(group)
                bootstrap.exchange(None)
                group.connect(mpi_comm)
                bootstrap.exchange(None)
        finally:
            endpoint.release()
        return group

    def work(index: int) -> None:
        comm = None
        try:
            with communicator(join(index)) as comm:
                results[index] = fn(comm, *args)
        except BaseException as error:
            errors.append(error)
            if comm is None:
                bootstrap.barrier.abort()

    workers = [threading.Thread(target=work, args=(i,), daemon=True) for i in range(1, threads)]
    try:
        for worker in workers:
            worker.start()
        work(0)
        for worker in workers:
            worker.join()
    except BaseException as error:
        bootstrap.barrier.abort()
        for group in groups:
            group.engine.fail(error)
        raise
    for group in groups if engine.size > 1 else ():
        engine.add_byte_counts(*group.engine.counters()[1:3])
    if (cause := root_cause((_blame(error), 0, error) for error in errors)) is not None:
        raise cause
    return results
