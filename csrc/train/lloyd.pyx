# cython: boundscheck=False, initializedcheck=False
"""The inner loops of k-means. Sums are of doubles for any input."""

from cython cimport floating
from libc.stdint cimport int32_t, int64_t

import numpy as np


cdef extern from *:
    ctypedef double* restrict_pointer "double* restrict"


cdef extern from "train/products.h" nogil:
    bint pc_has_products()
    void pc_double_products(const double*, ssize_t, ssize_t, const double*, ssize_t, double*)
    void pc_float_products(const float*, ssize_t, ssize_t, const float*, ssize_t, float*)


CAN_MULTIPLY = pc_has_products()


def multiply(const floating[:, ::1] X, const floating[:, ::1] directions):
    """Returns X @ directions.T, if CAN_MULTIPLY. It beats BLAS where the directions are few."""
    cdef Py_ssize_t rows = X.shape[0], width = X.shape[1], count = directions.shape[0]
    products = np.empty((rows, count), np.float64 if floating is double else np.float32)
    cdef floating[:, ::1] out = products
    with nogil:
        if floating is double:
            pc_double_products(&X[0, 0], rows, width, &directions[0, 0], count, &out[0, 0])
        else:
            pc_float_products(&X[0, 0], rows, width, &directions[0, 0], count, &out[0, 0])
    return products


def choose(const floating[:, ::1] products, const double[::1] offsets, int32_t[::1] labels):
    """Gives each row the first label with the least product + offset. Returns how many changed."""
    cdef Py_ssize_t i, k, best, changed = 0
    cdef double least, value
    with nogil:
        for i in range(products.shape[0]):
            best, least = 0, products[i, 0] + offsets[0]
            for k in range(1, products.shape[1]):
                value = products[i, k] + offsets[k]
                best = k if value < least else best
                least = min(value, least)
            changed += labels[i] != best
            labels[i] = best
    return changed


def add_dense(
    const floating[:, ::1] X,
    const double[::1] weights,
    const int32_t[::1] labels,
    double[:, ::1] sums,
):
    """Adds each weighted row to its label's row of `sums`."""
    cdef Py_ssize_t i, j
    cdef const floating* row
    cdef double* total
    cdef double weight
    with nogil:
        for i in range(X.shape[0]):
            row, total, weight = &X[i, 0], &sums[labels[i], 0], weights[i]
            for j in range(X.shape[1]):
                total[j] += weight * row[j]


def add_sparse(
    const floating[::1] values,
    const int32_t[::1] columns,
    const int64_t[::1] starts,
    const double[::1] weights,
    const int32_t[::1] labels,
    double[:, ::1] sums,
):
    cdef Py_ssize_t i, j
    with nogil:
        for i in range(labels.shape[0]):
            for j in range(starts[i], starts[i + 1]):
                sums[labels[i], columns[j]] += weights[i] * values[j]


def measure_dense(
    const floating[:, ::1] X,
    const double[:, ::1] centres,
    const int32_t[::1] labels,
    double[::1] out,
):
    """Writes the squared distance from each row to its label's centre."""
    cdef Py_ssize_t i, j, lane, width = X.shape[1]
    cdef const floating* row
    cdef const double* centre
    cdef double[4] lanes  # separate sums, which the compiler may keep in vectors
    cdef double gap
    with nogil:
        for i in range(X.shape[0]):
            row, centre = &X[i, 0], &centres[labels[i], 0]
            lanes[0] = lanes[1] = lanes[2] = lanes[3] = 0
            for j in range(width // 4):
                for lane in range(4):
                    gap = row[4 * j + lane] - centre[4 * j + lane]
                    lanes[lane] += gap * gap
            for j in range(width - width % 4, width):
                gap = row[j] - centre[j]
                lanes[0] += gap * gap
            out[i] = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3])


cdef inline void add_exactly(double term, double* total, double* lost) noexcept nogil:
    """Knuth's two-sum: `lost` accumulates the rounding errors of `total`."""
    cdef double before = total[0], after = before + term, taken = after - before
    lost[0] += (before - (after - taken)) + (term - taken)
    total[0] = after


def measure_sparse(
    const floating[::1] values,
    const int32_t[::1] columns,
    const int64_t[::1] starts,
    const double[:, ::1] centres,
    const int32_t[::1] labels,
    double[::1] out,
):
    """Does `measure_dense` for CSR rows.

    The columns that a row lacks add the centre's squared norm, less its squares at the entries.
    That difference is kept in twice the precision, since one large column would cancel the rest.
    """
    cdef Py_ssize_t i, j
    cdef double present, absent, lost, centre
    cdef double[:, ::1] norms = np.zeros((centres.shape[0], 2))
    with nogil:
        for i in range(centres.shape[0]):
            for j in range(centres.shape[1]):
                add_exactly(centres[i, j] * centres[i, j], &norms[i, 0], &norms[i, 1])
        for i in range(labels.shape[0]):
            present, absent, lost = 0, norms[labels[i], 0], norms[labels[i], 1]
            for j in range(starts[i], starts[i + 1]):
                centre = centres[labels[i], columns[j]]
                present += (values[j] - centre) * (values[j] - centre)
                add_exactly(-centre * centre, &absent, &lost)
            out[i] = present + max(absent + lost, 0)


def expand_sparse(
    const floating[::1] values,
    const int32_t[::1] columns,
    const int64_t[::1] starts,
    const double[::1] mean,
    const double[:, ::1] directions,
    double[::1] norms,
    double[:, ::1] products,
):
    """In one pass over CSR rows, writes x·directions to `products`, and to `norms` the squared
    distance from x to `mean` less that from 0."""
    cdef Py_ssize_t i, j, k, count = products.shape[1]
    cdef const double* direction
    cdef restrict_pointer total
    cdef double value, norm
    with nogil:
        for i in range(products.shape[0]):
            total, norm = &products[i, 0], 0
            for k in range(count):
                total[k] = 0
            for j in range(starts[i], starts[i + 1]):
                value, direction = values[j], &directions[columns[j], 0]
                norm += value * (value - 2 * mean[columns[j]])
                for k in range(count):
                    total[k] += value * direction[k]
            norms[i] = norm


def add_terms(
    double[:, ::1] products,
    const double[::1] offsets,
    const double[::1] norms,
):
    """Turns each product into a squared distance, by adding its centre's offset and its row's
    norm."""
    cdef Py_ssize_t i, k
    cdef restrict_pointer row
    cdef const double* offset = &offsets[0]
    cdef double norm
    with nogil:
        for i in range(products.shape[0]):
            row, norm = &products[i, 0], norms[i]
            for k in range(products.shape[1]):
                row[k] = row[k] + offset[k] + norm
