"""Chooses a call's schedule by its predicted cost, using only what every rank knows."""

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
}

NAMES = (*BUILT_IN_ALGORITHMS, *TABLE)  # by code


CONGESTING_BYTES = 256 << 10  # for each rank


class Prices(NamedTuple):
    """Seconds for a message, for moving a byte and for reducing a byte."""

    alpha: float
    beta: float
    gamma: float
    # A factor on beta. Ranks that change partners drift apart, and then two long messages meet at
    # one port of the switch while another idles.
    congestion: float = 1

    def of(self, algorithm: Algorithm, ranks: int, nbytes: int) -> float:
        """Seconds for `nbytes` in all."""
        messages, moved, reduced = map(float, algorithm.cost(ranks))
        if algorithm.pipelined:  # the line fills only once
            blocks = algorithm.pipelined(ranks)
            passes = max(nbytes / (blocks * slice_bytes(blocks)), 1)
            messages += (passes - 1) * blocks
            moved, reduced = (min(n, 1 + (n - 1) / passes) for n in (moved, reduced))
        if not algorithm.fixed_peers and ranks > 2 and nbytes >= CONGESTING_BYTES * ranks:
            moved *= self.congestion
        return self.alpha * messages + nbytes * (self.beta * moved + self.gamma * reduced)


# From bench/selection.py. They are fixed, since timing at start-up would change a result's bits
# from run to run. "tcp" is loopback, and "network" TCP between hosts.
PRICES = {
    "shm": Prices(6.2e-7, 2.6e-10, 1.9e-11),
    "mpi": Prices(1.1e-6, 1.5e-10, 1.9e-11),
    "tcp": Prices(9.7e-6, 4.3e-10, 1.9e-11),
    "network": Prices(8.4e-6, 8.4e-9, 2.3e-11, 1.4),
}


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
    ('binomial', 'chain', 'native')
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
    transport: str, collective: str, ranks: int, nbytes: int, in_order: bool = False
) -> tuple[str, float]:
    """Returns the best algorithm's name, and its predicted seconds for `nbytes` in all."""
    usable = candidates(collective, in_order)
    prices = PRICES[transport]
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

    def schedule(
        self, collective: str, name: str | None, root: int, nbytes: int, in_order: bool = False
    ) -> Schedule:
        """The schedule for `nbytes` in all, by the named algorithm or else the cheapest."""
        if collective == "alltoall":
            return direct.alltoall(self.rank, self.size)._replace(algorithm="direct")
        if name in TABLE:
            schedule = TABLE[name][collective].schedule(self.rank, self.size, root)
            return schedule._replace(algorithm=name)
        runs = all(team[-1] - team[0] == len(team) - 1 for team in self.teams)
        levels = self.teams and collective in two_level.COLLECTIVES and (runs or not in_order)
        parties = len(self.teams) if levels else self.size
        best = cheapest(self.transport, collective, parties, nbytes, in_order)[0]
        if not levels:
            return self.schedule(collective, best, root, nbytes)
        across = TABLE[best][collective]
        schedule = two_level.schedule(collective, across, self.teams, self.rank, root)
        return schedule._replace(algorithm=f"two_level+{best}")
