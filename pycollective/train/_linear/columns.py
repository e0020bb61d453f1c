"""Where the columns lie and how wide they are, over all ranks' rows, with and without outliers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Matrix
from pycollective.train._linear._moments import add_moments

# A block of dense rows is still in cache for the gradient's product after the scores'.
BLOCK_BYTES = 1 << 22
# Cells beyond this many standard deviations are outliers if the column is far narrower without
# them: by 1.9 times if it is normal. The window is tight so that 45% of the cells may be outliers.
WINDOW, NARROWER = 1.1, 8


def blocks(X: Matrix) -> Iterator[tuple[slice, Matrix]]:
    """The rows, as float64."""
    if scipy.sparse.issparse(X):
        yield slice(None), X.astype(np.float64, copy=False)
        return
    step = max(BLOCK_BYTES // (8 * X.shape[1]), 64)
    for start in range(0, len(X), step):
        yield slice(start, start + step), np.asarray(X[start : start + step], np.float64)


def centred_blocks(
    X: Matrix, centres: Floats, filled: NDArray[np.bool_]
) -> Iterator[tuple[slice, Matrix]]:
    """Copies of the rows, less `centres`. Sparse rows stay so: only the `filled` columns move."""
    for which, block in blocks(X):
        if scipy.sparse.issparse(block):
            shift = scipy.sparse.csr_array([centres * filled])
            yield which, scipy.sparse.csr_array(block) - shift[np.zeros(block.shape[0], int)]
        else:
            yield which, block - centres


def entries(X: Matrix) -> tuple[NDArray[Any], NDArray[np.int32] | None, NDArray[np.int64] | None]:
    """As the compiled loops take them: CSR's three arrays, or the dense values alone."""
    if not scipy.sparse.issparse(X):
        return np.ascontiguousarray(X).reshape(-1), None, None
    indices = np.ascontiguousarray(X.indices, np.int32)
    return np.ascontiguousarray(X.data), indices, X.indptr.astype(np.int64)


class Columns(NamedTuple):
    """Of each column's cells. Zeros are apart, as they are in a sparse matrix."""

    zeros: Floats  # their weight
    present: Floats  # the others' weight
    nonzero_means: Floats
    nonzero_squares: Floats  # about those means

    @classmethod
    def of(
        cls, comm: pc.Communicator, X: Matrix, weights: Floats, window: Floats | None = None
    ) -> "Columns":
        """Collective. `window` has the least and the greatest cell to count, if not zero."""
        width, weights = X.shape[1], np.ascontiguousarray(weights)
        low, high = np.outer([-np.inf, np.inf], np.ones(width)) if window is None else window
        means = np.zeros(width) if window is None else (low + high) / 2
        for _ in range(2):
            origin, sums = means, np.zeros((4, width))
            for which, block in [(slice(None), X)] if scipy.sparse.issparse(X) else blocks(X):
                add_moments(*entries(block), weights[which], origin, low, high, sums)
            total, (nonzero, present, values, about) = comm.allreduce((float(weights.sum()), sums))
            if not np.isfinite(about).all():
                raise ValueError("The squares of X's values overflowed float64. Rescale them.")
            means = values / np.where(present > 0, present, 1)
            squares = np.maximum(about - present * (means - origin) ** 2, 0)
            # Little has cancelled, or the column's zeros dwarf what has.
            if ((squares >= 1e-6 * about) | (nonzero <= 0.99 * total) & (window is None)).all():
                break
        zeros = np.where(nonzero < (1 - 1e-10) * total, total - nonzero, 0)
        return cls(zeros, present, means, squares)

    @property
    def weights(self) -> Floats:
        return self.present + self.zeros

    @property
    def filled(self) -> NDArray[np.bool_]:
        """Only such a column can have a mean far above its spread."""
        return self.present > self.zeros

    @property
    def means(self) -> Floats:
        return self.nonzero_means * _ratio(self.present, self.weights)

    @property
    def deviations(self) -> Floats:
        """Standard deviations. One that is only the rounding of the mean is 0."""
        deviations = np.sqrt(_ratio(self.squares(self.means), self.weights))
        return np.where(deviations > 1e-14 * np.abs(self.means), deviations, 0)

    def squares(self, centres: Floats | float) -> Floats:
        moved = self.present * (self.nonzero_means - centres) ** 2
        return self.nonzero_squares + moved + self.zeros * centres**2

    def scales(self, centres: Floats) -> Floats:
        """Each column's spread about its centre, over the rows where it is not zero. So columns of
        0 and 1 stay alike however rare: raising the rare ones slows a fit under an L2 penalty."""
        squares = np.maximum(self.squares(centres), 1e-14 * self.squares(0))
        return np.where(squares > 0, np.sqrt(_ratio(squares, self.present)), 1)

    def trimmed(self, comm: pc.Communicator, X: Matrix, weights: Floats) -> "Columns":
        """Without outliers; `self` if there are none. Collective. The zeros of a column that is not
        filled are never outliers, and do not make its other cells so."""
        columns = self
        while True:
            middle = np.where(self.filled, columns.means, columns.nonzero_means)
            among_nonzero = np.sqrt(_ratio(columns.nonzero_squares, columns.present))
            reach = WINDOW * np.where(self.filled, columns.deviations, among_nonzero)
            reach += 1e-12 * np.abs(middle)
            inner = Columns.of(comm, X, weights, np.array([middle - reach, middle + reach]))
            inner.zeros[self.filled & (np.abs(middle) > reach)] = 0
            narrower = (inner.deviations > 0) & (NARROWER * inner.deviations < columns.deviations)
            if not narrower.any():
                return columns
            columns = Columns(*np.where(narrower, inner, columns))

    def distances(self, X: Matrix, centres: Floats, scales: Floats) -> Floats:
        """For each row, the most `scales` by which any of its cells is off `centres`."""
        distances = np.zeros(X.shape[0])
        for which, block in centred_blocks(X, centres, self.filled):
            if block.shape[0]:
                farthest = (abs(block) * (1 / scales)).max(axis=1)
                distances[which] = (
                    farthest.toarray().ravel() if scipy.sparse.issparse(X) else farthest
                )
        return distances


def _ratio(above: Floats, below: Floats) -> Floats:
    return above / np.where(below > 0, below, 1)
