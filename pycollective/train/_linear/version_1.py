"""Reads the weights of a linear model from a checkpoint of format version 1.

That version holds the solver's variables, which refer to centred and scaled columns, but not the
centres and scales. They are computed here as its writer did, operation by operation: for a column
far from zero, a more accurate formula gives another scale, and so other weights.
"""

import numpy as np
import scipy.sparse

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Rows
from pycollective.train._linear.columns import blocks


def original_weights(
    comm: pc.Communicator, rows: Rows, x: Floats, intercept: bool, l2: float
) -> Floats:
    """Converts `x` to coefficients of the original columns, then any intercept. Collective."""
    width = rows.X.shape[1]
    sums, squares, present = np.zeros((3, width))
    for which, block in blocks(rows.X):
        weights = rows.weights[which]
        sums += weights @ block
        if scipy.sparse.issparse(block):
            each = np.repeat(weights, np.diff(block.indptr))
            present += np.bincount(block.indices, each * (block.data != 0), width)
            squares += np.bincount(block.indices, each * block.data**2, width)
        else:
            present += weights @ (block != 0).astype(np.float64)
            squares += weights @ np.square(block)
    total, sums = comm.allreduce((float(rows.weights.sum()), sums))
    squares, present = comm.allreduce((squares, present))
    centres = sums / total * intercept
    spread = np.maximum(squares - total * centres**2, 1e-14 * squares)
    scales = np.sqrt(np.divide(spread, present, out=np.ones(width), where=spread > 0))
    coef = x[:, :width] / np.sqrt(scales**2 + l2 / total)
    return np.column_stack([coef, x[:, width:] - (coef @ centres)[:, None]])
