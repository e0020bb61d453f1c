"""Sends each rank's shares of a value to the ranks that own them, crossing between hosts once.

With one level this is an alltoall. With two, each owner has a *proxy* in every team: itself in its
own, and one member in each other. A team's shares for an owner first meet at the proxy, which
merges them and sends the result on. So a host sends what one rank would, all its ranks share that
work, and the owner gets one part from each team, in the teams' order.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pycollective._core import Engine
from pycollective._core.codes import Bundle
from pycollective._schedules import executor
from pycollective._schedules.algorithms.two_level import Teams

# Gives what a team sends to one owner, from the owner's rank and the members' shares in rank order.
Merge = Callable[[int, list[Any]], Any]


def _proxy(team: Sequence[int], owner: int) -> int:
    return owner if owner in team else team[owner % len(team)]


def _swap(engine: Engine, sends: dict[int, Any], sources: Sequence[int]) -> list[Any]:
    """Returns a value from each source. What this rank sends itself is not copied."""
    rank = engine.rank
    order = sorted(sends.keys() - {rank}, key=lambda peer: (peer - rank) % engine.size)
    others = [source for source in sources if source != rank]
    packed = engine.exchange([(peer, engine.pack(sends[peer])) for peer in order], others)
    received = dict(zip(others, map(engine.unpack, packed), strict=True))
    return [sends[rank] if source == rank else received[source] for source in sources]


def send_to_owners(engine: Engine, teams: Teams, shares: Sequence[Any], merge: Merge) -> list[Any]:
    """Returns the parts of this rank's share: with no `teams` each rank's, and else each team's,
    which `merge` has made."""
    if not teams:
        return executor.alltoall(engine, shares)
    rank = engine.rank
    team = next(team for team in teams if rank in team)
    served: dict[int, list[int]] = {member: [] for member in team}
    for owner in range(engine.size):
        served[_proxy(team, owner)].append(owner)
    bundles = {member: Bundle(shares[owner] for owner in served[member]) for member in team}
    by_owner = zip(served[rank], zip(*_swap(engine, bundles, team), strict=True), strict=True)
    merged = {owner: merge(owner, list(parts)) for owner, parts in by_owner}
    return _swap(engine, merged, [_proxy(other, rank) for other in teams])
