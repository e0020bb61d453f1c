"""The mean and spread of each column over all ranks' rows, with and without outliers."""

from collections.abc import Callable, Iterator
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
# Summing many equal cells, such as zeros that were centred, leaves a spread of this share of them.
ROUNDING = 1e-9


def blocks(X: Matrix) -> Iterator[tuple[slice, Matrix]]:
    """Yields the rows in blocks of float64, each with its slice."""
    if scipy.sparse.issparse(X):
        if X.dtype != np.float64:  # SciPy's astype may sort X's arrays, which others share
            X = type(X)((X.data.astype(np.float64), X.indices.copy(), X.indptr.copy()), X.shape)
        yield slice(None), X
        return
    step = max(BLOCK_BYTES // (8 * X.shape[1]), 64)
    for start in range(0, len(X), step):
        yield slice(start, start + step), np.asarray(X[start : start + step], np.float64)


def centred_blocks(
    X: Matrix, centres: Floats, filled: NDArray[np.bool_]
) -> Iterator[tuple[slice, Matrix]]:
    """Yields copies of the rows, less `centres`. Of sparse rows, only `filled` columns move."""
    for which, block in blocks(X):
        if scipy.sparse.issparse(block):
            shift = scipy.sparse.csr_array([centres * filled])
            yield which, scipy.sparse.csr_array(block) - shift[np.zeros(block.shape[0], int)]
        else:
            yield which, block - centres


def entries(X: Matrix) -> tuple[NDArray[Any], NDArray[np.int32] | None, NDArray[np.int64] | None]:
    """Returns X as the compiled loops take it: CSR's three arrays, or only the dense values."""
    if not scipy.sparse.issparse(X):
        return np.ascontiguousarray(X).reshape(-1), None, None
    indices = np.ascontiguousarray(X.indices, np.int32)
    return np.ascontiguousarray(X.data), indices, X.indptr.astype(np.int64)


class Columns(NamedTuple):
    """Weighted statistics of each column. Zeros are counted apart, as in a sparse matrix."""

    zeros: Floats  # the total weight of the zeros
    present: Floats  # the total weight of the other cells
    nonzero_means: Floats
    nonzero_squares: Floats  # about those means

    @classmethod
    def of(
        cls, comm: pc.Communicator, X: Matrix, weights: Floats, window: Floats | None = None
    ) -> "Columns":
        """Computes the statistics of all ranks' rows. Collective.

        `window` has each column's lower and upper bound. Nonzero cells outside them are left out.
        """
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
            # One pass is enough if few digits cancelled, or if the zeros dominate the variance.
            if ((squares >= 1e-6 * about) | (nonzero <= 0.99 * total) & (window is None)).all():
                break
        zeros = np.where(nonzero < (1 - 1e-10) * total, total - nonzero, 0)
        return cls(zeros, present, means, squares)

    @property
    def weights(self) -> Floats:
        return self.present + self.zeros

    @property
    def filled(self) -> NDArray[np.bool_]:
        """Which columns are mostly nonzero. Only those can have a mean far above their spread."""
        return self.present > self.zeros

    @property
    def shares(self) -> Floats:
        """The share of each column's weight that is in nonzero cells."""
        return _ratio(self.present, self.weights)

    @property
    def means(self) -> Floats:
        return self.nonzero_means * self.shares

    @property
    def deviations(self) -> Floats:
        """The standard deviations. One that is only the rounding error of the mean counts as 0."""
        deviations = np.sqrt(_ratio(self.squares(self.means), self.weights))
        return np.where(deviations > 1e-14 * np.abs(self.means), deviations, 0)

    def squares(self, centres: Floats | float) -> Floats:
        """Returns each column's sum of squares about its centre."""
        moved = self.present * (self.nonzero_means - centres) ** 2
        return self.nonzero_squares + moved + self.zeros * centres**2

    def scales(self, centres: Floats) -> Floats:
        """Returns each column's spread about its centre, over the rows where it is not zero.

        Indicator columns thus have like scales however rare they are.
        """
        squares = np.maximum(self.squares(centres), 1e-14 * self.squares(0))
        return np.where(squares > 0, np.sqrt(_ratio(squares, self.present)), 1)

    def is_far_wider(self, inner: "Columns") -> NDArray[np.bool_]:
        """Which columns owe most of their spread to the cells that `inner` leaves out."""
        return NARROWER * inner.deviations < self.deviations

    def trimmed(
        self,
        comm: pc.Communicator,
        X: Matrix,
        weights: Floats,
        should_trim: Callable[["Columns", "Columns"], NDArray[np.bool_]] = is_far_wider,
    ) -> "Columns":
        """Returns the statistics without outliers, or `self` if there are none. Collective.

        In a column that is not `filled`, zeros are never outliers and do not make other cells so.
        `should_trim` picks columns, given their statistics with and without the outermost cells.
        """
        columns = self
        while True:
            middle = np.where(self.filled, columns.means, columns.nonzero_means)
            among_nonzero = np.sqrt(_ratio(columns.nonzero_squares, columns.present))
            reach = WINDOW * np.where(self.filled, columns.deviations, among_nonzero)
            reach += 1e-12 * np.abs(middle)
            inner = Columns.of(comm, X, weights, np.array([middle - reach, middle + reach]))
            inner.zeros[self.filled & (np.abs(middle) > reach)] = 0
            varies = inner.deviations > ROUNDING * np.abs(inner.means)
            narrower = varies & should_trim(columns, inner)
            if not narrower.any():
                return columns
            columns = Columns(*np.where(narrower, inner, columns))

    def distances(self, X: Matrix, centres: Floats, scales: Floats) -> Floats:
        """Returns how far each row's farthest cell is from `centres`, in units of `scales`."""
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
