"""Binomial trees: the ranks are halved again and again, and the head of each range talks to the
head of the half that it is not in. Subtrees are runs of ranks, so any root keeps rank order.

    broadcast         ⌈log₂ p⌉ · (α + nβ)
    reduce            ⌈log₂ p⌉ · (α + nβ + nγ)
    scatter, gather   ⌈log₂ p⌉α + (p-1)/p · nβ
    allreduce         reduce, then broadcast

Chan, Heimlich, Purkayastha and van de Geijn, "Collective communication: theory, practice, and
experience", 2007, where they are called minimum-spanning-tree algorithms.
"""

from collections.abc import Iterator

from pycollective._schedules.schedule import (
    Algorithm,
    Cost,
    Rounds,
    Schedule,
    depth,
    others,
    receive,
    reduce_from,
    reverse,
    send,
)


def _edges(rank: int, size: int, root: int) -> Iterator[tuple[int, int, range]]:
    """From the top down: parent, child and the child's subtree, in the range with `rank`."""
    ranks, head = range(size), root
    while len(ranks) > 1:
        half = len(ranks) // 2
        given, kept = ranks[-half:], ranks[:-half]
        if head in given:
            given, kept = ranks[:half], ranks[half:]
        yield head, given[0], given
        ranks, head = (given, given[0]) if rank in given else (kept, head)


def _upwards(rank: int, size: int, root: int, reducing: bool) -> Rounds:
    rounds: Rounds = [[] for _ in range(depth(size))]
    for level, (parent, child, subtree) in enumerate(_edges(rank, size, root)):
        blocks = [0] if reducing else subtree
        if rank == child:
            rounds[-1 - level].append(send(parent, blocks))
        elif rank == parent:
            step = reduce_from(child, rank) if reducing else receive(child, blocks)
            rounds[-1 - level].append(step)
    return rounds


def reduce(rank: int, size: int, root: int) -> Schedule:
    return Schedule(1, _upwards(rank, size, root, reducing=True))


def gather(rank: int, size: int, root: int) -> Schedule:
    return Schedule(size, _upwards(rank, size, root, reducing=False))


def broadcast(rank: int, size: int, root: int) -> Schedule:
    return Schedule(1, reverse(reduce(rank, size, root).rounds))


def scatter(rank: int, size: int, root: int) -> Schedule:
    return Schedule(size, reverse(gather(rank, size, root).rounds))


def allreduce(rank: int, size: int, root: int) -> Schedule:
    rounds = reduce(rank, size, 0).rounds
    return Schedule(1, rounds + reverse(rounds))


COLLECTIVES = {
    name: Algorithm(schedule, cost, ordered=True, whole=True)
    for name, schedule, cost in (
        ("broadcast", broadcast, lambda p: Cost(depth(p), depth(p))),
        ("reduce", reduce, lambda p: Cost(depth(p), depth(p), depth(p))),
        ("scatter", scatter, lambda p: Cost(depth(p), others(p))),
        ("gather", gather, lambda p: Cost(depth(p), others(p))),
        ("allreduce", allreduce, lambda p: Cost(2 * depth(p), 2 * depth(p), depth(p))),
    )
}
