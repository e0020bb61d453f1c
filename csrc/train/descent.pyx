# cython: boundscheck=False, initializedcheck=False
"""The inner loop of stochastic gradient descent on a linear model.

The L2 penalty shrinks one common factor and not every weight, so a step costs only its row's
entries. Rescaled columns each have a penalty of their own, which is applied lazily: when a row next
uses a weight, it shrinks for all the steps since. The L1 penalty is the cumulative one of Tsuruoka,
Tsujii and Ananiadou (2009).

Rescaled rows may have heavy tails, so a step on one stops soon after its loss flattens, as in
implicit SGD (Toulis and Airoldi, 2017).
"""

from cython cimport floating
from libc.math cimport exp, log1p
from libc.stdint cimport int32_t, int64_t

import numpy as np


cdef inline double slope_at(double margin, bint hinge) noexcept nogil:
    """Minus the derivative of the loss by the margin."""
    if hinge:
        return margin <= 1
    return 1 / (1 + exp(margin))


cdef inline double step_fraction(double margin, double gain, bint hinge) noexcept nogil:
    """The part to take of a step that would add `gain` to a row's margin. A step may pass well
    beyond the hinge: stopping typical rows at it would bias the fit."""
    cdef double most = max(-margin, 0) + (8 if hinge else log1p(gain))
    return most / gain if gain > most else 1


cdef inline void truncate(double* w, double* paid, double owed, double scale) noexcept nogil:
    cdef double before = w[0]
    if before > 0:
        w[0] = max(0, before - (owed + paid[0]) / scale)
    elif before < 0:
        w[0] = min(0, before + (owed - paid[0]) / scale)
    paid[0] += scale * (w[0] - before)


def descend(
    const floating[::1] values,
    const int32_t[::1] indices,
    const int64_t[::1] starts,
    const int64_t[::1] rows,
    const double[::1] rates,
    const int64_t[::1] classes,
    const double[::1] weights,
    int64_t positive,
    double[::1] coef,
    double[::1] paid,
    const double[::1] units,
    *,
    bint hinge,
    double l1,
    double l2,
    double intercept_rate,
):
    """Takes a step on each of `rows`, for the class `positive` against the rest. The matrix is CSR,
    or dense if `indices` is None. The last of `coef` is the intercept; `paid` has the L1 penalty
    that each weight has had, and last the total that is due. The penalties are on `coef` times
    `units`, unless that is None."""
    cdef Py_ssize_t width = coef.shape[0] - 1, step, row, start, count, i, j
    cdef double scale = 1, elapsed = 0, score, sign, margin, change, square, rate, owed
    cdef bint dense = indices is None, alike = units is None
    cdef double[::1] shrunk = np.zeros(0 if alike else width)  # `elapsed` at its last shrinking
    with nogil:
        for step in range(rows.shape[0]):
            row, rate = rows[step], rates[step]
            start = row * width if dense else starts[row]
            count = width if dense else starts[row + 1] - start
            if not alike and l2 > 0:
                elapsed += rate * l2
                for i in range(count):
                    j = i if dense else indices[start + i]
                    coef[j] /= 1 + (elapsed - shrunk[j]) * units[j] * units[j]
                    shrunk[j] = elapsed
            score = 0
            for i in range(count):
                score += values[start + i] * coef[i if dense else indices[start + i]]
            sign = 1 if classes[row] == positive else -1
            margin = sign * (scale * score + coef[width])
            change = slope_at(margin, hinge) * (rate * weights[row])
            if not alike and change != 0:
                square = intercept_rate
                for i in range(count):
                    square += <double>values[start + i] * values[start + i]
                change *= step_fraction(margin, change * square, hinge)
            change *= sign
            if alike:
                scale *= max(1 - rate * l2, 0)
            if scale < 1e-9:
                for j in range(width):
                    coef[j] *= scale
                scale = 1
            if change != 0:
                coef[width] += intercept_rate * change
                change /= scale
                for i in range(count):
                    coef[i if dense else indices[start + i]] += change * values[start + i]
            if l1 > 0:
                paid[width] += rate * l1
                for i in range(count):
                    j = i if dense else indices[start + i]
                    owed = paid[width] if alike else paid[width] * units[j]
                    truncate(&coef[j], &paid[j], owed, scale)
        for j in range(width):
            coef[j] *= scale if alike else 1 / (1 + (elapsed - shrunk[j]) * units[j] * units[j])
