# Grows one tree leaf-wise, with data-parallel histograms as in LightGBM and ytk-learn.
#
# For each split, every rank makes a histogram of its rows in the smaller child. `reduce_scatter`
# gives each rank the sums for its share of the features, and those of the other child are the
# parent's minus these. Each rank finds its best split of both, and one allgather selects the best
# of all.

# Equal shares save reduce_scatter 85 µs, which is what it takes for about this many slots.
cdef enum:
    MOST_PADDING = 8192


@cython.final
@cython.no_gc
cdef class Leaf:
    cdef readonly Py_ssize_t node
    cdef readonly Py_ssize_t start, stop  # of this rank's rows, in their order
    cdef public double value
    cdef Py_ssize_t depth
    cdef Sums sums  # of all ranks' rows
    cdef Bounds bounds
    cdef cnp.ndarray histogram  # this rank's share of it
    cdef bytes split  # the best one


cdef Leaf new_leaf(Py_ssize_t node, Py_ssize_t start, Py_ssize_t stop, Sums sums, Leaf parent):
    cdef Leaf leaf = Leaf.__new__(Leaf)
    leaf.node, leaf.start, leaf.stop, leaf.sums = node, start, stop, sums
    leaf.depth = 0 if parent is None else parent.depth + 1
    leaf.bounds = Bounds(-INFINITY, INFINITY) if parent is None else parent.bounds
    return leaf


@cython.final
cdef class Growth:
    """Grows trees on this rank's rows. A rank's share has the slots from its `starts` on."""

    cdef object _comm, _counts, _allowed
    cdef const int32_t[::1] _starts
    cdef Py_ssize_t _padded  # the slots of each share, if they are made equal
    cdef BinnedRows _rows
    cdef Splitter _splitter
    cdef const int64_t[::1] _columns
    cdef const double[::1] _uppers
    cdef double _most_leaves, _most_depth, _gradient_scale, _hessian_scale
    cdef cnp.ndarray _own, _all  # the best splits of two leaves: this rank's, and every rank's
    cdef Py_ssize_t _ranks, _split_bytes
    cdef uint8_t[::1] _goes_left
    cdef list _queue  # a heap of the leaves that can be split
    cdef readonly list tree

    def __init__(self, comm, starts, rows, splitter, columns, uppers, most_leaves, most_depth):
        self._comm, self._starts, self._rows, self._splitter = comm, starts, rows, splitter
        self._counts = np.diff(starts).tolist()
        if comm.size * max(self._counts) <= self._rows._slots + MOST_PADDING:
            self._padded, self._counts = max(self._counts), None
        self._columns, self._uppers = columns, uppers
        self._most_leaves, self._most_depth = most_leaves, most_depth
        self._ranks, self._split_bytes = comm.size, sizeof(Split) + self._splitter.set_bytes
        self._own = np.zeros((1, 2, self._split_bytes // 8), np.int64)
        self._all = np.zeros((comm.size, 2, self._split_bytes // 8), np.int64)
        self._goes_left = np.empty(max(256, 8 * self._splitter.set_bytes), np.uint8)

    def grow(
        self,
        const double[::1] gradients,
        const double[::1] hessians,
        double gradient_scale,
        double hessian_scale,
        allowed,
    ):
        """Makes the splits of `tree`, and returns its leaves with their Newton steps. Collective.

        `allowed` is None, or a function that draws a mask of the features for a split.
        """
        cdef Leaf leaf, left, right
        cdef Sums own
        with nogil:
            own = self._rows.start_tree(&gradients[0], &hessians[0], gradient_scale, hessian_scale)
        gradient, hessian, rows = self._comm.allreduce(np.array([own.gradient, own.hessian, own.rows]))
        self._gradient_scale, self._hessian_scale = gradient_scale, hessian_scale
        self._allowed, self._queue, self.tree = allowed, [], [None]
        leaf = new_leaf(0, 0, own.rows, Sums(gradient, hessian, rows), None)
        leaves = {0: leaf}
        if self._may_split(leaf) and self._columns.shape[0]:
            self._count(leaf)
            self._find_splits(leaf, None)
        while self._queue:
            leaf = heappop(self._queue)[2]
            left, right = self._divide(leaf)
            del leaves[leaf.node]
            leaves[left.node], leaves[right.node] = left, right
            if len(leaves) >= self._most_leaves:
                self._queue.clear()
            elif self._may_split(left) or self._may_split(right):
                if right.sums.rows < left.sums.rows:
                    left, right = right, left
                self._count(left)
                right.histogram = np.subtract(leaf.histogram, left.histogram, leaf.histogram)
                self._find_splits(left, right)
        for leaf in leaves.values():
            leaf.value = self._splitter.value(leaf.sums, leaf.bounds) / gradient_scale * hessian_scale
            leaf.histogram = None
        return list(leaves.values())

    def add(self, list leaves, double rate, double[::1] scores):
        """Puts the leaves' values, times `rate`, in `tree`, and adds them to their rows' scores."""
        cdef const int32_t* order = &self._rows._order[0]
        cdef Leaf leaf
        cdef Py_ssize_t i
        cdef double value
        for leaf in leaves:
            value = rate * leaf.value
            self.tree[leaf.node] = value, -1, 0, 0, 0.0, leaf.sums.rows, ""
            with nogil:
                for i in range(leaf.start, leaf.stop):
                    scores[order[i]] += value

    cdef bint _may_split(self, Leaf leaf) noexcept:
        return leaf.depth < self._most_depth and leaf.sums.rows >= 2 * self._splitter.least_rows

    cdef _count(self, Leaf leaf):
        cdef cnp.npy_intp[2] shape = [max(self._rows._slots, self._ranks * self._padded), 3]
        cdef cnp.ndarray own = cnp.PyArray_EMPTY(2, shape, cnp.NPY_INT64, 0)
        cdef Sums* sums = <Sums*>own.data
        cdef Py_ssize_t rank, count
        with nogil:
            self._rows.histogram(leaf.start, leaf.stop, sums)
            for rank in reversed(range(self._ranks if self._padded else 0)):
                count = self._starts[rank + 1] - self._starts[rank]
                memmove(sums + rank * self._padded, sums + self._starts[rank], count * sizeof(Sums))
                memset(sums + rank * self._padded + count, 0, (self._padded - count) * sizeof(Sums))
        leaf.histogram = self._comm.reduce_scatter(own, counts=self._counts)

    cdef _find_splits(self, Leaf first, Leaf second):
        """Queues each leaf that can be split, with its best split. Ties go to the first feature."""
        memset(self._own.data, 0, 2 * self._split_bytes)
        self._search(first, <Split*>self._own.data)
        self._search(second, <Split*>(self._own.data + self._split_bytes))
        self._comm.allgather(self._own, out=self._all)
        self._enqueue(first, self._all.data)
        self._enqueue(second, self._all.data + self._split_bytes)

    cdef _search(self, Leaf leaf, Split* best):
        if leaf is None or not self._may_split(leaf):
            return
        cdef cnp.ndarray mask = None if self._allowed is None else self._allowed()
        cdef const uint8_t* allowed = NULL if mask is None else <uint8_t*>mask.data
        cdef const Sums* slots = <Sums*>leaf.histogram.data
        with nogil:
            self._splitter.search(slots, leaf.sums, leaf.bounds, allowed, best)

    cdef _enqueue(self, Leaf leaf, const char* splits):
        cdef const char* best = splits
        for _ in range(self._ranks):
            if (<Split*>splits).gain > (<Split*>best).gain:
                best = splits
            splits += 2 * self._split_bytes
        if (<Split*>best).gain:
            leaf.split = best[:self._split_bytes]
            heappush(self._queue, (-(<Split*>best).gain, leaf.node, leaf))
        elif leaf is not None:
            leaf.histogram = None

    cdef tuple _divide(self, Leaf leaf):
        """Turns a leaf into a split of `tree`, and returns its children."""
        cdef Split split
        memcpy(&split, <const char*>leaf.split, sizeof(Split))
        cdef bytes bits = leaf.split[sizeof(Split):]
        cdef Py_ssize_t first = self._splitter.offsets[split.feature], node = len(self.tree)
        cdef Py_ssize_t i, middle, bins = self._splitter.offsets[split.feature + 1] - first - 1
        cdef int kind = self._splitter.kinds[split.feature]
        for i in range(bins):
            self._goes_left[i] = has_bit(bits, i) if kind == CATEGORIES else i <= split.last
        self._goes_left[bins] = split.missing_left
        with nogil:
            middle = self._rows.divide(leaf.start, leaf.stop, split.feature, &self._goes_left[0])
        self.tree[leaf.node] = (
            0.0 if kind == CATEGORIES else self._uppers[first + split.last],
            self._columns[split.feature],
            node,
            split.missing_left,
            split.gain / self._gradient_scale * self._hessian_scale / self._gradient_scale,
            leaf.sums.rows,
            bits.rstrip(b"\0").hex() if kind == CATEGORIES else "",
        )
        self.tree += None, None
        cdef Leaf left = new_leaf(node, leaf.start, middle, split.left, leaf)
        cdef Leaf right = new_leaf(node + 1, middle, leaf.stop, minus(leaf.sums, split.left), leaf)
        cdef double between = self._splitter.value(left.sums, leaf.bounds) / 2
        between += self._splitter.value(right.sums, leaf.bounds) / 2
        if kind == 1:
            left.bounds.high = right.bounds.low = between
        elif kind == -1:
            left.bounds.low = right.bounds.high = between
        return left, right
