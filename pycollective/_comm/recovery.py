"""shrink: runs the survivors' agreement over a failed group, and returns the group they choose."""

import math
import time

import msgpack

from pycollective._bootstrap import supervisor_link
from pycollective._comm import lifecycle
from pycollective._comm.agreement import Agreement, Ranks, Vote
from pycollective._comm.group import Group, derive_identity
from pycollective._core import Wait
from pycollective._core.codes import Health
from pycollective._core.polling import ticks
from pycollective._errors import CollectiveError, CollectiveTimeout, PeerError, name_ranks

WITNESS_SECONDS = 2  # that a side without a quorum waits for the news of a death


def shrink(old: Group) -> Group:
    if old.engine.closed or not lifecycle.is_open(old):
        old.engine.check()
    if old.mpi_comm is not None or old.job.threads > 1:
        raise CollectiveError(
            "shrink needs a communicator of processes on shared memory or TCP. MPI cannot go on "
            "without a rank: start the job with pycollective run or pc.connect."
        )
    if old.shrunk:
        raise CollectiveError("This communicator has been shrunk already. Use the one that gave.")
    old.shrunk = True
    # A survivor may have noticed nothing, or be waiting for us in a group that has lost nobody.
    for group in (old, *lifecycle.descendants(old)):
        group.engine.fail(RuntimeError("it called shrink()"))
    _report(old, supervisor_link.SHRINKING)
    lost: set[int] = set()
    try:
        new = _Recovery(old).run()
        lost = set(old.members) - set(new.members)
    finally:
        _report(old, supervisor_link.SHRUNK, *lost)
    old.job.lost.update(lost)
    return new


def _report(group: Group, event: str, *ranks: int) -> None:
    if group.job.supervised:
        supervisor_link.report(event, *ranks)


def _discard(group: Group | None) -> None:
    if group is not None:
        lifecycle.close([group], RuntimeError("another rank was lost during shrink()"))


class _Recovery:
    """The agreement's `Network`, and the loop that drives it. Ranks are those of the old group."""

    def __init__(self, old: Group) -> None:
        self._old, self._engine = old, old.engine
        self._proposed: Group | None = None
        self._prepared: Group | None = None
        self._ended: set[int] = set()  # as our launcher tells, by rank in the job

    def run(self) -> Group:
        engine = self._engine
        agreement = Agreement(engine.rank, engine.size, self, frozenset(engine.suspected_ranks()))
        try:
            self._reach_own_host()
            with Wait(engine, "shrink") as wait:
                self._decide(agreement, wait)
        except BaseException:
            _discard(self._prepared)
            agreement.withdraw()
            raise
        finally:
            _discard(self._proposed)
        assert self._prepared is not None
        return self._prepared

    def _reach_own_host(self) -> None:
        """The ranks here would witness our death, so we must be able to tell them if we cut them
        off. One that does not answer for two beats knows that it was stopped, and is no witness."""
        others = [rank for rank in self._old.on_host if rank != self._engine.rank]
        for _ in ticks(time.monotonic() + 2 * self._old.job.beat):
            if all(self.health(rank) != Health.UNREACHED for rank in others):
                return

    def _decide(self, agreement: Agreement, wait: Wait) -> None:
        job, give_up_at = self._old.job, math.inf
        for _ in ticks(time.monotonic() + job.settings.join_timeout):
            if job.supervised:
                self._ended = supervisor_link.ended_ranks()
            if agreement.poll() and self._connect():
                agreement.prepared()
            if agreement.decision:
                return
            wait.on(min(agreement.absent, default=-1))
            # A rank of this side that has yet to call shrink() may be the witness that we need.
            if agreement.has_quorum or Health.REACHABLE in map(self.health, agreement.absent):
                give_up_at = math.inf
            elif give_up_at == math.inf:
                give_up_at = time.monotonic() + WITNESS_SECONDS
            elif time.monotonic() > give_up_at:
                break
        side, voters = agreement.survivors, agreement.possibly_alive
        if agreement.has_quorum:
            late = sorted(agreement.absent or side - {self._engine.rank})
            raise CollectiveTimeout(
                f"shrink: {name_ranks(late)} had not called it when join_timeout ran out.", late
            )
        raise PeerError(
            f"shrink: this rank is cut off from {name_ranks(sorted(voters - side))}, who may be "
            f"going on without it. Its own side has only {len(side)} of the {len(voters)} ranks "
            "that may be alive, so it must stop.",
            voters - side,
        )

    def _connect(self) -> bool:
        """If it fails for another rank's sake, some rank is about to change its proposal."""
        assert self._proposed is not None
        try:
            self._proposed.connect(None)
        except PeerError:
            return False
        _discard(self._prepared)
        self._prepared, self._proposed = self._proposed, None
        return True

    def open(self, members: Ranks) -> None:
        _discard(self._proposed)
        old, in_job = self._old, [self._old.members[rank] for rank in sorted(members)]
        self._proposed = Group(
            old.job, derive_identity(old.identity, in_job), in_job, old.ancestors
        )
        lifecycle.register(self._proposed)

    def health(self, rank: int) -> Health:
        ended = self._old.members[rank] in self._ended
        return Health.GONE if ended else Health(self._engine.health(rank))

    def cut_off(self, ranks: Ranks) -> None:
        _report(self._old, supervisor_link.SILENT, *(self._old.members[rank] for rank in ranks))
        for rank in ranks:
            self._engine.cut_off(rank)

    def send(self, rank: int, vote: Vote) -> None:
        self._engine.send_vote(rank, msgpack.packb(vote, default=list))

    def receive(self) -> tuple[int, Vote] | None:
        if not (message := self._engine.receive_vote()):
            return None
        excluded, dead, prepared, decided = msgpack.unpackb(message[1])
        return message[0], Vote(
            None if excluded is None else frozenset(excluded),
            frozenset(dead),
            None if prepared is None else frozenset(prepared),
            decided,
        )
