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
    row_weights,
)
from pycollective.train._base.arguments import labels as checked_labels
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
    """Return the exact area under the ROC curve of the rows of all ranks.

    Collective. A tie counts half. The distinct scores are sample-sorted, so that each rank handles
    one range of them.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        The true labels of this rank's rows, as numbers or text. All ranks' labels must make two
        classes.
    score : array-like of shape (n_samples,)
        Scores that are high for the greater of the two classes.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.
    sample_weight : array-like of shape (n_samples,), optional
        A weight of 0 or more for each of this rank's rows. The default is 1.

    Returns
    -------
    float
        The area, the same on every rank.

    Raises
    ------
    ValueError
        If there are not two classes of positive weight, a score is NaN, or the shapes differ.
    TypeError
        If an array has units, a mask or other meaning that its bare numbers would lose.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> own = comm.shard(4)
    >>> train.roc_auc([0, 0, 1, 1][own], [0.1, 0.4, 0.35, 0.8][own], comm)
    0.75
    """
    ranks = comm_or_serial(comm)

    def check() -> tuple[NDArray[Any], Floats, Floats]:
        for array in (y, score, sample_weight):
            require_bare(array, "roc_auc")
        truth, scores = checked_labels("y", y), np.asarray(score, np.float64)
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


def weighted_mean(comm: pc.Communicator, values: Floats, weights: Floats) -> Any:
    """Returns the mean over all ranks' rows, along axis 0. Collective."""
    total, sums = comm.allreduce((float(weights.sum()), weights @ values))
    if not total:
        raise ValueError("There are no rows on any rank, or every sample weight is zero.")
    return sums / total


def log_loss(
    y: ArrayLike,
    probabilities: ArrayLike,
    comm: pc.Communicator | None,
    *,
    sample_weight: ArrayLike | None = None,
    labels: ArrayLike | None = None,
) -> float:
    """Return the mean of minus the logarithm of the true class's probability, over all ranks.

    Collective. As in scikit-learn, a probability is kept one machine epsilon from 0 and 1.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        The true labels of this rank's rows, as numbers or text. There may be none.
    probabilities : array-like of shape (n_samples, n_classes) or (n_samples,)
        A column for each class in sorted order, as from `predict_proba`; or, with two classes,
        only the greater one's.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.
    sample_weight : array-like of shape (n_samples,), optional
        A weight of 0 or more for each of this rank's rows. The default is 1.
    labels : array-like of shape (n_classes,), optional
        The classes, such as a model's `classes_`. The default is those in any rank's `y`.

    Returns
    -------
    float
        The loss, the same on every rank.

    Raises
    ------
    ValueError
        If a probability is not from 0 to 1, the columns are not one for each class, the lengths
        differ, or no rank has a row of positive weight.
    TypeError
        If an array has units, a mask or other meaning that its bare numbers would lose.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> own = comm.shard(4)
    >>> round(train.log_loss([0, 0, 1, 1][own], [0.1, 0.4, 0.35, 0.8][own], comm), 3)
    0.472
    """
    ranks = comm_or_serial(comm)

    def check() -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], Floats]:
        for array in (y, probabilities, sample_weight):
            require_bare(array, "log_loss")
        truth, table = checked_labels("y", y), np.asarray(probabilities)
        table = table if table.dtype.kind == "f" else table.astype(np.float64)
        if table.ndim not in (1, 2) or len(table) != len(truth):
            raise ValueError(f"y has shape {truth.shape}, but probabilities has {table.shape}.")
        if not ((table >= 0) & (table <= 1)).all():
            raise ValueError("probabilities must be from 0 to 1, and not NaN.")
        if table.shape[1:] in ((), (1,)):
            table = np.column_stack([1 - table, table])
        given = truth[:0] if labels is None else checked_labels("labels", labels)
        return truth, given, table, row_weights(sample_weight, len(truth))

    truth, given, table, weights = all_or_raise(ranks, check)
    classes = all_classes(ranks, truth, given)

    def losses() -> Floats:
        if labels is not None and (unknown := set(classes.tolist()) - set(given.tolist())):
            raise ValueError(f"y holds the class {min(unknown)!r}, which has no probability.")
        if len(truth) and table.shape[1] != len(classes):
            raise ValueError(
                f"There are probabilities for {table.shape[1]} classes, but all ranks have "
                f"{len(classes)}. If y lacks some, pass labels=model.classes_."
            )
        right = table[np.arange(len(truth)), class_numbers(classes, truth)].astype(np.float64)
        least = float(np.finfo(table.dtype).eps)
        return np.asarray(-np.log(right.clip(least, 1 - least)))

    return float(weighted_mean(ranks, all_or_raise(ranks, losses), weights))


def confusion_matrix(
    y: ArrayLike,
    predicted: ArrayLike,
    comm: pc.Communicator | None,
    *,
    sample_weight: ArrayLike | None = None,
) -> NDArray[Any]:
    """Count the rows of all ranks by their true class and their predicted class.

    Collective. The classes are those in `y` or `predicted` on any rank, sorted.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        The true labels of this rank's rows, as numbers or text.
    predicted : array-like of shape (n_samples,)
        Their predicted labels.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.
    sample_weight : array-like of shape (n_samples,), optional
        A weight of 0 or more for each of this rank's rows. The default is 1.

    Returns
    -------
    ndarray of shape (n_classes, n_classes)
        Entry [i, j] counts the rows of class i that were predicted as j. The counts are integers,
        or floats if there are weights.

    Raises
    ------
    ValueError
        If labels are fractions or missing, text is mixed with numbers, or the shapes differ.
    TypeError
        If an array has units, a mask or other meaning that its bare numbers would lose.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> own = comm.shard(4)
    >>> train.confusion_matrix([0, 0, 1, 1][own], [0, 1, 1, 1][own], comm).tolist()
    [[1, 1], [0, 2]]
    """
    ranks = comm_or_serial(comm)

    def check() -> tuple[NDArray[Any], NDArray[Any], Floats]:
        for array in (y, predicted, sample_weight):
            require_bare(array, "confusion_matrix")
        truth, guess = checked_labels("y", y), checked_labels("predicted", predicted)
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
