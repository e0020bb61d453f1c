"""Scores of a fitted model over all ranks' rows, in the form that scikit-learn's searches call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pycollective as pc
from pycollective.train._base.arguments import (
    Floats,
    all_classes,
    check_choice,
    is_text,
    labels,
    row_weights,
    unpadded,
)
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._stats.metrics import log_loss, roc_auc, weighted_mean


class Outcome(NamedTuple):
    """A model's output for one rank's rows, beside the truth."""

    truth: NDArray[Any]
    output: NDArray[Any]
    weights: Floats
    classes: NDArray[Any] | None = None


def _classified(model: Any, X: Any, y: Any, weight: Any, methods: tuple[str, ...]) -> Outcome:
    if not (found := [name for name in methods if hasattr(model, name)]):
        raise ValueError(f"This score needs {' or '.join(methods)}, which the model lacks.")
    output, truth = np.asarray(getattr(model, found[0])(X)), np.asarray(unpadded(y))
    truth = labels("y", truth[:, 0] if truth.shape[1:] == (1,) else truth)
    if len(truth) != len(output):
        raise ValueError(f"X has {len(output)} rows, but y has {len(truth)}.")
    classes = labels("classes_", model.classes_) if hasattr(model, "classes_") else None
    if len(truth) and is_text(truth) != is_text(output if classes is None else classes):
        raise ValueError("Of y and the model's classes, one is text and one is numbers.")
    return Outcome(truth, output, row_weights(weight, len(truth)), classes)


def _regressed(model: Any, X: Any, y: Any, weight: Any) -> Outcome:
    output = np.asarray(model.predict(X), np.float64)
    try:
        truth = np.asarray(unpadded(y), np.float64)
    except ValueError as error:
        raise ValueError(f"A regressor needs numbers as labels: {error}") from None
    if not np.isfinite(truth).all():
        raise ValueError("y contains NaN or infinity.")
    output, truth = (a[:, None] if a.ndim == 1 else a for a in (output, truth))
    if truth.shape != output.shape:
        raise ValueError(f"y has shape {truth.shape}, but the predictions {output.shape}.")
    return Outcome(truth, output, row_weights(weight, len(truth)))


def _accuracy(comm: pc.Communicator, own: Outcome) -> Any:
    right = own.output == own.truth if len(own.truth) else np.empty(0)
    return weighted_mean(comm, right, own.weights)


def _two_classes(comm: pc.Communicator, name: str, own: Outcome) -> list[Any]:
    classes = all_classes(comm, own.truth, own.output if own.classes is None else own.classes)
    if len(classes) != 2:
        raise ValueError(f"{name} needs two classes, but y and the model have {len(classes)}.")
    return list(classes.tolist())


def _f1(comm: pc.Communicator, own: Outcome) -> Any:
    classes = _two_classes(comm, "f1", own)
    positive = 1 if 1 in classes else classes[1]
    actual, called = own.truth == positive, own.output == positive
    table = np.column_stack([actual & called, actual, called])
    hits, actuals, calls = weighted_mean(comm, table, own.weights)
    return 2 * hits / (actuals + calls) if hits else 0.0


def _roc_auc(comm: pc.Communicator, own: Outcome) -> Any:
    _two_classes(comm, "roc_auc", own)
    scores = own.output if own.output.ndim == 1 else own.output[:, 1]
    return roc_auc(own.truth, scores, comm, sample_weight=own.weights)


def _neg_log_loss(comm: pc.Communicator, own: Outcome) -> Any:
    return -log_loss(own.truth, own.output, comm, sample_weight=own.weights, labels=own.classes)


def _r2(comm: pc.Communicator, own: Outcome) -> Any:
    means = weighted_mean(comm, own.truth, own.weights)
    error, spread = (
        weighted_mean(comm, (own.truth - guess) ** 2, own.weights) for guess in (own.output, means)
    )
    return 1 - np.divide(error, spread, out=np.sign(error), where=spread > 0).mean()


def _neg_rmse(comm: pc.Communicator, own: Outcome) -> Any:
    return -np.sqrt(weighted_mean(comm, (own.truth - own.output) ** 2, own.weights)).mean()


def _neg_mae(comm: pc.Communicator, own: Outcome) -> Any:
    return -weighted_mean(comm, np.abs(own.truth - own.output), own.weights).mean()


# Each score's function, and the classifier's methods that can feed it. A regression has none.
SCORES: dict[str, tuple[Callable[[pc.Communicator, Outcome], Any], tuple[str, ...]]] = {
    "accuracy": (_accuracy, ("predict",)),
    "roc_auc": (_roc_auc, ("decision_function", "predict_proba")),
    "neg_log_loss": (_neg_log_loss, ("predict_proba",)),
    "f1": (_f1, ("predict",)),
    "r2": (_r2, ()),
    "neg_root_mean_squared_error": (_neg_rmse, ()),
    "neg_mean_absolute_error": (_neg_mae, ()),
}


class Scorer:
    """One of `SCORES`, bound to a communicator."""

    def __init__(self, name: str, comm: pc.Communicator | None) -> None:
        check_choice("name", name, *SCORES)
        self._name, self._comm = name, comm_or_serial(comm)

    def __call__(self, model: Any, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        score, methods = SCORES[self._name]

        def predict() -> Outcome:
            if methods:
                return _classified(model, X, y, sample_weight, methods)
            return _regressed(model, X, y, sample_weight)

        own = all_or_raise(self._comm, predict)
        require_same(self._comm, "scorer", {"name": self._name})
        return float(score(self._comm, own))

    def _accept_sample_weight(self) -> bool:
        """Tells a search to pass on the `sample_weight` of its fit."""
        return True

    def __repr__(self) -> str:
        return f"train.scorer({self._name!r})"


def scorer(name: str, comm: pc.Communicator | None) -> Callable[..., float]:
    """Return a scorer of all ranks' rows, for `scoring=` in scikit-learn's model selection.

    scikit-learn's own scorers see one rank's rows, so each rank would choose its own winner.

    Parameters
    ----------
    name : str
        "accuracy", "roc_auc", "neg_log_loss", "f1", "r2", "neg_root_mean_squared_error" or
        "neg_mean_absolute_error", as in scikit-learn. "roc_auc" and "f1" need two classes. For
        "f1" the positive one is 1, or the greater if neither is 1.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.

    Returns
    -------
    callable
        It takes a fitted model, this rank's `X` and `y`, and optionally `sample_weight`. It is
        collective, and returns the same score on every rank. Greater is better.

    Raises
    ------
    ValueError
        If `name` is not one of these.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
    >>> own = comm.shard(len(X))
    >>> model = train.LogisticRegression(comm=comm).fit(X[own], y[own])
    >>> train.scorer("roc_auc", comm)(model, X[own], y[own])
    1.0
    """
    return Scorer(name, comm)
