"""Distributed L-BFGS, and OWL-QN for an L1 penalty (Andrew and Gao, 2007)."""

import math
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
    on_host,
)
from pycollective.train._base.blas import shared_cores
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._optimize.gradient_check import find_mismatch
from pycollective.train._optimize.iterations import Run
from pycollective.train._optimize.line_search import Problem
from pycollective.train._optimize.products import reproducible_matmul
from pycollective.train._storage.checkpoint import Checkpoint, PathLike, State

Objective = Callable[[Floats], tuple[Any, ArrayLike]]

# Up to here every rank holds all the coordinates, and repeats the others' arithmetic to the bit. An
# evaluation then takes one allreduce, where sharded coordinates take three calls.
UNSHARDED_COORDINATES = 1024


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


class _Replicated:
    """A loss of all coordinates, as a ShardedLoss: by an allgather and a reduce-scatter, or if
    the coordinates are not sharded, by an allreduce."""

    def __init__(self, fun: Objective, x0: Any, shape: tuple[int, ...], comm: pc.Communicator):
        self._fun, self._shape, self._comm = fun, shape, comm
        self.sharded = math.prod(shape) > UNSHARDED_COORDINATES
        self.holders = comm if self.sharded else comm_or_serial(None)  # of the shards
        self.place = copier_to(x0)  # copies an array to where `fun` wants it
        self._tried = self._taken = (np.empty(0), np.empty(0))  # a shard, and all coordinates

    def _gather(self, x: Floats) -> tuple[Floats, Floats]:
        whole = self.holders.allgather(x, out=np.empty(math.prod(self._shape)))
        return x, whole.reshape(self._shape)

    def whole(self, x: Floats) -> Floats:
        """Returns all coordinates of the point whose shard is `x`. Collective."""
        if x is not self._taken[0]:
            self._taken = self._tried if x is self._tried[0] else self._gather(x)
        return self._taken[1]

    def __call__(self, x: Floats) -> tuple[float, Floats]:
        self._tried = self._gather(x)
        result = self._fun(self.place(self._tried[1]))
        if (
            not isinstance(result, tuple | list)
            or len(result) != 2
            or np.size(on_host(result[0])) != 1
        ):
            raise TypeError("fun(w) must return (loss, gradient): a number, and an array like w.")
        gradient = bare_floats("minimize's gradient", result[1])
        if gradient.shape != self._shape:
            raise ValueError(
                f"fun(w) returned a gradient of shape {gradient.shape}, but w has {self._shape}."
            )
        loss = bare_floats("minimize's loss", result[0]).item()
        if self.sharded:
            return loss, self._comm.reduce_scatter(gradient.reshape(-1))
        return self._comm.allreduce((loss, gradient.flatten()))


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
    loss = _Replicated(fun, x0, start.shape, ranks)
    own, product = (
        loss.holders.shard(start.size),
        np.matmul if loss.sharded else reproducible_matmul,
    )

    def result(success: bool, message: str) -> MinimizeResult:
        x = loss.place(loss.whole(run.point.x))
        return MinimizeResult(x, run.point.value, run.iteration, success, message)

    def save(last: bool = False) -> None:
        solver = {"first_gradient_norm": run.first_norm}
        file.save(State(loss.whole(run.point.x), run.iteration, run.point.value, solver), last=last)

    def report() -> None:
        save()
        if callback:
            callback(result(False, "It is still running."))

    with shared_cores(ranks):
        penalties = lasso.reshape(-1)[own], ridge.reshape(-1)[own]
        problem = Problem(loss, loss.holders, *penalties, history, product)
        share = ranks.scatter if loss.sharded else ranks.broadcast
        first = problem.evaluate(share((saved.x if saved else start).reshape(-1)), None)
        loss.whole(first.x)
        if saved:
            file.verify(saved, first.value)
            run = Run(problem, first, saved.iteration, saved.solver["first_gradient_norm"])
        else:
            run = Run(problem, first, 0, first.gradient_norm)
        if not first.is_finite:
            return result(False, "The loss or its gradient is not finite at x0.")
        success, message = run.descend(max_iter, tol, report)
        end, largest = run.point, np.abs(loss.whole(run.point.x)).max(initial=0)
        gained = first.value - end.value
        if success and (slopes := find_mismatch(problem, end, largest, gained, run.stalled)):
            success = False
            message = (
                "The gradient is wrong: along one line it gives the loss a slope of "
                f"{slopes[0]:.4g}, but the loss's values give {slopes[1]:.4g}. Check its signs, "
                "and that both are sums over this rank's rows."
            )
    save(last=True)
    return result(success, message)
