"""Pipelined chain: the value moves along a line of ranks in k blocks, each rank passing one block
on while it takes in the next. For a long value every link is busy almost all the time, where a
scatter and an allgather would take up to twice the wire time.

    broadcast      (p - 2 + k) · (α + nβ/k), with k = min(8(p - 1), 64)
    reduce, scan   (p - 2 + k) · (α + nβ/k + nγ/k)

The executor repeats a schedule for each slice of a long value, and one pass follows another down
the line without a gap, so that k grows with n in effect.

Chan, Heimlich, Purkayastha and van de Geijn, "Collective communication: theory, practice, and
experience", 2007.
"""

import functools
from fractions import Fraction

from pycollective._schedules.schedule import (
    Algorithm,
    Cost,
    Rounds,
    Schedule,
    reduce_from,
    reverse,
    send,
)


def _blocks(size: int) -> int:
    return min(max(8 * (size - 1), 1), 64)


def _length(size: int) -> int:
    return size - 2 + _blocks(size) if size > 1 else 0


def reduce(rank: int, size: int, root: int) -> Schedule:
    position = (rank - root - 1) % size
    rounds: Rounds = [[] for _ in range(_length(size))]
    for block in range(_blocks(size)):
        if position > 0:
            rounds[position - 1 + block].append(reduce_from((rank - 1) % size, rank, [block]))
        if position < size - 1:
            rounds[position + block].append(send((rank + 1) % size, [block]))
    return Schedule(_blocks(size), rounds)


def broadcast(rank: int, size: int, root: int) -> Schedule:
    return Schedule(_blocks(size), reverse(reduce(rank, size, root).rounds))


def scan(rank: int, size: int, root: int) -> Schedule:
    """What each rank passes on in a reduce to the last rank is its own prefix."""
    return reduce(rank, size, size - 1)


def _cost(p: int, reducing: bool) -> Cost:
    data = Fraction(_length(p), _blocks(p))
    return Cost(_length(p), data, data if reducing else 0)


_chain = functools.partial(Algorithm, fixed_peers=True, pipelined=_blocks)

COLLECTIVES = {
    "broadcast": _chain(broadcast, lambda p: _cost(p, reducing=False), ordered=True),
    "reduce": _chain(reduce, lambda p: _cost(p, reducing=True)),
    "scan": _chain(scan, lambda p: _cost(p, reducing=True), ordered=True),
}
