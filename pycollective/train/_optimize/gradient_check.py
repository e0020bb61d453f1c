"""Tells a wrong gradient from rounding, by ever shorter steps along a line.

Over a short step, the loss's change lies between what the gradients at the two ends predict, even
across a kink. A wrong gradient misses that range by an amount that shrinks as the step or its
square does. Rounding misses it by an amount that takes no notice of the step. A loss that is not
convex misses it on long steps, but agrees with the gradient on short ones.
"""

import math

import numpy as np

from pycollective.train._base.arguments import Floats
from pycollective.train._optimize.line_search import ROUNDING, TRIES, Point, Problem

SHORTENING = 4
RUN = 3  # steps in a row that must miss, each by less
NEGLIGIBLE = 1e-12  # of the objective's total fall; a float32 gradient's error is less
SINGLE_ROUNDING = 4 * float(np.finfo(np.float32).eps)

Slopes = tuple[float, float]  # of the loss along a line: by its gradient, and by its values


def find_mismatch(
    problem: Problem, end: Point, largest: float, gained: float, stalled: bool
) -> Slopes | None:
    """Returns the two slopes if the gradient does not match the loss, or None. Collective.

    `end` is the run's last point, `largest` the size of its largest coordinate, and `gained` how
    far the objective fell. Nothing is evaluated if every step was consistent with the gradient.
    """
    lines = []
    if problem.worst_step:
        start, trial = problem.worst_step
        length = math.sqrt(trial.dots[-3, 0])
        lines.append((start, trial.vectors[0] / length, length))
    if end.smooth_norm and (stalled or not gained or lines):
        # This line ignores an L1 penalty, which may be holding the wrong weights at zero.
        lines.append((end, -end.gradient / end.smooth_norm, max(largest, 1.0)))
    for start, direction, length in lines:
        least = max(4 * ROUNDING * abs(start.loss), NEGLIGIBLE * gained)
        if slopes := _along(problem, start, direction, length, least):
            return slopes
    return None


def _follows(earlier: float, later: float) -> bool:
    """Whether an error has shrunk as the step or its square has."""
    return bool(later) and 0.7 < earlier / later / SHORTENING < 1.2 * SHORTENING


def _along(
    problem: Problem, start: Point, direction: Floats, length: float, least: float
) -> Slopes | None:
    """Compares gradient and loss along one line. A discrepancy below `least` does not count."""
    found, run, miss, error, peak = None, 0, 0.0, 0.0, 0.0
    jump = SINGLE_ROUNDING * abs(start.loss)
    for step in length / SHORTENING ** np.arange(TRIES, dtype=np.float64):
        trial = problem.evaluate(start.x + step * direction, start)
        if not trial.is_finite:
            continue
        change, (before, after) = trial.loss - start.loss, trial.loss_slopes
        if not change or max(abs(change), abs(before), abs(after)) <= least:
            break
        if step == length >= 1:  # a large loss may be only a large constant
            jump = min(jump, abs(change) / 1000)
        earlier, error = error, change - (before + after) / 2
        if max(abs(error), abs(after - before) / 1000) < 1e-4 * abs(before):
            return None
        # A loss in float32 has a wrong slope too, between its jumps. So the error, taken from the
        # middle of the range, must have shrunk steadily from more than such a jump.
        peak = peak if _follows(earlier, error) else abs(error)
        earlier, miss = miss, trial.miss(start)
        run = run + 1 if _follows(earlier, miss) and abs(miss) > least else 1
        if run >= RUN and peak > jump:
            found = before / step, change / step
    return found
