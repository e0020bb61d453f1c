"""Finds bin edges from a sample of all ranks' rows. Each rank does a share of the columns."""

from collections.abc import Iterator, Mapping, Sized
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Matrix
from pycollective.train._boosting import _trees
from pycollective.train._boosting.fixed_point import Longs, integer_weights

SAMPLE_ROWS = 200_000
DENSE_BYTES = 12  # for each entry of a sparse X, at most, go to dense columns of its bins


class Bins(NamedTuple):
    """The bins of each feature, which is a column that can be split.

    A histogram has a slot for each bin of a feature, and then one for its missing values.
    """

    columns: Longs  # of each feature
    offsets: NDArray[np.int32]  # each feature's first slot, and the number of all
    uppers: Floats  # the greatest value of each slot

    @property
    def is_wide(self) -> bool:
        """Whether a feature has so many categories that a bin needs two bytes."""
        return bool(np.diff(self.offsets).max(initial=0) > 256)


def _edges(values: Floats, weights: Floats, most: int) -> Floats:
    """Returns the edges of up to `most` bins of about equal weight, for sorted, distinct values."""
    with np.errstate(invalid="ignore"):
        middles = values[:-1] / 2 + values[1:] / 2
    middles = np.where((values[:-1] <= middles) & (middles < values[1:]), middles, values[:-1])
    if len(values) <= most:
        return middles
    # A common value, such as a sparse column's zero, counts for one bin and leaves the rest theirs.
    heavy, share = 0, weights.sum() / most
    while heavy < (found := int((weights > share).sum())) < most:
        heavy, share = found, weights[weights <= share].sum() / (most - found)
    through = np.minimum(weights, np.ceil(share)).cumsum()
    targets = np.arange(1, most) * through[-1] / most
    last = np.minimum(np.searchsorted(through, targets), len(middles) - 1)
    return np.unique(np.where(through[last] == targets, middles[last], values[last]))


def _uppers(column: Floats, weights: Floats, zeros: float, most: int) -> Floats | None:
    """Returns the upper bounds of a column's bins, or None if it is constant.

    `zeros` is the weight of the rows that a sparse column leaves out.
    """
    if zeros:
        if column.min() == column.max():  # as in a one-hot code
            column, weights = column[:1], weights.sum(keepdims=True)
        column, weights = np.append(column, 0), np.append(weights, zeros)
    alike = weights.min() == weights.max()
    order = None if alike else np.argsort(column)
    column, weights = (np.sort(column), weights) if alike else (column[order], weights[order])
    present = column[: np.searchsorted(column, np.nan)]
    if not len(present) or column[0] == column[-1]:
        return None
    starts = np.flatnonzero(np.append(True, present[1:] != present[:-1]))
    totals = np.add.reduceat(weights[: len(present)], starts)
    edges = _edges(present[starts].astype(np.float64), totals, most)
    return np.append(edges + 0.0, [np.inf, np.nan])  # the sum turns -0.0 to 0.0


def _columns(
    comm: pc.Communicator, sample: Matrix, weights: Floats, least: int
) -> Iterator[tuple[int, Floats, Floats, float]]:
    """Transposes the sample, and yields this rank's columns that have `least` nonzero values.

    Each comes as its index, its values, their weights, and the weight of the zeros that it omits.
    """
    cuts = [sample.shape[1] * rank // comm.size for rank in range(comm.size + 1)]
    first, width = cuts[comm.rank], cuts[comm.rank + 1] - cuts[comm.rank]
    weights = np.concatenate(comm.allgather(weights))
    if not comm.allreduce(int(scipy.sparse.issparse(sample))):
        pieces = comm.alltoall([sample[:, a:b].T.copy() for a, b in pairwise(cuts)])
        for j in range(width):
            column = np.concatenate([piece[j] for piece in pieces])
            if np.count_nonzero(column) >= least:
                yield first + j, column, weights, 0
        return
    own = scipy.sparse.csr_array(sample)
    blocks = (own[:, a:b] for a, b in pairwise(cuts))
    pieces = comm.alltoall([(x.data, x.indices, np.diff(x.indptr)) for x in blocks])
    values, columns, lengths = map(np.concatenate, zip(*pieces, strict=True))
    used = np.arange(min(width, len(columns)))
    if width > len(columns):  # so that the cost does not grow with the empty columns
        used, columns = np.unique(columns, return_inverse=True)
    parts = values, columns, np.append(0, lengths.cumsum())
    share, total = scipy.sparse.csr_array(parts, (len(lengths), len(used))).tocsc(), weights.sum()
    share.eliminate_zeros()
    for j in np.flatnonzero(np.diff(share.indptr) >= least).tolist():
        entries = slice(share.indptr[j], share.indptr[j + 1])
        theirs = weights[share.indices[entries]]
        yield first + int(used[j]), share.data[entries], theirs, total - theirs.sum()


def find_bins(
    comm: pc.Communicator,
    sample: Matrix,
    weights: Floats,
    most: int,
    least: int,
    categories: Mapping[int, Sized],
) -> Bins:
    """Bins every column that has at least `least` nonzero values. Collective.

    A column of numbers gets at most `most` bins, and one of `categories` gets a bin for each.
    """
    columns, uppers = [], []
    whole = integer_weights(comm, weights)[0]
    for number, column, theirs, zeros in _columns(comm, sample, whole, least):
        if (found := _uppers(column, theirs, zeros, most)) is not None:
            if number in categories:
                found = np.append(np.arange(len(categories[number])), np.nan)
            columns.append(number)
            uppers.append(found)
    own = np.array([columns, [*map(len, uppers)]], np.int64), np.concatenate([[], *uppers])
    tables, values = zip(*comm.allgather(own), strict=True)
    numbers, slots = np.concatenate(tables, axis=1)
    if slots.sum() >= 2**31:
        raise MemoryError(f"A histogram of {slots.sum():,} bins is too large. Lower max_bins.")
    return Bins(numbers, np.append(0, slots.cumsum()).astype(np.int32), np.concatenate(values))


def bin_rows(bins: Bins, X: Matrix, rows: Longs) -> _trees.BinnedRows:
    """Replaces the values of X[rows] by their bins. A sparse X must be in canonical form."""
    columns, offsets, uppers = bins
    if len(rows) >= 2**31:
        raise ValueError(f"A rank can take 2³¹ rows, but has {len(rows):,}. Use more ranks.")
    if not scipy.sparse.issparse(X):
        dense = np.empty((len(rows), len(columns)), np.uint16 if bins.is_wide else np.uint8)
        _trees.bin_dense(X, rows, columns, offsets, uppers, dense)
        return _trees.DenseRows(dense, offsets)

    def slots(values: NDArray[Any], features: NDArray[Any]) -> NDArray[np.int32]:
        values, features = values.astype(np.float64, copy=False), features.astype(np.int32)
        return _trees.bin_entries(values, features, offsets, uppers)

    X = X[rows][:, columns]
    X.sort_indices()
    zeros = slots(np.zeros(len(columns)), np.arange(len(columns)))
    features, starts = X.indices.astype(np.int32, copy=False), X.indptr.astype(np.int64)
    common = np.argsort(-np.bincount(features, minlength=len(columns)))
    common = common[np.diff(offsets)[common] <= 256][: DENSE_BYTES * X.nnz // max(len(rows), 1)]
    return _trees.SparseRows(slots(X.data, features), features, starts, zeros, offsets, common)
