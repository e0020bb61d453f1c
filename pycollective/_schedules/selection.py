"""Chooses a call's schedule by its predicted cost, using only what every rank knows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from pycollective._core.codes import BUILT_IN_ALGORITHMS
from pycollective._errors import enumerate_words
from pycollective._schedules.algorithms import (
    binomial,
    chain,
    direct,
    recursive_doubling,
    recursive_halving,
    ring,
    two_level,
    two_trees,
)
from pycollective._schedules.schedule import Algorithm, Schedule, slice_bytes

# Of two that cost the same, the earlier is chosen.
TABLE: dict[str, dict[str, Algorithm]] = {
    "direct": direct.COLLECTIVES,
    "binomial": binomial.COLLECTIVES,
    "recursive_doubling": recursive_doubling.COLLECTIVES,
    "recursive_halving": recursive_halving.COLLECTIVES,
    "ring": ring.COLLECTIVES,
    "chain": chain.COLLECTIVES,
    "two_trees": two_trees.COLLECTIVES,
}

NAMES = (*BUILT_IN_ALGORITHMS, *TABLE)  # by code


CONGESTING_BYTES = 256 << 10  # for each rank
SHARED_BYTES = 256 << 10  # from which a host's part of a call is a shared-memory collective
LONG_PASS_BYTES = 256 << 20  # of all blocks in one pass over a long link
LONG_ROUND_TRIP = 2e-3  # seconds; anything less is within one data centre


class Prices(NamedTuple):
    """Seconds for a message, for moving a byte and for reducing a byte."""

    alpha: float
    beta: float
    gamma: float
    # A factor on beta. Ranks that change partners drift apart, and then two long messages meet at
    # one port of the switch while another idles.
    congestion: float = 1

    def slice(self, algorithm: Algorithm, blocks: int) -> int:
        """The bytes of a block in one pass. Long ones that meet at a port overflow its queue, so
        those are cut until starting a message takes a sixteenth of its time."""
        short = int(16 * self.alpha / self.beta) // 64 * 64
        return min(slice_bytes(blocks), short) if algorithm.converging else slice_bytes(blocks)

    def of(self, algorithm: Algorithm, ranks: int, nbytes: int) -> float:
        """Seconds for `nbytes` in all."""
        messages, moved, reduced = map(float, algorithm.cost(ranks))
        if algorithm.pipelined:  # the line fills only once
            blocks = algorithm.pipelined(ranks)
            passes = max(nbytes / (blocks * self.slice(algorithm, blocks)), 1)
            messages += (passes - 1) * blocks
            moved, reduced = (min(n, 1 + (n - 1) / passes) for n in (moved, reduced))
        if not algorithm.fixed_peers and ranks > 2 and nbytes >= CONGESTING_BYTES * ranks:
            moved *= self.congestion
        return self.alpha * messages + nbytes * (self.beta * moved + self.gamma * reduced)


# From bench/selection.py. They are fixed, since timing at start-up would change a result's bits
# from run to run. "tcp" is loopback, and "network" anything between hosts.
PRICES = {
    "shm": Prices(6.2e-7, 2.6e-10, 1.9e-11),
    "mpi": Prices(1.1e-6, 1.5e-10, 1.9e-11),
    "tcp": Prices(9.7e-6, 4.3e-10, 1.9e-11),
    "network": Prices(8.4e-6, 8.4e-9, 2.3e-11, 1.4),
}


class Link(NamedTuple):
    """The network between hosts. All ranks hold the same."""

    gigabits: float = 1  # a second. This and the next are settings, since they choose algorithms
    latency: float = 0  # seconds, one way
    round_trip: float = 0  # the longest that was measured. It only sets how much is in flight

    @property
    def prices(self) -> Prices:
        """However fast the wire is, a byte costs what TCP costs on loopback."""
        measured = PRICES["network"]
        beta = max(measured.beta / self.gigabits, PRICES["tcp"].beta)
        return measured._replace(alpha=measured.alpha + self.latency, beta=beta)

    @property
    def window(self) -> int:
        """The bytes of a round that make its wait for the link a small part of its time."""
        round_trip = max(self.round_trip, 2 * self.latency)
        seconds = 8 * round_trip if round_trip >= LONG_ROUND_TRIP else 0
        return int(seconds / self.prices.beta)


def algorithms(collective: str) -> tuple[str, ...]:
    """Returns the names that a collective's `algorithm` keyword takes.

    Parameters
    ----------
    collective : str
        The name of a method of `Communicator`, such as "allreduce".

    Returns
    -------
    tuple of str
        The names. The last is "native", which is MPI's own collective on the MPI transport, and
        the default algorithm elsewhere.

    Raises
    ------
    ValueError
        If `collective` is not one that takes an algorithm.

    Examples
    --------
    >>> import pycollective as pc
    >>> pc.algorithms("broadcast")
    ('binomial', 'chain', 'two_trees', 'native')
    """
    known = sorted({name for row in TABLE.values() for name in row})
    if collective not in known:
        raise ValueError(
            f"There are no algorithms for {collective!r}. Use {enumerate_words(map(repr, known))}."
        )
    return (*sorted(name for name, row in TABLE.items() if collective in row), "native")


def candidates(collective: str, in_order: bool) -> dict[str, Algorithm]:
    """Lists a collective's algorithms; with `in_order`, those that keep values whole and
    ordered."""
    found = {name: row[collective] for name, row in TABLE.items() if collective in row}
    return {name: one for name, one in found.items() if not in_order or (one.ordered and one.whole)}


def cheapest(
    prices: Prices, collective: str, ranks: int, nbytes: int, in_order: bool = False
) -> tuple[str, float]:
    """Returns the best algorithm's name, and its predicted seconds for `nbytes` in all."""
    usable = candidates(collective, in_order)
    if collective in ("gather", "scatter"):  # the root's link is the limit, and never idles
        prices = prices._replace(congestion=1)
    seconds = {name: prices.of(one, ranks, nbytes) for name, one in usable.items()}
    return min(seconds.items(), key=lambda item: item[1])


class Selector(NamedTuple):
    """Chooses the schedules of one rank of one communicator."""

    rank: int
    size: int
    transport: str  # the slowest kind in use
    teams: two_level.Teams = ()  # none unless there are two levels
    teams_have_slots: bool = False  # so that they can run the shared-memory collectives
    link: Link = Link()

    def teams_for(self, in_order: bool) -> two_level.Teams:
        """The teams, unless operands must meet in rank order and some team is no run of ranks."""
        runs = all(team[-1] - team[0] == len(team) - 1 for team in self.teams)
        return self.teams if runs or not in_order else ()

    def schedule(
        self,
        collective: str,
        name: str | None,
        root: int,
        nbytes: int,
        in_order: bool = False,
        commutes: bool = False,
    ) -> Schedule:
        """The schedule for `nbytes` in all, by the named algorithm or else the cheapest. With
        `in_order` it keeps values whole, and unless the op `commutes`, in rank order."""
        if collective == "alltoall":
            return self._sliced(
                direct.alltoall(self.rank, self.size), "direct", TABLE["direct"]["scatter"]
            )
        if name in TABLE:
            algorithm = TABLE[name][collective]
            schedule = algorithm.schedule(self.rank, self.size, root)
            return self._sliced(schedule, name, algorithm)
        levels = collective in two_level.COLLECTIVES and self.teams_for(in_order and not commutes)
        parties = len(self.teams) if levels else self.size
        best = cheapest(self.prices, collective, parties, nbytes, in_order)[0]
        if not levels:
            return self.schedule(collective, best, root, nbytes)
        across = TABLE[best][collective]
        compose = self._composition(collective, nbytes)
        schedule = compose(collective, across, self.teams, self.rank, root)
        return self._sliced(schedule, f"two_level+{best}", across)

    @property
    def prices(self) -> Prices:
        return self.link.prices if self.transport == "network" else PRICES[self.transport]

    def window(self, blocks: int) -> int:
        """The least bytes of each of `blocks` that a pass should move. It is 0 on short links."""
        window = self.link.window if self.transport == "network" else 0
        return min(window, LONG_PASS_BYTES // blocks) // 64 * 64

    def _composition(self, collective: str, nbytes: int) -> Callable[..., Schedule]:
        """Only the smallest team's number of ranks can own shares, and an owner reads its share
        from all of its team. So a tree does better where teams are very unequal."""
        sizes = [len(team) for team in self.teams]
        if nbytes >= SHARED_BYTES and self.teams_have_slots:
            if collective in ("broadcast", "allgather"):
                return functools.partial(two_level.schedule, by_slots=True)
            if collective in ("allreduce", "reduce") and max(sizes) <= 4 * min(sizes):
                return two_level.by_shares
        return two_level.schedule

    def _sliced(self, schedule: Schedule, name: str, algorithm: Algorithm) -> Schedule:
        """Sets how much one pass moves, which does not change a result's bits."""
        size = self.prices.slice(algorithm, schedule.blocks) * max(schedule.owners // 2, 1)
        if not algorithm.pipelined:  # each round then waits for a crossing of the link
            size = max(size, self.window(schedule.blocks))
        return schedule._replace(algorithm=name, slice=size, in_step=algorithm.converging)
