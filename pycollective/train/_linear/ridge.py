"""Least squares with an L2 penalty."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats, check_choice, check_integer, check_real
from pycollective.train._base.estimator import FitResult, MatrixLike, Monitor, Regressor, Rows
from pycollective.train._linear._losses import Squares
from pycollective.train._linear.base import result_dtype
from pycollective.train._linear.columns import blocks
from pycollective.train._linear.fitting import fit_linear
from pycollective.train._linear.least_squares import least_squares
from pycollective.train._storage import export

MOST_DIRECT_COLUMNS = 2000  # whose Gram matrix takes 32 MB


class Ridge(Regressor):
    """Least squares with an L2 penalty on the rows of all ranks, with scikit-learn's interface.

    It minimises Σ weight·(y − Xw − b)² + alpha·‖w‖².

    `fit` and `score` are collective, and leave the same model and score on every rank. Prediction
    does not communicate. Parameters are checked by `fit`.

    Parameters
    ----------
    alpha : float, default=1.0
        The penalty's strength. With 0, the "cholesky" solver gives the solution of least norm.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    solver : {"auto", "cholesky", "lbfgs"}, default="auto"
        "cholesky" sums the normal equations in one allreduce, or two if columns are nearly
        collinear. "lbfgs" iterates. "auto" takes the first for up to 2,000 columns.
    tol : float, default=1e-7
        "lbfgs" stops when the gradient's norm has fallen to `tol` times that at the start.
    max_iter : int or None, default=None
        The most iterations of "lbfgs". None means 15,000.
    comm : Communicator or None, default=None
        The ranks that fit one model to all their rows. None means only this process, even under a
        launcher.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    n_iter_ : ndarray of shape (1,)
        The number of iterations, which is 1 for "cholesky".
    solver_ : str
        The solver that was used.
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
    >>> model = train.Ridge(alpha=0, comm=comm).fit(X[own], y[own])
    >>> model.coef_.round(6).tolist()
    [1.0]
    """

    __module__ = "pycollective.train"
    coef_: NDArray[Any]
    intercept_: Any
    n_iter_: NDArray[np.int32]
    solver_: str
    _several_targets = True

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        solver: Literal["auto", "cholesky", "lbfgs"] = "auto",
        tol: float = 1e-7,
        max_iter: int | None = None,
        comm: pc.Communicator | None = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.comm = comm

    def _check_parameters(self) -> None:
        check_real("alpha", self.alpha)
        check_real("tol", self.tol)
        if self.max_iter is not None:
            check_integer("max_iter", self.max_iter, 0)
        check_choice("fit_intercept", self.fit_intercept, True, False)
        check_choice("solver", self.solver, "auto", "cholesky", "lbfgs")

    def _solve(self, comm: pc.Communicator, rows: Rows, monitor: Monitor) -> FitResult:
        y = np.asarray(rows.y[:, None] if rows.y.ndim == 1 else rows.y, np.float64)
        total, sums = comm.allreduce((float(rows.weights.sum()), rows.weights @ y))
        means = sums / total * self.fit_intercept
        narrow = rows.X.shape[1] <= MOST_DIRECT_COLUMNS
        direct = self.solver == "cholesky" or (self.solver == "auto" and narrow)
        solve = self._solve_directly if direct else self._iterate
        coef, intercept, outcome = solve(comm, rows._replace(y=y - means), monitor)

        dtype = result_dtype(comm, rows.X)
        coef, intercept = coef.astype(dtype), (intercept + means).astype(dtype)
        self.coef_ = coef[0] if len(coef) == 1 else coef
        self.intercept_ = intercept[0] if rows.y.ndim == 1 else intercept
        self.n_iter_ = np.array([outcome.iterations], np.int32)
        self.solver_ = "cholesky" if direct else "lbfgs"
        return outcome

    def _solve_directly(
        self, comm: pc.Communicator, rows: Rows, monitor: Monitor
    ) -> tuple[Floats, Floats, FitResult]:
        coef, intercept = least_squares(comm, rows, self.alpha, bool(self.fit_intercept))
        error = sum(
            (rows.weights[which] @ (block @ coef.T + intercept - rows.y[which]) ** 2).sum()
            for which, block in blocks(rows.X)
        )
        objective = comm.allreduce(float(error)) + self.alpha * float((coef**2).sum())
        if monitor.progress:
            monitor.progress(1, objective)
        return coef, intercept, FitResult(objective, 1, True, "The normal equations are solved.")

    def _iterate(
        self, comm: pc.Communicator, rows: Rows, monitor: Monitor
    ) -> tuple[Floats, Floats, FitResult]:
        return fit_linear(
            comm,
            rows,
            Squares(np.ascontiguousarray(rows.y), rows.weights, rows.y.shape[1]),
            monitor,
            l1=0,
            l2=2 * self.alpha,
            intercept=bool(self.fit_intercept),
            tol=self.tol,
            max_iter=15000 if self.max_iter is None else self.max_iter,
        )

    to_sklearn = export.to_sklearn

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Return the predicted target of each row.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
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
        >>> model = train.Ridge(alpha=0).fit(X, y)
        >>> model.predict([[3]]).round(6).tolist()
        [3.0]
        """
        values: NDArray[Any] = self._matrix(X) @ self.coef_.T + self.intercept_
        return values
