"""Checks that a file's labels suit the model: classes, and not a quantity or another column."""

import argparse
import dataclasses
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

import pycollective as pc
from pycollective.train._base.arguments import all_classes, class_numbers, is_text, text_array
from pycollective.train._reading.columns import TableColumns
from pycollective.train._reading.kinds import respelled
from pycollective.train._reading.shard import Shard

FEW_CLASSES = 10  # up to this many values are always taken for classes
MANY_CLASSES = 100
FEW_ROWS = 5  # for a class, on average
USE_REGRESSOR = "For a quantity, use --model ridge or --model boosting-regressor."
NAME_LABEL = "If a table's label is another column, name it with --label."


def _seldom_repeat(counts: NDArray[Any]) -> bool:
    """Whether the labels seldom repeat, as is so of identifiers and measurements."""
    return bool(counts.sum() < FEW_ROWS * len(counts) and counts.min() == 1)


def _is_histogram(counts: NDArray[Any]) -> bool:
    """Whether the counts are like a quantity's: uneven, but alike for neighbouring values."""
    if counts.max() < 10 * counts.min():
        return False
    heights = np.log(counts) - np.log(counts).mean()
    return bool(heights[1:] @ heights[:-1] > heights @ heights / 2 or (counts == 1).mean() > 0.25)


def _are_numbered(classes: NDArray[Any]) -> bool:
    """Whether the labels count from 0 or 1 with few gaps, as classes do."""
    return bool(abs(classes[0]) <= 1 and len(classes) > 0.9 * (classes[-1] - classes[0]))


def _ends_in_classes(comm: pc.Communicator, data: Shard) -> bool:
    """Whether the table's last column looks like classes. Collective."""
    values: Any = data.X[:, -1] if isinstance(data.X, np.ndarray) else data.X.iloc[:, -1]
    if values.dtype == "category":
        return 2 <= len(values.cat.categories) <= FEW_CLASSES
    if values.dtype.kind == "M":
        return False
    last = all_classes(comm, np.unique(values)[: FEW_CLASSES + 1])
    return 2 <= len(last) <= FEW_CLASSES and bool((last == np.floor(last)).all())


def _check_classes(comm: pc.Communicator, data: Shard, args: argparse.Namespace) -> None:
    classes, text = all_classes(comm, data.y), is_text(data.y)
    if len(classes) <= FEW_CLASSES:
        return
    counts = comm.allreduce(np.bincount(class_numbers(classes, data.y), minlength=len(classes)))
    headerless = isinstance(data.columns, TableColumns) and isinstance(data.columns[0], int)
    guessed = headerless and args.label is None
    last_has_classes = guessed and _ends_in_classes(comm, data)
    if text:
        odd = guessed and _seldom_repeat(counts)
    elif last_has_classes and not _are_numbered(classes):
        odd = True
    else:
        odd = _seldom_repeat(counts) or (
            _is_histogram(counts) and (last_has_classes or not _are_numbered(classes))
        )

    found = f"{len(classes):,} different values in {counts.sum():,} rows"
    if odd and guessed and (last_has_classes or not args.model_given):
        raise ValueError(
            f"the table has no header, so its first column is taken for the label, but that has "
            f"{found}, unlike classes. Say which column it is, as in --label -1 for the last. "
            f"{USE_REGRESSOR} If these are classes, say --model {args.model} --label 0."
        )
    if odd and not args.model_given:
        raise ValueError(
            f"the labels look like a quantity and not like classes: {found}. {USE_REGRESSOR} "
            f"{NAME_LABEL} If they are classes, say --model {args.model}."
        )
    if (odd or len(classes) >= MANY_CLASSES) and not text and comm.rank == 0:
        print(f"Each label is a class: {found}. {USE_REGRESSOR}", file=sys.stderr, flush=True)


def spelled_alike(comm: pc.Communicator, other: Shard, data: Shard) -> Shard:
    """Gives the labels of `other` the training data's letter case, as True for TRUE. Collective."""
    if not (is_text(data.y) and is_text(other.y)):
        return other
    own, codes = np.unique(other.y, return_inverse=True)
    names = respelled(own.tolist(), all_classes(comm, data.y).tolist())
    return dataclasses.replace(other, y=text_array(names)[codes]) if names else other


def check(
    comm: pc.Communicator,
    model: Any,
    data: Shard,
    others: dict[str, Shard],
    args: argparse.Namespace,
) -> None:
    """Raises ValueError on every rank if the labels do not suit the model. Collective.

    `others` has any test and validation data, by those names.
    """
    text = is_text(data.y)
    if text and not is_classifier(model):
        raise ValueError(f"the labels are text, but a regression needs numbers. {NAME_LABEL}")
    for name, other in others.items():
        if not text and is_text(other.y):
            raise ValueError(
                f"the {name} data's labels are text, but the training data's are numbers."
            )
    if is_classifier(model):
        fractions = not text and any((d.y != np.floor(d.y)).any() for d in (data, *others.values()))
        if comm.allreduce(int(fractions)):
            raise ValueError(
                f"some labels are fractions, so they are not classes. {USE_REGRESSOR} {NAME_LABEL}"
            )
        _check_classes(comm, data, args)
