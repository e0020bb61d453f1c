"""Ring: each rank passes one block to its successor in each of p - 1 rounds.

It moves the least data possible and talks to two neighbours only, but its latency grows with p.

    reduce_scatter   (p-1)α + (p-1)/p · n(β + γ)
    allgather        (p-1)α + (p-1)/p · nβ
    allreduce        the two in turn

Patarasuk and Yuan, "Bandwidth optimal all-reduce algorithms for clusters of workstations", 2009.
"""

from pycollective._schedules.schedule import (
    Algorithm,
    Cost,
    Schedule,
    others,
    reduce_from,
    reverse,
    send,
)


def reduce_scatter(rank: int, size: int, root: int) -> Schedule:
    after, before = (rank + 1) % size, (rank - 1) % size
    rounds = [
        [send(after, [(rank - k) % size]), reduce_from(before, rank, [(rank - k - 1) % size])]
        for k in range(1, size)
    ]
    return Schedule(size, rounds)


def allgather(rank: int, size: int, root: int) -> Schedule:
    return Schedule(size, reverse(reduce_scatter(rank, size, root).rounds))


def allreduce(rank: int, size: int, root: int) -> Schedule:
    rounds = reduce_scatter(rank, size, root).rounds
    return Schedule(size, rounds + reverse(rounds))


COLLECTIVES = {
    "reduce_scatter": Algorithm(
        reduce_scatter, lambda p: Cost(p - 1, others(p), others(p)), whole=True, fixed_peers=True
    ),
    "allgather": Algorithm(
        allgather, lambda p: Cost(p - 1, others(p)), ordered=True, whole=True, fixed_peers=True
    ),
    "allreduce": Algorithm(
        allreduce, lambda p: Cost(2 * (p - 1), 2 * others(p), others(p)), fixed_peers=True
    ),
}
