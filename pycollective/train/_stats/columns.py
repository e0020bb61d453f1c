"""Statistics of each column over all ranks' rows, where NaN is a missing value."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats

BLOCK_CELLS = 1 << 16  # of a dense array, so that temporaries stay in the cache
Counts = NDArray[np.int64]


class Moments(NamedTuple):
    """Each column's weight, mean and variance. A column without values has 0 for all three."""

    weight: Floats
    mean: Floats
    variance: Floats

    def joined(self, other: "Moments") -> "Moments":
        """Returns the moments of both sets of rows together, by Chan's formula."""
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / np.where(weight > 0, weight, 1)
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        return Moments(weight, self.mean + share * gap, variance)

    def scale(self) -> Floats:
        """Returns the standard deviations, or 1 where they are no more than rounding."""
        rounding = self.weight * np.finfo(np.float64).eps
        constant = self.variance <= rounding * self.variance + (rounding * self.mean) ** 2
        return np.where(constant, 1.0, np.sqrt(self.variance))


def canonical(X: Any) -> Any:
    """Returns a sparse matrix as CSR with one entry for a cell, and leaves `X` as it is."""
    X = X.tocsr()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _power_sums(X: Any, weights: Floats, centres: Floats) -> Floats:
    """Returns the weighted sums of each column's distances from its centre, to the 0, 1 and 2."""
    width = X.shape[1]
    if scipy.sparse.issparse(X):
        each, gaps = np.repeat(weights, np.diff(X.indptr)), X.data - centres[X.indices]
        zeros = weights.sum() - np.bincount(X.indices, each, width)
        zeros[np.bincount(X.indices, minlength=width) == X.shape[0]] = 0  # and not rounding
        each[np.isnan(gaps)], gaps = 0, np.nan_to_num(gaps)
        return np.array(
            [
                np.bincount(X.indices, each * gaps**k, width) + zeros * (-centres) ** k
                for k in (0, 1, 2)
            ]
        )
    sums, step = np.zeros((3, width)), BLOCK_CELLS // max(width, 1) + 1
    for start in range(0, len(X), step):
        gaps, each = X[start : start + step] - centres, weights[start : start + step]
        gaps[missing := np.isnan(gaps)] = 0
        sums += each @ ~missing, each @ gaps, each @ gaps**2
    return sums


def moments(comm: pc.Communicator, X: Any, weights: Floats) -> Moments:
    """Returns the moments of an array or a sparse matrix. Collective.

    A second pass sums distances from the first one's mean, so columns far from 0 lose no digits.
    """
    X, mean = canonical(X) if scipy.sparse.issparse(X) else X, np.zeros(X.shape[1])
    for _ in range(2):
        weight, *sums = comm.allreduce(_power_sums(X, weights, mean))
        shift, squares = sums / np.where(weight > 0, weight, 1)
        mean = mean + shift
    return Moments(weight, mean, np.maximum(squares - shift**2, 0))


def tally(column: NDArray[Any]) -> tuple[NDArray[Any], Counts]:
    """Returns one rank's distinct values of a column, and the number of rows with each."""
    if not column.dtype.hasobject:
        return np.unique(column, return_counts=True)
    return _objects(Counter(column.tolist()))


def _objects(counts: dict[Any, int]) -> tuple[NDArray[Any], Counts]:
    """Converts to arrays. Each NaN object is a key of its own, so they are joined first."""
    nans = [key for key in counts if isinstance(key, float | np.floating) and key != key]
    if nans:
        counts[np.nan] = sum([counts.pop(key) for key in nans])
    return np.fromiter(counts, object, len(counts)), np.array([*counts.values()], np.int64)


def _joined(parts: Sequence[tuple[Any, Counts]]) -> tuple[NDArray[Any], Counts]:
    kinds = {"O" if isinstance(values, list) else values.dtype.kind for values, _ in parts}
    if "O" in kinds or (len(kinds) > 1 and not kinds <= set("biuf")) or not parts:
        totals: Counter[Any] = Counter()
        for values, counts in parts:
            keys = values if isinstance(values, list) else values.tolist()
            totals.update(dict(zip(keys, counts.tolist(), strict=True)))
        return _objects(totals)
    values, counts = map(np.concatenate, zip(*parts, strict=True))
    distinct, places = np.unique(values, return_inverse=True)
    return distinct, np.bincount(places, counts).astype(np.int64)


def value_counts(
    comm: pc.Communicator, tallies: Sequence[tuple[NDArray[Any], Counts]]
) -> list[tuple[NDArray[Any], Counts]]:
    """Joins each column's `tally` over the ranks. Collective.

    Objects are in no order. A rank without values does not affect a column's dtype.
    """
    own = [(v.tolist() if v.dtype.hasobject else v, counts) for v, counts in tallies]
    columns = zip(*comm.allgather(own), strict=True)
    return [_joined([part for part in parts if len(part[1])]) for parts in columns]


def _numeric_tallies(X: Any, columns: range) -> Iterator[Floats]:
    """Yields arrays with three rows: column, value and count."""
    yield np.empty((3, 0))
    if scipy.sparse.issparse(X):
        part, places = X[:, columns.start : columns.stop], np.array(columns)
        zeros = X.shape[0] - np.bincount(part.indices, minlength=len(columns))
        yield np.array([places, np.zeros(len(columns)), zeros])
        yield _sorted(np.array([places[part.indices], part.data, np.ones(len(part.data))]))
    else:
        for column in columns:
            values, counts = np.unique(X[:, column], return_counts=True)
            yield np.array([np.full(len(values), column), values, counts])


def _sorted(table: Floats) -> Floats:
    """Sorts by column and value, adds up the counts of equal pairs, and leaves out NaN."""
    table = table[:, ~np.isnan(table[1]) & (table[2] > 0)]
    table = table[:, np.lexsort(table[1::-1])]
    starts = np.flatnonzero(np.diff(table[:2], prepend=np.nan).any(axis=0))
    return np.vstack([table[:2, starts], np.add.reduceat(table[2], starts)])


def histograms(comm: pc.Communicator, X: Any) -> Iterator[tuple[int, Floats, Floats]]:
    """Deals the columns of a matrix of floats among the ranks. Collective.

    Returns, for each of this rank's columns that has values: its index, its sorted distinct values
    on all ranks, and their counts.
    """
    X, width = canonical(X) if scipy.sparse.issparse(X) else X, X.shape[1]
    shares = (range(width * r // comm.size, width * (r + 1) // comm.size) for r in range(comm.size))
    parts = comm.alltoall([np.hstack([*_numeric_tallies(X, share)]) for share in shares])
    table = _sorted(np.hstack(parts))
    columns = np.split(table, np.flatnonzero(np.diff(table[0], prepend=-1)), axis=1)[1:]
    return ((int(column[0, 0]), column[1], column[2]) for column in columns)
