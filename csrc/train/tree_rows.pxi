# A rank's binned rows, kept in an order in which each leaf's are contiguous.

cdef extern from *:
    """
    typedef uint64_t pc_lanes __attribute__((vector_size(16), aligned(8), may_alias));

    /* Adds the 16 bytes at `row` to the slot SLOT, for each j below `count`. */
    #define ADD_TO_SLOTS(slots, count, row, SLOT) do {                                    \\
        pc_lanes term = *(const pc_lanes*)(row), *restrict to = (pc_lanes*)(slots);       \\
        Py_ssize_t end = (count);                                                         \\
        _Pragma("GCC unroll 4") for (Py_ssize_t j = 0; j < end; j++) to[SLOT] += term;    \\
    } while (0)
    #define add_row(slots, offsets, bins, width, row) \\
        ADD_TO_SLOTS(slots, width, row, (offsets)[j] + (bins)[j])
    #define add_entries(slots, entries, count, row) ADD_TO_SLOTS(slots, count, row, (entries)[j])
    """
    void add_row(void*, const int32_t*, const void*, Py_ssize_t, const void*) noexcept nogil
    void add_entries(void*, const int32_t*, Py_ssize_t, const void*) noexcept nogil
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


cdef Py_ssize_t partition(
    int32_t* rows, Py_ssize_t count, const bin_t* column, const uint8_t* goes_left, int32_t* right
) noexcept nogil:
    """Leaves the left rows in `rows` and the others in `right`, both in order."""
    cdef Py_ssize_t i, left = 0
    cdef int32_t row
    for i in range(count):
        row = rows[i]
        rows[left] = right[i - left] = row  # both, since a branch here cannot be predicted
        left += goes_left[column[row]]
    return left


cdef void add_dense(
    Packed* batch,
    const int32_t* offsets,
    const bin_t* bins,
    Py_ssize_t width,
    const Packed* terms,
    const int32_t* rows,
    Py_ssize_t count,
) noexcept nogil:
    cdef Py_ssize_t i, later
    cdef const bin_t* row
    for i in range(count):
        later, row = rows[min(i + AHEAD, count - 1)], bins + rows[i] * width
        prefetch(bins + later * width)
        prefetch(bins + later * width + width - 1)
        prefetch(terms + later)
        add_row(batch, offsets, row, width, terms + rows[i])


cdef class BinnedRows:
    cdef readonly object order  # the rows' numbers
    cdef int32_t[::1] _order, _spare
    cdef const int32_t[::1] _offsets
    cdef int64_t[:, ::1] _terms, _batch  # a Packed for each row, and for each slot
    cdef Py_ssize_t _width, _slots

    def __init__(self, Py_ssize_t count, const int32_t[::1] offsets):
        self._order = self.order = np.empty(count, np.int32)
        self._spare = np.empty(count, np.int32)
        self._terms = np.empty((count, 2), np.int64)
        self._offsets, self._width = offsets, offsets.shape[0] - 1
        self._slots = offsets[self._width]
        self._batch = np.zeros((self._slots, 2), np.int64)

    cdef Sums start_tree(
        self,
        const double* gradients,
        const double* hessians,
        double gradient_scale,
        double hessian_scale,
    ) noexcept nogil:
        """Rounds the derivatives, and puts all rows in one leaf. Returns that leaf's sums."""
        cdef Packed* terms = <Packed*>&self._terms[0, 0]
        cdef int32_t* order = &self._order[0]
        cdef Sums total = Sums(0, 0, 0)
        cdef Py_ssize_t i
        for i in range(self._order.shape[0]):
            terms[i].gradient = nearest_integer(gradients[i] * gradient_scale)
            terms[i].rest = nearest_integer(hessians[i] * hessian_scale) << COUNT_BITS | 1
            add_packed(&total, terms[i])
            order[i] = i
        return total

    cdef void histogram(self, Py_ssize_t start, Py_ssize_t stop, Sums* sums) noexcept nogil:
        """Sums the gradient, hessian and count of the rows order[start:stop] into each slot."""
        cdef Packed* batch = <Packed*>&self._batch[0, 0]
        cdef Py_ssize_t i, slots = self._slots
        memset(sums, 0, slots * sizeof(Sums))
        while start < stop:
            self._add_batch(&self._order[start], min(stop - start, BATCH))
            for i in range(slots):
                add_packed(sums + i, batch[i])
            memset(batch, 0, slots * sizeof(Packed))
            start += BATCH

    cdef Py_ssize_t divide(
        self, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t feature, const uint8_t* goes_left
    ) noexcept nogil:
        """Moves the rows whose bin `goes_left` to the front. Returns where the rest begin."""
        left = self._partition(&self._order[start], stop - start, feature, goes_left)
        memcpy(&self._order[start + left], &self._spare[0], (stop - start - left) * sizeof(int32_t))
        return start + left

    cdef void _add_batch(self, const int32_t* rows, Py_ssize_t count) noexcept nogil:
        pass

    cdef Py_ssize_t _partition(
        self, int32_t* rows, Py_ssize_t count, Py_ssize_t feature, const uint8_t* goes_left
    ) noexcept nogil:
        return 0


cdef class DenseRows(BinnedRows):
    """Dense bins, stored twice: by row for histograms, and by column to partition the rows."""

    cdef const uint8_t[:, ::1] _by_row, _by_column  # their bytes
    cdef bint _wide  # a bin has two bytes

    def __init__(self, bins, offsets):
        super().__init__(len(bins), offsets)
        self._by_row, self._wide = bins.view(np.uint8), bins.itemsize == 2
        self._by_column = np.ascontiguousarray(bins.T).view(np.uint8)

    cdef void _add_batch(self, const int32_t* rows, Py_ssize_t count) noexcept nogil:
        cdef const Packed* terms = <Packed*>&self._terms[0, 0]
        cdef Packed* batch = <Packed*>&self._batch[0, 0]
        cdef const void* bins = &self._by_row[0, 0]
        if self._wide:
            add_dense(batch, &self._offsets[0], <uint16_t*>bins, self._width, terms, rows, count)
        else:
            add_dense(batch, &self._offsets[0], <uint8_t*>bins, self._width, terms, rows, count)

    cdef Py_ssize_t _partition(
        self, int32_t* rows, Py_ssize_t count, Py_ssize_t feature, const uint8_t* goes_left
    ) noexcept nogil:
        cdef const void* column = &self._by_column[feature, 0]
        if self._wide:
            return partition(rows, count, <uint16_t*>column, goes_left, &self._spare[0])
        return partition(rows, count, <uint8_t*>column, goes_left, &self._spare[0])


cdef class SparseRows(BinnedRows):
    """CSR rows of sorted slots. What a row lacks is zero, whose slots are found by subtraction.

    The features `common`, of at most 256 slots, also get a dense column. To partition by that is
    ten times as fast as to search each row.
    """

    cdef const int32_t[::1] _entries, _zeros
    cdef const int64_t[::1] _starts
    cdef uint8_t[:, ::1] _by_column
    cdef int32_t[::1] _places  # of each feature in _by_column, or -1
    cdef Sums _total  # of the rows of the present histogram

    def __init__(self, entries, const int32_t[::1] features, starts, zeros, offsets, common):
        super().__init__(len(starts) - 1, offsets)
        self._entries, self._starts, self._zeros = entries, starts, zeros
        self._places = places = np.full(len(zeros), -1, np.int32)
        places[common] = np.arange(len(common))
        empty = (zeros - offsets[:len(zeros)])[common].astype(np.uint8)
        self._by_column = np.repeat(empty[:, None], len(starts) - 1, axis=1)
        cdef Py_ssize_t i, j, place
        for i in range(self._order.shape[0]):
            for j in range(self._starts[i], self._starts[i + 1]):
                place = self._places[features[j]]
                if place >= 0:
                    self._by_column[place, i] = self._entries[j] - self._offsets[features[j]]

    cdef void histogram(self, Py_ssize_t start, Py_ssize_t stop, Sums* sums) noexcept nogil:
        cdef Sums rest
        cdef Packed term
        cdef Py_ssize_t i, j, row
        cdef double length = <double>self._entries.shape[0] / max(self._order.shape[0], 1)
        self._total = Sums(0, 0, 0)
        if length * min(stop - start, BATCH) > 2 * self._slots:
            BinnedRows.histogram(self, start, stop, sums)
        else:  # too few entries to repay a batch's passes over the slots
            memset(sums, 0, self._slots * sizeof(Sums))
            for i in range(start, stop):
                row = self._order[i]
                term = (<Packed*>&self._terms[0, 0])[row]
                add_packed(&self._total, term)
                for j in range(self._starts[row], self._starts[row + 1]):
                    add_packed(sums + self._entries[j], term)
        for j in range(self._width):
            rest = self._total
            for i in range(self._offsets[j], self._offsets[j + 1]):
                rest = minus(rest, sums[i])
            sums[self._zeros[j]] = plus(sums[self._zeros[j]], rest)

    cdef void _add_batch(self, const int32_t* rows, Py_ssize_t count) noexcept nogil:
        cdef const Packed* terms = <Packed*>&self._terms[0, 0]
        cdef Packed* batch = <Packed*>&self._batch[0, 0]
        cdef const int32_t* entries = &self._entries[0]
        cdef const int32_t* own
        cdef const int64_t* starts = &self._starts[0]
        cdef Sums total = self._total
        cdef Py_ssize_t i, row
        for i in range(count):
            prefetch(starts + rows[min(i + AHEAD, count - 1)])
            row = rows[min(i + AHEAD // 2, count - 1)]
            prefetch(entries + starts[row])
            prefetch(entries + starts[row + 1] - 1)
            prefetch(terms + row)
            row = rows[i]
            own = entries + starts[row]
            add_packed(&total, terms[row])
            add_entries(batch, own, starts[row + 1] - starts[row], terms + row)
        self._total = total

    cdef Py_ssize_t _partition(
        self, int32_t* rows, Py_ssize_t count, Py_ssize_t feature, const uint8_t* goes_left
    ) noexcept nogil:
        cdef const int32_t* entries = &self._entries[0]
        cdef int32_t first = self._offsets[feature], end = self._offsets[feature + 1], row, slot
        cdef Py_ssize_t i, left = 0, low, span, half, place = self._places[feature]
        if place >= 0:
            return partition(rows, count, &self._by_column[place, 0], goes_left, &self._spare[0])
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
