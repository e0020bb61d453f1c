"""Builds the state behind a communicator: its engine, connected to the right transports."""

import contextlib
import hashlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pycollective._bootstrap import supervisor_link
from pycollective._bootstrap.job import Job
from pycollective._bootstrap.port import Port
from pycollective._collectives.context import Context
from pycollective._comm.callbacks import CoreCallbacks
from pycollective._comm.message_future import MessageFuture
from pycollective._comm.submit_queue import SubmitQueue
from pycollective._core import MOST_SLOT_RANKS, Engine, segment_size
from pycollective._core.polling import ticks
from pycollective._diagnostics import tracing
from pycollective._errors import CollectiveTimeout
from pycollective._schedules.selection import Selector
from pycollective._transports import mpi, mpi_transport, shm
from pycollective._transports.nccl import Nccl

if TYPE_CHECKING:
    from mpi4py import MPI

GREETING_SECONDS = 0.25  # that a rank waits to be dialled by a lower one on another host


def derive_identity(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def _ranks_by_label(labels: list[int]) -> list[list[int]]:
    classes: dict[int, list[int]] = {}
    for rank, label in enumerate(labels):
        classes.setdefault(label, []).append(rank)
    return list(classes.values())


class Group:
    """One rank's state of one communicator.

    All members must have made theirs before any calls `connect`, and all must have connected before
    any makes a call, which might otherwise fail another's `connect`.
    """

    def __init__(
        self, job: Job, identity: int, members: list[int], ancestors: tuple[int, ...] = ()
    ) -> None:
        """`members` are ranks of the job. `ancestors` identify the groups it was split from."""
        self.ancestors = ancestors
        self.job, self.identity, self.members = job, identity, members
        self.mpi_comm: MPI.Intracomm | None = None
        self.children = 0
        self.shrunk = False
        self.port: Port | None = None  # if this is the group of a whole job, which can grow
        self.announced = False  # the members know each other's ports
        self.home_in_doubt = False  # perhaps no member listens at the job's first address
        self.polls = 0  # the calls of grow() that every member is known to have reached
        self.commits = 0  # that are settled. The next may be `prepared`: see recovery.commit
        self.prepared = False
        self.successor: Group | None = None  # the group that the prepared commit would move to
        rank, size = members.index(job.endpoint.rank), len(members)
        hosts = _ranks_by_label([job.hosts[member] for member in members])
        processes = _ranks_by_label([member // job.threads for member in members])
        self.on_host = next(host for host in hosts if rank in host)
        self.in_process = next(process for process in processes if rank in process)
        by_host = job.settings.transport in ("auto", "shm")
        self.sharing = self.on_host if by_host else self.in_process
        self.spans_network = len(self.sharing) < size or (size == 1 and not by_host)
        self._shares_anywhere = len(hosts if by_host else processes) < size

        timeouts = job.settings.timeout, job.settings.report_after
        self.engine = Engine(job.endpoint, identity, members, rank, *timeouts, job.spins)
        self._leaders_only = 1 < len(processes) < size
        self.has_slots = (
            1 < size <= MOST_SLOT_RANKS and not self.spans_network and not self._leaders_only
        )
        self.submit_queue = SubmitQueue(self.engine)
        self._nccl = Nccl(self.engine, job.settings.timeout)
        teams = processes if self._leaders_only else hosts if by_host else []
        teams = teams if 1 < len(teams) < size else []
        teams_have_slots = (
            bool(teams) and not self._leaders_only and max(map(len, teams)) <= MOST_SLOT_RANKS
        )
        selector = Selector(rank, size, "shm", teams, teams_have_slots, job.link)
        self.context = Context(self.engine, selector, self._leaders_only, self._nccl)
        self._callbacks = CoreCallbacks(self.context, job, members, self.submit_queue)
        self.engine.callbacks = self._callbacks
        if job.trace is not None:
            tracing.attach(job.trace, self.engine)

    def connect(self, mpi_comm: "MPI.Intracomm | None") -> None:
        """Opens the transports. `mpi_comm`, which it takes over, has a rank for each process."""
        engine, began = self.engine, time.monotonic()
        for _ in self.waiting_for((engine.rank + 1) % engine.size):
            if engine.greet(impatient=time.monotonic() > began + GREETING_SECONDS):
                break
        if len(self.sharing) > 1:
            with_slots = self.has_slots or self.context.selector.teams_have_slots
            size = segment_size(len(self.sharing), with_slots)
            with self.shared_memory(self.identity, size) as fd:
                engine.attach_segment(fd, self.sharing, with_slots)
        transport = "shm" if not self.spans_network else "tcp" if mpi_comm is None else "mpi"
        if mpi_comm is not None:
            self._attach_mpi(mpi_comm)
        between_hosts = len(self.on_host) < engine.size
        engine.attach_tcp(between_hosts, near=not self.job.link.window)
        engine.set_thread_peers(self.in_process)
        engine.open_messages(MessageFuture, self.job.mpi_allows_threads)

        self.transport = (
            f"shm+{transport}" if self.spans_network and self._shares_anywhere else transport
        )
        slowest = "network" if between_hosts else transport
        self.context.selector = self.context.selector._replace(transport=slowest)

    def shared_memory(
        self, identity: int, size: int, limit: str = "join_timeout"
    ) -> contextlib.AbstractContextManager[int]:
        """Gives the descriptor of a new segment. `limit` names the setting that limits the wait."""
        peers = {rank: self.members[rank] for rank in self.sharing}
        return shm.shared(
            self.engine, identity, peers, size, lambda rank: self.waiting_for(rank, limit)
        )

    def _attach_mpi(self, comm: "MPI.Intracomm") -> None:
        engine, threads = self.engine, self.job.threads
        if engine.rank % threads == 0:  # the other threads of a process stay off MPI
            self.mpi_comm = comm
            transport = mpi_transport.open_on(comm, self.identity, threads)
            engine.attach_mpi(transport, range(0, engine.size, threads))
        if threads == 1 and not self._shares_anywhere:
            self._callbacks.native_comm = comm

    def waiting_for(self, rank: int, limit: str = "join_timeout") -> Iterator[None]:
        """Paces a polling loop, and raises on a fault or when the setting `limit` runs out."""
        for _ in ticks(time.monotonic() + getattr(self.job.settings, limit)):
            self.engine.check()
            yield
        raise CollectiveTimeout(f"rank {rank} had not connected when {limit} ran out.", [rank])

    def take_port(self, port: Port | None, previous: "Group | None" = None) -> None:
        """Makes this the group of the whole job, in place of `previous`."""
        if previous is not None:
            previous.port = None
        self.port = port
        if port is None:
            return
        port.joined += max(len(self.members) - len(previous.members if previous else ()), 0)
        port.home_in_doubt = lambda: self.home_in_doubt or self.engine.failed
        if self.job.supervised:
            supervisor_link.report_members([self.job.names[member] for member in self.members])

    def release(self) -> None:
        """Frees the engine and everything else that the group holds."""
        if self.port is not None:
            self.port.close()
        failed = self.engine.failed
        self.engine.release()
        tracing.detach(self.engine, failed)
        self.submit_queue.close()
        self._nccl.close()
        self.context.plans.clear()
        # A failure may leave messages in flight, which a later communicator must not inherit.
        if self.mpi_comm is not None and not failed:
            mpi.free(self.mpi_comm)
