# Any value as a parcel: a note of fixed size, which says what follows, and a body of bytes. Notes
# travel first, so that receivers need know nothing beforehand. A short body rides in its note.

from cpython.object cimport Py_TPFLAGS_HEAPTYPE, Py_TYPE

cdef enum:
    ARRAY_PARCEL, NUMBER_PARCEL, NONE_PARCEL, ENCODED_PARCEL
    REFUSED_PARCEL  # the root had a bad argument
    NOTE_WORDS = 12

cdef struct Note:
    uint8_t kind, code, ndim
    uint8_t has_body  # else the bytes follow the shape
    uint8_t library   # whose array it is; 0 is NumPy
    uint64_t size
    cnp.npy_intp words[NOTE_WORDS]


@cython.final
@cython.freelist(64)
@cython.auto_pickle(False)
@cython.no_gc
cdef class Parcel:
    cdef Note note
    cdef object body  # an array
    cdef bint borrowed  # the body is the caller's own array


cdef inline size_t body_size(const Note *note) noexcept:
    return note.size if note.has_body else 0


cdef inline void write_note(Note *note, int kind, int code, const cnp.npy_intp *shape, int ndim,
                            const char *data, size_t size, bint may_carry) noexcept:
    memset(note, 0, sizeof(Note))
    note.kind, note.code, note.ndim, note.size = kind, code, ndim, size
    for axis in range(ndim):
        note.words[axis] = shape[axis]
    note.has_body = size > (<size_t>(NOTE_WORDS - ndim) * sizeof(cnp.npy_intp) if may_carry else 0)
    if size and not note.has_body:
        memcpy(note.words + ndim, data, size)


cdef inline bint may_be_foreign(x) noexcept:
    """Other libraries' array classes are written in Python, unlike NumPy's and the built-in ones."""
    return Py_TYPE(x).tp_flags & Py_TPFLAGS_HEAPTYPE != 0


cdef Parcel pack(Engine e, x, bint may_carry):
    """`may_carry` is false under a forced algorithm, which should then move even a short body."""
    cdef Parcel parcel = Parcel.__new__(Parcel)
    cdef Cell cell
    cdef int code = plain_code(x, 0)
    if code >= 0 and ndim_of(x) <= NOTE_WORDS:
        parcel.borrowed = cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>x)
        x = parcel.body = x if parcel.borrowed else x.copy("C")
        write_note(&parcel.note, ARRAY_PARCEL, code, shape_of(x), ndim_of(x), data_of(x), size_of(x), may_carry)
        return parcel
    if x is None:
        parcel.note.kind = NONE_PARCEL
        return parcel
    fill_cell(&cell, x, MAX)
    if cell.tag != ESCAPED:
        write_note(&parcel.note, NUMBER_PARCEL, 0, NULL, 0, <char *>&cell, sizeof(cell), True)
        return parcel
    library = e.support.library_for(type(x)) if may_be_foreign(x) else None
    if library is not None and library.is_plain(x):
        parcel = pack(e, library.to_host(x), may_carry)
        parcel.note.library = library.code
        return parcel
    x = parcel.body = e.support.encode(x)
    write_note(&parcel.note, ENCODED_PARCEL, UINT8, shape_of(x), 1, data_of(x), size_of(x), may_carry)
    return parcel


cdef inline const char *source_of(Parcel parcel) noexcept:
    return data_of(parcel.body) if parcel.note.has_body else <char *>&parcel.note


cdef inline int keep_apart(Parcel parcel, const char *target, const char *out, size_t size) except -1:
    """Copies a body that lies in `out`, unless it lies exactly at its own target there."""
    if (parcel.note.has_body and source_of(parcel) != target
            and overlap(source_of(parcel), parcel.note.size, out, size)):
        parcel.body = parcel.body.copy()
    return 0


cdef inline void unload_note(const Note *note, char *target) noexcept:
    if note.size and not note.has_body:
        memcpy(target, note.words + note.ndim, note.size)


cdef object landing_for(const Note *note, out):
    """The array that the body goes to: `out` if it fits, else a new one. None if there is no need."""
    if note.kind != ARRAY_PARCEL and note.kind != ENCODED_PARCEL:
        return None
    if out is None or note.kind != ARRAY_PARCEL or not can_hold(out, note.code, note.words, note.ndim):
        out = new_array(note.code, note.words, note.ndim)
    unload_note(note, data_of(out))
    return out


cdef inline char *target_of(landing, Note *note) noexcept:
    """A block must have somewhere to go even when it is empty."""
    return <char *>note if landing is None else data_of(landing)


cdef inline object value_of(Engine e, Note *note, landing):
    if note.kind == ENCODED_PARCEL:
        landing = e.support.decode(landing)
    if note.library:
        return e.support.libraries[note.library].from_host(landing)
    return read_cell(<Cell *>note.words) if note.kind == NUMBER_PARCEL else landing


cdef object open_parcel(Engine e, Parcel parcel):
    return value_of(e, &parcel.note, parcel.body.copy() if parcel.borrowed else parcel.body)


cdef list exchange_parcels(Engine e, list sends, list sources):
    cdef Parcel parcel
    cdef list received = [Parcel.__new__(Parcel) for _ in sources]
    moves = [(peer, True, parcel) for peer, parcel in sends]
    moves += [(peer, False, parcel) for peer, parcel in zip(sources, received)]
    transfer(e, [(peer, sending, bytes_at(&parcel.note, sizeof(Note))) for peer, sending, parcel in moves])
    for parcel in received:
        parcel.body = landing_for(&parcel.note, None)
    bodies = [(peer, sending, parcel.body) for peer, sending, parcel in moves if parcel.note.has_body]
    if e.call.compress == LZ4:
        e.support.exchange_compressed(
            e, [(peer, sending, [body.reshape(-1).view(np.uint8)]) for peer, sending, body in bodies], 0)
    else:
        transfer(e, bodies)
    return received
