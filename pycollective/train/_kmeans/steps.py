"""Lloyd's steps. Each is one allreduce: of every cluster's sum, weight and size, of the number of
changed labels, and of the ranks' times. All ranks get the same bits, and so the same centres."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._kmeans.holdings import Holdings
from pycollective.train._kmeans.points import Centres, Points


class Step(NamedTuple):
    centres: Floats
    weights: Floats  # of each cluster
    shift: float  # the sum of the squares of the centres' moves
    changed: int  # labels
    seconds: Floats  # of each rank


class Spread(NamedTuple):
    """Of all rows around their mean."""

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
        """Of the step's clusters around their means. The difference loses some digits."""
        between = step.weights @ ((step.centres - self.mean) ** 2).sum(axis=1)
        return max(self.squares - float(between), 0.0)


def finite(squares: float) -> float:
    if not np.isfinite(squares):
        raise ValueError("X holds values whose squares overflow. Rescale them.")
    return squares


def _refill(comm: pc.Communicator, held: Holdings, centres: Floats, sums: Floats) -> None:
    """Gives each empty cluster one of the rows that are farthest from their centres. Of equally
    far rows it takes the first of all ranks', so the choice does not depend on who holds them."""
    empty, offers = np.flatnonzero(sums[:, -1] == 0), []
    for origin, start, points in held.blocks:
        distances = np.where(points.weights > 0, points.distances(centres), 0)
        far = np.argsort(-distances, kind="stable")[: len(empty)]
        far = far[distances[far] > 0]
        for i, label, row in zip(far.tolist(), points.labels[far], points.rows(far), strict=True):
            term = np.append(row * points.weights[i], [points.weights[i], 1])
            offers.append((-float(distances[i]), origin, start + i, int(label), term))
    offers = sorted(offers)[: len(empty)]
    best = sorted(offer for theirs in comm.allgather(offers) for offer in theirs)
    for cluster, (*_, label, term) in zip(empty, best, strict=False):
        sums[label] -= term
        sums[cluster] = term


def steps(comm: pc.Communicator, held: Holdings, centres: Floats) -> Iterator[Step]:
    count, width = centres.shape
    for block in held.blocks:
        block.points.relabel(np.full(len(block.points), -1, np.int32))
    while True:
        began, aims = time.perf_counter(), Centres.at(centres)
        sums, seconds = np.zeros((count, width + 2)), np.zeros(comm.size)
        changed = sum(block.points.assign(aims, sums) for block in held.blocks)
        seconds[comm.rank] = time.perf_counter() - began
        sums, changed, seconds = comm.allreduce((sums, changed, seconds))
        if not sums[:, -1].all():
            _refill(comm, held, centres, sums)
        filled = (sums[:, -1] > 0) & (sums[:, -2] > 0)  # one that is still empty stays where it is
        before, centres = centres, centres.copy()
        centres[filled] = sums[filled, :-2] / sums[filled, -2:-1]
        shift = finite(float(((centres - before) ** 2).sum()))
        yield Step(centres, sums[:, -2] * filled, shift, changed, seconds)


def settle(comm: pc.Communicator, held: Holdings, centres: Floats) -> float:
    """Labels the rows by the centres, and returns the inertia."""
    aims, inertia = Centres.at(centres), 0.0
    for _, _, points in held.blocks:
        points.assign(aims)
        inertia += float(points.weights @ points.distances(centres))
    return finite(comm.allreduce(inertia))
