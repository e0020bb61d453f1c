# cython: boundscheck=False, initializedcheck=False
"""Weighted sums over each column, in one pass and with no temporary array."""

from cython cimport floating
from libc.stdint cimport int32_t, int64_t


cdef extern from *:
    ctypedef double* unshared "double* restrict"


cdef inline void add(
    double x,
    double weight,
    double origin,
    double low,
    double high,
    unshared present,
    unshared kept,
    unshared total,
    unshared squares,
) noexcept nogil:
    weight = weight if x != 0 else 0
    present[0] += weight
    weight = weight if x >= low else 0
    weight = weight if x <= high else 0
    kept[0] += weight
    total[0] += weight * x
    squares[0] += weight * (x - origin) * (x - origin)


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
    cdef double weight, x
    cdef bint dense = indices is None
    with nogil:
        for row in range(weights.shape[0]):
            weight = weights[row]
            if dense:
                i = row * width
                for j in range(width):
                    x = values[i + j]
                    add(x, weight, origin[j], low[j], high[j], a + j, b + j, c + j, d + j)
            else:
                for i in range(starts[row], starts[row + 1]):
                    j = indices[i]
                    add(values[i], weight, origin[j], low[j], high[j], a + j, b + j, c + j, d + j)
