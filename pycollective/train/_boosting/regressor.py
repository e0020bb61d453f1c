"""Gradient-boosted trees for regression."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import pycollective as pc
from pycollective.train._base.arguments import Floats, check_choice, check_real
from pycollective.train._base.estimator import FitResult, Monitor, Regressor, Rows
from pycollective.train._boosting.base import Boosting
from pycollective.train._boosting.objective import Loss

LOSSES = ("squared_error", "absolute_error", "quantile", "poisson", "gamma")


class HistGradientBoostingRegressor(Regressor, Boosting):
    """scikit-learn's HistGradientBoostingRegressor over the rows of all ranks.

    The trees are the same at any number of ranks, given the same rows in the same order and the
    same `random_state`, for which None counts as 0. X is dense or CSR. NaN marks a missing value,
    and an entry that a sparse row lacks is zero.

    scoring: early stopping goes by "loss" only.
    comm: a communicator, or None for one process.
    """

    __module__ = "pycollective.train"

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        quantile: float | None = None,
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
        comm: pc.Communicator | None = None,
    ) -> None:
        self.loss = loss
        self.quantile = quantile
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
        self.comm = comm

    def _check_parameters(self) -> None:
        check_choice("loss", self.loss, *LOSSES)
        if self.loss == "quantile" and check_real("quantile", self.quantile, 1, positive=True) == 1:
            raise ValueError(f"quantile={self.quantile} must be above 0 and below 1.")
        super()._check_parameters()

    def _solve(self, comm: pc.Communicator, rows: Rows, monitor: Monitor) -> FitResult:
        if self.loss in ("poisson", "gamma"):
            y = rows.y[rows.weights > 0]
            below, zero, above = comm.allreduce(tuple(int(x.sum()) for x in (y < 0, y == 0, y > 0)))
            if self.loss == "gamma" and below + zero:
                raise ValueError("loss='gamma' needs every y above 0.")
            if below or not above:
                raise ValueError("loss='poisson' needs no y below 0, and some above.")
        level = float(self.quantile or 0) if self.loss == "quantile" else 0.5
        return self._boost(comm, rows, Loss(self.loss, 1, level), monitor)

    def _values(self, scores: Floats) -> Floats:
        return np.exp(scores[:, 0]) if self.loss in ("poisson", "gamma") else scores[:, 0]

    def predict(self, X: Any) -> Floats:
        """The fitted value of each row. Local."""
        return self._values(self._scores(X))

    def staged_predict(self, X: Any) -> Iterator[Floats]:
        """`predict` after each iteration."""
        return map(self._values, self._stages(X, each=True))
