"""The rows that a rank works on, which need not be its own, and moving them to faster ranks."""

import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._kmeans.points import Labels, Points

# Speeds are measured for this long before they count: several of a scheduler's time slices.
LEAST_SECONDS = 0.05
LEAST_GAIN = 0.05  # of a step's time, for which rows move
LEAST_SHARE = 0.02  # of an even share, which the slowest rank keeps so that it is still measured


class Block(NamedTuple):
    origin: int  # the rank that the rows belong to
    start: int  # their place among its rows
    points: Points


def shares(speeds: Floats, rows: int) -> NDArray[np.int64]:
    """Whole numbers of rows in proportion to the speeds."""
    through = np.maximum(speeds, LEAST_SHARE * speeds.mean()).cumsum()
    return np.asarray(np.diff(np.rint(through / through[-1] * rows), prepend=0), np.int64)


class Holdings:
    """Its methods are collective. Each rank comes to the same decisions, from the same numbers."""

    def __init__(self, comm: pc.Communicator, own: Points) -> None:
        self._comm, self._own = comm, own
        self.blocks = [Block(comm.rank, 0, own)]
        self.counts = np.array(comm.allgather(len(own)), np.int64)
        self._seconds, self._done = np.zeros((2, comm.size))  # since the last move, fading
        self._patience = LEAST_SECONDS
        self._seconds_per_row = 0.0  # of the last move

    def balance(self, seconds: Floats, steps_left: int) -> None:
        """Takes each rank's time for a step. It makes no call unless rows are to move."""
        self._seconds += seconds
        self._done += self.counts
        if self._seconds.max() < self._patience:
            return
        measured = (self._done > 0) & (self._seconds > 0)
        speeds = self._done / np.where(measured, self._seconds, 1)
        speeds[~measured] = speeds[measured].mean()
        wanted = shares(speeds, self.counts.sum())
        now, then = (self.counts / speeds).max(), (wanted / speeds).max()
        moved = np.maximum(self.counts - wanted, 0).max()
        pays = (now - then) * steps_left > moved * self._seconds_per_row
        if pays and then < (1 - LEAST_GAIN) * now:
            began = time.perf_counter()
            self._move(wanted)
            spent = self._comm.allreduce(time.perf_counter() - began, "max")
            self._seconds_per_row = spent / moved
            self._patience = max(4 * LEAST_SECONDS, spent, 2 * then)  # so that noise moves few rows
            self._seconds[:] = self._done[:] = 0
        elif self._seconds.max() > 2 * self._patience:
            self._seconds /= 2
            self._done /= 2

    def _move(self, wanted: NDArray[np.int64]) -> None:
        """Lays the surpluses end to end, and the shortfalls too: overlaps say who gives to whom."""
        rank, surplus = self._comm.rank, np.maximum(self.counts - wanted, 0)
        shortfall = np.maximum(wanted - self.counts, 0)
        high = surplus.cumsum()[rank]
        bounds = np.clip(np.append(0, shortfall.cumsum()), high - surplus[rank], high)
        gifts = [self._give(dest, count) for dest, count in enumerate(np.diff(bounds).tolist())]
        for turn in range(self._comm.allreduce(max(map(len, gifts)), "max")):
            self._exchange([gift[turn] if turn < len(gift) else None for gift in gifts])
        self.counts = wanted

    def _give(self, dest: int, count: int) -> list[Block]:
        """Takes rows off the blocks: first those of `dest`, which has them still."""
        gift = []
        self.blocks.sort(key=lambda block: block.origin == dest)
        while count:
            origin, start, points = self.blocks.pop()
            if kept := max(len(points) - count, 0):
                self.blocks.append(Block(origin, start, points.part(0, kept)))
                points = points.part(kept, len(points))
            if len(points):
                gift.append(Block(origin, start + kept, points))
            count -= len(points)
        return gift

    def _exchange(self, blocks: list[Block | None]) -> None:
        """The rows travel by themselves, since a bare array is sent with no copy made of it."""
        notes = [b and (b.origin, b.start, b.points.weights, b.points.labels) for b in blocks]
        rows = [b.points.packed() if b and b.origin != i else None for i, b in enumerate(blocks)]
        for note, packed in zip(self._comm.alltoall(notes), self._carry(rows), strict=True):
            if note:
                origin, start, weights, labels = note
                if packed is None:
                    points = self._own.part(start, start + len(weights))
                else:
                    points = self._own.holding(packed, weights)
                points.relabel(labels)
                self.blocks.append(Block(origin, start, points))

    def _carry(self, rows: list[Any]) -> list[Any]:
        """An alltoall. On one host it goes by scatters, in which the receiver does the copying: the
        sender is the slow rank, and with 94 MB through its buffers a move took 0.75 s."""
        comm = self._comm
        if comm.transport != "shm":
            return comm.alltoall(rows)
        senders = comm.allgather(any(packed is not None for packed in rows))
        return [comm.scatter(rows, root=i) if sends else None for i, sends in enumerate(senders)]

    def own_labels(self) -> Labels:
        """The labels of this rank's rows, wherever those are."""
        messages: list[list[Any]] = [[] for _ in range(self._comm.size)]
        for origin, start, points in self.blocks:
            messages[origin].append((start, points.labels))
        labels = np.empty(len(self._own), np.int32)
        for theirs in self._comm.alltoall(messages):
            for start, part in theirs:
                labels[start : start + len(part)] = part
        return labels
