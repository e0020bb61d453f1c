"""Recursive halving: in each round a rank hands on half of the blocks that it still works on.

The partners lie at distances ⌈p/2⌉, ⌈p/4⌉, ..., 1 round a circle, so any p takes ⌈log₂ p⌉ rounds
and moves no more data than the ring does, with no folding onto a power of two.

    reduce_scatter   ⌈log₂ p⌉α + (p-1)/p · n(β + γ)
    allreduce        2⌈log₂ p⌉α + (p-1)/p · n(2β + γ): then the same rounds backwards
    reduce           the same: then a binomial gather

Träff, "Optimal, non-pipelined reduce-scatter and allreduce algorithms", 2024.
"""

from pycollective._schedules.algorithms import binomial
from pycollective._schedules.schedule import (
    Algorithm,
    Cost,
    Schedule,
    depth,
    others,
    reduce_from,
    reverse,
    send,
)


def reduce_scatter(rank: int, size: int, root: int) -> Schedule:
    rounds = []
    active = size  # this rank works on the blocks rank, ..., rank + active - 1
    while active > 1:
        distance = (active + 1) // 2
        given = [(rank + i) % size for i in range(distance, active)]
        taken = [(rank + i) % size for i in range(active - distance)]
        after, before = (rank + distance) % size, (rank - distance) % size
        rounds.append([send(after, given), reduce_from(before, rank, taken)])
        active = distance
    return Schedule(size, rounds)


def allreduce(rank: int, size: int, root: int) -> Schedule:
    rounds = reduce_scatter(rank, size, root).rounds
    return Schedule(size, rounds + reverse(rounds))


def reduce(rank: int, size: int, root: int) -> Schedule:
    rounds = reduce_scatter(rank, size, root).rounds
    return Schedule(size, rounds + binomial.gather(rank, size, root).rounds)


def _both_halves(p: int) -> Cost:
    return Cost(2 * depth(p), 2 * others(p), others(p))


COLLECTIVES = {
    "reduce_scatter": Algorithm(
        reduce_scatter, lambda p: Cost(depth(p), others(p), others(p)), whole=True
    ),
    "allreduce": Algorithm(allreduce, _both_halves),
    "reduce": Algorithm(reduce, _both_halves),
}
