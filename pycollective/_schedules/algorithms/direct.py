"""Direct: every block goes straight to the rank that needs it, all in one round.

No rank forwards anything, so uneven shares cost nothing extra and an owner can reduce in rank
order; but a rank talks to all the others.

    gather, scatter, allgather   (p-1)α + (p-1)/p · nβ
    alltoall                     the same, for n bytes a rank
    reduce_scatter               (p-1)α + (p-1)/p · n(β + γ)
    allreduce                    reduce_scatter, then allgather

Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in MPICH",
2005, where it is called pairwise exchange.
"""

from pycollective._schedules.schedule import (
    Algorithm,
    Cost,
    Schedule,
    others,
    receive,
    reduce_from,
    reverse,
    send,
)


def gather(rank: int, size: int, root: int) -> Schedule:
    if rank != root:
        return Schedule(size, [[send(root, [rank])]])
    return Schedule(size, [[receive(peer, [peer]) for peer in range(size) if peer != root]])


def scatter(rank: int, size: int, root: int) -> Schedule:
    return Schedule(size, reverse(gather(rank, size, root).rounds))


def reduce_scatter(rank: int, size: int, root: int) -> Schedule:
    sends = [send(peer % size, [peer % size]) for peer in range(rank + 1, rank + size)]
    outwards = [*reversed(range(rank)), *range(rank + 1, size)]
    return Schedule(size, [sends + [reduce_from(peer, rank, [rank]) for peer in outwards]])


def allgather(rank: int, size: int, root: int) -> Schedule:
    return Schedule(size, reverse(reduce_scatter(rank, size, root).rounds))


def allreduce(rank: int, size: int, root: int) -> Schedule:
    rounds = reduce_scatter(rank, size, root).rounds
    return Schedule(size, rounds + reverse(rounds))


def alltoall(rank: int, size: int) -> Schedule:
    """Block i is for rank i, and block size + i from it. Nothing else runs an alltoall, so it is
    not among the algorithms to choose from."""
    peers = [peer % size for peer in range(rank + 1, rank + size)]
    sends = [send(peer, [peer]) for peer in peers]
    return Schedule(2 * size, [sends + [receive(peer, [size + peer]) for peer in peers[::-1]]])


def _moving(p: int) -> Cost:
    return Cost(p - 1, others(p))


COLLECTIVES = {
    "gather": Algorithm(gather, _moving, ordered=True, whole=True),
    "scatter": Algorithm(scatter, _moving, ordered=True, whole=True),
    "allgather": Algorithm(allgather, _moving, ordered=True, whole=True),
    "reduce_scatter": Algorithm(
        reduce_scatter, lambda p: Cost(p - 1, others(p), others(p)), ordered=True, whole=True
    ),
    "allreduce": Algorithm(
        allreduce, lambda p: Cost(2 * (p - 1), 2 * others(p), others(p)), ordered=True
    ),
}
