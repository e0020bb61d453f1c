"""Sends each rank's shares of a value to the ranks that own them, crossing between hosts once.

With one level this is an alltoall. With two, each owner has a *proxy* in every team: itself in its
own, and one member in each other. A team's shares for an owner first meet at the proxy, which
merges them and sends the result on. So a host sends what one rank would, all its ranks share that
work, and the owner gets one part from each team, in the teams' order.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from pycollective._core import Engine
from pycollective._core.codes import Bundle
from pycollective._schedules import executor
from pycollective._schedules.algorithms.two_level import Teams

# Gives what a team sends to one owner, from the owner's rank and the members' shares in rank order.
Merge = Callable[[int, list[Any]], Any]


def _proxy(team: Sequence[int], owner: int) -> int:
    return owner if owner in team else team[owner % len(team)]


def _owners_by_proxy(engine: Engine, teams: Teams) -> dict[int, list[int]]:
    """Lists the owners that each member of this rank's team stands for."""
    team = next(team for team in teams if engine.rank in team)
    served: dict[int, list[int]] = {member: [] for member in team}
    for owner in range(engine.size):
        served[_proxy(team, owner)].append(owner)
    return served


def _swap(engine: Engine, sends: dict[int, Any], sources: Sequence[int]) -> list[Any]:
    """Returns a value from each source. What this rank sends itself is not copied."""
    rank = engine.rank
    order = sorted(sends.keys() - {rank}, key=lambda peer: (peer - rank) % engine.size)
    others = [source for source in sources if source != rank]
    distinct = {id(sends[peer]): sends[peer] for peer in order}
    outgoing = {key: engine.pack(value) for key, value in distinct.items()}
    packed = engine.exchange([(peer, outgoing[id(sends[peer])]) for peer in order], others)
    received = dict(zip(others, map(engine.unpack, packed), strict=True))
    return [sends[rank] if source == rank else received[source] for source in sources]


def send_to_owners(engine: Engine, teams: Teams, shares: Sequence[Any], merge: Merge) -> list[Any]:
    """Returns the parts of this rank's share: with no `teams` each rank's, and else each team's,
    which `merge` has made."""
    if not teams:
        return executor.alltoall(engine, shares)
    rank, served = engine.rank, _owners_by_proxy(engine, teams)
    bundles = {proxy: Bundle(shares[owner] for owner in owners) for proxy, owners in served.items()}
    parts = zip(*_swap(engine, bundles, list(served)), strict=True)
    merged = {
        owner: merge(owner, list(own)) for owner, own in zip(served[rank], parts, strict=True)
    }
    return _swap(engine, merged, [_proxy(other, rank) for other in teams])


def gather_from_owners(engine: Engine, teams: Teams, share: Any) -> list[Any]:
    """Returns every rank's share, which come back the way that `send_to_owners` went."""
    if not teams:
        return executor.alltoall(engine, [share] * engine.size)
    rank, served = engine.rank, _owners_by_proxy(engine, teams)
    held = _swap(engine, {_proxy(team, rank): share for team in teams}, served[rank])
    bundles = _swap(engine, dict.fromkeys(served, Bundle(held)), list(served))
    shares = dict(zip(chain(*served.values()), chain(*bundles), strict=True))
    return [shares[owner] for owner in range(engine.size)]
