"""Shuffles rows among the ranks if their shards are skewed, as when a file is sorted by label.

Local SGD takes each rank towards the optimum of its own rows. The mean of those optima is near the
optimum of all rows only if every rank holds a representative sample.
"""

from typing import Any

import numpy as np
import scipy.sparse

import pycollective as pc
from pycollective.train._base.estimator import Rows
from pycollective.train._linear.columns import blocks

SKEW = 8  # times the variance between the ranks that a random shuffle would leave


def _are_skewed(comm: pc.Communicator, rows: Rows, classes: int, nonempty: int) -> bool:
    """Whether the ranks differ by more than chance in each class's weight or sum of rows.

    The gradient at zero is made of those two.
    """
    X, y, weights = rows
    totals, sums = (
        np.bincount(y, weights, classes).astype(np.float64),
        np.zeros((classes, X.shape[1])),
    )
    chance = np.array([weights @ weights, 0])
    for which, block in blocks(X):
        own = weights[which]
        if scipy.sparse.issparse(block):
            each = np.diff(block.indptr)
            cells, places = block.data * np.repeat(own, each), np.repeat(y * X.shape[1], each)
            sums += np.bincount(places + block.indices, cells, sums.size).reshape(sums.shape)
            chance[1] += cells @ cells
        else:
            sums += ((y[which] == np.arange(classes)[:, None]) * own) @ block
            chance[1] += own**2 @ np.einsum("ij,ij->i", block, block)
    count, chance, *everyone = comm.allreduce((len(y), chance, totals, sums))
    gaps = [
        ((a - len(y) / count * b) ** 2).sum() for a, b in zip((totals, sums), everyone, strict=True)
    ]
    between = comm.allreduce(np.array(gaps) / max(len(y), 1))
    return bool((between > SKEW * (nonempty - 1) * chance / count).any())


def redistributed(comm: pc.Communicator, rows: Rows, classes: int) -> Rows:
    """Returns `rows`, or if skewed about as many random rows of all ranks. Collective."""
    (X, y, weights), counts = rows, np.array(comm.allgather(len(rows.y)))
    nonempty = int(np.count_nonzero(counts))
    if nonempty == 1 or not _are_skewed(comm, rows, classes, nonempty):
        return rows
    random, sparse = np.random.default_rng(comm.rank), scipy.sparse.issparse(X)
    cuts = (np.cumsum(counts)[:-1] * len(y) + random.integers(counts.sum())) // counts.sum()

    def pack(part: Any) -> Any:
        return (part.data, part.indices, part.indptr) if sparse else part

    def unpack(part: Any, count: int) -> Any:
        if isinstance(part, tuple):
            part = scipy.sparse.csr_array(part, shape=(count, X.shape[1]))
            return part if sparse else part.toarray()
        return scipy.sparse.csr_array(part) if sparse else part

    shares = map(np.sort, np.split(random.permutation(len(y)), cuts))
    arrived = comm.alltoall([(pack(X[which]), y[which], weights[which]) for which in shares])
    parts = [unpack(part, len(labels)) for part, labels, _ in arrived]
    X = scipy.sparse.vstack(parts, "csr") if sparse else np.concatenate(parts)
    y, weights = (np.concatenate([theirs[i] for theirs in arrived]) for i in (1, 2))
    return Rows(X, y, weights)
