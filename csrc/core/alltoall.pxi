# All-to-all of an array's rows: a phase of headers, which say how many rows come, and then one of rows, unless all
# shares were short enough to be inline. The signature has the dtype and the shape of a row.

cdef bint are_plain_counts(Engine e, counts, Py_ssize_t rows) except -1:
    if type(counts) is not list or len(<list>counts) != e.size:
        return False
    for count in <list>counts:
        if type(count) is not int or not 0 <= count <= rows:
            return False
        rows -= <Py_ssize_t>count
    return rows == 0


cdef pc_share_header *exchange_share_headers(Engine e, x, list counts, size_t row_size) except NULL:
    """Returns the headers that this rank sent, by rank, followed by those that it received."""
    cdef pc_share_header *sent = <pc_share_header *>reserve(&e.headers, 2 * e.size * sizeof(pc_share_header))
    cdef size_t rows = shape_of(x)[0], longest = 0
    cdef const char *source = data_of(x)
    cdef int rank
    memset(sent, 0, e.size * sizeof(pc_share_header))
    for rank in range(e.size):
        sent[rank].length = (rows // e.size + (<size_t>rank < rows % e.size) if counts is None
                             else <size_t>counts[rank])
        longest = max(longest, sent[rank].length * row_size)
    for rank in range(e.size):
        sent[rank].longest = longest
        if longest <= PC_INLINE_SHARE_BYTES:
            memcpy(sent[rank].data, source, sent[rank].length * row_size)
            source += sent[rank].length * row_size
    cdef pc_task task = share_headers_task(e.blocks, sent, e.rank, e.size)
    run_task(e, &task, PC_DEFAULT_ALGORITHM, None)
    return sent


cdef object exchange_rows(Engine e, x, list counts, out):
    """Returns the rows that came: in `out` if they fit there, and else in a new array."""
    cdef int rank, code = input_code(x), ndim = ndim_of(x)
    cdef size_t row_size = elements(shape_of(x) + 1, ndim - 1) << SHIFTS[code], longest = 0
    cdef pc_share_header *sent = exchange_share_headers(e, x, counts, row_size)
    cdef pc_share_header *received = sent + e.size
    cdef bint swaps = True  # each share would replace one of its own size
    cdef cnp.npy_intp shape[64]
    memcpy(shape, shape_of(x), ndim * sizeof(cnp.npy_intp))
    shape[0] = 0
    for rank in range(e.size):
        shape[0] += received[rank].length
        longest = max(longest, received[rank].longest)
        swaps &= sent[rank].length == received[rank].length
    if out is None or not can_hold(out, code, shape, ndim):
        out = new_array(code, shape, ndim)
    cdef char *target = data_of(out)
    if longest <= PC_INLINE_SHARE_BYTES:
        for rank in range(e.size):
            memcpy(target, received[rank].data, received[rank].length * row_size)
            target += received[rank].length * row_size
        return out

    if overlap(data_of(x), size_of(x), target, size_of(out)) and not (
            swaps and data_of(x) == target and payload_uses_slots(e)):
        x = x.copy()
    cdef const char *source = data_of(x)
    for rank in range(e.size):
        set_block(e.blocks + rank, source, NULL, sent[rank].length * row_size)
        set_block(e.blocks + e.size + rank, NULL, target, received[rank].length * row_size)
        source += sent[rank].length * row_size
        target += received[rank].length * row_size
    cdef pc_task task = alltoall_task(e.blocks, e.rank, e.size, longest)
    run_compressible(e, &task, PC_DEFAULT_ALGORITHM, code, None if e.mpi is None else (x, out))
    return out


cdef object alltoall(Engine e, const Call *call, x, counts, out):
    """Makes a whole call on a plain array; or returns NotImplemented if Python has to check its arguments."""
    cdef pc_signature signature
    cdef int code = input_code(x)
    if code < 0 or not ndim_of(x) or not (out is None or plain_code(out, NPY_ARRAY_CARRAY) >= 0):
        return NotImplemented
    if counts is not None:
        counts = counts.tolist() if type(counts) is ndarray else list(counts) if type(counts) is tuple else counts
        if not are_plain_counts(e, counts, shape_of(x)[0]):
            return NotImplemented
    sign_call(&signature, call)
    sign_rows(&signature, code, shape_of(x), ndim_of(x))
    e.start(call, &signature)
    try:
        result = exchange_rows(e, x, counts, out)
    except BaseException as error:
        e.abort(error)
        raise
    e.end()
    if out is None or result is out:
        return result
    try:
        return e.callbacks.store(out, result, False)
    except Exception as error:
        e.refuse(error)
        raise
