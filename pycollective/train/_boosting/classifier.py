"""Gradient-boosted trees for classification."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import scipy.special
from numpy.typing import ArrayLike, NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats, check_choice, class_numbers
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.estimator import (
    Classifier,
    FitResult,
    MatrixLike,
    Monitor,
    Rows,
    Seed,
)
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
    """Gradient-boosted trees that classify the rows of all ranks, with scikit-learn's interface.

    The trees are the same at any number of ranks, given the same rows in the same order and the
    same `random_state`. X is dense, CSR or a DataFrame. NaN marks a missing value, and an entry
    that a sparse row lacks is zero.

    `fit` and `score` are collective, and leave the same model and score on every rank. Prediction
    does not communicate. Parameters are checked by `fit`.

    Parameters
    ----------
    loss : {"log_loss"}, default="log_loss"
        The loss. More than two classes get a softmax, and a tree each in every iteration.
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
        only fall, and 0 for no constraint. It needs two classes.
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
    class_weight : dict, "balanced" or None, default=None
        A factor on the weight of each class's rows. "balanced" gives every class the same total
        weight over all ranks.
    comm : Communicator or None, default=None
        The ranks that fit one model to all their rows. None means only this process, even under a
        launcher.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels of all ranks.
    n_iter_ : int
        The number of iterations.
    n_trees_per_iteration_ : int
        One, or the number of classes if there are more than two.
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
    >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
    >>> own = comm.shard(len(X))
    >>> model = train.HistGradientBoostingClassifier(min_samples_leaf=1, comm=comm)
    >>> model.fit(X[own], y[own]).predict([[0], [6]]).tolist()
    ['a', 'b']
    """

    __module__ = "pycollective.train"

    def __init__(
        self,
        loss: Literal["log_loss"] = "log_loss",
        *,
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
        weights, rows = rows.weights, self._encode(comm, rows)
        if self._is_warm() and before.tolist() != self.classes_.tolist():
            raise ValueError(
                f"With warm_start, y must have the classes {before}, not {self.classes_}."
            )
        if own := self._own_validation(comm, monitor):
            totals = self._class_totals(comm, rows.y, weights, len(self.classes_))
            y = all_or_raise(comm, partial(self._known_classes, own.y))
            own = Rows(
                own.X, y, own.weights * self._class_factors(self.classes_.tolist(), totals)[y]
            )
        return self._boost(comm, rows, own, monitor)

    def _known_classes(self, y: NDArray[Any]) -> NDArray[np.int64]:
        if unknown := set(y.tolist()) - set(self.classes_.tolist()):
            raise ValueError(f"y_val has the label {min(unknown)!r}, which no rank's y holds.")
        return class_numbers(self.classes_, y)

    def _loss(self) -> Loss:
        count = len(self.classes_)
        return Loss("multinomial", count) if count > 2 else Loss("binomial")

    def _classes(self, scores: Floats) -> NDArray[Any]:
        best = (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)
        classes: NDArray[Any] = self.classes_[best]
        return classes

    def decision_function(self, X: MatrixLike) -> Floats:
        """Return each row's raw score for each class.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes there is one score, the log odds of the second.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.HistGradientBoostingClassifier(min_samples_leaf=1).fit(X, y)
        >>> (model.decision_function([[0], [5]]) > 0).tolist()
        [False, True]
        """
        return _decisions(self._scores(X))

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Return the likeliest class of each row.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples,)
            One of `classes_` for each row.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.HistGradientBoostingClassifier(min_samples_leaf=1).fit(X, y)
        >>> model.predict([[0], [5]]).tolist()
        ['a', 'b']
        """
        return self._classes(self._scores(X))

    def predict_proba(self, X: MatrixLike) -> Floats:
        """Return each row's probability of each class.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.HistGradientBoostingClassifier(min_samples_leaf=1).fit(X, y)
        >>> model.predict_proba([[5]]).round(2).tolist()
        [[0.0, 1.0]]
        """
        return _probabilities(self._scores(X))

    def staged_decision_function(self, X: MatrixLike) -> Iterator[Floats]:
        """Yield the result of `decision_function` after each boosting iteration.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Yields
        ------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes there is one score, the log odds of the second.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.HistGradientBoostingClassifier(min_samples_leaf=1).fit(X, y)
        >>> next(model.staged_decision_function([[5]])).round(2).tolist()
        [0.2]
        """
        return map(_decisions, self._stages(X, each=True))

    def staged_predict(self, X: MatrixLike) -> Iterator[NDArray[Any]]:
        """Yield the result of `predict` after each boosting iteration.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Yields
        ------
        ndarray of shape (n_samples,)
            One of `classes_` for each row.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.HistGradientBoostingClassifier(min_samples_leaf=1).fit(X, y)
        >>> next(model.staged_predict([[5]])).tolist()
        ['b']
        """
        return map(self._classes, self._stages(X, each=True))

    def staged_predict_proba(self, X: MatrixLike) -> Iterator[Floats]:
        """Yield the result of `predict_proba` after each boosting iteration.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Yields
        ------
        ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.HistGradientBoostingClassifier(min_samples_leaf=1).fit(X, y)
        >>> next(model.staged_predict_proba([[5]])).round(2).tolist()
        [[0.45, 0.55]]
        """
        return map(_probabilities, self._stages(X, each=True))
