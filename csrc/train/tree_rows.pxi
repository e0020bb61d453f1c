# A rank's binned rows, kept in an order in which each leaf's are contiguous.

cdef extern from *:
    """
    typedef uint64_t pc_lanes __attribute__((vector_size(16), aligned(8), may_alias));

    static inline void add_row(void* restrict slots, const int32_t* restrict offsets,
                               const uint8_t* restrict bins, Py_ssize_t width, const void* row) {
        pc_lanes term = *(const pc_lanes*)row;
        _Pragma("GCC unroll 4")
        for (Py_ssize_t j = 0; j < width; j++) ((pc_lanes*)slots)[offsets[j] + bins[j]] += term;
    }
    """
    void add_row(void*, const int32_t*, const uint8_t*, Py_ssize_t, const void*) noexcept nogil
    void prefetch "__builtin_prefetch"(const void*) noexcept nogil


# A row's count is packed in the low bits of its hessian, so that one 16-byte addition updates a slot.
# Up to BATCH rows are summed so, before either part can overflow.
cdef enum:
    COUNT_BITS = 14
    BATCH = (1 << COUNT_BITS) - 1
    AHEAD = 16  # rows between a prefetch and its use

HESSIAN_BITS = 64 - 2 * COUNT_BITS


cdef struct Packed:
    int64_t gradient
    uint64_t rest


cdef inline void add_packed(Sums* sums, Packed term) noexcept nogil:
    sums.gradient += term.gradient
    sums.hessian += term.rest >> COUNT_BITS
    sums.rows += term.rest & BATCH


cdef class BinnedRows:
    cdef readonly object order  # the rows' numbers
    cdef int32_t[::1] _order, _spare
    cdef const int32_t[::1] _offsets
    cdef int64_t[:, ::1] _terms  # a Packed for each row
    cdef Py_ssize_t _width, _slots

    def __init__(self, Py_ssize_t count, const int32_t[::1] offsets):
        self._order = self.order = np.empty(count, np.int32)
        self._spare = np.empty(count, np.int32)
        self._terms = np.empty((count, 2), np.int64)
        self._offsets, self._width = offsets, offsets.shape[0] - 1
        self._slots = offsets[self._width]

    def start_tree(
        self,
        const double[::1] gradients,
        const double[::1] hessians,
        double gradient_scale,
        double hessian_scale,
    ):
        """Rounds the derivatives, and puts all rows in one leaf. Returns that leaf's sums."""
        cdef Packed* terms = <Packed*>&self._terms[0, 0]
        cdef Sums total = Sums(0, 0, 0)
        cdef Py_ssize_t i
        with nogil:
            for i in range(self._order.shape[0]):
                terms[i].gradient = nearest_integer(gradients[i] * gradient_scale)
                terms[i].rest = nearest_integer(hessians[i] * hessian_scale) << COUNT_BITS | 1
                add_packed(&total, terms[i])
                self._order[i] = i
        return total.gradient, total.hessian, total.rows

    def histogram(self, Py_ssize_t start, Py_ssize_t stop):
        """Sums the gradient, hessian and count of the rows order[start:stop] into each slot."""
        result = np.zeros((self._slots, 3), np.int64)
        cdef int64_t[:, ::1] view = result
        with nogil:
            self._count(&self._order[start], stop - start, <Sums*>&view[0, 0])
        return result

    def divide(
        self, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t feature, int last, bint missing_left
    ):
        """Moves the rows whose bin is at most `last` to the front. Returns where the rest begin."""
        cdef uint8_t[256] goes_left
        cdef Py_ssize_t i, left, count = stop - start
        for i in range(256):
            goes_left[i] = i <= last
        goes_left[self._offsets[feature + 1] - self._offsets[feature] - 1] = missing_left
        with nogil:
            left = self._divide(&self._order[start], count, feature, goes_left)
            memcpy(&self._order[start + left], &self._spare[0], (count - left) * sizeof(int32_t))
        return start + left

    def add(self, Py_ssize_t start, Py_ssize_t stop, double value, double[::1] scores):
        """scores[order[start:stop]] += value"""
        cdef Py_ssize_t i
        with nogil:
            for i in range(start, stop):
                scores[self._order[i]] += value

    cdef void _count(self, const int32_t* rows, Py_ssize_t count, Sums* sums) noexcept nogil:
        pass

    cdef Py_ssize_t _divide(
        self, int32_t* rows, Py_ssize_t count, Py_ssize_t feature, const uint8_t* goes_left
    ) noexcept nogil:
        """Leaves the left rows in `rows` and the others in `_spare`, both in order."""
        return 0


cdef class DenseRows(BinnedRows):
    """Dense bins, stored twice: by row for histograms, and by column to partition the rows."""

    cdef const uint8_t[:, ::1] _by_row, _by_column
    cdef int64_t[:, ::1] _batch

    def __init__(self, bins, offsets):
        super().__init__(len(bins), offsets)
        self._by_row, self._by_column = bins, np.ascontiguousarray(bins.T)
        self._batch = np.zeros((self._slots, 2), np.int64)

    cdef void _count(self, const int32_t* rows, Py_ssize_t count, Sums* sums) noexcept nogil:
        cdef const Packed* terms = <Packed*>&self._terms[0, 0]
        cdef Packed* batch = <Packed*>&self._batch[0, 0]
        cdef const uint8_t* bins = &self._by_row[0, 0]
        cdef const int32_t* offsets = &self._offsets[0]
        cdef Py_ssize_t width = self._width, slots = self._slots, done = 0, i, later
        while done < count:
            for i in range(done, min(done + BATCH, count)):
                later = rows[min(i + AHEAD, count - 1)]
                prefetch(bins + later * width)
                prefetch(bins + later * width + width - 1)
                prefetch(terms + later)
                add_row(batch, offsets, bins + rows[i] * width, width, terms + rows[i])
            for i in range(slots):
                add_packed(sums + i, batch[i])
            memset(batch, 0, slots * sizeof(Packed))
            done += BATCH

    cdef Py_ssize_t _divide(
        self, int32_t* rows, Py_ssize_t count, Py_ssize_t feature, const uint8_t* goes_left
    ) noexcept nogil:
        cdef const uint8_t* column = &self._by_column[feature, 0]
        cdef int32_t* spare = &self._spare[0]
        cdef Py_ssize_t i, left = 0
        cdef int32_t row
        for i in range(count):
            row = rows[i]
            rows[left] = spare[i - left] = row  # both, since a branch here cannot be predicted
            left += goes_left[column[row]]
        return left


cdef class SparseRows(BinnedRows):
    """CSR rows of sorted slots. What a row lacks is zero, whose slots are found by subtraction."""

    cdef const int32_t[::1] _entries, _zeros
    cdef const int64_t[::1] _starts

    def __init__(self, entries, starts, zeros, offsets):
        super().__init__(len(starts) - 1, offsets)
        self._entries, self._starts, self._zeros = entries, starts, zeros

    cdef void _count(self, const int32_t* rows, Py_ssize_t count, Sums* sums) noexcept nogil:
        cdef const Packed* terms = <Packed*>&self._terms[0, 0]
        cdef const int32_t* entries = &self._entries[0]
        cdef Sums total = Sums(0, 0, 0), rest
        cdef Packed term
        cdef Py_ssize_t i, j
        for i in range(count):
            term = terms[rows[i]]
            add_packed(&total, term)
            for j in range(self._starts[rows[i]], self._starts[rows[i] + 1]):
                add_packed(sums + entries[j], term)
        for j in range(self._width):
            rest = total
            for i in range(self._offsets[j], self._offsets[j + 1]):
                rest = minus(rest, sums[i])
            sums[self._zeros[j]] = plus(sums[self._zeros[j]], rest)

    cdef Py_ssize_t _divide(
        self, int32_t* rows, Py_ssize_t count, Py_ssize_t feature, const uint8_t* goes_left
    ) noexcept nogil:
        cdef const int32_t* entries = &self._entries[0]
        cdef int32_t first = self._offsets[feature], end = self._offsets[feature + 1], row, slot
        cdef Py_ssize_t i, left = 0, low, span, half
        for i in range(count):
            row, slot = rows[i], self._zeros[feature]
            low = self._starts[row]
            span = self._starts[row + 1] - low
            while span > 1:  # to the last entry that is below `end`
                half = span >> 1
                low += half * (entries[low + half] < end)
                span -= half
            if span and first <= entries[low] < end:
                slot = entries[low]
            rows[left] = self._spare[i - left] = row
            left += goes_left[slot - first]
        return left
