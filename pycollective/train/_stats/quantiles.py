"""Exact quantiles, by radix selection on the 64 bits of the values.

Each rank sorts its own values. A round then counts, over all ranks, the weight at or below 15
candidates for each quantile, which settles 4 bits. So the traffic does not grow with the rows.
"""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pycollective as pc
from pycollective._values.subclasses import as_bare_array, require_bare
from pycollective.train._base.arguments import Floats, row_weights
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.serial import comm_or_serial

BITS = 4
SIGN = np.uint64(1 << 63)
Keys = NDArray[np.uint64]


def _keys(values: Floats) -> Keys:
    """Maps floats to integers that sort in the same order."""
    bits = values.view(np.uint64)
    return np.where(bits & SIGN, ~bits, bits | SIGN)


def _values(keys: Keys) -> Floats:
    return np.where(keys & SIGN, keys ^ SIGN, ~keys).view(np.float64)


def _select(comm: pc.Communicator, columns: Floats, weights: Floats, targets: Floats) -> Floats:
    """For each column and target, finds the least value whose cumulative weight reaches it."""
    tables = []
    for column in columns:
        order = np.argsort(column)
        tables.append((_keys(column[order]), np.concatenate([[0], np.cumsum(weights[order])])))
    found = np.zeros((len(columns), len(targets)), np.uint64)
    digits = np.arange(1, 1 << BITS, dtype=np.uint64)
    for shift in map(np.uint64, range(64 - BITS, -1, -BITS)):
        bounds = found[..., None] + (digits << shift)
        below = np.empty(bounds.shape)
        for i, (keys, sums) in enumerate(tables):
            below[i] = sums[np.searchsorted(keys, bounds[i])]
        short = comm.allreduce(below) < targets[:, None]
        found += short.sum(axis=-1).astype(np.uint64) << shift
    # Rounding in sums of weights can leave the search just beyond a value: go back to it.
    nearest = np.zeros_like(found)
    for i, (keys, _) in enumerate(tables):
        nearest[i] = np.append(np.uint64(0), keys)[np.searchsorted(keys, found[i], "right")]
    return _values(comm.allreduce(nearest, "max"))


@overload
def quantiles(
    x: ArrayLike,
    q: Sequence[float],
    comm: pc.Communicator | None,
    *,
    sample_weight: ArrayLike | None = None,
) -> Floats: ...
@overload
def quantiles(
    x: ArrayLike,
    q: ArrayLike,
    comm: pc.Communicator | None,
    *,
    sample_weight: ArrayLike | None = None,
) -> Any: ...
def quantiles(
    x: ArrayLike,
    q: ArrayLike,
    comm: pc.Communicator | None,
    *,
    sample_weight: ArrayLike | None = None,
) -> Any:
    """Return exact quantiles of the rows of all ranks.

    Collective. The result is `np.quantile(x, q, axis=0)` of all the rows, which stay on their
    ranks. With weights it is that of NumPy's method="inverted_cdf", but for rounding in the sums of
    the weights.

    Parameters
    ----------
    x : array-like of shape (n_samples,) or (n_samples, n_columns)
        This rank's rows. There may be none.
    q : float or array-like
        The levels, from 0 to 1.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.
    sample_weight : array-like of shape (n_samples,), optional
        A weight of 0 or more for each of this rank's rows. The default is 1.

    Returns
    -------
    float or ndarray
        The quantiles in float64, of shape `np.shape(q) + x.shape[1:]`. They are the same on every
        rank.

    Raises
    ------
    ValueError
        If `x` holds NaN, `q` is out of range, or no rank has a row of positive weight.
    TypeError
        If an array has units, a mask or other meaning that its bare numbers would lose.
    MismatchError
        If the ranks differ in `q` or in their number of columns.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> train.quantiles([1, 2, 3, 4, 5][comm.shard(5)], [0.25, 0.5], comm).tolist()
    [2.0, 3.0]
    """
    ranks = comm_or_serial(comm)

    def check() -> tuple[Floats, Floats, Floats]:
        values, levels = (np.asarray(as_bare_array(a, "quantiles"), np.float64) for a in (x, q))
        require_bare(sample_weight, "quantiles")
        if values.ndim not in (1, 2):
            raise ValueError(f"x must have one or two dimensions, not shape {values.shape}.")
        if np.isnan(values).any():
            raise ValueError("x holds NaN. Leave those rows out.")
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q={q!r} must be from 0 to 1.")
        return values, levels, row_weights(sample_weight, len(values))

    values, levels, weights = all_or_raise(ranks, check)
    require_same(ranks, "quantiles", {"q": levels.tolist(), "x.shape[1:]": values.shape[1:]})
    total, weighted = ranks.allreduce((float(weights.sum()), int(sample_weight is not None)))
    if not total:
        raise ValueError("There are no rows on any rank, or all have zero weight.")
    columns, weights = np.atleast_2d(values[weights > 0].T), weights[weights > 0]
    if weighted:
        targets = np.maximum(levels.reshape(-1) * total, np.finfo(np.float64).tiny)
        result = _select(ranks, columns, weights, targets)
    else:
        fraction, place = np.modf(levels.reshape(-1) * (total - 1))
        targets = np.concatenate([place + 1, place + 1 + (fraction > 0)])
        low, high = np.split(_select(ranks, columns, weights, targets), 2, axis=1)
        with np.errstate(invalid="ignore"):
            gap = high - low
            between = np.where(fraction < 0.5, low + gap * fraction, high - gap * (1 - fraction))
            result = np.where(low == high, low, np.where(np.isinf(gap), low + high, between))
    return result.T.reshape(levels.shape + values.shape[1:])[()]
