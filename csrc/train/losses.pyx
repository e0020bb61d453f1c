# cython: boundscheck=False, initializedcheck=False
"""The losses of the linear models, and one pass over CSR rows that sums a loss and its gradient.

The pass keeps each weight beside its gradient, so that one cache miss serves both. It fetches
the next block's weights while it adds to this block's gradients, which halves its time on clicks.
"""

from cython cimport floating
from libc.math cimport exp, fabs, log
from libc.stdint cimport int32_t, int64_t

import numpy as np


cdef extern from *:
    void prefetch "__builtin_prefetch" (const void*) nogil


cdef enum:
    BLOCK = 32  # rows


cdef const double* first_of(const double[::1] array):
    if array is None:
        return NULL
    return &array[0]


cdef class Loss:
    """A loss of each row's scores. `targets` has a row for each, with its class or its values."""

    cdef const double[:, ::1] targets
    cdef const double[::1] weights
    cdef readonly Py_ssize_t outputs

    def __init__(self, const double[:, ::1] targets, const double[::1] weights, Py_ssize_t outputs):
        self.targets, self.weights, self.outputs = targets, weights, outputs

    cdef double of_row(self, double* scores, const double* target) noexcept nogil:
        """Returns a row's loss, and replaces each score with the derivative by it."""
        return 0

    cdef void add_rows(
        self, double* scores, Py_ssize_t first, Py_ssize_t count, const double* factors, double* sum
    ) noexcept nogil:
        """Does `of_row` with weights and factors. It adds to sum[0], whose rounding errors go to
        sum[1]: a line search must resolve the last digits of a million terms."""
        cdef Py_ssize_t i, k, outputs = self.outputs
        cdef double factor, term, total = sum[0], lost = sum[1], after
        for i in range(first, first + count):
            factor = factors[i] if factors else 1
            for k in range(outputs if factors else 0):
                scores[k] *= factor
            term = self.weights[i] * self.of_row(scores, &self.targets[i, 0]) + lost
            after = total + term
            lost, total = term - (after - total), after
            for k in range(outputs):
                scores[k] *= self.weights[i] * factor
            scores += outputs
        sum[0], sum[1] = total, lost

    def of_scores(self, double[:, ::1] scores, Py_ssize_t first, const double[::1] factors):
        """Returns the loss of the rows from `first` on, and replaces their scores with its
        derivatives. Each row's scores count times its factor, unless `factors` is None."""
        cdef double[2] sum = [0, 0]
        cdef const double* scaling = first_of(factors)
        with nogil:
            self.add_rows(&scores[0, 0], first, scores.shape[0], scaling, sum)
        return sum[0]


cdef class Logistic(Loss):
    """The log loss of two classes, with one score."""

    cdef double of_row(self, double* scores, const double* target) noexcept nogil:
        cdef double sign = 1 - 2 * target[0], wrong = sign * scores[0]
        cdef double small = exp(-fabs(wrong)), total = 1 + small, share = 1 / total
        scores[0] = sign * max(small, <double>(wrong > 0)) * share
        # The middle term makes log1p(small) of the first, in half its time.
        return log(total) + (small - (total - 1)) * share + (wrong + fabs(wrong)) / 2


cdef class Softmax(Loss):
    """The log loss, with a score for each class."""

    cdef double of_row(self, double* scores, const double* target) noexcept nogil:
        cdef Py_ssize_t k, truth = <Py_ssize_t>target[0]
        cdef double greatest = scores[0], total = 0, behind, share
        for k in range(1, self.outputs):
            greatest = max(greatest, scores[k])
        behind = greatest - scores[truth]
        for k in range(self.outputs):
            scores[k] = exp(scores[k] - greatest)
            total += scores[k]
        share = 1 / total
        for k in range(self.outputs):
            scores[k] *= share
        scores[truth] -= 1
        return log(total) + behind


cdef class Squares(Loss):
    """The sum of squared errors."""

    cdef double of_row(self, double* scores, const double* target) noexcept nogil:
        cdef Py_ssize_t k
        cdef double total = 0, error
        for k in range(self.outputs):
            error = scores[k] - target[k]
            total += error * error
            scores[k] = 2 * error
        return total


cdef inline double dot(
    const floating* values, const int32_t* columns, int64_t i, int64_t stop, const double* table
) noexcept nogil:
    cdef double even = 0, odd = 0
    while i + 1 < stop:
        even += values[i] * table[2 * <int64_t>columns[i]]
        odd += values[i + 1] * table[2 * <int64_t>columns[i + 1]]
        i += 2
    if i < stop:
        even += values[i] * table[2 * <int64_t>columns[i]]
    return even + odd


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
    cdef Py_ssize_t outputs = loss.outputs, rows = starts.shape[0] - 1, block, first, count, row, k
    cdef int64_t i, ahead, last = starts[rows] - 1
    cdef double[:, ::1] buffer = np.empty((BLOCK, outputs))
    cdef const floating* x = &values[0]
    cdef const double* scaling = first_of(factors)
    cdef const int32_t* columns = &indices[0]
    cdef double* cells = &table[0, 0, 0]
    cdef double* intercept = &table[table.shape[0] - 1, 0, 0]
    cdef double* scores = &buffer[0, 0]
    cdef double* own
    cdef double* cell
    cdef double value
    cdef double[2] sum = [0, 0]
    with nogil:
        for block in range((rows + BLOCK - 1) // BLOCK):
            first = block * BLOCK
            count = min(BLOCK, rows - first)
            for row in range(first, first + count):
                own = scores + (row - first) * outputs
                if outputs == 1:
                    own[0] = intercept[0] + dot(x, columns, starts[row], starts[row + 1], cells)
                    continue
                for k in range(outputs):
                    own[k] = intercept[k]
                for i in range(starts[row], starts[row + 1]):
                    value, cell = x[i], cells + 2 * outputs * columns[i]
                    for k in range(outputs):
                        own[k] += value * cell[k]
            loss.add_rows(scores, first, count, scaling, sum)
            ahead = starts[first + count] - starts[first]
            for row in range(first, first + count):
                own = scores + (row - first) * outputs
                for k in range(outputs):
                    intercept[outputs + k] += own[k]
                if outputs == 1:
                    value = own[0]
                    for i in range(starts[row], starts[row + 1]):
                        prefetch(cells + 2 * <int64_t>columns[min(i + ahead, last)])
                        cells[2 * <int64_t>columns[i] + 1] += value * x[i]
                    continue
                for i in range(starts[row], starts[row + 1]):
                    prefetch(cells + 2 * outputs * columns[min(i + ahead, last)])
                    value, cell = x[i], cells + 2 * outputs * columns[i] + outputs
                    for k in range(outputs):
                        cell[k] += value * own[k]
    return sum[0]
