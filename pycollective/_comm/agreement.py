"""The agreement by which the survivors of a failure choose one new group.

A rank sends its `Vote` to all the others whenever that changes, and adds their exclusions to its
own. Exclusions only grow, and a rank ignores those that it excludes or that exclude it.

1. Propose. A rank that has a quorum opens a group of the ranks that it has not excluded.
2. Prepare. Once all of those have proposed the same, each connects that group.
3. Decide. Once all of those have proposed the same and prepared the same, that group is the result.

So nobody uses a group before all have connected it. If a rank is lost between 2 and 3, the others
propose again. When they find that all of them have prepared the same group, somebody may be using
it, so they decide on it too. Otherwise nobody can be, and they prepare a new one.

A quorum is a majority of the ranks that are not known to be dead, or exactly half of them with the
lowest. Two sides that exclude each other cannot both have one, since neither ever learns of a death
on the other: see csrc/control/membership.h.
"""

from typing import NamedTuple, Protocol

from pycollective._core.codes import Health

Ranks = frozenset[int]


class Vote(NamedTuple):
    excluded: Ranks | None = None  # None until its first proposal
    dead: Ranks = frozenset()  # they have died, or will never vote again
    prepared: Ranks | None = None  # the members of the last group that it connected
    decided: bool = False


class Network(Protocol):
    """Votes from one rank arrive in order, and ahead of the news that it is gone."""

    def health(self, rank: int) -> Health: ...
    def cut_off(self, ranks: Ranks) -> None:
        """Sees to it that they never take this rank for dead."""

    def send(self, rank: int, vote: Vote) -> None: ...
    def receive(self) -> tuple[int, Vote] | None: ...
    def open(self, members: Ranks) -> None:
        """Opens a group, and closes the last one unless that was connected."""


class Agreement:
    """One rank's part. It never blocks: call `poll` until `decision` is set."""

    def __init__(
        self,
        rank: int,
        size: int,
        network: Network,
        suspected: Ranks,
        prepared: Ranks | None = None,
    ) -> None:
        """`prepared` stands for an outcome that this rank had prepared before the failure."""
        self._rank, self._all, self._network = rank, frozenset(range(size)), network
        self._excluded, self._dead = set(suspected - {rank}), set[int]()
        self._votes: dict[int, Vote] = {}
        self._tried: Ranks | None = None
        self._cast(Vote(prepared=prepared))

    @property
    def survivors(self) -> Ranks:
        return self._all - self._excluded

    @property
    def possibly_alive(self) -> Ranks:
        return self._all - self._dead

    @property
    def has_quorum(self) -> bool:
        side, voters = self.survivors, self.possibly_alive
        return 2 * len(side) + (min(voters) in side) > len(voters)

    @property
    def absent(self) -> Ranks:
        """The survivors that have not voted yet."""
        return self.survivors - frozenset(self._votes)

    @property
    def decision(self) -> Ranks | None:
        return self._own.prepared if self._own.decided else None

    def poll(self) -> bool:
        """True asks the caller to connect the open group, and to call `prepared` if that works."""
        if final := self._listen():
            excluded = (self._own.excluded or frozenset()) | (final.excluded or frozenset())
            self._cast(final._replace(excluded=excluded))
            return False
        vote = self._own._replace(dead=frozenset(self._dead))
        # A rank without a quorum keeps its suspicions to itself, and so costs nobody else theirs.
        if self.has_quorum and vote.excluded != (excluded := frozenset(self._excluded)):
            self._network.open(self.survivors)
            self._cast(vote._replace(excluded=excluded))
            return False
        if vote != self._own:
            self._cast(vote)
        votes = [self._votes.get(rank, Vote()) for rank in self.survivors]
        if not self.has_quorum or any(other.excluded != vote.excluded for other in votes):
            return False
        if vote.prepared and all(other.prepared == vote.prepared for other in votes):
            self._cast(vote._replace(decided=True))
            return False
        if self._tried == self.survivors:
            return False
        self._tried = self.survivors
        return True

    def prepared(self) -> None:
        self._cast(self._own._replace(prepared=self._tried))

    def withdraw(self) -> None:
        """Tells the others not to wait for this rank."""
        self._cast(self._own._replace(dead=self._own.dead | {self._rank}))

    @property
    def _own(self) -> Vote:
        return self._votes[self._rank]

    def _cast(self, vote: Vote) -> None:
        if vote.excluded:
            self._network.cut_off(vote.excluded - vote.dead)
        self._votes[self._rank] = vote
        for rank in self._all - {self._rank}:
            self._network.send(rank, vote)

    def _listen(self) -> Vote | None:
        """Takes in what has happened, and returns the vote of a rank that has decided, if any."""
        # First, so that a rank's last votes are read before it is excluded.
        health = {rank: self._network.health(rank) for rank in self._all - {self._rank}}
        while message := self._network.receive():
            sender, vote = message
            if self._rank in (vote.excluded or ()):
                self._excluded.add(sender)
            if sender in self._excluded:
                continue
            if vote.decided:
                return vote
            self._votes[sender] = vote
            self._dead |= vote.dead
            self._excluded.update(vote.excluded or (), vote.dead)
        self._dead.update(rank for rank in health if health[rank] == Health.GONE)
        self._excluded.update(rank for rank in health if health[rank] >= Health.CUT_OFF)
        return None
