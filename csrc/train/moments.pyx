# cython: boundscheck=False, initializedcheck=False
"""Weighted sums over each column, in one pass and with no temporary array."""

from cython cimport floating
from libc.stdint cimport int32_t, int64_t


cdef extern from *:
    ctypedef double* restrict_pointer "double* restrict"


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
    cdef Py_ssize_t width = sums.shape[1], row, i, j
    cdef double* a = &sums[0, 0]
    cdef double* b = &sums[1, 0]
    cdef double* c = &sums[2, 0]
    cdef double* d = &sums[3, 0]
    cdef const double* o = &origin[0]
    cdef const double* l = &low[0]
    cdef const double* h = &high[0]
    cdef bint dense = indices is None
    with nogil:
        for row in range(weights.shape[0]):
            if dense:
                add(width, &values[row * width], weights[row], o, l, h, a, b, c, d)
                continue
            for i in range(starts[row], starts[row + 1]):
                j = indices[i]
                add(1, &values[i], weights[row], o + j, l + j, h + j, a + j, b + j, c + j, d + j)
