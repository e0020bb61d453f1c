"""The base classes of the estimators: checks of the input, scoring, and pickling."""

import copy
import gc
import numbers
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

import pycollective as pc
from pycollective.train._base.arguments import (
    Floats,
    all_classes,
    class_numbers,
    is_text,
    labels,
    row_weights,
    unpadded,
)
from pycollective.train._base.blas import shared_cores
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.pipelines import check_steps
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._storage.checkpoint import PathLike

E = TypeVar("E", bound="Estimator")
Matrix = Any  # a 2-d array or a CSR matrix, of float32 or float64
MatrixLike: TypeAlias = ArrayLike | scipy.sparse.spmatrix | scipy.sparse.sparray
Seed: TypeAlias = int | np.random.RandomState | None


class Rows(NamedTuple):
    """One rank's training data."""

    X: Matrix
    y: NDArray[Any]
    weights: Floats


class Monitor(NamedTuple):
    """What watches a fit: a progress callback, a checkpoint file, and rows to validate on."""

    progress: Callable[[int, float], object] | None = None  # takes the iteration and the objective
    checkpoint: PathLike | None = None
    validation: tuple[Any, Any, Any] | None = None  # X, y and weights or None; for the trees


class FitResult(NamedTuple):
    """How a fit ended."""

    objective: float
    iterations: int
    converged: bool
    message: str


def _plain(value: Any) -> Any:
    """Converts a parameter to a plain value that ranks can compare."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | list | tuple):
        return np.asarray(value).tolist()
    return value if isinstance(value, str | numbers.Real | None) else type(value).__name__


def _unit(x: Any) -> str:
    """Returns the unit of an array of quantities, which scikit-learn's conversion drops."""
    return str(getattr(x, "unit", getattr(x, "units", ""))) if isinstance(x, np.ndarray) else ""


def _is_a_rank() -> bool:
    """Whether this process has a communicator that it shares with others."""
    found = (x for x in gc.get_objects() if issubclass(type(x), pc.Communicator))
    return any(getattr(comm, "size", 1) > 1 for comm in found)


class Estimator(BaseEstimator):  # type: ignore[misc]
    """The base of all estimators. A subclass implements `_check_parameters` and `_solve`."""

    comm: pc.Communicator | None
    n_features_in_: int
    feature_names_in_: NDArray[np.object_]
    _several_targets = False
    _missing_values = False
    _private_state: tuple[str, ...] = ()  # what a fit sets, beside the public attributes
    _lost_comm = False  # pickling dropped a communicator of several ranks

    def _check_parameters(self) -> None:
        raise NotImplementedError

    def _solve(self, comm: pc.Communicator, rows: Rows, monitor: Monitor) -> FitResult:
        """Fits the model to checked rows, and sets the fitted attributes."""
        raise NotImplementedError

    def _check_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        return y

    def fit(self: E, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> E:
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

        Returns
        -------
        self
            The fitted estimator, which is the same on every rank.

        Raises
        ------
        ValueError
            If a parameter or any rank's data is invalid, or no rank has a row of positive weight.
        MismatchError
            If the ranks differ in their parameters, their columns, or the fitted steps of a
            pipeline before this estimator.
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
        outcome = self._fit(X, y, sample_weight, Monitor())
        if not outcome.converged:
            warnings.warn(f"{type(self).__name__}: {outcome.message}", ConvergenceWarning, 2)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: ArrayLike | None, monitor: Monitor) -> FitResult:
        """Fits the model. If that fails, it restores the estimator's earlier state."""
        before = dict(vars(self))
        try:
            return self._check_and_solve(X, y, sample_weight, monitor)
        except BaseException:
            self.__dict__ = before
            raise

    def _check_and_solve(
        self, X: Any, y: Any, sample_weight: ArrayLike | None, monitor: Monitor
    ) -> FitResult:
        if self.__dict__.pop("_lost_comm", False) and self.comm is None and _is_a_rank():
            raise ValueError(
                f"This {type(self).__name__} was fitted on several ranks, and pickling took its "
                "communicator away, so each rank would go on with its own rows alone. Call "
                "set_params(comm=comm), or set_params(comm=None) to fit in this process only."
            )
        comm = comm_or_serial(self.comm)

        def check() -> Rows:
            self._check_parameters()
            return self._check_rows(X, y, sample_weight, least=int(comm.size == 1))

        rows = all_or_raise(comm, check)
        check_steps(comm, f"{type(self).__name__}.fit")
        names = getattr(self, "feature_names_in_", None)
        settings = {
            "estimator": type(self).__name__,
            **self._settings(),
            "columns": rows.X.shape[1],
            "column names with checksum": names is not None
            and zlib.crc32(ascii([*names]).encode()),
            "y.shape[1:]": rows.y.shape[1:],
            "units of X and y": [_unit(X), _unit(y)],
        }
        require_same(comm, f"{type(self).__name__}.fit", settings)
        if not comm.allreduce(float(rows.weights.sum())):
            raise ValueError("There are no rows on any rank, or every sample weight is zero.")
        with shared_cores(comm):
            return self._solve(comm, rows, monitor)

    def _settings(self) -> dict[str, Any]:
        """Returns the parameters that must be the same on every rank."""
        return {name: _plain(value) for name, value in self.get_params(deep=False).items()}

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
        return validate_data(
            self, *data, accept_sparse="csr", dtype=dtypes, ensure_all_finite=finite, **options
        )

    def _matrix(self, X: Any, reset: bool = False) -> Matrix:
        if not reset:
            check_is_fitted(self)
        return self._validated(X, ensure_min_samples=0, reset=reset)

    def _stored(self) -> list[str]:
        """Names the attributes that a model file holds: arrays, numbers or strings."""
        return [name for name in vars(self) if name.endswith("_")] + [*self._private_state]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._missing_values
        tags.target_tags.multi_output = self._several_targets
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Drops the communicator of a fitted estimator.

        An unfitted one keeps it, and so cannot be pickled: in another process it would silently fit
        one rank's rows.
        """
        state = dict(super().__getstate__())
        if "n_features_in_" not in state:
            return state
        if getattr(self.comm, "size", 1) > 1:
            state["_lost_comm"] = True
        return {**state, "comm": None}

    def set_params(self: E, **params: Any) -> E:
        """Set parameters, as in scikit-learn.

        A fitted model is pickled without its communicator. To fit it again, give it one here.

        Parameters
        ----------
        **params
            New values, by the names that the constructor takes.

        Returns
        -------
        self
            The estimator.

        Raises
        ------
        ValueError
            If a name is not a parameter.

        Examples
        --------
        >>> import pycollective as pc
        >>> from pycollective import train
        >>> comm = pc.init()
        >>> train.Ridge().set_params(alpha=2.0, comm=comm).alpha
        2.0
        """
        super().set_params(**params)
        if "comm" in params:
            self.__dict__.pop("_lost_comm", None)
        return self

    def __sklearn_clone__(self: E) -> E:
        other: E = super().__sklearn_clone__()
        if self._lost_comm:
            other._lost_comm = True
        return other

    def __copy__(self: E) -> E:
        other = type(self).__new__(type(self))
        other.__dict__.update(vars(self))
        return other

    def __deepcopy__(self: E, memo: dict[int, Any]) -> E:
        other = memo[id(self)] = copy.copy(self)
        other.__dict__.update(copy.deepcopy(vars(self), memo))
        return other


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

        def count() -> tuple[float, float]:
            predicted, truth = self.predict(X), np.asarray(unpadded(y))
            truth = labels("y", truth[:, 0] if truth.shape[1:] == (1,) else truth)
            if len(truth) != len(predicted):
                raise ValueError(f"X has {len(predicted)} rows, but y has {len(truth)}.")
            if len(truth) and is_text(truth) != is_text(predicted):
                raise ValueError("Of y and the model's classes, one is text and one is numbers.")
            weights = row_weights(sample_weight, len(truth))
            return float(weights @ (predicted == truth)) if len(truth) else 0.0, float(
                weights.sum()
            )

        comm = comm_or_serial(self.comm)
        right, total = comm.allreduce(all_or_raise(comm, count))
        if not total:
            raise ValueError("There are no rows on any rank, or every sample weight is zero.")
        return float(right / total)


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

        def check() -> tuple[Floats, Floats, Floats]:
            predicted, truth = self.predict(X), self._check_targets(np.asarray(unpadded(y)))
            predicted, truth = (a[:, None] if a.ndim == 1 else a for a in (predicted, truth))
            if truth.shape != predicted.shape:
                raise ValueError(
                    f"y has shape {truth.shape}, but the predictions {predicted.shape}."
                )
            return predicted, truth, row_weights(sample_weight, len(truth))

        comm = comm_or_serial(self.comm)
        predicted, truth, weights = all_or_raise(comm, check)
        total, sums = comm.allreduce((float(weights.sum()), weights @ truth))
        if not total:
            raise ValueError("There are no rows on any rank, or every sample weight is zero.")
        own = weights @ (truth - predicted) ** 2, weights @ (truth - sums / total) ** 2
        error, spread = comm.allreduce(own)
        unexplained = np.divide(error, spread, out=np.sign(error), where=spread > 0)
        return float(1 - unexplained.mean())
