"""Classification metrics over all ranks' rows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pycollective as pc
from pycollective._values.subclasses import require_bare
from pycollective.train._base.arguments import (
    Floats,
    all_classes,
    class_numbers,
    labels,
    row_weights,
)
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.serial import comm_or_serial

SAMPLES = 64  # of each rank's scores, from which the ranks' ranges are chosen


def _check_lengths(y: NDArray[Any], name: str, other: NDArray[Any]) -> None:
    if other.shape != y.shape:
        raise ValueError(f"y has shape {y.shape}, but {name} has {other.shape}.")


def _tally(scores: Floats, negative: Floats, positive: Floats) -> Floats:
    """Returns a row for each distinct score, in order: the score, and its weight in each class."""
    distinct, places = np.unique(scores, return_inverse=True)
    sums = [np.bincount(places, weights, len(distinct)) for weights in (negative, positive)]
    return np.column_stack([distinct, *sums])


def roc_auc(
    y: ArrayLike,
    score: ArrayLike,
    comm: pc.Communicator | None,
    *,
    sample_weight: ArrayLike | None = None,
) -> float:
    """The exact area under the ROC curve, a tie counting half. Collective.

    `y` has two classes, and a high `score` stands for the greater one. The distinct scores are
    sample-sorted, so that each rank handles one range of them.
    """
    ranks = comm_or_serial(comm)

    def check() -> tuple[NDArray[Any], Floats, Floats]:
        for array in (y, score, sample_weight):
            require_bare(array, "roc_auc")
        truth, scores = labels("y", y), np.asarray(score, np.float64)
        _check_lengths(truth, "score", scores)
        if np.isnan(scores).any():
            raise ValueError("score holds NaN.")
        return truth, scores, row_weights(sample_weight, len(truth))

    truth, scores, weights = all_or_raise(ranks, check)
    classes = all_classes(ranks, truth)
    if len(classes) != 2:
        raise ValueError(f"roc_auc needs two classes, but all ranks' y hold {len(classes)}.")
    positive = class_numbers(classes, truth)
    table = _tally(scores, weights * (1 - positive), weights * positive)

    stride = max(ranks.allreduce(len(table)) // (SAMPLES * ranks.size), 1)
    sample = np.sort(np.concatenate(ranks.allgather(table[::stride, 0])))
    bounds = sample[len(sample) * np.arange(1, ranks.size) // ranks.size]
    parts = ranks.alltoall(np.split(table, np.searchsorted(table[:, 0], bounds)))
    _, negatives, positives = _tally(*np.concatenate(parts).T).T

    own = positives @ (np.cumsum(negatives) - negatives / 2), negatives.sum(), positives.sum()
    areas, negatives, positives = np.array(ranks.allgather(np.array(own))).T
    if not (pairs := negatives.sum() * positives.sum()):
        raise ValueError("roc_auc needs two classes, but all rows of one have zero weight.")
    return float((areas + positives * (np.cumsum(negatives) - negatives)).sum() / pairs)


def confusion_matrix(
    y: ArrayLike,
    predicted: ArrayLike,
    comm: pc.Communicator | None,
    *,
    sample_weight: ArrayLike | None = None,
) -> NDArray[Any]:
    """Entry [i, j] counts the rows of class i that were predicted as j. Collective.

    The classes are those in `y` or `predicted` on any rank, sorted. The counts are integers, or
    floats where there are weights.
    """
    ranks = comm_or_serial(comm)

    def check() -> tuple[NDArray[Any], NDArray[Any], Floats]:
        for array in (y, predicted, sample_weight):
            require_bare(array, "confusion_matrix")
        truth, guess = labels("y", y), labels("predicted", predicted)
        _check_lengths(truth, "predicted", guess)
        if any(a.dtype.kind == "f" and (a != np.floor(a)).any() for a in (truth, guess)):
            raise ValueError("confusion_matrix takes classes, but was given continuous values.")
        return truth, guess, row_weights(sample_weight, len(truth))

    truth, guess, weights = all_or_raise(ranks, check)
    classes = all_classes(ranks, truth, guess)
    count = len(classes)
    cells = class_numbers(classes, truth) * count + class_numbers(classes, guess)
    own = np.bincount(cells, weights, count * count).astype(np.float64).reshape(count, count)
    matrix, weighted = ranks.allreduce((own, int(sample_weight is not None)))
    return np.asarray(matrix, np.float64 if weighted else np.int64)
