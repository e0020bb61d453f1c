"""Monotonic constraints: reads `monotonic_cst`, and keeps it where leaves hold quantiles."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycollective.train._base.arguments import Floats
from pycollective.train._boosting._trees import CATEGORICAL, UNUSED
from pycollective.train._boosting.features import Features
from pycollective.train._boosting.forest import Tree


def _directions(given: Any, width: int, names: NDArray[Any] | None) -> NDArray[Any]:
    if isinstance(given, Mapping):
        known = [] if names is None else names.tolist()
        if unknown := sorted(given.keys() - known, key=str):
            raise ValueError(f"monotonic_cst has {unknown[0]!r}, but X has no column of that name.")
        given = [given.get(name, 0) for name in known] or [0] * width
    directions = np.asarray(given)
    if directions.shape != (width,) or not np.isin(directions, (-1, 0, 1)).all():
        raise ValueError(
            f"monotonic_cst={given!r} must have -1, 0 or 1 for each of the {width} columns, or be "
            "a dict of these by name."
        )
    return directions


def column_kinds(
    monotonic_cst: Any, features: Features, width: int, names: NDArray[Any] | None
) -> NDArray[np.int8]:
    """Returns -1, 0, 1 or CATEGORICAL for each column of the matrix that `features` makes."""
    kinds = np.zeros(width + len(features.added), np.int8)
    if monotonic_cst is not None:
        kinds[:width] = _directions(monotonic_cst, width, names)
    kinds[width:] = UNUSED * abs(kinds[features.added])  # the calendar is not monotonic in time
    for j in features.categories:
        if kinds[j]:
            name = j if names is None else names[j]
            raise ValueError(f"monotonic_cst constrains column {name!r}, which is categorical.")
        kinds[j] = CATEGORICAL
    return kinds


def make_monotonic(tree: Tree, values: Floats, kinds: NDArray[np.int8]) -> None:
    """Clips the leaves' `values`, given by node, so that they keep the columns' constraints."""
    splits = [(i, *node[1:3]) for i, node in enumerate(tree) if node is not None]
    least, most = values.copy(), values.copy()
    for i, _, left in reversed(splits):
        least[i], most[i] = least[left : left + 2].min(), most[left : left + 2].max()
    low, high = np.full(len(tree), -np.inf), np.full(len(tree), np.inf)
    for i, column, left in splits:
        low[left : left + 2], high[left : left + 2] = low[i], high[i]
        if abs(kinds[column]) == 1:
            below, above = (left, left + 1)[:: kinds[column]]
            high[below] = low[above] = np.clip(most[below] / 2 + least[above] / 2, low[i], high[i])
    np.clip(values, low, high, out=values)
