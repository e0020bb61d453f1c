"""The loss of one rank's rows under a linear model, and its gradient.

Weights have a row for each column and a last one for the intercepts. `factors`, unless it is None,
has a factor on each row's scores.
"""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Matrix
from pycollective.train._linear._losses import Loss, add_gradient
from pycollective.train._linear.columns import blocks, entries

Gradient = Callable[[Floats], tuple[float, Floats]]  # its array is valid until the next call


def block_losses(
    X: Matrix, loss: Loss, weights: Floats, factors: Floats | None
) -> Iterator[tuple[Matrix, float, Floats]]:
    """Yields blocks of rows, each with its loss and the derivatives of that by its scores."""
    for which, block in blocks(X):
        scores = np.ascontiguousarray(block @ weights[:-1])
        scores += weights[-1]
        yield block, loss.of_scores(scores, which.start or 0, factors), scores


def dense_gradient(X: Matrix, loss: Loss, factors: Floats | None) -> Gradient:
    def gradient(weights: Floats) -> tuple[float, Floats]:
        value, total = 0.0, np.zeros(weights.shape[::-1])
        for block, part, slopes in block_losses(X, loss, weights, factors):
            value += part
            total[:, :-1] += slopes.T @ block
            total[:, -1] += np.einsum("ik->k", slopes)
        return value, total.T

    return gradient


def sparse_gradient(
    X: Matrix, loss: Loss, factors: Floats | None, columns: NDArray[np.intp]
) -> Gradient:
    """Takes the weights of only `columns`. The others share the table's first row, of weight 0."""
    values, indices, starts = entries(X)
    table = np.zeros((len(columns) + 2, 2, loss.outputs))
    if len(columns) < X.shape[1]:
        indices = _places(columns, X.shape[1], first=1)[indices]
    else:
        table = table[1:]
    own = table[-len(columns) - 1 :]

    def gradient(weights: Floats) -> tuple[float, Floats]:
        own[:, 0], table[:, 1] = weights, 0
        return add_gradient(loss, values, indices, starts, factors, table), own[:, 1]

    return gradient


def used_columns(X: Matrix) -> NDArray[np.bool_]:
    """Returns which columns have an entry. In dense rows all do."""
    used = np.full(X.shape[1], not scipy.sparse.issparse(X))
    if scipy.sparse.issparse(X):
        used[X.indices] = True
    return used


def narrowed(X: Matrix, columns: NDArray[np.intp]) -> Matrix:
    """Returns X[:, columns], where those include all that it uses. The values are not copied."""
    if len(columns) == X.shape[1]:
        return X
    indices = _places(columns, X.shape[1], first=0)[X.indices]
    return scipy.sparse.csr_array((X.data, indices, X.indptr), (X.shape[0], len(columns)))


def _places(columns: NDArray[np.intp], width: int, first: int) -> NDArray[np.int32]:
    places = np.zeros(width, np.int32)
    places[columns] = np.arange(first, first + len(columns))
    return places
