"""The base classes of the estimators: checks of the input, and scoring."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

import pycollective as pc
from pycollective.train._base.arguments import (
    Floats,
    all_classes,
    class_numbers,
    labels,
    row_weights,
    unpadded,
)
from pycollective.train._base.blas import shared_cores
from pycollective.train._base.collective import Collective, unit
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._stats.scorers import Scorer
from pycollective.train._storage.checkpoint import PathLike
from pycollective.train._storage.memory import Memory

E = TypeVar("E", bound="Estimator")
Matrix = Any  # a 2-d array or a CSR matrix, of float32 or float64
MatrixLike: TypeAlias = ArrayLike | scipy.sparse.spmatrix | scipy.sparse.sparray
Seed: TypeAlias = int | np.random.RandomState | None
# How NumPy and pandas refuse a table with text or dates.
NOT_NUMBERS = re.compile("convert string to float|Cannot cast .* float|DateTime64|'Timestamp'")


class Rows(NamedTuple):
    """One rank's training data."""

    X: Matrix
    y: NDArray[Any]
    weights: Floats


class Monitor(NamedTuple):
    """What watches a fit: a progress callback, its checkpoints, and rows to validate on."""

    progress: Callable[[int, float], object] | None = None  # takes the iteration and the objective
    checkpoint: PathLike | None = None
    validation: tuple[Any, Any, Any] | None = None  # X, y and weights or None; for the trees
    memory: Memory | None = None


class FitResult(NamedTuple):
    """How a fit ended."""

    objective: float
    iterations: int
    converged: bool
    message: str


class Estimator(Collective):
    """The base of all estimators. A subclass implements `_check_parameters` and `_solve`."""

    _several_targets = False
    _missing_values = False

    def _check_parameters(self) -> None:
        raise NotImplementedError

    def _solve(self, comm: pc.Communicator, rows: Rows, monitor: Monitor) -> FitResult:
        """Fits the model to checked rows, and sets the fitted attributes."""
        raise NotImplementedError

    def _check_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        return y

    def fit(
        self: E,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        checkpoint: PathLike | None = None,
    ) -> E:
        """Fit one model to the rows of all ranks.

        Collective. An error is raised on every rank, and leaves the estimator as it was.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            This rank's rows. There may be none.
        y : array-like of shape (n_samples,)
            Their labels or targets. `Ridge` also takes shape (n_samples, n_targets).
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 0 or more for each of this rank's rows. The default is 1.
        checkpoint : str or path, optional
            A file on rank 0 to which progress is saved. If it exists, the fit resumes from it, at
            any rank count. `Ridge` writes none with its "cholesky" solver, which takes one step.

        Returns
        -------
        self
            The fitted estimator, which is the same on every rank.

        Raises
        ------
        ValueError
            If a parameter or any rank's data is invalid, no rank has a row of positive weight, or
            the checkpoint is of other data or parameters.
        MismatchError
            If the ranks differ in their parameters, their columns, or the fitted steps of a
            pipeline before this estimator, or only some give `checkpoint`.
        MemoryError
            If the model would not fit in the host's memory.

        Warns
        -----
        ConvergenceWarning
            If the solver stops before it has converged.

        Examples
        --------
        >>> import pycollective as pc
        >>> from pycollective import train
        >>> comm = pc.init()
        >>> X, y = [[0], [1], [4], [5]], [0, 1, 4, 5]
        >>> own = comm.shard(len(X))
        >>> model = train.Ridge(comm=comm).fit(X[own], y[own])
        >>> model.n_features_in_
        1
        """
        outcome = self._fit(X, y, sample_weight, Monitor(checkpoint=checkpoint))
        if not outcome.converged:
            warnings.warn(f"{type(self).__name__}: {outcome.message}", ConvergenceWarning, 2)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: ArrayLike | None, monitor: Monitor) -> FitResult:
        """Fits the model. If that fails, it restores the estimator's earlier state."""
        with self._restored_on_error():
            return self._check_and_solve(X, y, sample_weight, monitor)

    def _check_and_solve(
        self, X: Any, y: Any, sample_weight: ArrayLike | None, monitor: Monitor
    ) -> FitResult:
        comm = self._begin_fit()

        def check() -> Rows:
            self._check_parameters()
            if not isinstance(monitor.checkpoint, str | os.PathLike | None):
                raise TypeError(f"checkpoint={monitor.checkpoint!r} must be a path or None.")
            return self._check_rows(X, y, sample_weight, least=int(comm.size == 1))

        rows = all_or_raise(comm, check)
        facts = {"y.shape[1:]": rows.y.shape[1:], "units of X and y": [unit(X), unit(y)]}
        self._agree(comm, {**facts, "a checkpoint": monitor.checkpoint is not None})
        if not comm.allreduce(float(rows.weights.sum())):
            raise ValueError("There are no rows on any rank, or every sample weight is zero.")
        with shared_cores(comm):
            return self._solve(comm, rows, monitor)

    def _check_rows(self, X: Any, y: Any, sample_weight: ArrayLike | None, least: int) -> Rows:
        if not least and getattr(X, "shape", ())[:1] == getattr(y, "shape", ())[:1] == (0,):
            # scikit-learn's check of y refuses an empty array
            return Rows(self._matrix(X, reset=True), np.asarray(y), np.empty(0))
        matrix, targets = self._validated(
            X, unpadded(y), ensure_min_samples=least, multi_output=self._several_targets
        )
        weights = row_weights(sample_weight, matrix.shape[0])
        return Rows(matrix, self._check_targets(targets), weights)

    def _validated(self, *data: Any, **options: Any) -> Any:
        dtypes, finite = [np.float64, np.float32], not self._missing_values
        try:
            return validate_data(
                self, *data, accept_sparse="csr", dtype=dtypes, ensure_all_finite=finite, **options
            )
        except (ValueError, TypeError) as error:
            if not NOT_NUMBERS.search(str(error)) or self._missing_values:
                raise
            raise ValueError(
                f"{type(self).__name__} takes only numbers, so put train.TableEncoder(comm=comm) "
                f"before it in a pipeline: {error}"
            ) from error

    def _matrix(self, X: Any, reset: bool = False) -> Matrix:
        if not reset:
            check_is_fitted(self)
            X = self._own_columns(X)
        return self._validated(X, ensure_min_samples=0, reset=reset)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._missing_values
        tags.target_tags.multi_output = self._several_targets
        return tags


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    class_weight: Mapping[Any, float] | str | None
    classes_: NDArray[Any]

    def _check_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a shard may well have more classes than half its rows
            kind = type_of_target(y, input_name="y")
        if kind not in ("binary", "multiclass"):
            raise ValueError(
                f"Unknown label type: {kind}. A classifier needs classes: whole numbers or text."
            )
        return labels("y", y)

    def _encode(self, comm: pc.Communicator, rows: Rows) -> Rows:
        """Sets `classes_`. Returns the rows with numbered classes, and `class_weight` applied."""
        classes = all_classes(comm, rows.y)
        y = class_numbers(classes, rows.y)
        totals = self._class_totals(comm, y, rows.weights, len(classes))
        factors = self._class_factors(classes.tolist(), totals)
        if np.count_nonzero(totals * factors) < 2:
            raise ValueError(
                f"{type(self).__name__} needs rows of at least two classes, but all ranks together "
                f"have only one class with any weight: {classes[np.argmax(totals * factors)]}."
            )
        self.classes_ = classes
        return Rows(rows.X, y, rows.weights * factors[y])

    def _class_totals(
        self, comm: pc.Communicator, y: NDArray[Any], weights: Floats, count: int
    ) -> Floats:
        totals: Floats = comm.allreduce(np.bincount(y, weights, count).astype(np.float64))
        return totals

    def _class_factors(self, classes: list[Any], totals: Floats) -> Floats:
        given = {} if self.class_weight is None else self.class_weight
        if isinstance(given, str) and given == "balanced":
            factors: Floats = totals.sum() / len(classes) / np.where(totals > 0, totals, 1)
            return factors
        if not isinstance(given, Mapping):
            raise ValueError(f"class_weight={given!r} must be None, 'balanced' or a dict.")
        if (unknown := given.keys() - set(classes)) and set(classes) - given.keys():
            raise ValueError(f"class_weight names {unknown}, which no rank's y holds.")
        factors = np.array([given.get(name, 1) for name in classes], np.float64)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError("class_weight must be finite and not negative.")
        return factors

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy over the rows of all ranks.

        Collective.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            This rank's rows. There may be none.
        y : array-like of shape (n_samples,)
            Their true labels.
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 0 or more for each of this rank's rows. The default is 1.

        Returns
        -------
        float
            The weighted share of rows that are predicted rightly, the same on every rank.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If any rank's data is invalid, or no rank has a row of positive weight.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.LogisticRegression().fit(X, y)
        >>> model.score(X, ["a", "b", "b", "b"])
        0.75
        """
        return Scorer("accuracy", self.comm)(self, X, y, sample_weight)


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    def _check_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        try:
            targets = np.asarray(y, np.float64)
        except ValueError as error:
            raise ValueError(f"A regressor needs numbers as labels: {error}") from None
        if not np.isfinite(targets).all():
            raise ValueError("y contains NaN or infinity.")
        return targets

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R², the coefficient of determination, over the rows of all ranks.

        Collective.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            This rank's rows. There may be none.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their true targets.
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 0 or more for each of this rank's rows. The default is 1.

        Returns
        -------
        float
            R², or its mean over several targets. It is the same on every rank.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If any rank's data is invalid, or no rank has a row of positive weight.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], [0, 1, 4, 5]
        >>> model = train.Ridge().fit(X, y)
        >>> round(model.score(X, y), 3)
        0.997
        """
        return Scorer("r2", self.comm)(self, X, y, sample_weight)
