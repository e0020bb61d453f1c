"""Centres and rescales columns for SGD, whose one learning rate must suit them all.

The penalty stays that of the original weights, so this changes the variables but not the objective.
The exception is a row with an outlier, which is scaled down: one step on it would undo all others.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Rows
from pycollective.train._linear.columns import Columns, centred_blocks

ROW_LENGTH = 1.5  # of a typical row, once rescaled: longer ones are noisy, and shorter ones slow
REACH = 30  # outliers are scaled down to this many times their column's spread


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


def standardised(
    comm: pc.Communicator, rows: Rows, intercept: bool, l2: float
) -> tuple[Rows, Units | None]:
    """Returns a standardised copy and its units, or `rows` and None if not needed. Collective."""
    X, _, weights = rows
    columns = Columns.of(comm, X, weights)
    inliers = columns.trimmed(comm, X, weights)
    if inliers is columns and _are_well_scaled(columns):
        return rows, None
    centres = (
        inliers.means * inliers.filled * intercept
    )  # sparse rows stay so, and dense ones match them
    spreads = inliers.scales(centres)
    distances = (
        np.zeros(len(weights)) if inliers is columns else inliers.distances(X, centres, spreads)
    )
    factors = (REACH / np.maximum(distances, REACH))[:, None]
    length = np.sqrt((inliers.squares(centres) / spreads**2 / inliers.weights).sum())
    # A tiny column is scaled up only until its loss has as much curvature as its penalty.
    scales = np.sqrt((spreads * max(length / ROW_LENGTH, 1)) ** 2 + l2)
    if scipy.sparse.issparse(X):
        ((_, block),) = centred_blocks(X, centres, inliers.filled)
        block.data *= np.repeat(factors, np.diff(block.indptr)) / scales[block.indices]
        copy = block.astype(X.dtype, copy=False)
    else:
        copy = np.empty(X.shape, X.dtype)
        for which, block in centred_blocks(X, centres, inliers.filled):
            copy[which] = block / scales * factors[which]
    return rows._replace(X=copy), Units(centres, scales)
