"""The iterations of L-BFGS, and when they stop."""

from collections.abc import Callable

from pycollective.train._optimize.line_search import ROUNDING, Point, Problem, search


class Run:
    """One descent from a point. `tol` is relative to `first_norm`, a norm of the gradient."""

    def __init__(self, problem: Problem, point: Point, iteration: int, first_norm: float) -> None:
        self._problem, self.point, self.iteration = problem, point, iteration
        self.first_norm, self.stalled = first_norm, False

    def descend(
        self,
        max_iter: int,
        tol: float,
        report: Callable[[], None],
        enough: Callable[[], bool] = lambda: False,
    ) -> tuple[bool, str]:
        """Returns whether it converged, and why it stopped. Collective.

        It calls `report` after each iteration. `enough` may end the run before `tol` does.
        """
        history = self._problem.history
        history.advance(self.point.vectors, self.point.dots)
        while (point := self.point).gradient_norm > tol * self.first_norm:
            if enough():
                return True, "The objective falls too little to change the predictions."
            if self.iteration >= max_iter:
                return False, f"It had not converged after max_iter={max_iter} iterations."
            trial, found = search(self._problem, point)
            resolution = ROUNDING * abs(point.value)
            stalled = not found or point.value - trial.value <= resolution
            remembered = len(history)
            if found:
                self.point, self.iteration = trial, self.iteration + 1
                history.advance(trial.vectors, trial.dots)
                report()
            if stalled and remembered:  # the history may mislead: try steepest descent
                history.forget()
            elif stalled and not trial.is_finite:
                return False, "The loss or its gradient is not finite at any point downhill."
            elif stalled and resolution > 2 * point.gradient_norm > self.first_norm:
                return False, "The objective has no minimum, or is too large to resolve."
            elif stalled:
                self.stalled = True
                return True, "The objective no longer falls, to within rounding."
        return True, "The gradient has fallen to tol times that at x0."
