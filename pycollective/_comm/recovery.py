"""shrink: runs the survivors' agreement over a failed group, and returns the group they choose."""

import math
import time

import msgpack
import numpy as np

from pycollective._bootstrap import supervisor_link
from pycollective._collectives.calls import Call
from pycollective._comm import lifecycle
from pycollective._comm.agreement import Agreement, Ranks, Vote
from pycollective._comm.group import Group, derive_identity
from pycollective._core import Wait
from pycollective._core.codes import Form, Health
from pycollective._core.polling import ticks
from pycollective._errors import CollectiveError, CollectiveTimeout, PeerError, name_ranks
from pycollective._values import arrays

WITNESS_SECONDS = 2  # that a side without a quorum waits for the news of a death

_COMMIT = arrays.describe(Form.ARRAY, np.dtype(bool), (0,))  # tells its barrier from the user's


def commit(group: Group, successor: Group | None = None) -> None:
    """Has all the ranks take one step, or none: the move to `successor`, or the end of their work.

    This is steps 2 and 3 of the agreement, with a barrier in place of the votes. If it returns, all
    have prepared the step, so the survivors of any failure decide on it too. If it raises, `shrink`
    finds out which way it went.
    """
    engine, outcome = group.engine, _outcome(group.commits)
    group.prepared, group.successor = True, successor
    try:
        group.context.run(Call("barrier").codes(), _COMMIT, engine.synchronize)
    except BaseException as error:
        if successor is not None:
            successor.engine.fail(error)
        raise
    group.prepared, group.successor = False, None
    group.commits += 1
    for rank in range(engine.size):  # for any whose barrier fails, and who pass it on
        if rank != engine.rank and engine.health(rank) == Health.REACHABLE:
            _send(group, rank, Vote(prepared=outcome, decided=True))


def _outcome(commit: int) -> Ranks:
    """Stands for a commit's step in a vote, where it is unlike any group's members."""
    return frozenset({-1 - commit})


def _send(group: Group, rank: int, vote: Vote) -> None:
    group.engine.send_vote(rank, msgpack.packb(vote, default=list))


def shrink(old: Group, absent: Ranks = frozenset()) -> Group:
    """Returns `old` itself if its ranks turn out to have committed to the end of their work.

    `absent` are ranks that are known never to use the group.
    """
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
        new, excluded = _Recovery(old, absent).run()
        lost = {old.members[rank] for rank in excluded - absent}
    except BaseException:
        if old.port is not None:
            old.port.close()
        raise
    finally:
        successor, old.successor = old.successor, None
        _report(old, supervisor_link.SHRUNK, *lost)
    old.job.lost.update(lost)
    if new is not old:
        new.home_in_doubt = True
        new.take_port(old.port, old)
    if new is not successor:
        return new
    # No newcomer has passed the barrier that lets it in, since this rank has not entered that.
    try:
        return shrink(new, frozenset(range(len(old.members), len(new.members))))
    finally:
        _discard(new)


def _report(group: Group, event: str, *ranks: int) -> None:
    if group.job.supervised:
        supervisor_link.report(event, *(group.job.names[rank] for rank in ranks))


def _discard(group: Group | None) -> None:
    if group is not None:
        lifecycle.close([group], RuntimeError("another rank was lost during shrink()"))


class _Recovery:
    """The agreement's `Network`, and the loop that drives it. Ranks are those of the old group."""

    def __init__(self, old: Group, absent: Ranks) -> None:
        self._old, self._engine, self._absent = old, old.engine, absent
        self._proposed: Group | None = None
        self._prepared = old.successor
        self._ended: set[str] = set()  # as our launcher tells

    def run(self) -> tuple[Group, Ranks]:
        """Returns the group that the survivors choose, and the ranks that it goes on without."""
        old, engine = self._old, self._engine
        outcome = _outcome(old.commits) if old.prepared else None
        suspected = frozenset(engine.suspected_ranks())
        agreement = Agreement(engine.rank, engine.size, self, suspected, outcome)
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
        assert agreement.decision is not None
        if agreement.decision != outcome:
            assert self._prepared is not None
            return self._prepared, frozenset(range(engine.size)) - agreement.decision
        # A rank that seems gone may only have taken the step already.
        if self._prepared is not None:
            return self._prepared, frozenset()
        return old, agreement.possibly_alive - agreement.survivors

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
                self._ended = supervisor_link.ended()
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
        job, member = self._old.job, self._old.members[rank]
        ended = rank in self._absent or (job.supervised and job.names[member] in self._ended)
        return Health.GONE if ended else Health(self._engine.health(rank))

    def cut_off(self, ranks: Ranks) -> None:
        _report(self._old, supervisor_link.SILENT, *(self._old.members[rank] for rank in ranks))
        for rank in ranks:
            self._engine.cut_off(rank)

    def send(self, rank: int, vote: Vote) -> None:
        _send(self._old, rank, vote)

    def receive(self) -> tuple[int, Vote] | None:
        while message := self._engine.receive_vote():
            excluded, dead, prepared, decided = msgpack.unpackb(message[1])
            if prepared and -self._old.commits <= prepared[0] < 0:  # a commit that is settled
                continue
            return message[0], Vote(
                None if excluded is None else frozenset(excluded),
                frozenset(dead),
                None if prepared is None else frozenset(prepared),
                decided,
            )
        return None
