# Packs any value into a header of fixed size, which says what follows, and a body of bytes. Headers
# travel first, so that receivers need know nothing beforehand. A short body is inline in its header.

from cpython.object cimport Py_TPFLAGS_HEAPTYPE, Py_TYPE

cdef enum:
    ARRAY_VALUE, NUMBER_VALUE, NONE_VALUE, ENCODED_VALUE
    REFUSED_VALUE  # the root had a bad argument
    HEADER_WORDS = 12

cdef struct ValueHeader:
    uint8_t kind, code, ndim
    uint8_t has_body  # else the bytes follow the shape
    uint8_t library   # whose array it is; 0 is NumPy
    uint64_t size
    cnp.npy_intp words[HEADER_WORDS]


@cython.final
@cython.freelist(64)
@cython.auto_pickle(False)
@cython.no_gc
cdef class PackedValue:
    cdef ValueHeader header
    cdef object body  # an array
    cdef bint borrowed  # the body is the caller's own array


cdef inline size_t body_size(const ValueHeader *header) noexcept:
    return header.size if header.has_body else 0


cdef inline void write_header(ValueHeader *header, int kind, int code, const cnp.npy_intp *shape, int ndim,
                            const char *data, size_t size, bint may_inline) noexcept:
    memset(header, 0, sizeof(ValueHeader))
    header.kind, header.code, header.ndim, header.size = kind, code, ndim, size
    for axis in range(ndim):
        header.words[axis] = shape[axis]
    header.has_body = size > (<size_t>(HEADER_WORDS - ndim) * sizeof(cnp.npy_intp) if may_inline else 0)
    if size and not header.has_body:
        memcpy(header.words + ndim, data, size)


cdef inline bint may_be_foreign(x) noexcept:
    """Other libraries' array classes are written in Python, unlike NumPy's and the built-in ones."""
    return Py_TYPE(x).tp_flags & Py_TPFLAGS_HEAPTYPE != 0


cdef PackedValue pack(Engine e, x, bint may_inline):
    """Packs `x`. `may_inline` is false under a forced algorithm, which should move even a short body."""
    cdef PackedValue packed = PackedValue.__new__(PackedValue)
    cdef Cell cell
    cdef int code = plain_code(x, 0)
    if code >= 0 and ndim_of(x) <= HEADER_WORDS:
        packed.borrowed = cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>x)
        x = packed.body = x if packed.borrowed else x.copy("C")
        write_header(&packed.header, ARRAY_VALUE, code, shape_of(x), ndim_of(x), data_of(x), size_of(x), may_inline)
        return packed
    if x is None:
        packed.header.kind = NONE_VALUE
        return packed
    fill_cell(&cell, x, PC_MAX)
    if cell.tag != ESCAPED:
        write_header(&packed.header, NUMBER_VALUE, 0, NULL, 0, <char *>&cell, sizeof(cell), True)
        return packed
    foreign = e.callbacks.to_host(x) if may_be_foreign(x) else None
    if foreign is not None:
        packed = pack(e, foreign[1], may_inline)
        packed.header.library = foreign[0]
        return packed
    x = packed.body = e.callbacks.encode(x)
    write_header(&packed.header, ENCODED_VALUE, PC_UINT8, shape_of(x), 1, data_of(x), size_of(x), may_inline)
    return packed


cdef inline const char *source_of(PackedValue packed) noexcept:
    return data_of(packed.body) if packed.header.has_body else <char *>&packed.header


cdef inline int keep_apart(PackedValue packed, const char *target, const char *out, size_t size) except -1:
    """Copies a body that lies in `out`, unless it lies exactly at its own target there."""
    if (packed.header.has_body and source_of(packed) != target
            and overlap(source_of(packed), packed.header.size, out, size)):
        packed.body = packed.body.copy()
    return 0


cdef inline void unload_header(const ValueHeader *header, char *target) noexcept:
    if header.size and not header.has_body:
        memcpy(target, header.words + header.ndim, header.size)


cdef object recv_buffer_for(const ValueHeader *header, out):
    """Returns the array to receive the body into: `out` if it fits, else a new one; or None if none is needed."""
    if header.kind != ARRAY_VALUE and header.kind != ENCODED_VALUE:
        return None
    if out is None or header.kind != ARRAY_VALUE or not can_hold(out, header.code, header.words, header.ndim):
        out = new_array(header.code, header.words, header.ndim)
    unload_header(header, data_of(out))
    return out


cdef inline char *target_of(recv_buffer, ValueHeader *header) noexcept:
    """Returns the address to receive at. A block needs one even when it is empty."""
    return <char *>header if recv_buffer is None else data_of(recv_buffer)


cdef inline object value_of(Engine e, ValueHeader *header, recv_buffer):
    if header.kind == ENCODED_VALUE:
        recv_buffer = e.callbacks.decode(recv_buffer)
    if header.library:
        return e.callbacks.from_host(header.library, recv_buffer)
    return read_cell(<Cell *>header.words) if header.kind == NUMBER_VALUE else recv_buffer


cdef object unpack(Engine e, PackedValue packed):
    return value_of(e, &packed.header, packed.body.copy() if packed.borrowed else packed.body)


cdef list exchange_values(Engine e, list sends, list sources):
    """A body follows its header at once, and does not wait for the peer's, so the exchange crosses a link once."""
    cdef PackedValue packed
    cdef Batch batch
    cdef list received = [PackedValue.__new__(PackedValue) for _ in sources]
    cdef list incoming = list(zip(sources, received))
    cdef bint compresses = e.call.compress == PC_LZ4
    memory = sends, received
    start_batch(e, &batch, 2 * (len(sends) + len(sources)))
    for sending, moves in ((True, sends), (False, incoming)):
        for peer, packed in moves:
            add_to_batch(e, &batch, peer, sending, &packed.header, sizeof(ValueHeader))
    try:
        await_batch(e, &batch, len(sends), memory)
        if not compresses:
            add_bodies(e, &batch, sends, True)
        await_batch(e, &batch, len(sources), memory)
        for packed in received:
            packed.body = recv_buffer_for(&packed.header, None)
        if not compresses:
            add_bodies(e, &batch, incoming, False)
        await_batch(e, &batch, batch.count, memory)
    except BaseException:
        if batch.count:
            pc_abandon(e.executor.transports, batch.messages, batch.count)
            abandoned.append(memory)
        raise
    if compresses:
        transfer_compressible(e, [(peer, sending, packed.body) for sending, moves in ((True, sends), (False, incoming))
                                  for peer, packed in moves if packed.header.has_body])
    return received


cdef int add_bodies(Engine e, Batch *batch, list moves, bint sending) except -1:
    cdef PackedValue packed
    for peer, packed in moves:
        if packed.header.has_body:
            add_to_batch(e, batch, peer, sending, data_of(packed.body), size_of(packed.body))
    return 0
