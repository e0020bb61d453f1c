# Maps values to bins. Feature j has the slots from offsets[j] to offsets[j + 1] of a histogram,
# the last of them for missing values. `uppers` has the greatest value of each slot.

cdef inline int32_t bin_of(double value, const double* uppers, int32_t slots) noexcept nogil:
    cdef int32_t low = 0, count = slots - 1, half
    if isnan(value):
        return count
    while count > 1:
        half = count >> 1
        low += half * (uppers[low + half - 1] < value)
        count -= half
    return low


def bin_dense(
    const floating[:, :] X,
    const int64_t[::1] rows,
    const int64_t[::1] columns,
    const int32_t[::1] offsets,
    const double[::1] uppers,
    bin_t[:, ::1] bins,
):
    """Writes the bins of X[rows][:, columns]."""
    cdef Py_ssize_t block, i, j
    with nogil:
        for block in range((rows.shape[0] + 127) // 128):  # so that a column's edges stay in cache
            for j in range(columns.shape[0]):
                for i in range(128 * block, min(128 * block + 128, rows.shape[0])):
                    bins[i, j] = bin_of(
                        X[rows[i], columns[j]], &uppers[offsets[j]], offsets[j + 1] - offsets[j]
                    )


def bin_entries(
    const double[::1] values,
    const int32_t[::1] features,
    const int32_t[::1] offsets,
    const double[::1] uppers,
):
    """Returns the histogram slot of each value, given its feature."""
    result = np.empty(values.shape[0], np.int32)
    cdef int32_t[::1] slots = result
    cdef Py_ssize_t i
    cdef int32_t first
    with nogil:
        for i in range(values.shape[0]):
            first = offsets[features[i]]
            slots[i] = first + bin_of(values[i], &uppers[first], offsets[features[i] + 1] - first)
    return result
