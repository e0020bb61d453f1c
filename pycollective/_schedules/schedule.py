"""Schedules: what one rank sends, receives and reduces, round by round.

A value is cut into blocks. For the collectives that give or take a share for each rank, block i is
rank i's share; for the others, the schedule says how many equal blocks it wants. All ranks have the
same number of rounds, and a message is sent and received in the same one. Sends carry the values
that blocks had when the round began, and reductions happen when it ends, in the order of the steps.
"""

from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple

from pycollective._core.codes import Action

SLICE_BYTES = 512 << 10  # of one block in one pass: small enough to be reduced from cache
PASS_BYTES = 16 << 20  # of all blocks in one pass, which bounds the executor's memory


class Step(NamedTuple):
    action: Action
    peer: int
    blocks: tuple[int, ...]


Rounds = list[list[Step]]


class Schedule(NamedTuple):
    blocks: int
    rounds: Rounds
    algorithm: str = ""  # its name, for a trace, once it has been chosen
    slice: int = 0  # the bytes of each block that one pass moves, if not those of `slice_bytes`
    owners: int = 0  # as in csrc/engine/team.h; the rounds then move only this rank's share
    team_root: int = -1  # these two as in csrc/engine/executor.h
    in_step: bool = False


class Cost(NamedTuple):
    """Time is alpha·α + beta·nβ + gamma·nγ for n bytes in all: α for a message, β to move a byte,
    γ to reduce one. Each round counts for its busiest rank, which sends and receives at once."""

    alpha: int
    beta: Fraction | int
    gamma: Fraction | int = 0


class Algorithm(NamedTuple):
    """One algorithm for one collective. The checker proves what it declares."""

    schedule: Callable[[int, int, int], Schedule]  # of rank, size and root
    cost: Callable[[int], Cost]  # of size
    ordered: bool = False  # operands always meet in rank order
    whole: bool = False  # it does not cut the value, or a rank's share, any further
    fixed_peers: bool = False  # a rank talks to the same few neighbours in every round
    pipelined: Callable[[int], int] | None = None  # its blocks, if passes follow without a gap
    converging: bool = False  # two streams meet at a rank all the time, so it goes in short slices


def send(peer: int, blocks: Iterable[int] = (0,)) -> Step:
    return Step(Action.SEND, peer, tuple(blocks))


def receive(peer: int, blocks: Iterable[int] = (0,)) -> Step:
    return Step(Action.RECEIVE, peer, tuple(blocks))


def reduce_from(peer: int, rank: int, blocks: Iterable[int] = (0,)) -> Step:
    """Receives and reduces, with the lower rank's operand on the left."""
    return Step(Action.REDUCE_LEFT if peer < rank else Action.REDUCE_RIGHT, peer, tuple(blocks))


def reverse(rounds: Rounds) -> Rounds:
    """Runs rounds backwards, with every message turned round: a gather becomes a scatter, a reduce
    a broadcast, and a reduce-scatter an allgather."""
    return [
        [
            (receive if step.action == Action.SEND else send)(step.peer, step.blocks)
            for step in steps
        ]
        for steps in reversed(rounds)
    ]


def slice_bytes(blocks: int) -> int:
    """Returns the bytes of each block that one pass of the executor moves."""
    return max(min(SLICE_BYTES, PASS_BYTES // blocks // 64 * 64), 64)


def depth(size: int) -> int:
    """⌈log₂ size⌉"""
    return (size - 1).bit_length()


def others(size: int) -> Fraction:
    """Returns the fraction of a value that belongs to other ranks."""
    return Fraction(size - 1, size)
