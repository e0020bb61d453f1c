"""Fits a linear model by L-BFGS.

The solver works on centred and rescaled columns, which changes the variables but not the objective.
The scales are those of the Hessian's diagonal, so columns of very different units or frequencies
cost it few iterations. X's values are not copied. Sparse columns whose weight must be zero are left
out: those that no rank uses, and those too rare to overcome an L1 penalty.

No one scale suits a column with outliers. A classifier's loss on such a row is flat on one side and
very steep on the other, and the optimum may or may not lie at the bend. So, as in an interior-point
method, the row's scores are first scaled down to those of a nearer row, and restored in stages.
"""

import math
from typing import Literal

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import FitResult, Monitor, Rows
from pycollective.train._linear import gradients, version_1
from pycollective.train._linear._losses import Loss, Squares
from pycollective.train._linear.base import check_memory
from pycollective.train._linear.columns import Columns
from pycollective.train._linear.exchange import cheapest_exchange
from pycollective.train._optimize.iterations import Run
from pycollective.train._optimize.line_search import Problem
from pycollective.train._storage.checkpoint import Checkpoint, State

# Stages are used if a cell is over FAR times its column's scale from the centre. Each stage lets
# outliers lie STAGE times as far out as the one before.
FAR, STAGE = 1000, 30
LOG_CURVATURE = 0.15  # a log loss's typical second derivative
# Where classes nearly separate, that falls until the penalty rules the rare columns. So a column is
# taken to fill at least RAREST of the rows, and at least FEW / columns of them. Without the first,
# text under a weak penalty took twice the iterations; without the second, raw digits took thrice.
RAREST, FEW = 1e-3, 10
# tol="auto" is AUTO_TOL. If rows times columns in use exceed LARGE, so that digits are dear, it is
# also enough that the last quarter of the iterations gained under LEAST_GAIN of the objective. Such
# a lull can also come before the solver finds large weights on columns that nearly cancel. So it
# counts only if the penalty forbids those: if no column's variance is over WIDEST times l1 + l2.
AUTO_TOL, LARGE, LEAST_GAIN, WIDEST = 1e-6, 10**7, 2e-5, 100


class _Fit:
    """The current weights, and the runs of L-BFGS that improve them.

    `weights` has a row for each of the columns that some rank uses, and last the intercepts.
    """

    def __init__(
        self,
        comm: pc.Communicator,
        rows: Rows,
        loss: Loss,
        monitor: Monitor,
        penalties: tuple[float, float],
        intercept: bool,
    ) -> None:
        self._comm, self._rows, self._loss, self._monitor = comm, rows, loss, monitor
        (self._l1, self._l2), self._intercept = penalties, intercept
        X = rows.X if rows.X.shape[0] else scipy.sparse.csr_array(rows.X.shape)
        self._total, self._count, self._dense = comm.allreduce(
            (float(rows.weights.sum()), X.shape[0], int(not scipy.sparse.issparse(X)))
        )
        used = gradients.used_columns(X)
        used[0] = True  # so that there is a column
        anywhere = np.unpackbits(comm.allreduce(np.packbits(used), "or"), count=len(used))
        self._kept = np.flatnonzero(anywhere)
        self.X, self._used = gradients.narrowed(X, self._kept), used[self._kept]
        self.columns = Columns.of(comm, self.X, rows.weights)
        self.weights = np.zeros((len(self._kept) + 1, loss.outputs))
        self._iterations = 0
        self._first_norm = 0.0  # of the gradient, where the first stage began
        self._recent: list[float] = []  # the objectives of the last quarter of the iterations
        self._file = Checkpoint(monitor.checkpoint, comm, "L-BFGS", memory=monitor.memory)

    def model(self) -> tuple[Floats, Floats]:
        """Returns the coefficients of all columns, and the intercepts."""
        coef = np.zeros((self._loss.outputs, self._rows.X.shape[1]))
        coef[:, self._kept] = self.weights[:-1].T
        return coef, self.weights[-1].copy()

    def start_from(self, coef: Floats, offsets: Floats) -> None:
        self.weights[:-1], self.weights[-1] = coef[:, self._kept].T, offsets * self._intercept

    def units(self, columns: Columns) -> tuple[Floats, Floats]:
        """Returns each column's centre, and its spread about that where it is not zero."""
        centres = columns.means * self._intercept
        return centres, np.sqrt(columns.scales(centres) ** 2 + self._l2 / self._total)

    def _hessian_units(self, columns: Columns) -> tuple[Floats, Floats]:
        """Returns the centres and scales of the solver's variables."""
        centres = columns.means * self._intercept
        curvature = 2 if isinstance(self._loss, Squares) else LOG_CURVATURE
        least = min(max(RAREST, FEW / len(centres)), 1)
        squares = columns.scales(centres) ** 2 * (least + (1 - least) * columns.shares)
        return centres, np.sqrt(squares + self._l2 / curvature / self._total)

    def gradient_weighted_columns(self) -> Columns:
        """Returns the column statistics, with each row weighted by the derivative of its loss."""
        losses = gradients.block_losses(self.X, self._loss, self.weights, None)
        sizes = [abs(slopes).sum(axis=1) for *_, slopes in losses]
        return Columns.of(self._comm, self.X, np.concatenate(sizes))

    def resume(self, stages: list[Floats | None], max_iter: int) -> int:
        """Loads the checkpoint, if there is one, and returns the stage to go on with."""
        width = self._rows.X.shape[1]
        if not (saved := self._file.load((self._loss.outputs, width + self._intercept), max_iter)):
            return 0
        x, stage = saved.x, min(int(saved.solver.get("stage", 0)), len(stages) - 1)
        factors, self._first_norm = stages[stage], saved.solver["first_gradient_norm"]
        if saved.version == 1:
            x = version_1.original_weights(self._comm, self._rows, x, self._intercept, self._l2)
            if len(stages) > 1:  # it had no stages, and its norm is in units that outliers set
                factors, self._first_norm = None, 0.0
        coef = x[:, :width]
        self.start_from(coef, x[:, width:].sum(axis=1))
        self._iterations, self._recent = saved.iteration, saved.solver.get("recent", [])
        losses = gradients.block_losses(self.X, self._loss, self.weights, factors)
        penalty = self._l1 * np.abs(coef).sum() + self._l2 * (coef**2).sum() / 2
        own = float(sum(part for _, part, _ in losses) + penalty * (self._comm.rank == 0))
        self._file.verify(saved, self._comm.allreduce(own))
        return stage

    def _state(self, stage: int, objective: float) -> State:
        x = np.column_stack(self.model()[: 1 + self._intercept])
        solver = {"first_gradient_norm": self._first_norm, "stage": stage, "recent": self._recent}
        return State(x, self._iterations, objective, solver)

    def _free_columns(self) -> NDArray[np.intp]:
        """Returns the columns whose weight may be other than zero.

        A log loss's derivative is at most the row's weight, and so a column's is at most `bound`.
        """
        bound = np.sqrt(self.columns.present) * np.sqrt(self.columns.squares(0))
        free = (bound > self._l1) | self.weights[:-1].any(axis=1) | bool(self._dense)
        return np.flatnonzero(free)

    def may_stop_early(self) -> bool:
        widest = self.columns.deviations.max() ** 2
        large = self._count * len(self._kept) > LARGE
        return bool(large and widest <= WIDEST * (self._l1 + self._l2))

    def run(
        self,
        stage: int,
        columns: Columns,
        factors: Floats | None,
        max_iter: int,
        tol: float,
        early: bool,
    ) -> FitResult:
        """Runs L-BFGS in the units of `columns`, with each row's scores times its factor."""
        comm, outputs, free = self._comm, self._loss.outputs, self._free_columns()
        centres, scales = (units[free] for units in self._hessian_units(columns))
        levers, places = np.append(-centres, self._intercept), np.append(free, -1)
        exchange = cheapest_exchange(comm, levers, outputs, self._used[free])
        if scipy.sparse.issparse(self.X):
            local = gradients.sparse_gradient(self.X, self._loss, factors, free[exchange.columns])
        else:
            local = gradients.dense_gradient(self.X, self._loss, factors)
        own = comm.shard(len(levers))
        inverses = 1 / np.append(scales, 1)[own, None]
        penalised = np.repeat(inverses * (places[own, None] >= 0), outputs)

        def loss(x: Floats) -> tuple[float, Floats]:
            value, gradient = local(exchange.pull(x.reshape(-1, outputs) * inverses))
            return value, (exchange.push(gradient) * inverses).reshape(-1)

        def adopt() -> None:
            self.weights[places] = exchange.whole(run.point.x.reshape(-1, outputs) * inverses)
            self._iterations = run.iteration

        def state() -> State:
            adopt()
            return self._state(stage, run.point.value)

        def window() -> int:
            return max(run.iteration // 4, 3) + 1

        def report() -> None:
            if early:
                self._recent = [*self._recent, run.point.value][-window() :]
            self._file.save(state)
            if self._monitor.progress:
                self._monitor.progress(run.iteration, run.point.value)

        def enough() -> bool:
            known, value = early and len(self._recent) >= window(), run.point.value
            return known and self._recent[0] - value < LEAST_GAIN * value

        start, done = self.weights[places], self._iterations
        start[-1] += centres @ start[:-1] * self._intercept
        problem = Problem(loss, comm, self._l1 * penalised, self._l2 * penalised**2)
        first = problem.evaluate((start[own] / inverses).reshape(-1), None)
        if not first.is_finite:
            raise ValueError("The loss overflows float64. Rescale the labels or the weights.")
        self._first_norm = self._first_norm or first.gradient_norm
        run = Run(problem, first, done, self._first_norm)
        converged, message = run.descend(max_iter, tol, report, enough)
        adopt()
        # Without an iteration left, the checkpoint stays at the stage where they ran out.
        if done < max_iter:
            self._file.save(lambda: self._state(stage, run.point.value), last=True)
        return FitResult(run.point.value, run.iteration, converged, message)


def fit_linear(
    comm: pc.Communicator,
    rows: Rows,
    loss: Loss,
    monitor: Monitor,
    *,
    l1: float,
    l2: float,
    intercept: bool,
    start: tuple[Floats, Floats] | None = None,
    tol: float | Literal["auto"],
    max_iter: int,
) -> tuple[Floats, Floats, FitResult]:
    """Minimises the penalised loss. Returns coefficients, (outputs, columns), and intercepts.

    Only a log loss may have an L1 penalty. Rank 0's `start` is used.
    """
    check_memory(comm, rows.X.shape[1], loss.outputs, 10 + 35 / comm.size)
    fit = _Fit(comm, rows, loss, monitor, (l1, l2), intercept)
    if start := comm.broadcast(start):
        fit.start_from(*start)
    X, columns = fit.X, fit.columns
    inliers = columns.trimmed(comm, X, rows.weights)
    stages: list[Floats | None] = [None]  # for each stage, the factors of the rows' scores
    if inliers is not columns:
        distances = inliers.distances(X, *fit.units(inliers)) * (rows.weights > 0)
        farthest = comm.allreduce(float(distances.max(initial=0)), "max")
        if farthest > FAR:
            limits = float(STAGE) ** np.arange(1, math.ceil(math.log(farthest, STAGE)))
            stages = [*(limit / np.maximum(distances, limit) for limit in limits), None, None]
            columns = inliers
    early = tol == "auto" and len(stages) == 1 and fit.may_stop_early()
    tol = AUTO_TOL if tol == "auto" else tol
    for stage in range(fit.resume(stages, max_iter), len(stages)):
        units = fit.gradient_weighted_columns() if stage == len(stages) - 2 else columns
        outcome = fit.run(stage, units, stages[stage], max_iter, tol, early)
    return *fit.model(), outcome
