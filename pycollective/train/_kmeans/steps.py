"""Lloyd's iterations, at one allreduce each.

It sums every cluster's rows, weight and size, the number of changed labels, and the ranks' times.
All ranks get the same bits, and so the same centres.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._kmeans.partition import Partition
from pycollective.train._kmeans.points import Centres, Points


class Step(NamedTuple):
    """The result of one iteration."""

    centres: Floats
    weights: Floats  # of each cluster
    shift: float  # the sum of the squares of the centres' moves
    changed: int  # how many labels
    seconds: Floats  # of each rank


class Spread(NamedTuple):
    """The mean, total weight and total sum of squares of all ranks' rows."""

    mean: Floats
    weight: float
    squares: float

    @classmethod
    def of(cls, comm: pc.Communicator, points: Points) -> "Spread":
        sums = np.zeros((1, points.X.shape[1] + 2))
        points.assign(Centres.at(sums[:, :-2].copy()), sums)
        sums = comm.allreduce(sums)
        mean = sums[:, :-2] / sums[0, -2]
        squares = comm.allreduce(float(points.weights @ points.distances(mean)))
        return cls(mean[0], float(sums[0, -2]), finite(squares))

    def inertia(self, step: Step) -> float:
        """Returns the within-cluster sum of squares, by a subtraction that loses some digits."""
        between = step.weights @ ((step.centres - self.mean) ** 2).sum(axis=1)
        return max(self.squares - float(between), 0.0)


def finite(squares: float) -> float:
    if not np.isfinite(squares):
        raise ValueError("X holds values whose squares overflow. Rescale them.")
    return squares


def _relocate_empty_clusters(
    comm: pc.Communicator, partition: Partition, centres: Floats, sums: Floats
) -> None:
    """Gives each empty cluster one of the rows that are farthest from their centres.

    Ties go to the first of all ranks' rows, so the choice does not depend on who holds them.
    """
    empty, candidates = np.flatnonzero(sums[:, -1] == 0), []
    for origin, start, points in partition.blocks:
        distances = np.where(points.weights > 0, points.distances(centres), 0)
        far = np.argsort(-distances, kind="stable")[: len(empty)]
        far = far[distances[far] > 0]
        for i, label, row in zip(far.tolist(), points.labels[far], points.rows(far), strict=True):
            term = np.append(row * points.weights[i], [points.weights[i], 1])
            candidates.append((-float(distances[i]), origin, start + i, int(label), term))
    candidates = sorted(candidates)[: len(empty)]
    best = sorted(candidate for theirs in comm.allgather(candidates) for candidate in theirs)
    for cluster, (*_, label, term) in zip(empty, best, strict=False):
        sums[label] -= term
        sums[cluster] = term


def steps(comm: pc.Communicator, partition: Partition, centres: Floats) -> Iterator[Step]:
    """Yields Lloyd's iterations from `centres`, without end. Collective."""
    count, width = centres.shape
    for block in partition.blocks:
        block.points.relabel(np.full(len(block.points), -1, np.int32))
    while True:
        began, prepared = time.perf_counter(), Centres.at(centres)
        sums, seconds = np.zeros((count, width + 2)), np.zeros(comm.size)
        changed = sum(block.points.assign(prepared, sums) for block in partition.blocks)
        seconds[comm.rank] = time.perf_counter() - began
        sums, changed, seconds = comm.allreduce((sums, changed, seconds))
        if not sums[:, -1].all():
            _relocate_empty_clusters(comm, partition, centres, sums)
        filled = (sums[:, -1] > 0) & (sums[:, -2] > 0)  # one that is still empty stays where it is
        before, centres = centres, centres.copy()
        centres[filled] = sums[filled, :-2] / sums[filled, -2:-1]
        shift = finite(float(((centres - before) ** 2).sum()))
        yield Step(centres, sums[:, -2] * filled, shift, changed, seconds)


def label_rows(comm: pc.Communicator, partition: Partition, centres: Floats) -> float:
    """Labels the rows by the centres, and returns the inertia."""
    prepared, inertia = Centres.at(centres), 0.0
    for _, _, points in partition.blocks:
        points.assign(prepared)
        inertia += float(points.weights @ points.distances(centres))
    return finite(comm.allreduce(inertia))
