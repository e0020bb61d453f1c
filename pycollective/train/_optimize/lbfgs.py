"""Distributed L-BFGS, and OWL-QN for an L1 penalty (Andrew and Gao, 2007)."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import pycollective as pc
from pycollective.train._base.arguments import (
    Floats,
    bare_floats,
    check_integer,
    check_real,
    copier_to,
)
from pycollective.train._base.blas import shared_cores
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._optimize.gradient_check import find_mismatch
from pycollective.train._optimize.line_search import ROUNDING, Objective, Point, Problem, search
from pycollective.train._storage.checkpoint import Checkpoint, PathLike, State


@dataclass(frozen=True)
class MinimizeResult:
    """The result of `minimize`, which is the same on every rank.

    Attributes
    ----------
    x : ndarray
        The solution, in float64 and in the shape of `x0`. It is a CuPy array if `x0` was.
    fun : float
        The objective at `x`, penalties included.
    nit : int
        The number of iterations, including those of a checkpoint.
    success : bool
        Whether the run converged.
    message : str
        Why the run stopped.

    Examples
    --------
    >>> from pycollective import train
    >>> result = train.minimize(lambda w: (w @ w, 2 * w), [1.0], None)
    >>> result.success, result.x.tolist()
    (True, [0.0])
    """

    __module__ = "pycollective.train"

    x: Floats
    fun: float  # the objective at x, penalties included
    nit: int
    success: bool
    message: str


def _penalty(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Floats:
    array = bare_floats(f"minimize's {name}", value)
    if array.shape not in ((), shape):
        raise ValueError(f"{name} must be a number or have x0's shape {shape}, not {array.shape}.")
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{name} must be finite and not negative.")
    return np.broadcast_to(array, shape)


def minimize(
    fun: Objective,
    x0: ArrayLike,
    comm: pc.Communicator | None,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    *,
    history: int = 10,
    max_iter: int = 1000,
    tol: float = 1e-7,
    callback: Callable[[MinimizeResult], object] | None = None,
    checkpoint: PathLike | None = None,
) -> MinimizeResult:
    """Minimise a loss that is summed over all ranks, by L-BFGS.

    Collective. The objective is Σ loss + Σ l1·abs(w) + ½ Σ l2·w², where the first sum is over the
    ranks. With an L1 penalty the method is OWL-QN.

    Parameters
    ----------
    fun : callable
        `fun(w)` returns the loss and its gradient, each summed over this rank's rows.
    x0 : array-like
        Where to start, of any shape. Rank 0's values are used. If it is a CuPy array, so is `w`, in
        float64 on its device.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.
    l1, l2 : float or array-like, default=0.0
        The strengths of the penalties. An array has the shape of `x0`, so that an intercept can go
        unpenalised.
    history : int, default=10
        How many steps L-BFGS remembers.
    max_iter : int, default=1000
        The most iterations.
    tol : float, default=1e-7
        It stops when the gradient's norm has fallen to `tol` times that at `x0`, or when rounding
        hides any further gain.
    callback : callable, optional
        Called on every rank after each iteration, with the `MinimizeResult` so far.
    checkpoint : str or path, optional
        A file on rank 0 in which to save progress. If it exists, the run resumes from it, on any
        number of ranks.

    Returns
    -------
    MinimizeResult
        The same on every rank. `success` is False if the iterations ran out, if the loss is not
        finite, or if the gradient does not match the way that the loss changes.

    Raises
    ------
    ValueError
        If an argument is invalid, the gradient has the wrong shape, or the checkpoint is of another
        problem.
    TypeError
        If `fun` does not return a number and an array, or an array has units or a mask.
    MismatchError
        If the ranks differ in the shape of `x0`, the penalties or the limits.

    Examples
    --------
    >>> import numpy as np
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> values = np.array([1.0, 2.0, 6.0])[comm.shard(3)]
    >>> def fun(w):
    ...     return ((w - values) ** 2).sum(), 2 * (w - values).sum(keepdims=True)
    >>> train.minimize(fun, [0.0], comm).x.round(6).tolist()
    [3.0]
    """
    limits: dict[str, Any] = {"history": history, "max_iter": max_iter, "tol": tol}
    return solve(fun, x0, comm, l1, l2, **limits, callback=callback, checkpoint=checkpoint)


def solve(
    fun: Objective,
    x0: ArrayLike,
    comm: pc.Communicator | None,
    l1: ArrayLike,
    l2: ArrayLike,
    *,
    history: int = 10,
    max_iter: int,
    tol: float,
    callback: Callable[[MinimizeResult], object] | None,
    checkpoint: PathLike | None = None,
    first_norm: Callable[[float], float] = float,
    trusted: bool = False,
) -> MinimizeResult:
    """Runs `minimize`, with two more options for the estimators.

    `first_norm` takes the gradient's norm at x0, and returns the norm that `tol` is relative to.
    A `trusted` gradient is not checked against the loss.
    """
    ranks = comm_or_serial(comm)

    def check() -> tuple[Floats, Floats, Floats, Checkpoint, dict[str, Any]]:
        start = bare_floats("minimize's x0", x0).copy()
        lasso, ridge = _penalty("l1", l1, start.shape), _penalty("l2", l2, start.shape)
        if not callable(fun) or not (callback is None or callable(callback)):
            raise TypeError("fun and callback must be functions.")
        settings = {
            "x0.shape": start.shape,
            "history": check_integer("history", history, 1),
            "max_iter": check_integer("max_iter", max_iter, 0),
            "tol": check_real("tol", tol),
            "l1 with checksum": zlib.crc32(lasso.tobytes()),
            "l2 with checksum": zlib.crc32(ridge.tobytes()),
            "a checkpoint": checkpoint is not None,
        }
        return start, lasso, ridge, Checkpoint(checkpoint, ranks, "L-BFGS"), settings

    start, lasso, ridge, file, settings = all_or_raise(ranks, check)
    require_same(ranks, "minimize", settings)
    saved = file.load(start.shape, max_iter)
    with shared_cores(ranks):
        problem = Problem(fun, start, ranks, lasso, ridge, history, copier_to(x0))
        point = problem.evaluate(ranks.scatter((saved.x if saved else start).reshape(-1)), None)
        if saved:
            file.verify(saved, point.value)
        run = _Run(problem, point, saved, file, first_norm(point.gradient_norm))
        if not point.is_finite:
            return run.result(False, "The loss or its gradient is not finite at x0.")
        result = run.descend(max_iter, tol, callback)
        if result.success and not trusted:
            result = run.checked(result)
    run.save(last=True)
    return result


class _Run:
    """The iterations of one call of `minimize`."""

    def __init__(
        self,
        problem: Problem,
        point: Point,
        saved: State | None,
        file: Checkpoint,
        first_norm: float,
    ) -> None:
        self._problem, self._point, self._file = problem, point, file
        self._iteration = saved.iteration if saved else 0
        self._first_norm: float = saved.solver["first_gradient_norm"] if saved else first_norm
        self._first_value, self._stalled = point.value, False

    def result(self, success: bool, message: str) -> MinimizeResult:
        point, place = self._point, self._problem.place
        return MinimizeResult(place(point.whole), point.value, self._iteration, success, message)

    def save(self, last: bool = False) -> None:
        solver = {"first_gradient_norm": self._first_norm}
        state = State(self._point.whole, self._iteration, self._point.value, solver)
        self._file.save(state, last=last)

    def descend(
        self, max_iter: int, tol: float, callback: Callable[[MinimizeResult], object] | None
    ) -> MinimizeResult:
        history, result = self._problem.history, self.result
        history.advance(self._point.vectors, self._point.dots)
        while (point := self._point).gradient_norm > tol * self._first_norm:
            if self._iteration >= max_iter:
                return result(False, f"It had not converged after max_iter={max_iter} iterations.")
            trial, found = search(self._problem, point)
            stalled = not found or point.value - trial.value <= ROUNDING * abs(point.value)
            remembered = len(history)
            if found:
                self._point, self._iteration = trial, self._iteration + 1
                history.advance(trial.vectors, trial.dots)
                self.save()
                if callback:
                    callback(result(False, "It is still running."))
            if stalled and remembered:  # the history may mislead: try steepest descent
                history.forget()
            elif stalled and not trial.is_finite:
                return result(
                    False, "The loss or its gradient is not finite at any point downhill."
                )
            elif (
                stalled and ROUNDING * abs(point.value) > 2 * point.gradient_norm > self._first_norm
            ):
                return result(False, "The objective has no minimum, or is too large to resolve.")
            elif stalled:
                self._stalled = True
                return result(True, "The objective no longer falls, to within rounding.")
        return result(True, "The gradient has fallen to tol times that at x0.")

    def checked(self, result: MinimizeResult) -> MinimizeResult:
        """Returns `result`, or a failure if the gradient does not match the loss."""
        gained = self._first_value - self._point.value
        if not (slopes := find_mismatch(self._problem, self._point, gained, self._stalled)):
            return result
        return self.result(
            False,
            "The gradient is wrong: along one line it gives the loss a slope of "
            f"{slopes[0]:.4g}, but the loss's values give {slopes[1]:.4g}. Check its signs, and "
            "that both are sums over this rank's rows.",
        )
