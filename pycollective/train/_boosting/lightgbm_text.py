"""Writes trees in the text format of LightGBM's models."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycollective.train._base.arguments import Floats
from pycollective.train._boosting.features import CALENDAR, CATEGORIES, CODES, OBJECTS, Features
from pycollective.train._boosting.forest import Forest
from pycollective.train._boosting.objective import Loss

OBJECTIVES = {
    "binomial": "binary sigmoid:1",
    "multinomial": "multiclass num_class:{}",
    "squared_error": "regression",
    "absolute_error": "regression_l1",
    "quantile": "quantile",
    "poisson": "poisson",
    "gamma": "gamma",
}
ON_CATEGORIES, MISSING_LEFT, NAN_IS_MISSING = 1, 2, 8  # the bits of a split's decision_type
GREATEST_CODE = 1_000_000  # a split takes a bit for each number up to its greatest code


def _lines(fields: dict[str, Any]) -> str:
    def spell(value: Any) -> str:
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return " ".join(map(str, items)) if isinstance(items, list) else str(items)

    return "".join(f"{name}={spell(value)}\n" for name, value in fields.items())


def _names(names: Iterable[str]) -> list[str]:
    """Replaces what LightGBM allows in no name, and keeps the names distinct."""
    found: dict[str, None] = {}
    for name in names:
        name = re.sub(r'[\x00-\x20",:\[\]{}]', "_", name) or "_"
        while name in found:
            name += "_"
        found[name] = None
    return [*found]


def _codes(features: Features, names: Sequence[str]) -> dict[int, NDArray[np.int64]]:
    """Returns the number by which LightGBM knows each category of each column."""
    codes = {}
    for j, known in features.categories.items():
        if features.kinds[j] == OBJECTS:
            raise ValueError(
                f"LightGBM's categories are text or numbers, and those of column {names[j]!r} are "
                "not. Convert it with astype(str) before fit."
            )
        as_they_are = features.kinds[j] == CODES
        for value in known if as_they_are else ():
            if not (isinstance(value, int) and 0 <= value <= GREATEST_CODE):
                raise ValueError(
                    f"Column {names[j]!r} has the category {value!r}, but for LightGBM a column of "
                    f"numbers must have whole ones from 0 to {GREATEST_CODE:,}. Make it a pandas "
                    "column of dtype 'category' before fit."
                )
        codes[j] = np.array(known if as_they_are else range(len(known)), np.int64)
    return codes


def _words(bits: NDArray[np.uint8], codes: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Turns a set of our categories into LightGBM's set of their codes."""
    members = codes[np.flatnonzero(np.unpackbits(bits, bitorder="little"))]
    mask = np.zeros(members.max(initial=0) // 32 * 32 + 32, bool)
    mask[members] = True
    return np.packbits(mask, bitorder="little").view("<u4")


def _tree(
    nodes: NDArray[Any], sets: NDArray[np.uint8], codes: dict[int, NDArray[np.int64]], bias: float
) -> str:
    inner = nodes["column"] >= 0
    # LightGBM numbers splits from 0 up, and leaves from -1 down.
    numbers = np.where(inner, inner.cumsum() - 1, -(~inner).cumsum())
    values, rows = nodes["value"] + bias, nodes["rows"]
    for i in np.flatnonzero(inner)[::-1]:
        children = slice(nodes["left"][i], nodes["left"][i] + 2)
        values[i] = values[children] @ rows[children] / max(rows[i], 1)
    splits = nodes[inner]
    on_sets = splits["set_bytes"] > 0
    words = [
        _words(sets[int(node["value"]) :][: node["set_bytes"]], codes[node["column"]])
        for node in splits[on_sets]
    ]
    kinds = np.where(on_sets, ON_CATEGORIES, MISSING_LEFT * splits["missing_left"])
    fields = {
        "num_leaves": len(nodes) - len(splits),
        "num_cat": len(words),
        "split_feature": splits["column"],
        "split_gain": np.minimum(splits["gain"], np.finfo(np.float32).max),
        "threshold": np.where(on_sets, on_sets.cumsum() - 1, splits["value"]),
        "decision_type": kinds + NAN_IS_MISSING,
        "left_child": numbers[splits["left"]],
        "right_child": numbers[splits["left"] + 1],
        "leaf_value": values[~inner],
        "leaf_weight": rows[~inner],
        "leaf_count": rows[~inner],
        "internal_value": values[inner],
        "internal_weight": rows[inner],
        "internal_count": rows[inner],
    }
    if words:
        fields["cat_boundaries"] = np.cumsum([0, *map(len, words)])
        fields["cat_threshold"] = np.concatenate(words)
    return _lines({**fields, "is_linear": 0, "shrinkage": 1})


def model_text(
    forest: Forest, baseline: Floats, loss: Loss, features: Features, columns: Sequence[str]
) -> str:
    names = _names(
        [*columns, *(f"{columns[j]}_{part}" for j in features.dates for part in CALENDAR)]
    )
    codes = _codes(features, columns)
    trees = []
    for i, nodes in enumerate(np.split(forest.nodes, forest.roots)[1:]):
        bias = baseline[i] if i < len(baseline) else 0  # which LightGBM keeps in the first trees
        trees.append(f"Tree={i}\n{_tree(nodes, forest.sets, codes, bias)}\n\n")
    ranges = ["[-1e+308:1e+308]"] * len(names)
    for j, numbers in codes.items():
        ranges[j] = ":".join(map(str, [-1, *numbers.tolist()]))
    header = {
        "version": "v4",
        "num_class": loss.outputs,
        "num_tree_per_iteration": loss.outputs,
        "label_index": 0,
        "max_feature_idx": len(names) - 1,
        "objective": OBJECTIVES[loss.name].format(loss.outputs),
        "feature_names": names,
        "feature_infos": ranges,
        "tree_sizes": [*map(len, trees)],
    }
    listed = [known for j, known in features.categories.items() if features.kinds[j] == CATEGORIES]
    end = f"end of trees\n\npandas_categorical:{json.dumps(listed)}\n"
    return f"tree\n{_lines(header)}\n{''.join(trees)}{end}"
