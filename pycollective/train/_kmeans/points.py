"""Distances and cluster sums for the rows in this process's memory, dense or CSR."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Matrix
from pycollective.train._kmeans import _lloyd

Labels = NDArray[np.int32]
CHUNK_BYTES = 1 << 18  # of rows and their products, which are read twice and should stay in cache
# The compiled product takes half of BLAS's time with 10 centres and 784 columns. It gains little
# with more centres than this, or with shorter rows.
FEW_CENTRES, LONG_ROW_BYTES = 16, 512
CANCELLED = 1e-6  # a sum this far below its terms keeps 10 of its 16 digits


class Centres(NamedTuple):
    """Centres, prepared so that the nearest to x has the least x·direction + offset.

    Both terms are relative to the centres' mean, to avoid cancellation far from the origin.
    """

    values: Floats
    directions: Floats  # a column for each centre
    offsets: Floats

    @classmethod
    def at(cls, values: Floats) -> "Centres":
        mean = values.mean(axis=0)
        moved = values - mean
        return cls(values, -2 * moved.T, (moved * (moved + 2 * mean)).sum(axis=1))

    def terms(self, dtype: Any) -> tuple[NDArray[Any], Floats]:
        return np.ascontiguousarray(self.directions, dtype), self.offsets

    def error_bound(self, dtype: Any) -> float:
        """Bounds the rounding error of x·direction + offset, for an x among the centres.

        Returns 0 if that is negligible beside the distances between them.
        """
        eps, moved = float(np.finfo(dtype).eps), self.directions.T / 2
        error = eps * float((np.abs(self.values).max(axis=0) @ np.abs(self.directions)).max())
        some = moved[:, :: moved.shape[1] // 256 + 1]  # a few columns usually settle it
        return 8 * error * all(error > eps**0.5 * _least_square(part) for part in (some, moved))


def _least_square(rows: Floats) -> float:
    """Returns the least squared distance between two rows."""
    norms, step, least = (rows * rows).sum(axis=1), CHUNK_BYTES // len(rows) + 1, np.inf
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        squares = norms[part, None] + norms - 2 * rows[part] @ rows.T
        np.fill_diagonal(squares[:, start:], np.inf)
        least = min(least, squares.min())
    return float(least)


class Points:
    """Dense weighted rows, each with a cluster label. Arguments and results are NumPy arrays."""

    def __init__(self, X: Matrix, weights: Floats) -> None:
        self.X, self.weights = np.ascontiguousarray(X), weights
        self._labels = np.full(len(weights), -1, np.int32)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def labels(self) -> Labels:
        return self._labels

    def relabel(self, labels: Labels) -> None:
        self._labels[:] = labels

    def part(self, start: int, stop: int) -> "Points":
        part = type(self)(self.X[start:stop], self.weights[start:stop])
        part.relabel(self._labels[start:stop])
        return part

    def rows(self, which: NDArray[np.int64]) -> Floats:
        return np.asarray(self.X[which], np.float64)

    def packed(self) -> Any:
        """Returns the rows in a form that is sent without pickle."""
        return self.X

    def unpacked(self, packed: Any, weights: Floats) -> "Points":
        """Makes Points of another rank's `packed` rows, on the same device as these."""
        if isinstance(packed, tuple):
            packed = scipy.sparse.csr_array(packed, shape=(len(weights), self.X.shape[1]))
        return host_points(packed, weights)

    def assign(self, centres: Centres, sums: Floats | None = None) -> int:
        """Labels each row with its nearest centre, and returns how many labels changed.

        To each centre's row of `sums` it adds its weighted rows, then their weight, then their
        number.
        """
        count, (directions, offsets) = len(centres.values), centres.terms(self.X.dtype)
        own, changed = np.zeros(centres.values.shape if sums is not None else (0, 0)), 0
        error_bound = centres.error_bound(self.X.dtype)
        multiply = self._multiplier(directions)
        for which in self._chunks(count):
            labels = self._labels[which]
            products = multiply(self.X[which]) if count > 1 else np.zeros((len(labels), 1))
            if error_bound:
                scores = products + offsets
                rows, tied = self._near_ties(scores, error_bound)
                scores[rows] = np.inf
                scores[rows, tied] = self._exact_squares(which.start + rows, tied, centres.values)
                changed += _lloyd.choose(scores, np.zeros(count), labels)
            else:
                changed += _lloyd.choose(np.ascontiguousarray(products), offsets, labels)
            if sums is not None:
                self._add(which, own)
        if sums is not None:
            sums[:, :-2] += own
            sums[:, -2] += np.bincount(self._labels, self.weights, count)
            sums[:, -1] += np.bincount(self._labels, self.weights > 0, count)
        return changed

    def distances(self, centres: Floats) -> Floats:
        """Returns the squared distance from each row to its label's centre."""
        out = np.empty(len(self))
        _lloyd.measure_dense(self.X, centres, self._labels, out)
        return out

    def all_distances(self, centres: Floats) -> NDArray[Any]:
        """Returns the distance from each row to each centre, in the rows' dtype.

        A square in which too many digits cancel is summed again from the differences.
        """
        directions, offsets = Centres.at(centres).terms(np.float64)
        least = CANCELLED * (np.abs(centres).max(axis=0) @ np.abs(directions))
        out, greatest = np.empty((len(self), len(centres)), self.X.dtype), least.max()
        self._labels[:] = 0
        for which, squares, norms in self._expansions(centres.mean(axis=0), directions, least):
            _lloyd.add_terms(squares, offsets, norms)
            if squares.min() < greatest:
                rows, labels = np.nonzero(squares < least)
                squares[rows, labels] = self._exact_squares(which.start + rows, labels, centres)
            np.sqrt(squares, out=out[which])
        return out

    def _expansions(
        self, mean: Floats, directions: Floats, least: Floats
    ) -> Iterator[tuple[slice, Floats, Floats]]:
        """Yields chunks of rows, with each row's x·directions and squared distance from `mean`.
        The distances' rounding errors are negligible beside `least`. All labels must be 0."""
        for which in self._chunks(directions.shape[1]):
            rows = self.X[which]
            norms = np.empty(len(rows))
            _lloyd.measure_dense(rows, mean[None], self._labels[which], norms)
            yield which, rows @ directions, norms

    def _multiplier(self, directions: NDArray[Any]) -> Callable[[Matrix], NDArray[Any]]:
        """Returns the quickest function that gives rows @ directions."""
        suits = directions.shape[1] <= FEW_CENTRES and directions[:, 0].nbytes >= LONG_ROW_BYTES
        if suits and _lloyd.CAN_MULTIPLY and not scipy.sparse.issparse(self.X):
            transposed = np.ascontiguousarray(directions.T)
            return lambda rows: _lloyd.multiply(rows, transposed)
        return lambda rows: rows @ directions

    @staticmethod
    def _near_ties(scores: Floats, error_bound: float) -> tuple[NDArray[np.intp], ...]:
        close = scores <= scores.min(axis=1, keepdims=True) + error_bound
        return np.nonzero(close & (close.sum(axis=1, keepdims=True) > 1))

    def _exact_squares(
        self, rows: NDArray[np.intp], labels: NDArray[np.intp], centres: Floats
    ) -> Floats:
        """Returns the squared distances of pairs of a row and a centre, summed from differences."""
        out, step = np.empty(len(rows)), max(len(self) // 4, 1024)  # to bound the rows' copies
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            pairs = type(self)(self.X[some], self.weights[some])
            pairs.relabel(labels[start : start + step].astype(np.int32))
            out[start : start + step] = pairs.distances(centres)
        return out

    def _chunks(self, count: int) -> list[slice]:
        step = max(CHUNK_BYTES // (self.X.itemsize * (self.X.shape[1] + count)), 64)
        return [slice(start, start + step) for start in range(0, len(self), step)]

    def _add(self, which: slice, sums: Floats) -> None:
        _lloyd.add_dense(self.X[which], self.weights[which], self._labels[which], sums)


class SparsePoints(Points):
    """Points whose rows are a CSR matrix."""

    def __init__(self, X: Matrix, weights: Floats) -> None:
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        self.X, self.weights = X, weights
        self._labels = np.full(len(weights), -1, np.int32)
        self._entries = np.ascontiguousarray(X.data), np.ascontiguousarray(X.indices, np.int32)
        self._starts = X.indptr.astype(np.int64)

    def rows(self, which: NDArray[np.int64]) -> Floats:
        return np.asarray(self.X[which].toarray(), np.float64)  # type: ignore[attr-defined]

    def packed(self) -> Any:
        return *self._entries, self._starts

    def distances(self, centres: Floats) -> Floats:
        out = np.empty(len(self))
        _lloyd.measure_sparse(*self._entries, self._starts, centres, self._labels, out)
        return out

    def _expansions(
        self, mean: Floats, directions: Floats, least: Floats
    ) -> Iterator[tuple[slice, Floats, Floats]]:
        square, count = float(mean @ mean), directions.shape[1]
        # The quick sum of a row's distance from the mean cancels against `square`.
        exact = self.distances(mean[None]) if CANCELLED * square > least.min() else None
        step = max(CHUNK_BYTES // (8 * count), 64)
        for start in range(0, len(self), step):
            which, rows = slice(start, start + step), min(step, len(self) - start)
            norms, products = np.empty(rows), np.empty((rows, count))
            starts = self._starts[start:]
            _lloyd.expand_sparse(*self._entries, starts, mean, directions, norms, products)
            yield which, products, norms + square if exact is None else exact[which]

    def _chunks(self, count: int) -> list[slice]:
        step = max(8 * CHUNK_BYTES // (8 * count), 1024)  # SciPy's slices are copies, and slow
        return [slice(start, start + step) for start in range(0, len(self), step)]

    def _add(self, which: slice, sums: Floats) -> None:
        starts = self._starts[which.start :]
        _lloyd.add_sparse(*self._entries, starts, self.weights[which], self._labels[which], sums)


def host_points(X: Matrix, weights: Floats) -> Points:
    return (SparsePoints if scipy.sparse.issparse(X) else Points)(X, weights)
