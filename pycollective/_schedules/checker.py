"""Runs every rank's schedule on symbols, and proves that together they are the collective."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from pycollective._core.codes import REDUCTIONS, Action
from pycollective._schedules.schedule import Cost, Schedule, Step


class ScheduleError(Exception):
    pass


class Proof(NamedTuple):
    cost: Cost
    ordered: bool
    whole: bool


class _Term(NamedTuple):
    ranks: int  # a bit for each contribution
    tree: int  # equal for equal trees of operations, and so for equal bits
    ordered: bool


def check(collective: str, schedules: Sequence[Schedule], root: int = 0) -> Proof:
    """Raises ScheduleError unless each result holds each of its contributions exactly once, in the
    same tree on every rank. Every message must be received in the round in which it is sent, which
    rules out deadlock even with no buffering."""
    if collective == "alltoall":
        schedules = [_by_pairs(own, rank, len(schedules)) for rank, own in enumerate(schedules)]
    size, blocks = len(schedules), schedules[0].blocks
    by_share = collective in ("reduce_scatter", "allgather", "gather", "scatter")
    if len({(schedule.blocks, len(schedule.rounds)) for schedule in schedules}) > 1:
        raise ScheduleError("ranks differ in their numbers of blocks or rounds")
    if by_share and blocks != size:
        raise ScheduleError("there must be one block for each rank")

    held = [
        dict.fromkeys(_inputs(collective, rank, root, size, blocks), _Term(1 << rank, rank, True))
        for rank in range(size)
    ]
    trees: dict[tuple[int, int], int] = {}
    alpha = moved = reduced = 0
    for steps in zip(*(schedule.rounds for schedule in schedules), strict=True):
        _run_round(steps, held, trees)
        loads = [_load(own) for own in steps]
        alpha += max(load[0] for load in loads)
        moved += max(load[1] for load in loads)
        reduced += max(load[2] for load in loads)

    ordered = True
    first_tree: dict[tuple[int, int], int] = {}
    for rank in range(size):
        for block, ranks in _outputs(collective, rank, root, size, blocks).items():
            term = held[rank].get(block)
            if term is None or term.ranks != ranks:
                raise ScheduleError(
                    f"rank {rank} ends with the wrong contributions to block {block}"
                )
            if first_tree.setdefault((block, ranks), term.tree) != term.tree:
                raise ScheduleError(f"ranks reduce block {block} in different orders")
            ordered &= term.ordered
    cost = Cost(alpha, Fraction(moved, blocks), Fraction(reduced, blocks))
    return Proof(cost, ordered, by_share or blocks == 1)


def _by_pairs(schedule: Schedule, rank: int, size: int) -> Schedule:
    """Numbers an alltoall's blocks alike on all ranks: as source * size + destination."""
    names = [*range(rank * size, (rank + 1) * size), *range(rank, size * size, size)]
    rounds = [
        [step._replace(blocks=tuple(names[block] for block in step.blocks)) for step in steps]
        for steps in schedule.rounds
    ]
    return Schedule(size * size, rounds)


def _inputs(collective: str, rank: int, root: int, size: int, blocks: int) -> Sequence[int]:
    if collective == "alltoall":
        return range(rank * size, (rank + 1) * size)
    if collective in ("gather", "allgather"):
        return [rank]
    return range(blocks if collective in REDUCTIONS or rank == root else 0)


def _outputs(collective: str, rank: int, root: int, size: int, blocks: int) -> dict[int, int]:
    if collective == "alltoall":
        return {source * size + rank: 1 << source for source in range(size)}
    if collective in ("reduce", "gather") and rank != root:
        return {}
    if collective in ("gather", "allgather"):
        return {block: 1 << block for block in range(blocks)}
    count = rank + 1 if collective == "scan" else size
    ranks = (1 << count) - 1 if collective in REDUCTIONS else 1 << root
    return dict.fromkeys([rank] if collective.endswith("scatter") else range(blocks), ranks)


def _load(steps: list[Step]) -> tuple[int, int, int]:
    sent = [len(step.blocks) for step in steps if step.action == Action.SEND]
    received = [len(step.blocks) for step in steps if step.action != Action.SEND]
    reduced = sum(len(step.blocks) for step in steps if step.action >= Action.REDUCE_LEFT)
    return max(len(sent), len(received)), max(sum(sent), sum(received)), reduced


def _run_round(
    steps: Sequence[list[Step]], held: list[dict[int, _Term]], trees: dict[tuple[int, int], int]
) -> None:
    in_flight: dict[tuple[int, int], tuple[tuple[int, ...], list[_Term]]] = {}
    for rank, own in enumerate(steps):
        # Receives land while the round's other steps still read their blocks.
        received = {block for step in own if step.action == Action.RECEIVE for block in step.blocks}
        if sum(block in received for step in own for block in step.blocks) > len(received):
            raise ScheduleError(f"rank {rank} receives into a block that it uses in the same round")
        for step in own:
            if step.action != Action.SEND:
                continue
            if step.peer == rank or (rank, step.peer) in in_flight:
                raise ScheduleError(f"rank {rank} sends to itself, or twice to one rank in a round")
            if not held[rank].keys() >= set(step.blocks):
                raise ScheduleError(f"rank {rank} sends a block that it does not have")
            in_flight[rank, step.peer] = step.blocks, [held[rank][block] for block in step.blocks]

    for rank, own in enumerate(steps):
        for step in own:
            if step.action == Action.SEND:
                continue
            blocks, terms = in_flight.pop((step.peer, rank), (None, []))
            if blocks != step.blocks:
                raise ScheduleError(f"deadlock: rank {rank} waits for rank {step.peer}")
            for block, term in zip(step.blocks, terms, strict=True):
                if step.action != Action.RECEIVE:
                    pair = (term, held[rank][block])
                    left, right = pair if step.action == Action.REDUCE_LEFT else pair[::-1]
                    term = _combine(left, right, trees, len(held))
                held[rank][block] = term
    for source, dest in in_flight:
        raise ScheduleError(f"deadlock: rank {dest} does not receive from rank {source}")


def _combine(left: _Term, right: _Term, trees: dict[tuple[int, int], int], size: int) -> _Term:
    if left.ranks & right.ranks:
        raise ScheduleError("a contribution is counted twice")
    tree = trees.setdefault((left.tree, right.tree), size + len(trees))
    in_order = left.ranks < right.ranks & -right.ranks
    return _Term(left.ranks | right.ranks, tree, left.ordered and right.ordered and in_order)
