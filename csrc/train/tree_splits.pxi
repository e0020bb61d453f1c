# The best split of a leaf, among one rank's share of the features.

cdef struct Split:  # sent between ranks as a row of int64
    double gain  # positive doubles are in the same order as their bits
    int64_t feature
    int64_t last  # the last bin that goes left
    int64_t missing_left
    Sums left

SPLIT_WORDS = sizeof(Split) // 8


cdef inline Sums plus(Sums a, Sums b) noexcept nogil:
    return Sums(a.gradient + b.gradient, a.hessian + b.hessian, a.rows + b.rows)


cdef inline Sums minus(Sums a, Sums b) noexcept nogil:
    return Sums(a.gradient - b.gradient, a.hessian - b.hessian, a.rows - b.rows)


cdef inline Split split_of(
    double gain, int64_t feature, int64_t last, bint missing_left, Sums left
) noexcept nogil:
    cdef Split split
    split.gain, split.feature, split.last = gain, feature, last
    split.missing_left, split.left = missing_left, left
    return split


cdef class Splitter:
    """Searches the features from `first` up to `stop`. `l2` and `least_hessian` are in the units
    of the histograms."""

    cdef const int32_t[::1] _offsets
    cdef Py_ssize_t _first, _stop
    cdef int64_t _least_rows
    cdef double _l2, _least_hessian

    def __init__(self, offsets, first, stop, least_rows, least_hessian, l2):
        self._offsets, self._first, self._stop = offsets, first, stop
        self._least_rows, self._least_hessian, self._l2 = least_rows, max(least_hessian, 1), l2

    cdef inline double _merit(self, Sums sums) noexcept nogil:
        return <double>sums.gradient * sums.gradient / (sums.hessian + self._l2)

    cdef inline double _gain(self, Sums left, Sums total, double before) noexcept nogil:
        cdef Sums right = minus(total, left)
        if min(left.rows, right.rows) < self._least_rows:
            return 0
        if min(left.hessian, right.hessian) < self._least_hessian:
            return 0
        return self._merit(left) + self._merit(right) - before

    def search(
        self, const int64_t[:, ::1] histogram, sums, const uint8_t[::1] allowed, int64_t[::1] out
    ):
        """Writes the split to `out`, with a gain of 0 if there is none. Ties go to the
        first, as the choice between ranks does. `allowed` is a mask of all features, or None."""
        cdef Sums total = Sums(sums[0], sums[1], sums[2]), below, left, missing
        cdef Split best = split_of(0, 0, 0, 0, total)
        cdef const Sums* slots = <Sums*>&histogram[0, 0]
        cdef Py_ssize_t feature, last, bins
        cdef double gain, before = self._merit(total)
        cdef bint masked = allowed is not None
        with nogil:
            for feature in range(self._first, self._stop):
                bins = self._offsets[feature + 1] - self._offsets[feature] - 1
                below, missing = Sums(0, 0, 0), slots[bins]
                for last in range(0 if masked and not allowed[feature] else bins):
                    if not slots[last].rows:
                        continue
                    below = plus(below, slots[last])
                    gain = self._gain(below, total, before)
                    if gain > best.gain:
                        # A leaf that saw no missing value sends one to its larger child.
                        best = split_of(
                            gain,
                            feature,
                            bins - 1 if below.rows + missing.rows == total.rows else last,
                            not missing.rows and 2 * below.rows > total.rows,
                            below,
                        )
                    if missing.rows:
                        left = plus(below, missing)
                        gain = self._gain(left, total, before)
                        if gain > best.gain:
                            best = split_of(gain, feature, last, 1, left)
                slots += bins + 1
        memcpy(&out[0], &best, sizeof(Split))
