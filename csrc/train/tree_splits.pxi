# The best split of a leaf, among one rank's share of the features.

cdef enum:  # a feature's kind. The others are its monotonic constraint: -1, 0 or 1
    CATEGORIES = 2
    SKIPPED = 3

# A split places the categories that have the weight of SUPPORT rows in the leaf, as scikit-learn's
# does. Above FEW categories, a split of noise would beat all others, so its gain is counted only
# beyond chance. That allows less support: with 5,000 categories in 40,000 rows, 4 rows gave a test
# log loss of 0.52 and 10 rows 0.61.
cdef enum:
    FEW = 255
    SUPPORT = 10
    SUPPORT_OF_MANY = 4

CATEGORICAL, UNUSED = CATEGORIES, SKIPPED
FEW_CATEGORIES, LEAST_CATEGORY_ROWS = FEW, SUPPORT_OF_MANY


# Sent between ranks as a row of int64, in which a bit for each category that goes left comes next.
cdef struct Split:
    double gain  # positive doubles are in the same order as their bits
    int64_t feature
    int64_t last  # the last bin that goes left
    int64_t missing_left
    Sums left


cdef struct Bounds:  # on a leaf's value, from the monotonic constraints above it
    double low
    double high


cdef struct Ranked:
    double key
    int64_t bin


cdef inline Sums plus(Sums a, Sums b) noexcept nogil:
    return Sums(a.gradient + b.gradient, a.hessian + b.hessian, a.rows + b.rows)


cdef inline Sums minus(Sums a, Sums b) noexcept nogil:
    return Sums(a.gradient - b.gradient, a.hessian - b.hessian, a.rows - b.rows)


cdef inline bint has_bit(const uint8_t* bits, Py_ssize_t i) noexcept nogil:
    return bits[i >> 3] >> (i & 7) & 1


cdef int by_key(const void* first, const void* second) noexcept nogil:
    cdef Ranked a = (<Ranked*>first)[0], b = (<Ranked*>second)[0]
    return 1 if a.key > b.key or (a.key == b.key and a.bin > b.bin) else -1


@cython.final
cdef class Splitter:
    """Searches the features from `first` up to `stop`, in the fixed-point units of a histogram."""

    cdef const int32_t[::1] offsets
    cdef const int8_t[::1] kinds
    cdef Py_ssize_t first, stop, set_bytes
    cdef int64_t least_rows
    cdef double l2, least_hessian, smoothing, noise
    cdef bint _constrained
    cdef int64_t[:, ::1] _ranked
    # Of the leaf that is being searched.
    cdef Sums _total
    cdef Bounds _bounds
    cdef double _before

    def __init__(self, offsets, kinds, first, stop, least_rows):
        self.offsets, self.kinds, self.first, self.stop = offsets, kinds, first, stop
        self.least_rows = least_rows
        self._constrained = (abs(kinds) == 1).any()
        widest = np.diff(offsets)[kinds == CATEGORIES].max(initial=0)
        self._ranked, self.set_bytes = np.empty((widest, 2), np.int64), (widest + 63) // 64 * 8

    def set_units(self, least_hessian, l2, smoothing, noise):
        """Sets what depends on a tree's scales. `noise` is the gain that one category shows by
        chance."""
        self.least_hessian, self.l2 = max(least_hessian, 1), l2
        self.smoothing, self.noise = smoothing, noise

    cdef inline double value(self, Sums sums, Bounds bounds) noexcept nogil:
        cdef double best = -sums.gradient / (max(<double>sums.hessian, self.least_hessian) + self.l2)
        return min(max(best, bounds.low), bounds.high)

    cdef inline double _merit(self, Sums sums) noexcept nogil:
        if self._constrained:
            return -sums.gradient * self.value(sums, self._bounds)
        return <double>sums.gradient * sums.gradient / (sums.hessian + self.l2)

    cdef inline double _gain(self, Sums left, int direction) noexcept nogil:
        cdef Sums right = minus(self._total, left)
        if min(left.rows, right.rows) < self.least_rows:
            return 0
        if min(left.hessian, right.hessian) < self.least_hessian:
            return 0
        if self._constrained:
            rise = self.value(right, self._bounds) - self.value(left, self._bounds)
            if direction * rise < 0 or rise == 0:
                return 0
        return self._merit(left) + self._merit(right) - self._before

    cdef void search(
        self, const Sums* slots, Sums total, Bounds bounds, const uint8_t* allowed, Split* best
    ) noexcept nogil:
        """Improves on `best`. Ties go to the first, as the choice between ranks does.

        `allowed` is a mask of all features, or NULL.
        """
        cdef Py_ssize_t feature, bins
        self._total, self._bounds = total, bounds
        self._before = self._merit(total)
        for feature in range(self.first, self.stop):
            bins = self.offsets[feature + 1] - self.offsets[feature] - 1
            if allowed == NULL or allowed[feature]:
                if self.kinds[feature] == CATEGORIES:
                    self._search_sets(feature, slots, bins, best)
                elif self.kinds[feature] != SKIPPED:
                    self._search_thresholds(feature, slots, bins, best)
            slots += bins + 1

    cdef inline void _search_thresholds(
        self, Py_ssize_t feature, const Sums* slots, Py_ssize_t bins, Split* best
    ) noexcept nogil:
        cdef Sums below = Sums(0, 0, 0), missing = slots[bins], left
        cdef int direction = self.kinds[feature]
        cdef int64_t rows = self._total.rows
        cdef Py_ssize_t last
        for last in range(bins):
            if not slots[last].rows:
                continue
            below = plus(below, slots[last])
            gain = self._gain(below, direction)
            if gain > best.gain:
                best.gain, best.feature, best.left = gain, feature, below
                best.last = bins - 1 if below.rows + missing.rows == rows else last
                # A leaf that saw no missing value sends one to its larger child.
                best.missing_left = not missing.rows and 2 * below.rows > rows
            if missing.rows:
                left = plus(below, missing)
                gain = self._gain(left, direction)
                if gain > best.gain:
                    best.gain, best.feature, best.left = gain, feature, left
                    best.last, best.missing_left = last, True

    cdef void _search_sets(
        self, Py_ssize_t feature, const Sums* slots, Py_ssize_t bins, Split* best
    ) noexcept nogil:
        """Sorts the categories by their best value, and tries the runs from either end (Fisher,
        1958). Those with little weight in this leaf stay with the longer run."""
        cdef Ranked* ranked = <Ranked*>&self._ranked[0, 0]
        cdef uint8_t* bits = <uint8_t*>(best + 1)
        cdef double support = min(self.least_rows, <int64_t>(SUPPORT if bins <= FEW else SUPPORT_OF_MANY))
        cdef double least = support * self._total.hessian / self._total.rows, chance = 0
        cdef Py_ssize_t i, count = 0, begin = 0, end = 0
        cdef Sums run
        cdef int backwards
        for i in range(bins + 1):
            if slots[i].rows and slots[i].hessian >= least:
                ranked[count] = Ranked(slots[i].gradient / (slots[i].hessian + self.smoothing), i)
                count += 1
        if count < 2:
            return
        qsort(ranked, count, sizeof(Ranked), by_key)
        if bins > FEW:
            chance = self.noise * (count - 1)
        for backwards in range(2):
            run = Sums(0, 0, 0)
            for i in range((count + 1) // 2 - backwards):
                run = plus(run, slots[ranked[count - 1 - i if backwards else i].bin])
                gain = self._gain(run, 0) - chance
                if gain > best.gain:
                    best.gain, best.feature, best.left = gain, feature, run
                    begin, end = count - 1 - i if backwards else 0, count if backwards else i + 1
        if not end:
            return
        memset(bits, 0, self.set_bytes)
        for i in range(begin, end):
            bits[ranked[i].bin >> 3] |= 1 << (ranked[i].bin & 7)
        # As in LightGBM's models, missing values go right. So the children may have to swap.
        if has_bit(bits, bins) if slots[bins].rows else 2 * best.left.rows > self._total.rows:
            for i in range(bins):
                bits[i >> 3] ^= 1 << (i & 7)
            bits[bins >> 3] &= ~(1 << (bins & 7))
            best.left = minus(self._total, best.left)
        best.last, best.missing_left = 0, False
