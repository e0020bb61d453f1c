"""Evaluates the objective, and searches along L-BFGS's direction.

An evaluation takes the loss's own collective calls, and one allreduce of the objective and all dot
products. Every branch depends only on that allreduce's result, so all ranks take the same one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._optimize.history import History
from pycollective.train._optimize.products import Product

SUFFICIENT_DECREASE = 1e-4
CURVATURE = 0.9
TRIES = 50  # of one line search
ROUNDING = 16 * np.finfo(np.float64).eps

# Takes this rank's coordinates. Returns the loss of this rank's rows, and this rank's coordinates
# of the gradient of all ranks' rows. Collective.
ShardedLoss = Callable[[Floats], tuple[float, Floats]]


class Point(NamedTuple):
    """The objective and its gradient at one point."""

    value: float
    x: Floats  # this rank's coordinates, as are the next three
    own: Floats  # the gradient of the loss alone
    gradient: Floats  # of the smooth part
    vectors: Floats  # the step here, the change in `gradient`, and the pseudo-gradient
    dots: Floats
    slope: float  # the pseudo-gradient where the step began, times the step
    loss: float  # `value` without the penalties
    loss_slopes: tuple[float, float]  # the loss's gradient at each end of the step, times the step
    smooth_norm: float  # of `gradient`

    @property
    def gradient_norm(self) -> float:
        return math.sqrt(self.dots[-1, -1])

    @property
    def final_slope(self) -> float:
        return float(self.dots[-3, 2])

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and bool(np.isfinite(self.dots).all())

    def miss(self, last: "Point") -> float:
        """How far the loss's change since `last` lies outside the range of `loss_slopes`."""
        change = self.loss - last.loss
        return change - min(max(change, min(self.loss_slopes)), max(self.loss_slopes))


class Problem:
    """The penalised objective, with its coordinates sharded over the ranks."""

    def __init__(
        self,
        loss: ShardedLoss,
        comm: pc.Communicator,
        l1: Floats,
        l2: Floats,
        history: int = 10,
        product: Product = np.matmul,
    ) -> None:
        """`l1` and `l2` are the penalties of this rank's coordinates. Collective."""
        self._loss, self._comm, self._l1, self._l2 = loss, comm, l1, l2
        self.smooth = not comm.allreduce(int(l1.any()))
        self.history, self._product = History(history, l1.size, product), product
        self.worst_step: tuple[Point, Point] | None = None  # its ends; by `Point.miss`
        self._worst_miss = 0.0

    def evaluate(self, x: Floats, last: Point | None) -> Point:
        """Evaluates the point whose shard is `x`, reached by a step from `last`. Collective."""
        (loss, own), product = self._loss(x), self._product
        with np.errstate(all="ignore"):
            gradient = own + self._l2 * x
            value = loss + float(product(self._l1, np.abs(x)) + product(self._l2, x * x) / 2)
            vectors = np.zeros((3, x.size))
            vectors[2] = gradient if self.smooth else self._pseudo_gradient(x, gradient)
            slope = before = after = 0.0
            if last is not None:
                vectors[0], vectors[1] = x - last.x, gradient - last.gradient
                if not self.smooth:
                    # Curvature is wanted only among the coordinates that are free to move.
                    vectors[1, (x == 0) & (last.x == 0) & (self._l1 > 0)] = 0
                slope, before, after = (
                    product(v, vectors[0]) for v in (last.vectors[2], last.own, own)
                )
            dots = self.history.partial_dots(vectors)
            sums = np.array([value, slope, loss, before, after, product(gradient, gradient)])
        sums, dots = self._comm.allreduce((sums, dots))
        value, slope, loss, before, after, squares = sums.tolist()
        point = Point(
            value, x, own, gradient, vectors, dots, slope, loss, (before, after), math.sqrt(squares)
        )
        if last is not None and point.is_finite and dots[-3, 0]:
            miss = abs(point.miss(last))
            if miss > max(self._worst_miss, 4 * ROUNDING * abs(loss)):
                self.worst_step, self._worst_miss = (last, point), miss
        return point

    def _pseudo_gradient(self, x: Floats, gradient: Floats) -> Floats:
        """Returns the subgradient of least magnitude."""
        at_zero = gradient - np.clip(gradient, -self._l1, self._l1)
        return np.where(x == 0, at_zero, gradient + self._l1 * np.sign(x))

    def step(self, point: Point, direction: Floats, length: float) -> Floats:
        """Takes a step. An L1-penalised coordinate stops at zero, and leaves it only downhill."""
        with np.errstate(all="ignore"):
            x = point.x + length * direction
            if not self.smooth:
                orthant = np.sign(np.where(point.x == 0, -point.vectors[2], point.x))
                x[(self._l1 > 0) & (x * orthant <= 0)] = 0
        return x


def search(problem: Problem, point: Point) -> tuple[Point, bool]:
    """Searches for the weak Wolfe conditions. Returns the best point and True, or the last and
    False.

    It bisects. With an L1 penalty, whose kinks make slopes jump, it only backtracks.
    """
    direction = problem.history.direction()
    length = 1.0 if len(problem.history) else 1 / point.gradient_norm
    low, high, best = 0.0, math.inf, None
    for _ in range(TRIES):
        trial = problem.evaluate(problem.step(point, direction, length), point)
        enough = trial.value <= point.value + SUFFICIENT_DECREASE * trial.slope
        if trial.is_finite and trial.slope < 0 and enough:
            best, low = trial, length
            backtracking = not problem.smooth and len(problem.history)
            if backtracking or trial.final_slope >= CURVATURE * trial.slope:
                break
        elif trial.is_finite and abs(trial.slope) <= ROUNDING * abs(point.value):
            break  # any gain from a shorter step would be lost in rounding
        else:
            high = length
        length = 4 * length if high == math.inf else (low + high) / 2 if low else high / 4
    return (trial, False) if best is None else (best, True)
