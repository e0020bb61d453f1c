"""Logistic regression, binary and multinomial."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import scipy.special
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import check_choice, check_integer, check_real
from pycollective.train._base.estimator import FitResult, MatrixLike, Monitor, Rows, Seed
from pycollective.train._linear._losses import Logistic, Softmax
from pycollective.train._linear.base import LinearClassifier, result_dtype
from pycollective.train._linear.fitting import fit_linear


class LogisticRegression(LinearClassifier):
    """Logistic regression on the rows of all ranks, with scikit-learn's interface.

    It minimises Σ weight·log loss + (l1_ratio·‖w‖₁ + ½(1 − l1_ratio)·‖w‖²) / C, by L-BFGS, or by
    OWL-QN if there is an L1 penalty. More than two classes get a softmax.

    `fit` and `score` are collective, and leave the same model and score on every rank. Prediction
    does not communicate. Parameters are checked by `fit`.

    Parameters
    ----------
    C : float, default=1.0
        The inverse of the penalty's strength. `np.inf` means no penalty.
    l1_ratio : float, default=0.0
        The L1 part of the penalty: 0 for L2, 1 for L1, or between for an elastic net.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    class_weight : dict, "balanced" or None, default=None
        A factor on the weight of each class's rows. "balanced" gives every class the same total
        weight over all ranks.
    tol : float or "auto", default="auto"
        The fit stops when the gradient's norm has fallen to `tol` times that at the start. "auto"
        is 1e-6, but a large fit to scaled or indicator columns also stops when the last quarter of
        its iterations have lowered the objective by less than 2e-5 of itself.
    max_iter : int, default=1000
        The most iterations.
    warm_start : bool, default=False
        Whether `fit` starts from the last fit's coefficients.
    solver : str, default="lbfgs"
        Has no effect. It is accepted because scikit-learn has it.
    random_state : int, RandomState or None, default=None
        Has no effect. It is accepted because scikit-learn has it.
    comm : Communicator or None, default=None
        The ranks that fit one model to all their rows. None means only this process, even under a
        launcher.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels of all ranks.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients. Two classes have one row, for the second class.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.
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
    >>> model = train.LogisticRegression(comm=comm).fit(X[own], y[own])
    >>> model.predict([[0.5], [6]]).tolist()
    ['a', 'b']
    """

    __module__ = "pycollective.train"
    n_iter_: NDArray[np.int32]

    def __init__(
        self,
        *,
        C: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        tol: float | Literal["auto"] = "auto",
        max_iter: int = 1000,
        warm_start: bool = False,
        solver: str = "lbfgs",
        random_state: Seed = None,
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
        check_real("tol", 0 if self.tol == "auto" else self.tol)
        check_integer("max_iter", self.max_iter, 0)
        check_choice("fit_intercept", self.fit_intercept, True, False)
        check_choice("warm_start", self.warm_start, True, False)

    def _solve(self, comm: pc.Communicator, rows: Rows, monitor: Monitor) -> FitResult:
        rows = self._encode(comm, rows)
        outputs = len(self.classes_) if len(self.classes_) > 2 else 1
        fits = np.shape(getattr(self, "coef_", ())) == (outputs, rows.X.shape[1])
        kind = Logistic if outputs == 1 else Softmax
        coef, intercept, outcome = fit_linear(
            comm,
            rows,
            kind(rows.y[:, None].astype(np.float64), rows.weights, outputs),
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

    def predict_log_proba(self, X: MatrixLike) -> NDArray[Any]:
        """Return the logarithm of `predict_proba`, computed without underflow.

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
        >>> model = train.LogisticRegression().fit(X, y)
        >>> model.predict_log_proba([[2.5]]).round(2).tolist()
        [[-0.69, -0.69]]
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        logarithms: NDArray[Any] = scipy.special.log_softmax(scores, axis=1)
        return logarithms

    def predict_proba(self, X: MatrixLike) -> NDArray[Any]:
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
        >>> model = train.LogisticRegression().fit(X, y)
        >>> model.predict_proba([[2.5]]).round(2).tolist()
        [[0.5, 0.5]]
        """
        probabilities: NDArray[Any] = np.exp(self.predict_log_proba(X))
        return probabilities
