"""Recursive doubling: what a rank knows doubles in each round. It has the lowest latency.

    allreduce   log₂ p · (α + nβ + nγ). If p is no power of two, neighbours pair up first until it
                is, and the idle ones get the result last: 2α + 2nβ + nγ more than for ⌊log₂ p⌋
    allgather   ⌈log₂ p⌉α + (p-1)/p · nβ: recursive halving backwards
    scan        ⌈log₂ p⌉ · (α + nβ + nγ)

Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in MPICH",
2005; Hillis and Steele, "Data parallel algorithms", 1986.
"""

from pycollective._schedules.algorithms import recursive_halving
from pycollective._schedules.schedule import (
    Algorithm,
    Cost,
    Rounds,
    Schedule,
    depth,
    others,
    reduce_from,
    reverse,
    send,
)


def allreduce(rank: int, size: int, root: int) -> Schedule:
    levels = size.bit_length() - 1
    pairs = size - (1 << levels)
    paired = rank < 2 * pairs
    idle = paired and rank % 2 == 1
    fold: Rounds = [[]] if pairs else []
    if paired:
        fold = [[send(rank - 1) if idle else reduce_from(rank + 1, rank)]]

    position = rank // 2 if paired else rank - pairs
    rounds: Rounds = []
    for level in range(levels):
        other = position ^ (1 << level)
        peer = other + min(other, pairs)
        rounds.append([] if idle else [send(peer), reduce_from(peer, rank)])
    return Schedule(1, fold + rounds + reverse(fold))


def allgather(rank: int, size: int, root: int) -> Schedule:
    return Schedule(size, reverse(recursive_halving.reduce_scatter(rank, size, root).rounds))


def scan(rank: int, size: int, root: int) -> Schedule:
    rounds: Rounds = [[] for _ in range(depth(size))]
    for level, steps in enumerate(rounds):
        if rank + (1 << level) < size:
            steps.append(send(rank + (1 << level)))
        if rank >= 1 << level:
            steps.append(reduce_from(rank - (1 << level), rank))
    return Schedule(1, rounds)


def _allreduce_cost(p: int) -> Cost:
    rounds = depth(p) + (p & (p - 1) != 0)
    return Cost(rounds, rounds, depth(p))


COLLECTIVES = {
    "allreduce": Algorithm(allreduce, _allreduce_cost, ordered=True, whole=True),
    "allgather": Algorithm(
        allgather, lambda p: Cost(depth(p), others(p)), ordered=True, whole=True
    ),
    "scan": Algorithm(scan, lambda p: Cost(depth(p), depth(p), depth(p)), ordered=True, whole=True),
}
