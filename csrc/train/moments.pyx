# cython: boundscheck=False, initializedcheck=False
"""Weighted sums over each column, in one pass and with no temporary array."""

from cython cimport floating
from libc.stdint cimport int32_t, int64_t

import numpy as np


cdef extern from *:
    ctypedef double* restrict_pointer "double* restrict"
    void prefetch "__builtin_prefetch" (const void*) nogil


cdef enum:
    AHEAD = 32  # entries


cdef inline void add(
    Py_ssize_t count,
    const floating* values,
    double weight,
    const double* origin,
    const double* low,
    const double* high,
    restrict_pointer present,
    restrict_pointer kept,
    restrict_pointer total,
    restrict_pointer squares,
) noexcept nogil:
    """Adds one row's terms for `count` columns, in a form that the compiler vectorises."""
    cdef Py_ssize_t j
    cdef double x, own, least, most
    for j in range(count):
        x, least, most = values[j], low[j], high[j]
        own = weight if x != 0 else 0
        present[j] += own
        own = own if (x >= least) & (x <= most) else 0
        kept[j] += own
        total[j] += own * x
        squares[j] += own * (x - origin[j]) * (x - origin[j])


def add_moments(
    const floating[::1] values,
    const int32_t[::1] indices,
    const int64_t[::1] starts,
    const double[::1] weights,
    const double[::1] origin,
    const double[::1] low,
    const double[::1] high,
    double[:, ::1] sums,
):
    """Adds four weighted sums over each column's nonzero cells to the rows of `sums`.

    The first is their weight. The others are the weight, the values, and the squares about `origin`
    of those from `low` to `high`. The matrix is CSR, or dense if `indices` is None.
    """
    cdef Py_ssize_t width = sums.shape[1], row
    if indices is not None:
        add_sparse(values, indices, starts, weights, (origin, low, high), np.asarray(sums))
        return
    with nogil:
        for row in range(weights.shape[0]):
            add(
                width, &values[row * width], weights[row], &origin[0], &low[0], &high[0],
                &sums[0, 0], &sums[1, 0], &sums[2, 0], &sums[3, 0],
            )


cdef add_sparse(
    const floating[::1] values,
    const int32_t[::1] indices,
    const int64_t[::1] starts,
    const double[::1] weights,
    tuple terms,
    sums,
):
    """Gives each column's seven numbers one cache line, which is fetched ahead of its use."""
    cdef Py_ssize_t size = 8 * sums.shape[1], last = starts[weights.shape[0]] - 1, row, i
    memory = np.zeros(size + 8)
    lines = memory[-memory.ctypes.data % 64 // 8 :][:size].reshape(-1, 8)
    lines[:, :3] = np.transpose(terms)
    cdef double[:, ::1] table = lines
    cdef double* c
    with nogil:
        for row in range(weights.shape[0]):
            for i in range(starts[row], starts[row + 1]):
                prefetch(&table[indices[min(i + AHEAD, last)], 0])
                c = &table[indices[i], 0]
                add(1, &values[i], weights[row], c, c + 1, c + 2, c + 3, c + 4, c + 5, c + 6)
    sums += lines[:, 3:7].T
