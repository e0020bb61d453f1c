# Broadcast, scatter, gather and allgather: a phase of headers, then one of bodies if there are any.
#
# Whether `out` fits is known only once the headers are in. So the data moves in any case, and a rank
# that then cannot deliver it counts that error as one more call.

cdef inline int start_moving(Engine e, const Call *call) except -1:
    cdef pc_signature signature
    sign_call(&signature, call)
    return e.start(call, &signature)


cdef inline ValueHeader *headers_of(Engine e) except NULL:
    return <ValueHeader *>reserve(&e.headers, e.size * sizeof(ValueHeader))


cdef object deliver(Engine e, ValueHeader *header, recv_buffer, out):
    if recv_buffer is out and out is not None:
        return out
    try:
        value = value_of(e, header, recv_buffer)
        return value if out is None else e.callbacks.store(out, value, False)
    except Exception as error:
        e.refuse(error)
        raise


cdef object follow_refusal(Engine e, error):
    """Raises, after the root has refused its argument.

    A rank with an error of its own stays in step with the root. Any other makes a call that the root has not made,
    and so is told why.
    """
    cdef Call call = Call(PC_BARRIER, PC_NO_OP, 0, PC_DEFAULT_ALGORITHM, PC_UNCOMPRESSED, False)
    if error is not None:
        e.refuse(error)
        raise error
    barrier(e, &call)


cdef int barrier(Engine e, const Call *call) except -1:
    start_moving(e, call)
    try:
        synchronize(e)
    except BaseException as error:
        e.abort(error)
        raise
    e.end()
    return 0


cdef object broadcast(Engine e, const Call *call, x, out):
    cdef PackedValue packed = None
    cdef ValueHeader header
    cdef bint is_root = e.rank == call.root
    refusal = None
    if is_root:
        try:
            packed = pack(e, x, call.algorithm == PC_DEFAULT_ALGORITHM)
            header = packed.header
        except Exception as error:
            refusal = error
            write_header(&header, REFUSED_VALUE, 0, NULL, 0, NULL, 0, True)
    start_moving(e, call)
    try:
        set_block(e.blocks, &header if is_root else NULL, &header, sizeof(ValueHeader))
        run_short_phase(e, PC_BROADCAST)
        recv_buffer = recv_buffer_for(&header, out)
        if header.has_body:
            if is_root:
                keep_apart(packed, data_of(recv_buffer), data_of(recv_buffer), header.size)
            set_block(e.blocks, source_of(packed) if is_root else NULL, data_of(recv_buffer), header.size)
            run_payload(e, NULL, header.code, (packed, recv_buffer))
    except BaseException as error:
        e.abort(error)
        raise
    e.end()
    if header.kind != REFUSED_VALUE:
        return deliver(e, &header, recv_buffer, out)
    if not is_root:
        try:
            pack(e, x, True)
        except Exception as error:
            refusal = error
    return follow_refusal(e, refusal)


cdef list pack_shares(Engine e, x, counts, bint may_inline):
    """Packs each rank's share; or returns None for a plain array in even shares, which needs no packing."""
    if counts is None and input_code(x) >= 0 and 0 < ndim_of(x) <= HEADER_WORDS:
        return None
    return [pack(e, share, may_inline) for share in e.callbacks.split(x, counts)]


cdef int lay_out_shares(Engine e, ValueHeader *headers, x, list packed_values, bint may_inline) except -1:
    cdef cnp.npy_intp shape[HEADER_WORDS]
    cdef size_t start, row_size
    cdef int rank, code
    if packed_values is not None:
        for rank in range(e.size):
            headers[rank] = (<PackedValue>packed_values[rank]).header
        return 0
    code = input_code(x)
    memcpy(shape, shape_of(x), ndim_of(x) * sizeof(cnp.npy_intp))
    row_size = elements(&shape[1], ndim_of(x) - 1) << SHIFTS[code]
    for rank in range(e.size):
        start = shard_start(shape_of(x)[0], e.size, rank)
        shape[0] = shard_start(shape_of(x)[0], e.size, rank + 1) - start
        write_header(headers + rank, ARRAY_VALUE, code, shape, ndim_of(x), data_of(x) + start * row_size,
                   shape[0] * row_size, may_inline)
    return 0


cdef int move_shares(Engine e, ValueHeader *headers, x, list packed_values, recv_buffer) except -1:
    cdef bint is_root = e.rank == e.call.root
    cdef char *target = target_of(recv_buffer, headers + e.rank)
    cdef size_t offset = 0, own_offset = 0, total = 0, size = body_size(headers + e.rank)
    cdef const char *source = NULL
    cdef int rank
    for rank in range(e.size):
        total += body_size(headers + rank)
        own_offset += headers[rank].size if rank < e.rank else 0
    if not total:
        return 0
    if (is_root and packed_values is None and data_of(x) + own_offset != target
            and overlap(data_of(x), size_of(x), target, size)):
        x = x.copy()
    for rank in range(e.size):
        if is_root and packed_values is None:
            source = data_of(x) + offset
        elif is_root:
            keep_apart(packed_values[rank], target if rank == e.rank else NULL, target, size)
            source = source_of(packed_values[rank])
        set_block(e.blocks + rank, source, target if rank == e.rank else NULL, body_size(headers + rank))
        offset += headers[rank].size
    return run_payload(e, NULL, headers.code, (x, packed_values, recv_buffer))


cdef object scatter(Engine e, const Call *call, x, counts, out):
    cdef bint is_root = e.rank == call.root, may_inline = call.algorithm == PC_DEFAULT_ALGORITHM
    cdef list packed_values = None
    cdef ValueHeader *headers
    cdef ValueHeader header
    refusal = None
    if is_root:
        try:
            packed_values = pack_shares(e, x, counts, may_inline)
        except Exception as error:
            refusal = error
    start_moving(e, call)
    try:
        headers = headers_of(e)
        if refusal is not None:
            for rank in range(e.size):
                write_header(headers + rank, REFUSED_VALUE, 0, NULL, 0, NULL, 0, True)
        elif is_root:
            lay_out_shares(e, headers, x, packed_values, may_inline)
        set_block(e.blocks, headers if is_root else NULL, headers, e.size * sizeof(ValueHeader))
        run_short_phase(e, PC_BROADCAST)
        header = headers[e.rank]
        # A share that is inline in its header is written last, as `out` may be part of `x`.
        recv_buffer = recv_buffer_for(&header, out) if header.has_body else None
        move_shares(e, headers, x, packed_values, recv_buffer)
        if recv_buffer is None:
            recv_buffer = recv_buffer_for(&header, out)
    except BaseException as error:
        e.abort(error)
        raise
    e.end()
    if header.kind != REFUSED_VALUE:
        return deliver(e, &header, recv_buffer, out)
    if not is_root and x is not None:
        try:
            pack_shares(e, x, counts, True)
        except Exception as error:
            refusal = error
    return follow_refusal(e, refusal)


cdef bint can_join(Engine e, const ValueHeader *headers, out) except -1:
    """Do the arrays, joined on axis 0 or stacked, fill `out` exactly?"""
    cdef int code = plain_code(out, NPY_ARRAY_CARRAY)
    cdef cnp.npy_intp rows = 0
    if code < 0 or ndim_of(out) == 0:
        return False
    cdef bint stacks = headers.ndim < ndim_of(out)
    for rank in range(e.size):
        if (headers[rank].kind != ARRAY_VALUE or headers[rank].code != code
                or headers[rank].ndim + stacks != ndim_of(out)
                or not same_shape(&headers[rank].words[1 - stacks], shape_of(out) + 1, ndim_of(out) - 1)):
            return False
        rows += 1 if stacks else headers[rank].words[0]
    return rows == shape_of(out)[0]


cdef list collect(Engine e, PackedValue packed, int collective, out):
    """Gathers the bodies. Returns their receive buffers, or None if they went into `out` or elsewhere."""
    cdef ValueHeader *headers = headers_of(e)
    cdef bint keeps = collective == PC_ALLGATHER or e.rank == e.call.root
    cdef list recv_buffers = None
    cdef size_t offset = 0, total = 0
    cdef char *target = NULL
    cdef pc_task task = new_task(collective, e.call.root, e.blocks, NULL)
    cdef int rank
    for rank in range(e.size):
        set_block(e.blocks + rank, &packed.header if rank == e.rank else NULL, headers + rank, sizeof(ValueHeader))
    run_short_phase(e, PC_ALLGATHER)

    if keeps and (out is None or not can_join(e, headers, out)):
        recv_buffers = [recv_buffer_for(headers + rank, None) for rank in range(e.size)]
    for rank in range(e.size):
        if recv_buffers is not None:
            target = target_of(recv_buffers[rank], headers + rank)
        elif keeps:
            target = data_of(out) + offset
            if rank == e.rank:
                keep_apart(packed, target, data_of(out), size_of(out))
        set_block(e.blocks + rank, source_of(packed) if rank == e.rank else NULL, target, body_size(headers + rank))
        offset += headers[rank].size
        total += body_size(headers + rank)
    if keeps and recv_buffers is None:
        for rank in range(e.size):
            unload_header(headers + rank, e.blocks[rank].out)
    if total and collective == e.call.collective:
        run_payload(e, NULL, packed.header.code, (packed, recv_buffers, out))
    elif total:
        run_compressible(e, &task, PC_DEFAULT_ALGORITHM, packed.header.code, (packed, recv_buffers))
    return recv_buffers


cdef list values_of(Engine e, list recv_buffers, int skipped=-1):
    cdef ValueHeader *headers = headers_of(e)
    for rank in range(e.size):
        if rank != skipped:
            recv_buffers[rank] = value_of(e, headers + rank, recv_buffers[rank])
    return recv_buffers


cdef list allgather_values(Engine e, x, bint keep_own):
    """An allgather within another call."""
    values = values_of(e, collect(e, pack(e, x, True), PC_ALLGATHER, None), e.rank if keep_own else -1)
    if keep_own:
        values[e.rank] = x
    return values


cdef object gather(Engine e, const Call *call, x, out):
    cdef PackedValue packed
    try:
        packed = pack(e, x, call.algorithm == PC_DEFAULT_ALGORITHM)
    except Exception as error:
        e.refuse(error)
        raise
    start_moving(e, call)
    try:
        recv_buffers = collect(e, packed, call.collective, out)
    except BaseException as error:
        e.abort(error)
        raise
    if recv_buffers is None:
        e.end()
        return out if call.collective == PC_ALLGATHER or e.rank == call.root else None
    try:
        try:
            values = values_of(e, recv_buffers)
        finally:
            e.end()  # only now may another thread reuse the headers
        return values if out is None else e.callbacks.store(out, values, True)
    except Exception as error:
        e.refuse(error)
        raise


cdef inline object move(Engine e, const Call *call, x, counts, out):
    if call.collective == PC_BROADCAST:
        return broadcast(e, call, x, out)
    if call.collective == PC_SCATTER:
        return scatter(e, call, x, counts, out)
    return gather(e, call, x, out)
