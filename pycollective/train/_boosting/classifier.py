"""Gradient-boosted trees for classification."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats, check_choice
from pycollective.train._base.estimator import Classifier, FitResult, Monitor, Rows
from pycollective.train._boosting.base import Boosting
from pycollective.train._boosting.fixed_point import group_sums
from pycollective.train._boosting.objective import Loss


def _decisions(scores: Floats) -> Floats:
    return scores[:, 0] if scores.shape[1] == 1 else scores


def _probabilities(scores: Floats) -> Floats:
    if scores.shape[1] == 1:
        return np.asarray(scipy.special.expit(scores * [-1, 1]))
    return np.asarray(scipy.special.softmax(scores, axis=1))


class HistGradientBoostingClassifier(Classifier, Boosting):
    """scikit-learn's HistGradientBoostingClassifier over the rows of all ranks.

    The trees are the same at any number of ranks, given the same rows in the same order and the
    same `random_state`, for which None counts as 0. X is dense or CSR. NaN marks a missing value,
    and an entry that a sparse row lacks is zero.

    scoring: early stopping goes by "loss" only.
    comm: a communicator, or None for one process.
    """

    __module__ = "pycollective.train"

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        learning_rate: float = 0.1,
        max_iter: int = 100,
        max_leaf_nodes: int | None = 31,
        max_depth: int | None = None,
        min_samples_leaf: int = 20,
        l2_regularization: float = 0.0,
        max_features: float = 1.0,
        max_bins: int = 255,
        warm_start: bool = False,
        early_stopping: bool | str = "auto",
        scoring: str = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: Any = None,
        class_weight: Mapping[Any, float] | str | None = None,
        comm: pc.Communicator | None = None,
    ) -> None:
        self.loss = loss
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.max_leaf_nodes = max_leaf_nodes
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.l2_regularization = l2_regularization
        self.max_features = max_features
        self.max_bins = max_bins
        self.warm_start = warm_start
        self.early_stopping = early_stopping
        self.scoring = scoring
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.class_weight = class_weight
        self.comm = comm

    def _check_parameters(self) -> None:
        check_choice("loss", self.loss, "log_loss")
        super()._check_parameters()

    def _class_totals(
        self, comm: pc.Communicator, y: NDArray[Any], weights: Floats, count: int
    ) -> Floats:
        return group_sums(comm, y, weights, count)

    def _solve(self, comm: pc.Communicator, rows: Rows, monitor: Monitor) -> FitResult:
        before = getattr(self, "classes_", np.empty(0))
        rows = self._encode(comm, rows)
        if self._is_warm() and before.tolist() != self.classes_.tolist():
            raise ValueError(
                f"With warm_start, y must have the classes {before}, not {self.classes_}."
            )
        count = len(self.classes_)
        loss = Loss("multinomial", count) if count > 2 else Loss("binomial")
        return self._boost(comm, rows, loss, monitor)

    def _classes(self, scores: Floats) -> NDArray[Any]:
        best = (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)
        classes: NDArray[Any] = self.classes_[best]
        return classes

    def decision_function(self, X: Any) -> Floats:
        """Each row's score for each class; of two classes, the second's log odds. Local."""
        return _decisions(self._scores(X))

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest class of each row. Local."""
        return self._classes(self._scores(X))

    def predict_proba(self, X: Any) -> Floats:
        """For each row, the probability of each of `classes_`. Local."""
        return _probabilities(self._scores(X))

    def staged_decision_function(self, X: Any) -> Iterator[Floats]:
        """`decision_function` after each iteration."""
        return map(_decisions, self._stages(X, each=True))

    def staged_predict(self, X: Any) -> Iterator[NDArray[Any]]:
        """`predict` after each iteration."""
        return map(self._classes, self._stages(X, each=True))

    def staged_predict_proba(self, X: Any) -> Iterator[Floats]:
        """`predict_proba` after each iteration."""
        return map(_probabilities, self._stages(X, each=True))
