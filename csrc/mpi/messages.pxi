# Buffer specs, read by mpi4py's rules. Whatever mpi4py would refuse raises some exception here.

cdef type ndarray = np.ndarray
cdef type Datatype = MPI.Datatype
cdef type MpiBuffer = MPI.buffer
cdef object IN_PLACE = MPI.IN_PLACE
cdef object BOTTOM = MPI.BOTTOM
cdef object BYTE = MPI.BYTE


@cython.final
cdef class DatatypeInfo:
    cdef object datatype
    cdef Py_ssize_t size, extent  # of one entry: its data, and the distance to the next
    cdef bint dense  # entries are their data, end to end
    cdef bint regular  # an entry lies as `strides` says, from `offset` on
    cdef pc_strides strides
    cdef Py_ssize_t offset
    cdef int code  # of the dtype to reduce it as
    cdef dict ops  # by MPI's handle, the codes of those that we can apply

    def __cinit__(self, datatype):
        self.datatype = datatype
        self.size, self.extent, self.code, self.ops = _datatypes.describe(datatype)
        runs = _datatypes.runs_of(datatype)
        self.regular = runs is not None and len(runs.loops) < PC_MOST_AXES  # one more is for the count
        if self.regular:
            self.offset, self.strides.run, self.strides.axes = runs.offset, runs.length, len(runs.loops)
            for axis, (count, step) in enumerate(runs.loops):
                self.strides.counts[<int>axis], self.strides.steps[<int>axis] = count, step
            self.dense = not runs.loops and not self.offset and self.size == self.extent


cdef dict PREDEFINED = {}  # by handle, since datatypes are unhashable
cdef list BY_TYPE_NUMBER = [None] * (cnp.NPY_CLONGDOUBLE + 1)


cdef DatatypeInfo layout_of(datatype):
    if not isinstance(datatype, Datatype):
        datatype = Datatype.fromcode(datatype)
    layout = PREDEFINED.get(datatype.handle)
    if layout is not None:
        return layout
    if datatype.is_predefined:
        layout = PREDEFINED[datatype.handle] = DatatypeInfo(Datatype(datatype))
    elif (layout := datatype.Get_attr(_datatypes.key())) is None:  # its handle may be freed and used again
        layout = DatatypeInfo(Datatype(datatype))
        datatype.Set_attr(_datatypes.key(), layout)
    return layout


cdef inline bint is_in_place(spec) noexcept:
    return spec is None or spec is IN_PLACE


@cython.final
@cython.freelist(8)
@cython.no_gc
cdef class Message:
    """A buffer, and the block in it that belongs to each rank."""

    cdef char *address
    cdef Py_ssize_t length  # in bytes
    cdef DatatypeInfo layout
    cdef list layouts  # in an Alltoallw, that of each block; `layout` is then of bytes
    cdef bint on_host
    cdef bint direct  # we can use its memory as it is; else MPI copies it for us
    cdef Py_ssize_t count  # entries in a block, unless there are `counts`
    cdef list counts, displacements
    cdef Py_buffer view
    cdef object owner

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef inline Py_ssize_t count_of(self, int block) except? -1:
        return self.count if self.counts is None else self.counts[block]

    cdef inline DatatypeInfo layout_at(self, int block):
        return self.layout if self.layouts is None else self.layouts[block]

    cdef inline bint is_reachable(self, int block) except -1:
        """Can an alltoall copy the block where it lies?"""
        return self.direct or self.on_host and self.layout_at(block).regular

    cdef inline Py_ssize_t size_of(self, int block) except? -1:
        return self.count_of(block) * self.layout_at(block).size

    cdef inline char *start_of(self, int block) except? NULL:
        cdef Py_ssize_t entry = block * self.count if self.counts is None else self.displacements[block]
        return self.address + entry * self.layout.extent

    cdef object pack(self, int block):
        """A copy of a block's data, as an array of bytes."""
        return _memory.pack(<size_t>self.start_of(block), self.count_of(block), self.layout_at(block).datatype)

    cdef int unpack(self, data, int block) except -1:
        _memory.unpack(data, <size_t>self.start_of(block), self.count_of(block), self.layout_at(block).datatype)
        return 0

    cdef inline bint take_array(self, cnp.ndarray x, datatype, bint writable) except -1:
        """The usual case, without the buffer protocol, which takes NumPy longer than our call."""
        cdef int number = cnp.PyArray_TYPE(x)
        if not (number <= cnp.NPY_CLONGDOUBLE and cnp.PyArray_ISNOTSWAPPED(x)
                and (cnp.PyArray_ISCARRAY(x) if writable else cnp.PyArray_ISCARRAY_RO(x))):
            return False
        self.address, self.length = cnp.PyArray_BYTES(x), cnp.PyArray_NBYTES(x)
        if datatype is None:
            if BY_TYPE_NUMBER[number] is None:
                BY_TYPE_NUMBER[number] = layout_of(_datatypes.of_format(memoryview(x).format))
            self.layout = BY_TYPE_NUMBER[number]
        return True

    cdef bint take_view(self, x, datatype, bint writable) except -1:
        cdef int flags = PyBUF_ANY_CONTIGUOUS | PyBUF_WRITABLE * writable | PyBUF_FORMAT * (datatype is None)
        if not PyObject_CheckBuffer(x) or isinstance(x, MpiBuffer) or _memory.is_on_device(x):
            return False
        try:
            PyObject_GetBuffer(x, &self.view, flags)
        except Exception:
            return False
        self.address, self.length = <char *>self.view.buf, self.view.len
        if datatype is None:
            self.layout = layout_of(_datatypes.of_format(self.view.format.decode() if self.view.format else "B"))
        return True

    cdef int take(self, x, datatype, bint writable) except -1:
        cdef bint on_host = True
        self.owner = x
        if type(x) is ndarray and self.take_array(x, datatype, writable):
            pass
        elif x is None or x is BOTTOM:
            self.address, on_host = <char *><size_t>BOTTOM, False
        elif not self.take_view(x, datatype, writable):
            self.owner = MpiBuffer.frombuffer(x, not writable)
            self.address, self.length = <char *><size_t>self.owner.address, self.owner.nbytes
            on_host = _memory.is_on_host(x)
            if datatype is None:
                datatype = datatype_of_foreign(x, self.owner.obj)
        if self.layout is None:
            self.layout = layout_of(datatype)
        self.on_host, self.direct = on_host, on_host and self.layout.dense
        return 0

    cdef inline Py_ssize_t entries(self) except -1:
        if not self.length:
            return 0
        if self.layout.extent <= 0 or self.length % self.layout.extent:
            raise ValueError
        return self.length // self.layout.extent


cdef tuple spell_out(spec, pair_types):
    """(buffer, count, displacement, datatype), from a list or tuple in any of its shorter forms."""
    datatype = displacement = None
    if len(spec) == 4:
        return tuple(spec)
    if len(spec) == 3:
        x, count, datatype = spec
    else:
        x, count = spec
        if isinstance(count, (Datatype, str)):
            count, datatype = None, count
    if isinstance(count, pair_types):
        count, displacement = count
    return x, count, displacement, datatype


cdef inline Py_ssize_t natural(value) except -1:
    cdef Py_ssize_t number = PyNumber_Index(value)
    if number < 0:
        raise ValueError
    return number


cdef tuple SEQUENCES = (list, tuple)


cdef Message read_blocks(spec, bint writable, int blocks=1):
    """A message of equal blocks."""
    cdef Message m = Message.__new__(Message)
    cdef Py_ssize_t skipped
    x, count, displacement, datatype = spec, None, None, None
    if isinstance(spec, (list, tuple)):
        x, count, displacement, datatype = spell_out(spec, SEQUENCES)
    m.take(x, datatype, writable)
    if displacement is not None and natural(displacement):
        skipped = natural(displacement) * m.layout.extent
        if not 0 < skipped <= m.length:
            raise ValueError
        m.address, m.length = m.address + skipped, m.length - skipped
    m.count = m.entries() // blocks if count is None else natural(count)
    if m.count * blocks != m.entries() if count is None else m.count and x is None:
        raise ValueError
    return m


cdef bint is_one_number(value) except -1:
    return hasattr(value, "__index__") and not np.ndim(value)


cdef list one_for_each(values, int blocks):
    if len(values) != blocks:
        raise ValueError
    return [<Py_ssize_t>PyNumber_Index(values[block]) for block in range(blocks)]


cdef Message read_vector(spec, bint writable, int blocks):
    """A message with a count and a displacement for each block."""
    cdef Message m = Message.__new__(Message)
    cdef Py_ssize_t block, at = 0
    x, counts, displacements, datatype = spec, None, None, None
    if isinstance(spec, (list, tuple)):
        x, counts, displacements, datatype = spell_out(spec, tuple)
    m.take(x, datatype, writable)
    if counts is None:
        m.counts = [m.entries() // blocks + (block < m.entries() % blocks) for block in range(blocks)]
    else:
        m.counts = [natural(counts)] * blocks if is_one_number(counts) else one_for_each(counts, blocks)
    m.displacements = []
    for count in m.counts:
        m.displacements.append(at)
        at += natural(count)
    if is_one_number(displacements):
        m.displacements = [block * PyNumber_Index(displacements) for block in range(blocks)]
    elif displacements is not None:
        m.displacements = one_for_each(displacements, blocks)
    if at and x is None and m.layout.dense:  # only a datatype of absolute addresses needs no buffer
        raise ValueError
    return m


cdef Message read_typed(spec, bint writable, int blocks):
    """A message with a count, a displacement in bytes and a datatype for each block."""
    cdef Message m = Message.__new__(Message)
    counts = displacements = None
    if len(spec) == 2:
        x, datatypes = spec
    elif len(spec) == 3:
        x, (counts, displacements), datatypes = spec
    else:
        x, counts, displacements, datatypes = spec
    if counts is None and displacements is None and x is not None and x is not BOTTOM:
        counts, displacements = [1] * blocks, [0] * blocks
    m.counts, m.displacements = one_for_each(counts, blocks), one_for_each(displacements, blocks)
    if len(datatypes) != blocks or not all([isinstance(datatype, Datatype) for datatype in datatypes]):
        raise ValueError
    m.take(x, BYTE, writable)
    m.direct = False
    m.layouts = [layout_of(datatypes[block]) if natural(m.counts[block]) else m.layout  # it may be DATATYPE_NULL
                 for block in range(blocks)]
    return m


cdef inline char *data_of(array) noexcept:
    return cnp.PyArray_BYTES(<cnp.ndarray>array)


cdef inline object new_bytes(cnp.npy_intp size):
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)


cdef inline bint overlap(const char *a, size_t a_size, const char *b, size_t b_size) noexcept:
    return a_size and b_size and a < b + b_size and b < a + a_size
