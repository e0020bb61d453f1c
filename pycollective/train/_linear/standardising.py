"""Centres and rescales columns for SGD, whose one learning rate must suit them all.

The penalty stays that of the original weights, so this changes the variables and not the objective.
The exception is an outlier, one step on which would undo all others: its row is drawn in.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Rows
from pycollective.train._linear.columns import Columns, centred_blocks

ROW_LENGTH = 1.5  # of a typical row, once rescaled: longer ones are noisy, and shorter ones slow
REACH = 30  # of an outlier, in its column's spreads


class Units(NamedTuple):
    """A column x becomes (x − centre) / scale. Weights have a row a class, the intercept last."""

    centres: Floats
    scales: Floats

    def original(self, w: Floats) -> Floats:
        coef = w[:, :-1] / self.scales
        return np.column_stack([coef, w[:, -1] - coef @ self.centres])

    def standard(self, w: Floats) -> Floats:
        return np.column_stack([w[:, :-1] * self.scales, w[:, -1] + w[:, :-1] @ self.centres])


def _suit_as_they_are(columns: Columns) -> bool:
    """The rates are made for standardised columns, indicators, and rows of unit length."""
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
    """A copy of the rows and its units, or `rows` and None if they need no change. Collective."""
    X, _, weights = rows
    columns = Columns.of(comm, X, weights)
    bulk = columns.trimmed(comm, X, weights)
    if bulk is columns and _suit_as_they_are(columns):
        return rows, None
    centres = bulk.means * bulk.filled * intercept  # sparse rows stay so, and dense ones match them
    spreads = bulk.scales(centres)
    distances = np.zeros(len(weights)) if bulk is columns else bulk.distances(X, centres, spreads)
    factors = (REACH / np.maximum(distances, REACH))[:, None]
    length = np.sqrt((bulk.squares(centres) / spreads**2 / bulk.weights).sum())
    # A column so small that the penalty rules its weight is raised only until the two are even.
    scales = np.sqrt((spreads * max(length / ROW_LENGTH, 1)) ** 2 + l2)
    if scipy.sparse.issparse(X):
        ((_, block),) = centred_blocks(X, centres, bulk.filled)
        block.data *= np.repeat(factors, np.diff(block.indptr)) / scales[block.indices]
        copy = block.astype(X.dtype, copy=False)
    else:
        copy = np.empty(X.shape, X.dtype)
        for which, block in centred_blocks(X, centres, bulk.filled):
            copy[which] = block / scales * factors[which]
    return rows._replace(X=copy), Units(centres, scales)
