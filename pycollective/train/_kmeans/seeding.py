"""The first centres: random rows, or k-means|| (Bahmani, Moseley, Vattani, Kumar, Vassilvitskii).

k-means|| draws about 2k rows in each of 5 rounds, each row with a chance in proportion to its
squared distance from those drawn before. Rank 0 then clusters these, each weighted by the rows that
are nearest to it.
"""

import itertools

import numpy as np

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.row_sampler import RowSampler
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._kmeans.partition import Partition
from pycollective.train._kmeans.points import CANCELLED, Centres, Points
from pycollective.train._kmeans.steps import finite, label_rows, steps

ROUNDS = 5
OVERSAMPLING = 2
LEAST_DRAW = 16  # so that a small k has a choice too
TRIES, STEPS = 5, 20  # at clustering the candidates


def random_rows(comm: pc.Communicator, points: Points, sampler: RowSampler, count: int) -> Floats:
    """Samples up to `count` rows without replacement, with chances in proportion to weight.

    Each row draws an exponential variate at the rate of its weight, and the least are taken.
    """
    live = np.flatnonzero(points.weights)
    times = -np.log(sampler.uniform()[live]) / points.weights[live]
    first = np.argpartition(times, count)[:count] if len(live) > count else np.arange(len(live))
    everyone = comm.allgather((times[first], points.rows(live[first])))
    all_times, rows = map(np.concatenate, zip(*everyone, strict=True))
    selected: Floats = rows[np.argsort(all_times, kind="stable")[:count]]
    return selected


def _candidates(
    comm: pc.Communicator, points: Points, sampler: RowSampler, count: int
) -> tuple[Floats, Floats]:
    """Runs the rounds of k-means||. Returns the rows drawn, and the weight nearest to each."""
    distances, nearest = np.full(len(points), np.inf), np.zeros(len(points), np.int64)
    new = random_rows(comm, points, sampler, 1)
    found = new[:0]
    for done in itertools.count():
        if len(new):
            points.assign(Centres.at(new))
            latest = points.distances(new)
            closer = latest < distances
            distances[closer], nearest[closer] = latest[closer], points.labels[closer] + len(found)
            found = np.concatenate([found, new])
        costs = points.weights * distances
        total = finite(comm.allreduce(float(costs.sum())))
        if not total or (done >= ROUNDS and len(found) >= count):
            break
        drawn = sampler.uniform() < costs / total * max(OVERSAMPLING * count, LEAST_DRAW)
        new = np.concatenate(comm.allgather(points.rows(np.flatnonzero(drawn))))
    weights = np.bincount(nearest, points.weights, len(found)).astype(np.float64)
    return found, comm.allreduce(weights)


def _kmeans_plusplus(
    rows: Floats, weights: Floats, count: int, random: np.random.RandomState
) -> Floats:
    """Greedy k-means++: each centre is the best of a few rows, drawn by squared distance."""
    moved, nearest = rows - rows.mean(axis=0), np.full(len(rows), np.inf)
    norms, chosen = (moved * moved).sum(axis=1), np.empty(count, np.intp)
    drawn = np.array([random.choice(len(rows), p=weights / weights.sum())])
    for done in range(count):
        if done:
            costs = np.cumsum(weights * nearest)
            drawn = np.searchsorted(costs, random.uniform(size=2 + int(np.log(count))) * costs[-1])
        squares = norms[drawn, None] + norms - 2 * moved[drawn] @ moved.T
        i, j = np.nonzero(squares < CANCELLED * norms)
        squares[i, j] = ((rows[drawn[i]] - rows[j]) ** 2).sum(axis=1)
        best = np.argmin(np.minimum(squares, nearest, out=squares) @ weights)
        nearest, chosen[done] = squares[best], drawn[best]
    return rows[chosen]


def _cluster(rows: Floats, weights: Floats, count: int, seed: int) -> Floats:
    """Clusters the candidates in this process, and returns the best of several tries."""
    rows, weights = rows[weights > 0], weights[weights > 0]
    if len(rows) <= count:
        return rows
    serial, random = comm_or_serial(None), np.random.RandomState(seed)
    partition, results = Partition(serial, Points(rows, weights)), []
    for _ in range(TRIES):
        start = _kmeans_plusplus(rows, weights, count, random)
        for step in itertools.islice(steps(serial, partition, start), STEPS):
            if not step.changed:
                break
        results.append((label_rows(serial, partition, step.centres), step.centres))
    return min(results, key=lambda result: result[0])[1]


def kmeans_parallel(
    comm: pc.Communicator, points: Points, sampler: RowSampler, count: int, seed: int
) -> Floats:
    """Returns `count` centres by k-means||, or fewer if there are fewer distinct rows."""
    rows, weights = _candidates(comm, points, sampler, count)
    own = all_or_raise(comm, lambda: None if comm.rank else _cluster(rows, weights, count, seed))
    centres: Floats = comm.broadcast(own)
    return centres
