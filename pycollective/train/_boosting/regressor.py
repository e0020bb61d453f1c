"""Gradient-boosted trees for regression."""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

import pycollective as pc
from pycollective.train._base.arguments import Floats, check_choice, check_real
from pycollective.train._base.estimator import FitResult, MatrixLike, Monitor, Regressor, Rows, Seed
from pycollective.train._boosting.base import Boosting
from pycollective.train._boosting.objective import Loss

LOSSES = ("squared_error", "absolute_error", "quantile", "poisson", "gamma")


class HistGradientBoostingRegressor(Regressor, Boosting):
    """Gradient-boosted regression trees on the rows of all ranks, with scikit-learn's interface.

    The trees are the same at any number of ranks, given the same rows in the same order and the
    same `random_state`. X is dense, CSR or a DataFrame. NaN marks a missing value, and an entry
    that a sparse row lacks is zero.

    `fit` and `score` are collective, and leave the same model and score on every rank. Prediction
    does not communicate. Parameters are checked by `fit`.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "quantile", "poisson", "gamma"}
        The loss, by default "squared_error". "poisson" needs targets of 0 or more, and "gamma"
        targets above 0.
    quantile : float or None, default=None
        The level for loss="quantile", above 0 and below 1.
    learning_rate : float, default=0.1
        The factor on each tree's values.
    max_iter : int, default=100
        The most boosting iterations.
    max_leaf_nodes : int or None, default=31
        The most leaves of a tree. None means no limit.
    max_depth : int or None, default=None
        The most splits from the root to a leaf. None means no limit.
    min_samples_leaf : int, default=20
        The fewest rows of a leaf, over all ranks. Rows of weight 0 do not count.
    l2_regularization : float, default=0.0
        The strength of the L2 penalty on the leaves' values.
    max_features : float, default=1.0
        The share of the features, drawn at random, that each split may choose from.
    max_bins : int, default=255
        The most bins of a column of numbers, from 2 to 255. Missing values get one more.
    categorical_features : "from_dtype", list or None, default="from_dtype"
        The columns that hold categories, by name, by index or as a mask. "from_dtype" means a
        DataFrame's columns of text or of dtype "category". An unseen category counts as missing.
    monotonic_cst : array-like, dict or None, default=None
        For each column, or by its name: 1 if the prediction may only rise with it, -1 if it may
        only fall, and 0 for no constraint.
    warm_start : bool, default=False
        Whether `fit` adds trees to those of the last fit, up to `max_iter` iterations in all.
    early_stopping : "auto" or bool, default="auto"
        Whether to stop once the loss has stopped falling. "auto" does so if all ranks have more
        than 10,000 rows in total, or `fit` is given `X_val`.
    scoring : {"loss"}, default="loss"
        What early stopping measures. Only the loss is supported.
    validation_fraction : float, int or None, default=0.1
        The share or number of rows that early stopping holds out, without stratifying. With None it
        measures the training rows.
    n_iter_no_change : int, default=10
        Early stopping ends the fit after this many iterations without progress.
    tol : float, default=1e-7
        The least fall in the loss that counts as progress.
    verbose : int, default=0
        If above 0, rank 0 prints the loss after each iteration.
    random_state : int, RandomState or None, default=None
        The seed for sampling rows and features. None counts as 0.
    comm : Communicator or None, default=None
        The ranks that fit one model to all their rows. None means only this process, even under a
        launcher.

    Attributes
    ----------
    n_iter_ : int
        The number of iterations.
    n_trees_per_iteration_ : int
        Always 1.
    do_early_stopping_ : bool
        Whether early stopping was in use.
    train_score_ : ndarray of shape (n_iterations + 1,)
        Minus the training loss, before the first iteration and after each. It is empty without
        early stopping.
    validation_score_ : ndarray of shape (n_iterations + 1,)
        The same for the validation rows. It is empty if there are none.
    is_categorical_ : ndarray of shape (n_features,)
        Whether each column holds categories.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of what all splits gained on the training rows.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if `X` had names that are all strings.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> X, y = [[0], [1], [4], [5]], [0, 1, 4, 5]
    >>> own = comm.shard(len(X))
    >>> model = train.HistGradientBoostingRegressor(min_samples_leaf=1, comm=comm)
    >>> model.fit(X[own], y[own]).predict([[4]]).round(2).tolist()
    [4.0]
    """

    __module__ = "pycollective.train"

    def __init__(
        self,
        loss: Literal[
            "squared_error", "absolute_error", "quantile", "poisson", "gamma"
        ] = "squared_error",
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
        categorical_features: Collection[int | str] | Literal["from_dtype"] | None = "from_dtype",
        monotonic_cst: ArrayLike | Mapping[str, int] | None = None,
        warm_start: bool = False,
        early_stopping: bool | Literal["auto"] = "auto",
        scoring: Literal["loss"] = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: Seed = None,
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
        self.categorical_features = categorical_features
        self.monotonic_cst = monotonic_cst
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
        own = self._own_validation(comm, monitor)
        if self.loss in ("poisson", "gamma"):
            self._check_signs(comm, rows, "y")
            if own:
                self._check_signs(comm, own, "y_val")
        return self._boost(comm, rows, own, monitor)

    def _check_signs(self, comm: pc.Communicator, rows: Rows, name: str) -> None:
        y = rows.y[rows.weights > 0].astype(np.float64, copy=False)
        below, zero, above = comm.allreduce(tuple(int(x.sum()) for x in (y < 0, y == 0, y > 0)))
        if self.loss == "gamma" and below + zero:
            raise ValueError(f"loss='gamma' needs every {name} above 0.")
        if below or (name == "y" and not above):
            raise ValueError(f"loss='poisson' needs no {name} below 0, and some y above.")

    def _loss(self) -> Loss:
        return Loss(self.loss, 1, float(self.quantile or 0) if self.loss == "quantile" else 0.5)

    def _values(self, scores: Floats) -> Floats:
        return np.exp(scores[:, 0]) if self.loss in ("poisson", "gamma") else scores[:, 0]

    def predict(self, X: MatrixLike) -> Floats:
        """Return the predicted target of each row.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], [0, 1, 4, 5]
        >>> model = train.HistGradientBoostingRegressor(min_samples_leaf=1).fit(X, y)
        >>> model.predict([[4]]).round(2).tolist()
        [4.0]
        """
        return self._values(self._scores(X))

    def staged_predict(self, X: MatrixLike) -> Iterator[Floats]:
        """Yield the result of `predict` after each boosting iteration.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Yields
        ------
        ndarray of shape (n_samples,)
            The predictions.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], [0, 1, 4, 5]
        >>> model = train.HistGradientBoostingRegressor(min_samples_leaf=1).fit(X, y)
        >>> next(model.staged_predict([[4]])).round(2).tolist()
        [2.65]
        """
        return map(self._values, self._stages(X, each=True))
