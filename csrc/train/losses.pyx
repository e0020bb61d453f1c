# cython: boundscheck=False, initializedcheck=False
"""The losses of the linear models, and one pass over CSR rows that sums a loss and its gradient.

The pass keeps each weight beside its gradient, so that one cache miss serves both. It fetches the
next block's weights while it adds to this block's gradients, which halves its time on clicks.
"""

from cython cimport floating
from libc.math cimport exp, fabs, log, log1p
from libc.stdint cimport int32_t, int64_t

import numpy as np


cdef extern from *:
    void prefetch "__builtin_prefetch" (const void*) nogil


cdef enum:
    BLOCK = 32  # rows
    CACHED = 1 << 15  # numbers: a table of no more is not worth fetching ahead


cdef const double* first_of(const double[::1] array):
    if array is None:
        return NULL
    return &array[0]


cdef inline void scale_rows(
    double* scores, const double* factors, Py_ssize_t count, Py_ssize_t outputs
) noexcept nogil:
    cdef Py_ssize_t i, k
    for i in range(count):
        for k in range(outputs):
            scores[i * outputs + k] *= factors[i]


cdef class Loss:
    """A loss of each row's scores. `targets` has a row for each, with its class or its values."""

    cdef const double[:, ::1] targets
    cdef const double[::1] weights
    cdef readonly Py_ssize_t outputs

    def __init__(self, const double[:, ::1] targets, const double[::1] weights, Py_ssize_t outputs):
        self.targets, self.weights, self.outputs = targets, weights, outputs

    cdef double of_block(
        self, double* scores, const double* targets, const double* weights, Py_ssize_t count
    ) noexcept nogil:
        """Returns the loss of up to BLOCK rows, and replaces each score with its derivative."""
        return 0

    cdef void add_block(
        self, double* scores, Py_ssize_t first, Py_ssize_t count, const double* factors, double* sum
    ) noexcept nogil:
        """Does `of_block` with factors, and adds it to sum[0] by Kahan's method, with sum[1]: a
        line search must resolve the last digits of a million terms."""
        cdef double before = sum[0], term
        if factors:
            scale_rows(scores, factors + first, count, self.outputs)
        term = self.of_block(scores, &self.targets[first, 0], &self.weights[first], count) + sum[1]
        sum[0] += term
        sum[1] = term - (sum[0] - before)
        if factors:
            scale_rows(scores, factors + first, count, self.outputs)

    def of_scores(self, double[:, ::1] scores, Py_ssize_t first, const double[::1] factors):
        """Returns the loss of the rows from `first` on, and replaces their scores with its
        derivatives. Each row's scores count times its factor, unless `factors` is None."""
        cdef double[2] sum = [0, 0]
        cdef const double* scaling = first_of(factors)
        cdef Py_ssize_t block, row, rows = scores.shape[0]
        with nogil:
            for block in range((rows + BLOCK - 1) // BLOCK):
                row = block * BLOCK
                self.add_block(&scores[row, 0], first + row, min(BLOCK, rows - row), scaling, sum)
        return sum[0]


cdef class Logistic(Loss):
    """The log loss of two classes, with one score."""

    cdef double of_block(
        self, double* scores, const double* targets, const double* weights, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t i
        cdef double[BLOCK] odds  # of the less likely class
        cdef double total = 0, product = 0, sign, wrong
        for i in range(count):
            odds[i] = exp(-fabs(scores[i]))
        for i in range(count):
            sign = 1 - 2 * targets[i]
            wrong = sign * scores[i]
            total += weights[i] * max(wrong, 0)
            scores[i] = weights[i] * sign * (1 if wrong > 0 else odds[i]) / (1 + odds[i])
        # Rows of one weight share a logarithm. `product` is that of their 1 + odds, less 1.
        for i in range(count):
            product = (product + odds[i]) + product * odds[i]
            if i + 1 == count or weights[i + 1] != weights[i]:
                total, product = total + weights[i] * log1p(product), 0
        return total


cdef class Softmax(Loss):
    """The log loss, with a score for each class."""

    cdef double of_block(
        self, double* scores, const double* targets, const double* weights, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t i, k, truth, outputs = self.outputs
        cdef double total = 0, greatest, odds, behind, share
        for i in range(count):
            truth, greatest, odds = <Py_ssize_t>targets[i], scores[0], 0
            for k in range(1, outputs):
                greatest = max(greatest, scores[k])
            behind = greatest - scores[truth]
            for k in range(outputs):
                scores[k] = exp(scores[k] - greatest)
                odds += scores[k]
            share = weights[i] / odds
            for k in range(outputs):
                scores[k] *= share
            scores[truth] -= weights[i]
            total += weights[i] * (log(odds) + behind)
            scores += outputs
        return total


cdef class Squares(Loss):
    """The sum of squared errors."""

    cdef double of_block(
        self, double* scores, const double* targets, const double* weights, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t i, k, outputs = self.outputs
        cdef double total = 0, error
        for k in range(outputs):
            for i in range(count):
                error = scores[i * outputs + k] - targets[i * outputs + k]
                total += weights[i] * error * error
                scores[i * outputs + k] = 2 * weights[i] * error
        return total


cdef inline void score_rows(
    const floating* values,
    const int32_t* columns,
    const int64_t* starts,
    Py_ssize_t count,
    Py_ssize_t outputs,
    const double* table,
    const double* intercept,
    double* scores,
) noexcept nogil:
    cdef Py_ssize_t row, i, k
    cdef double score
    for row in range(count):
        if outputs == 1:
            score = intercept[0]
            for i in range(starts[row], starts[row + 1]):
                score += values[i] * table[2 * outputs * columns[i]]
            scores[row] = score
            continue
        for k in range(outputs):
            scores[row * outputs + k] = intercept[k]
        for i in range(starts[row], starts[row + 1]):
            for k in range(outputs):
                scores[row * outputs + k] += values[i] * table[2 * outputs * columns[i] + k]


cdef inline void spread_rows(
    const floating* values,
    const int32_t* columns,
    const int64_t* starts,
    Py_ssize_t count,
    Py_ssize_t outputs,
    double* table,
    double* intercept,
    const double* slopes,
    Py_ssize_t ahead,
) noexcept nogil:
    """Adds to the gradients, and fetches the columns that lie `ahead` entries on."""
    cdef Py_ssize_t row, i, k
    cdef double value, first
    cdef double* gradient
    for row in range(count):
        first = slopes[0]
        for i in range(starts[row], starts[row + 1]):
            if ahead:
                prefetch(table + 2 * outputs * columns[i + ahead])
            value, gradient = values[i], table + 2 * outputs * columns[i] + outputs
            gradient[0] += value * first
            for k in range(1, outputs):
                gradient[k] += value * slopes[k]
        for k in range(outputs):
            intercept[outputs + k] += slopes[k]
        slopes += outputs


def add_gradient(
    Loss loss,
    const floating[::1] values,
    const int32_t[::1] indices,
    const int64_t[::1] starts,
    const double[::1] factors,
    double[:, :, ::1] table,
):
    """Returns the loss of CSR rows, with `factors` as in `Loss.of_scores`.

    table[j, 0] has column j's weights, and their gradient is added to table[j, 1]. The last j is
    the intercept.
    """
    cdef Py_ssize_t outputs = loss.outputs, rows = starts.shape[0] - 1, block, first, count, ahead
    cdef double[:, ::1] buffer = np.empty((BLOCK, outputs))
    cdef const floating* x = &values[0]
    cdef const int32_t* columns = &indices[0]
    cdef const int64_t* bounds
    cdef const double* scaling = first_of(factors)
    cdef double* cells = &table[0, 0, 0]
    cdef double* last = &table[table.shape[0] - 1, 0, 0]
    cdef double* scores = &buffer[0, 0]
    cdef double[2] sum = [0, 0]
    cdef bint cached = last - cells <= CACHED
    with nogil:
        for block in range((rows + BLOCK - 1) // BLOCK):
            first = block * BLOCK
            count, bounds = min(BLOCK, rows - first), &starts[first]
            ahead = 0 if cached else min(bounds[count] - bounds[0], starts[rows] - bounds[count])
            if outputs == 1:  # apart, so that the compiler drops the loops over the outputs
                score_rows(x, columns, bounds, count, 1, cells, last, scores)
                loss.add_block(scores, first, count, scaling, sum)
                spread_rows(x, columns, bounds, count, 1, cells, last, scores, ahead)
            else:
                score_rows(x, columns, bounds, count, outputs, cells, last, scores)
                loss.add_block(scores, first, count, scaling, sum)
                spread_rows(x, columns, bounds, count, outputs, cells, last, scores, ahead)
    return sum[0]
