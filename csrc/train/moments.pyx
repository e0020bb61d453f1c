# cython: boundscheck=False, initializedcheck=False
"""Weighted sums over each column, in one pass and with no temporary array."""

from cython cimport floating
from libc.stdint cimport int32_t, int64_t


cdef extern from *:
    ctypedef double* unshared "double* restrict"


cdef inline void add(
    Py_ssize_t count,
    const floating* values,
    double weight,
    const double* origin,
    const double* low,
    const double* high,
    unshared present,
    unshared kept,
    unshared total,
    unshared squares,
) noexcept nogil:
    """Of `count` columns side by side, in a form that the compiler turns into vector code."""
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
    """The matrix is CSR, or dense if `indices` is None. Cells of zero are passed over. To the rows
    of `sums` it adds the others' weight; and of those from `low` to `high`, their weight, their
    values, and their squares about `origin`."""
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
