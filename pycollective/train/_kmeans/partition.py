"""Load balancing for k-means: which rows each rank works on, and moving them to faster ranks."""

import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._kmeans.points import Labels, Points

# Speeds are measured for this long before they count: several of a scheduler's time slices.
LEAST_SECONDS = 0.05
LEAST_GAIN = 0.05  # rows move only to save this share of an iteration's time
LEAST_SHARE = 0.02  # of an even share, which the slowest rank keeps so that it is still measured


class Block(NamedTuple):
    """Consecutive rows of one rank's input."""

    origin: int  # the rank that the rows belong to
    start: int  # their place among its rows
    points: Points


def shares(speeds: Floats, rows: int) -> NDArray[np.int64]:
    """Divides a number of rows in proportion to the speeds."""
    through = np.maximum(speeds, LEAST_SHARE * speeds.mean()).cumsum()
    return np.asarray(np.diff(np.rint(through / through[-1] * rows), prepend=0), np.int64)


class Partition:
    """The blocks of rows that this rank works on, which may come from other ranks.

    The methods are collective. Every rank makes the same decisions, from the same numbers.
    """

    def __init__(self, comm: pc.Communicator, own: Points) -> None:
        self._comm, self._own = comm, own
        self.blocks = [Block(comm.rank, 0, own)]
        self.counts = np.array(comm.allgather(len(own)), np.int64)
        self._seconds, self._done = np.zeros((2, comm.size))  # decaying sums since the last move
        self._interval = LEAST_SECONDS
        self._seconds_per_row = 0.0  # of the last move

    def balance(self, seconds: Floats, steps_left: int) -> None:
        """Records each rank's time for an iteration, and moves rows if that will pay.

        It communicates only if rows move.
        """
        self._seconds += seconds
        self._done += self.counts
        if self._seconds.max() < self._interval:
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
            self._interval = max(4 * LEAST_SECONDS, spent, 2 * then)  # so that noise moves few rows
            self._seconds[:] = self._done[:] = 0
        elif self._seconds.max() > 2 * self._interval:
            self._seconds /= 2
            self._done /= 2

    def _move(self, wanted: NDArray[np.int64]) -> None:
        """Moves rows until the ranks have the `wanted` counts.

        Surpluses are laid end to end, and so are shortfalls. Their overlaps say who sends to whom.
        """
        rank, surplus = self._comm.rank, np.maximum(self.counts - wanted, 0)
        shortfall = np.maximum(wanted - self.counts, 0)
        high = surplus.cumsum()[rank]
        bounds = np.clip(np.append(0, shortfall.cumsum()), high - surplus[rank], high)
        outgoing = [
            self._take_blocks(dest, count) for dest, count in enumerate(np.diff(bounds).tolist())
        ]
        for turn in range(self._comm.allreduce(max(map(len, outgoing)), "max")):
            self._exchange([blocks[turn] if turn < len(blocks) else None for blocks in outgoing])
        self.counts = wanted

    def _take_blocks(self, dest: int, count: int) -> list[Block]:
        """Removes `count` rows to send. Those from `dest` go first: it still has their data."""
        blocks = []
        self.blocks.sort(key=lambda block: block.origin == dest)
        while count:
            origin, start, points = self.blocks.pop()
            if kept := max(len(points) - count, 0):
                self.blocks.append(Block(origin, start, points.part(0, kept)))
                points = points.part(kept, len(points))
            if len(points):
                blocks.append(Block(origin, start + kept, points))
            count -= len(points)
        return blocks

    def _exchange(self, blocks: list[Block | None]) -> None:
        """Sends a block to each rank. Rows go apart from headers, as a bare array is not copied."""
        headers = [b and (b.origin, b.start, b.points.weights, b.points.labels) for b in blocks]
        rows = [b.points.packed() if b and b.origin != i else None for i, b in enumerate(blocks)]
        for header, packed in zip(self._comm.alltoall(headers), self._send_rows(rows), strict=True):
            if header:
                origin, start, weights, labels = header
                if packed is None:
                    points = self._own.part(start, start + len(weights))
                else:
                    points = self._own.unpacked(packed, weights)
                points.relabel(labels)
                self.blocks.append(Block(origin, start, points))

    def _send_rows(self, rows: list[Any]) -> list[Any]:
        """Does an alltoall. On one host it uses scatters, in which the receiver does the copying.

        The sender is the slow rank, and with 94 MB through its buffers a move took 0.75 s.
        """
        comm = self._comm
        if comm.transport != "shm":
            return comm.alltoall(rows)
        senders = comm.allgather(any(packed is not None for packed in rows))
        return [comm.scatter(rows, root=i) if sends else None for i, sends in enumerate(senders)]

    def own_labels(self) -> Labels:
        """Collects the labels of this rank's input rows from the ranks that work on them."""
        messages: list[list[Any]] = [[] for _ in range(self._comm.size)]
        for origin, start, points in self.blocks:
            messages[origin].append((start, points.labels))
        labels = np.empty(len(self._own), np.int32)
        for theirs in self._comm.alltoall(messages):
            for start, part in theirs:
                labels[start : start + len(part)] = part
        return labels
