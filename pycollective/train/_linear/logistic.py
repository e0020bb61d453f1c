"""Logistic regression, binary and multinomial."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats, check_choice, check_integer, check_real
from pycollective.train._base.estimator import FitResult, Monitor, Rows
from pycollective.train._linear.base import LinearClassifier, Loss, fit_linear, result_dtype


def _binary(rows: Rows) -> Loss:
    signs = 1.0 - 2 * rows.y
    signed_weights = signs * rows.weights

    def loss(scores: Floats, which: slice) -> tuple[float, Floats]:
        negated = scores[0] * signs[which]
        small, excess = np.exp(-np.abs(negated)), np.maximum(negated, 0)
        value = rows.weights[which] @ (np.log1p(small) + excess)
        errors = np.maximum(small, negated > 0) / (1 + small)
        return float(value), (errors * signed_weights[which])[None]

    return loss


def _softmax(rows: Rows) -> Loss:
    def loss(scores: Floats, which: slice) -> tuple[float, Floats]:
        weights = rows.weights[which]
        truth = rows.y[which], np.arange(len(weights))
        scores -= scores.max(axis=0)
        right = scores[truth]
        np.exp(scores, out=scores)
        totals = scores.sum(axis=0)
        scores *= weights / totals
        scores[truth] -= weights
        return float(weights @ (np.log(totals) - right)), scores

    return loss


class LogisticRegression(LinearClassifier):
    """scikit-learn's LogisticRegression over the rows of all ranks, by L-BFGS or OWL-QN.

    It minimises Σ weight·log loss + (l1_ratio·‖w‖₁ + ½(1 − l1_ratio)·‖w‖²) / C. The intercept is
    not penalised, and more than two classes get a softmax.

    tol: it stops when the gradient's norm has fallen to tol times that at the start.
    solver, random_state: accepted as scikit-learn's are, and without effect.
    comm: a communicator, or None for one process.
    """

    __module__ = "pycollective.train"

    def __init__(
        self,
        *,
        C: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        tol: float = 1e-6,
        max_iter: int = 1000,
        warm_start: bool = False,
        solver: str = "lbfgs",
        random_state: Any = None,
        comm: pc.Communicator | None = None,
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.solver = solver
        self.random_state = random_state
        self.comm = comm

    def _check_parameters(self) -> None:
        if not (isinstance(self.C, float) and math.isinf(self.C) and self.C > 0):
            check_real("C", self.C, positive=True)
        check_real("l1_ratio", self.l1_ratio, 1)
        check_real("tol", self.tol)
        check_integer("max_iter", self.max_iter, 0)
        check_choice("fit_intercept", self.fit_intercept, True, False)
        check_choice("warm_start", self.warm_start, True, False)

    def _solve(self, comm: pc.Communicator, rows: Rows, monitor: Monitor) -> FitResult:
        rows = self._encode(comm, rows)
        outputs = len(self.classes_) if len(self.classes_) > 2 else 1
        fits = np.shape(getattr(self, "coef_", ())) == (outputs, rows.X.shape[1])
        coef, intercept, outcome = fit_linear(
            comm,
            rows,
            _binary(rows) if outputs == 1 else _softmax(rows),
            outputs,
            monitor,
            l1=self.l1_ratio / self.C,
            l2=(1 - self.l1_ratio) / self.C,
            intercept=bool(self.fit_intercept),
            start=(self.coef_, self.intercept_) if self.warm_start and fits else None,
            tol=self.tol,
            max_iter=self.max_iter,
        )
        if outputs > 1:  # a softmax leaves their sum free
            intercept -= intercept.mean()
        dtype = result_dtype(comm, rows.X)
        self.coef_, self.intercept_ = coef.astype(dtype), intercept.astype(dtype)
        self.n_iter_ = np.array([outcome.iterations], np.int32)
        return outcome

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """The logarithm of `predict_proba`, without its underflow. Local."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        logarithms: NDArray[Any] = scipy.special.log_softmax(scores, axis=1)
        return logarithms

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """For each row, the probability of each of `classes_`. Local."""
        probabilities: NDArray[Any] = np.exp(self.predict_log_proba(X))
        return probabilities
