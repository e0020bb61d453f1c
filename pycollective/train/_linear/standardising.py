"""Centres and rescales columns for SGD, whose one learning rate must suit them all.

The penalty stays that of the original weights, so this changes the variables but not the objective.
The exception is a row with a rare, far outlier. It counts for less, or would undo all other steps.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Rows
from pycollective.train._linear.columns import Columns, centred_blocks

ROW_LENGTH = 1.5  # of a typical row, once rescaled: longer ones are noisy, and shorter ones slow
# Without its outermost cells, a column is over TAIL times narrower if it has a long tail, and over
# GAP times if they lie apart from the rest.
TAIL, GAP = 3, 20
RARE = 0.003  # of a column's weight
FAR, REACH = 1000, 30  # a row over FAR spreads out pulls only as hard as one REACH spreads out
FIRM_PENALTY = 1e-4  # under an L2 penalty this strong, small columns are not scaled up


class Units(NamedTuple):
    """The change of variables (x − centre) / scale. `w` has a row a class, the intercept last."""

    centres: Floats
    scales: Floats

    def original(self, w: Floats) -> Floats:
        """Converts weights of the standardised columns to those of the original ones."""
        coef = w[:, :-1] / self.scales
        return np.column_stack([coef, w[:, -1] - coef @ self.centres])

    def standard(self, w: Floats) -> Floats:
        """Converts weights of the original columns to those of the standardised ones."""
        return np.column_stack([w[:, :-1] * self.scales, w[:, -1] + w[:, :-1] @ self.centres])


def _are_well_scaled(columns: Columns) -> bool:
    """Whether the columns suit the rates: standardised, indicators, or rows of unit length."""
    used, deviations = columns.present > 0, columns.deviations
    squares = columns.squares(0)[used]
    sizes = np.sqrt(squares / columns.present[used])
    row_squares = (squares / columns.weights[used]).sum()
    offset = (np.abs(columns.means) > 8 * deviations) & (deviations > 0)
    return not used.any() or bool(
        sizes.max() <= min(3, 4 * sizes.min()) and row_squares >= 0.25 and not offset.any()
    )


def _has_tail(columns: Columns, inner: Columns) -> NDArray[np.bool_]:
    """Which columns to scale without the cells that `inner` leaves out: a long tail, or a rare few.

    Common cells beyond a gap, such as a code for "missing", set the scale. A weight that wavered on
    the scale of the other cells would decide all their rows.
    """
    rare = inner.weights >= (1 - RARE) * columns.weights
    gradual = columns.deviations < GAP * inner.deviations
    return (columns.deviations > TAIL * inner.deviations) & (rare | gradual)


def standardised(
    comm: pc.Communicator, rows: Rows, intercept: bool, l2: float
) -> tuple[Rows, Units | None]:
    """Returns a standardised copy and its units, or `rows` and None if not needed. Collective."""
    X, _, weights = rows
    columns = Columns.of(comm, X, weights)
    inliers = columns.trimmed(comm, X, weights, _has_tail)
    if inliers is columns and _are_well_scaled(columns):
        return rows, None
    # Sparse rows stay so, and dense ones match them.
    centres = inliers.means * inliers.filled * intercept
    # The penalty keeps a small column's effect small. Scaled up, it would mostly add noise.
    spreads = np.maximum(inliers.scales(centres), min(l2 / FIRM_PENALTY, 1) ** 0.5)
    if inliers is not columns:
        distances = inliers.distances(X, centres, spreads)
        weights = weights * np.where(distances > FAR, REACH / np.maximum(distances, FAR), 1)
    length = np.sqrt((inliers.squares(centres) / spreads**2 / inliers.weights).sum())
    scales = spreads * max(length / ROW_LENGTH, 1)
    largest = np.finfo(X.dtype).max
    if scipy.sparse.issparse(X):
        ((_, block),) = centred_blocks(X, centres, inliers.filled)
        block.data = (block.data / scales[block.indices]).clip(-largest, largest)
        copy = block.astype(X.dtype, copy=False)
    else:
        copy = np.empty(X.shape, X.dtype)
        for which, block in centred_blocks(X, centres, inliers.filled):
            copy[which] = (block / scales).clip(-largest, largest)
    return Rows(copy, rows.y, weights), Units(centres, scales)
