"""Fits a linear model by L-BFGS, and predicts with one.

The solver works on centred and rescaled columns, which changes the variables but not the objective.
Columns of very different units then cost it no iterations, and X is not copied.

No one scale suits a column with outliers. A classifier's loss on such a row is flat on one side and
very steep on the other, and the optimum may or may not lie at the bend. So, as in an interior-point
method, the row's scores are first scaled down to those of a nearer row, and restored in stages.
"""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.estimator import (
    Classifier,
    FitResult,
    Matrix,
    MatrixLike,
    Monitor,
    Rows,
)
from pycollective.train._linear import version_1
from pycollective.train._linear.columns import Columns, blocks
from pycollective.train._optimize.lbfgs import MinimizeResult, solve
from pycollective.train._storage import export
from pycollective.train._storage.checkpoint import Checkpoint, State

# Stages are used if a cell is over FAR times its column's scale from the centre. Each stage lets
# outliers lie STAGE times as far out as the one before.
FAR, STAGE = 1000, 30

# Takes scores, of shape (outputs, rows), and which rows they are. Returns their summed loss and its
# derivative by each score, and may overwrite the scores.
Loss = Callable[[Floats, slice], tuple[float, Floats]]


def check_memory(comm: pc.Communicator, width: int, outputs: int, copies: float) -> None:
    """Raises MemoryError on every rank if `copies` arrays like the model would not fit."""

    def check() -> None:
        needed = 8 * width * outputs * copies * comm.local_size
        if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise MemoryError(
                f"A model of {outputs:,} × {width:,} weights needs about {needed / 2**30:,.0f} GiB "
                f"to train, but this host has {present / 2**30:,.0f}. Is a feature index wrong?"
            )

    all_or_raise(comm, check)


class _Fit:
    """The current coefficients, and the runs of L-BFGS that improve them."""

    def __init__(
        self,
        comm: pc.Communicator,
        rows: Rows,
        loss: Loss,
        monitor: Monitor,
        start: tuple[Floats, Floats],
        penalties: tuple[float, float],
        intercept: bool,
        tol: float,
    ) -> None:
        self._comm, self._loss, self._monitor, self._tol = comm, loss, monitor, tol
        self._X = rows.X.astype(np.float64, copy=False) if scipy.sparse.issparse(rows.X) else rows.X
        self._total = comm.allreduce(float(rows.weights.sum()))
        (self._l1, self._l2), self._intercept = penalties, intercept
        self.coef, self.offsets = start
        self.iterations = 0
        self._first_norm = 0.0  # of the gradient, where the first stage began
        self._file = Checkpoint(monitor.checkpoint, comm, "L-BFGS")

    def units(self, columns: Columns) -> tuple[Floats, Floats]:
        """Returns the centres and scales of the solver's variables."""
        centres = columns.means * self._intercept
        return centres, np.sqrt(columns.scales(centres) ** 2 + self._l2 / self._total)

    def _losses(
        self, coef: Floats, offsets: Floats, factors: Floats | None
    ) -> Iterator[tuple[Matrix, float, Floats]]:
        for which, block in blocks(self._X):
            scores = np.ascontiguousarray((block @ coef.T).T)
            scores += offsets[:, None]
            if factors is None:
                yield block, *self._loss(scores, which)
            else:
                value, slopes = self._loss(scores * factors[which], which)
                yield block, value, slopes * factors[which]

    def gradient_weighted_columns(self) -> Columns:
        """Returns the column statistics, with each row weighted by the derivative of its loss."""
        slopes = [
            abs(slopes).sum(axis=0) for *_, slopes in self._losses(self.coef, self.offsets, None)
        ]
        return Columns.of(self._comm, self._X, np.concatenate([[], *slopes]))

    def resume(self, rows: Rows, stages: list[Floats | None], max_iter: int) -> int:
        """Loads the checkpoint, if there is one, and returns the stage to go on with."""
        outputs, width = self.coef.shape
        if not (saved := self._file.load((outputs, width + self._intercept), max_iter)):
            return 0
        x, stage = saved.x, min(int(saved.solver.get("stage", 0)), len(stages) - 1)
        factors, self._first_norm = stages[stage], saved.solver["first_gradient_norm"]
        if saved.version == 1:
            x = version_1.original_weights(self._comm, rows, x, self._intercept, self._l2)
            if len(stages) > 1:  # it had no stages, and its norm is in units that outliers set
                factors, self._first_norm = None, 0.0
        self.coef, self.offsets = x[:, :width], x[:, width:].sum(axis=1)
        self.iterations = saved.iteration
        loss = sum(part for _, part, _ in self._losses(self.coef, self.offsets, factors))
        penalty = self._l1 * np.abs(self.coef).sum() + self._l2 * (self.coef**2).sum() / 2
        own = float(loss + penalty * (self._comm.rank == 0))
        self._file.verify(saved, self._comm.allreduce(own))
        return stage

    def _save(self, stage: int, result: MinimizeResult, last: bool = False) -> None:
        x = np.column_stack([self.coef, self.offsets]) if self._intercept else self.coef
        solver = {"first_gradient_norm": self._first_norm, "stage": stage}
        self._file.save(State(x, self.iterations, result.fun, solver), last=last)

    def _keep_first_norm(self, norm: float) -> float:
        self._first_norm = self._first_norm or norm
        return self._first_norm

    def run(
        self, stage: int, columns: Columns, factors: Floats | None, max_iter: int
    ) -> MinimizeResult:
        """Runs L-BFGS in the units of `columns`, with each row's scores times its factor."""
        (centres, scales), (outputs, width) = self.units(columns), self.coef.shape
        intercept, progress, done = self._intercept, self._monitor.progress, self.iterations

        def model(w: Floats) -> tuple[Floats, Floats]:
            coef = w[:, :width] / scales
            return coef, w[:, width] - coef @ centres if intercept else np.zeros(outputs)

        def fun(w: Floats) -> tuple[float, Floats]:
            value, gradient, sums = 0.0, np.zeros((outputs, width)), np.zeros(outputs)
            for block, part, slopes in self._losses(*model(w), factors):
                value += part
                gradient += slopes @ block
                sums += slopes.sum(axis=1)
            gradient = (gradient - np.outer(sums, centres)) / scales
            return value, np.column_stack([gradient, sums]) if intercept else gradient

        def adopt(result: MinimizeResult) -> None:
            (self.coef, self.offsets), self.iterations = model(result.x), done + result.nit

        def report(result: MinimizeResult) -> None:
            if self._monitor.checkpoint:
                adopt(result)
                self._save(stage, result)
            if progress:
                progress(done + result.nit, result.fun)

        w0, lasso, ridge = np.zeros((3, outputs, width + intercept))
        lasso[:, :width], ridge[:, :width] = self._l1 / scales, self._l2 / scales**2
        w0[:, :width] = self.coef * scales
        w0[:, width:] = (self.offsets + self.coef @ centres)[:, None]
        result = solve(
            fun,
            w0,
            self._comm,
            lasso,
            ridge,
            max_iter=max_iter - done,
            tol=self._tol,
            callback=report,
            first_norm=self._keep_first_norm,
            trusted=True,
        )
        if not np.isfinite(result.fun):
            raise ValueError("The loss overflows float64. Rescale the labels or the weights.")
        adopt(result)
        if done < max_iter:  # else the checkpoint stays at the stage where the iterations ran out
            self._save(stage, result, last=True)
        return result


def fit_linear(
    comm: pc.Communicator,
    rows: Rows,
    loss: Loss,
    outputs: int,
    monitor: Monitor,
    *,
    l1: float,
    l2: float,
    intercept: bool,
    start: tuple[Floats, Floats] | None = None,
    tol: float,
    max_iter: int,
) -> tuple[Floats, Floats, FitResult]:
    """Minimises the penalised loss. Returns coefficients, (outputs, columns), and intercepts."""
    X, width = rows.X, rows.X.shape[1]
    check_memory(comm, width, outputs, 10 + 35 / comm.size)
    start = start or (np.zeros((outputs, width)), np.zeros(outputs))
    fit = _Fit(comm, rows, loss, monitor, start, (l1, l2), intercept, tol)
    columns = Columns.of(comm, X, rows.weights)
    inliers = columns.trimmed(comm, X, rows.weights)
    stages: list[Floats | None] = [None]  # for each stage, the factors of the rows' scores
    if inliers is not columns:
        distances = inliers.distances(X, *fit.units(inliers)) * (rows.weights > 0)
        farthest = comm.allreduce(float(distances.max(initial=0)), "max")
        if farthest > FAR:
            limits = float(STAGE) ** np.arange(1, math.ceil(math.log(farthest, STAGE)))
            stages = [*(limit / np.maximum(distances, limit) for limit in limits), None, None]
            columns = inliers
    for stage in range(fit.resume(rows, stages, max_iter), len(stages)):
        units = fit.gradient_weighted_columns() if stage == len(stages) - 2 else columns
        result = fit.run(stage, units, stages[stage], max_iter)
    message = result.message
    if not result.success and fit.iterations >= max_iter:
        message = f"It had not converged after max_iter={max_iter} iterations."
    return fit.coef, fit.offsets, FitResult(result.fun, fit.iterations, result.success, message)


def result_dtype(comm: pc.Communicator, X: Matrix) -> type:
    """Returns float32 if every rank's rows are float32, and else float64. Collective."""
    wide = comm.allreduce(int(X.dtype != np.float32 and X.shape[0] > 0))
    return np.float64 if wide else np.float32


class LinearClassifier(Classifier):
    """Prediction from `coef_` and `intercept_`."""

    coef_: NDArray[Any]
    intercept_: NDArray[Any]

    to_sklearn = export.to_sklearn

    def decision_function(self, X: MatrixLike) -> NDArray[Any]:
        """Return each row's score for each class.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes there is one score, which is positive for the second.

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
        >>> (model.decision_function([[0], [5]]) > 0).tolist()
        [False, True]
        """
        scores: NDArray[Any] = self._matrix(X) @ self.coef_.T + self.intercept_
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Return the class with the highest score for each row.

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
        >>> model = train.LogisticRegression().fit(X, y)
        >>> model.predict([[0], [5]]).tolist()
        ['a', 'b']
        """
        scores = self.decision_function(X)
        best = (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)
        classes: NDArray[Any] = self.classes_[best]
        return classes
