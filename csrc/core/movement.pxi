# Broadcast, scatter, gather and allgather: a phase of notes, then one of bodies if there are any.
#
# Whether `out` fits is known only once the notes are in. So the data moves in any case, and a rank
# that then cannot deliver it spends one more call number on a refusal.

cdef inline int start_moving(Engine e, const Call *call) except -1:
    cdef pc_signature signature
    sign_call(&signature, call)
    return e.start(call, &signature)


cdef inline Note *notes_of(Engine e) except NULL:
    return <Note *>reserve(&e.notes, e.size * sizeof(Note))


cdef object deliver(Engine e, Note *note, landing, out):
    if landing is out and out is not None:
        return out
    try:
        value = value_of(e, note, landing)
        return value if out is None else e.support.fill(out, value)
    except Exception as error:
        e.refuse(error)
        raise


cdef object follow_refusal(Engine e, error):
    """After the root's refusal: a rank with a refusal of its own stays in step with the root, and
    any other makes a call that the root has not made, to be told why."""
    cdef Call call = Call(PC_BARRIER, NO_OP, 0, DEFAULT_ALGORITHM, UNCOMPRESSED)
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
    cdef Parcel parcel = None
    cdef Note note
    cdef bint is_root = e.rank == call.root
    refusal = None
    if is_root:
        try:
            parcel = pack(e, x, call.algorithm == DEFAULT_ALGORITHM)
            note = parcel.note
        except Exception as error:
            refusal = error
            write_note(&note, REFUSED_PARCEL, 0, NULL, 0, NULL, 0, True)
    start_moving(e, call)
    try:
        set_block(e.blocks, &note if is_root else NULL, &note, sizeof(Note))
        run_notes(e, PC_BROADCAST)
        landing = landing_for(&note, out)
        if note.has_body:
            if is_root:
                keep_apart(parcel, data_of(landing), data_of(landing), note.size)
            set_block(e.blocks, source_of(parcel) if is_root else NULL, data_of(landing), note.size)
            run_payload(e, NULL, note.code, (parcel, landing))
    except BaseException as error:
        e.abort(error)
        raise
    e.end()
    if note.kind != REFUSED_PARCEL:
        return deliver(e, &note, landing, out)
    if not is_root:
        try:
            pack(e, x, True)
        except Exception as error:
            refusal = error
    return follow_refusal(e, refusal)


cdef list pack_shares(Engine e, x, counts, bint may_carry):
    """A parcel for each rank; or None for a plain array in even shares, which needs none."""
    if counts is None and input_code(x) >= 0 and 0 < ndim_of(x) <= NOTE_WORDS:
        return None
    return [pack(e, share, may_carry) for share in e.support.split(x, counts)]


cdef int lay_out_shares(Engine e, Note *notes, x, list parcels, bint may_carry) except -1:
    cdef cnp.npy_intp shape[NOTE_WORDS]
    cdef size_t start, row_size
    cdef int rank, code
    if parcels is not None:
        for rank in range(e.size):
            notes[rank] = (<Parcel>parcels[rank]).note
        return 0
    code = input_code(x)
    memcpy(shape, shape_of(x), ndim_of(x) * sizeof(cnp.npy_intp))
    row_size = elements(&shape[1], ndim_of(x) - 1) << SHIFTS[code]
    for rank in range(e.size):
        start = shard_start(shape_of(x)[0], e.size, rank)
        shape[0] = shard_start(shape_of(x)[0], e.size, rank + 1) - start
        write_note(notes + rank, ARRAY_PARCEL, code, shape, ndim_of(x), data_of(x) + start * row_size,
                   shape[0] * row_size, may_carry)
    return 0


cdef int move_shares(Engine e, Note *notes, x, list parcels, landing) except -1:
    cdef bint is_root = e.rank == e.call.root
    cdef char *target = target_of(landing, notes + e.rank)
    cdef size_t offset = 0, own_offset = 0, total = 0, size = body_size(notes + e.rank)
    cdef const char *source = NULL
    cdef int rank
    for rank in range(e.size):
        total += body_size(notes + rank)
        own_offset += notes[rank].size if rank < e.rank else 0
    if not total:
        return 0
    if (is_root and parcels is None and data_of(x) + own_offset != target
            and overlap(data_of(x), size_of(x), target, size)):
        x = x.copy()
    for rank in range(e.size):
        if is_root and parcels is None:
            source = data_of(x) + offset
        elif is_root:
            keep_apart(parcels[rank], target if rank == e.rank else NULL, target, size)
            source = source_of(parcels[rank])
        set_block(e.blocks + rank, source, target if rank == e.rank else NULL, body_size(notes + rank))
        offset += notes[rank].size
    return run_payload(e, NULL, notes.code, (x, parcels, landing))


cdef object scatter(Engine e, const Call *call, x, counts, out):
    cdef bint is_root = e.rank == call.root, may_carry = call.algorithm == DEFAULT_ALGORITHM
    cdef list parcels = None
    cdef Note *notes
    cdef Note note
    refusal = None
    if is_root:
        try:
            parcels = pack_shares(e, x, counts, may_carry)
        except Exception as error:
            refusal = error
    start_moving(e, call)
    try:
        notes = notes_of(e)
        if refusal is not None:
            for rank in range(e.size):
                write_note(notes + rank, REFUSED_PARCEL, 0, NULL, 0, NULL, 0, True)
        elif is_root:
            lay_out_shares(e, notes, x, parcels, may_carry)
        set_block(e.blocks, notes if is_root else NULL, notes, e.size * sizeof(Note))
        run_notes(e, PC_BROADCAST)
        note = notes[e.rank]
        # A share that rides in its note is written last, as `out` may be part of `x`.
        landing = landing_for(&note, out) if note.has_body else None
        move_shares(e, notes, x, parcels, landing)
        if landing is None:
            landing = landing_for(&note, out)
    except BaseException as error:
        e.abort(error)
        raise
    e.end()
    if note.kind != REFUSED_PARCEL:
        return deliver(e, &note, landing, out)
    if not is_root and x is not None:
        try:
            pack_shares(e, x, counts, True)
        except Exception as error:
            refusal = error
    return follow_refusal(e, refusal)


cdef bint can_join(Engine e, const Note *notes, out) except -1:
    """Do the arrays, joined on axis 0, fill `out` exactly?"""
    cdef int code = plain_code(out, NPY_ARRAY_CARRAY)
    cdef cnp.npy_intp rows = 0
    if code < 0 or ndim_of(out) == 0:
        return False
    for rank in range(e.size):
        if (notes[rank].kind != ARRAY_PARCEL or notes[rank].code != code or notes[rank].ndim != ndim_of(out)
                or not same_shape(&notes[rank].words[1], shape_of(out) + 1, ndim_of(out) - 1)):
            return False
        rows += notes[rank].words[0]
    return rows == shape_of(out)[0]


cdef list collect(Engine e, Parcel parcel, int collective, out):
    """Gathers the bodies. Returns their landings, or None if they went into `out` or elsewhere."""
    cdef Note *notes = notes_of(e)
    cdef bint keeps = collective == PC_ALLGATHER or e.rank == e.call.root
    cdef list landings = None
    cdef size_t offset = 0, total = 0
    cdef char *target = NULL
    cdef pc_task task = pc_task(collective, e.call.root, e.blocks, NULL)
    cdef int rank
    for rank in range(e.size):
        set_block(e.blocks + rank, &parcel.note if rank == e.rank else NULL, notes + rank, sizeof(Note))
    run_notes(e, PC_ALLGATHER)

    if keeps and (out is None or not can_join(e, notes, out)):
        landings = [landing_for(notes + rank, None) for rank in range(e.size)]
    for rank in range(e.size):
        if landings is not None:
            target = target_of(landings[rank], notes + rank)
        elif keeps:
            target = data_of(out) + offset
            if rank == e.rank:
                keep_apart(parcel, target, data_of(out), size_of(out))
        set_block(e.blocks + rank, source_of(parcel) if rank == e.rank else NULL, target, body_size(notes + rank))
        offset += notes[rank].size
        total += body_size(notes + rank)
    if keeps and landings is None:
        for rank in range(e.size):
            unload_note(notes + rank, e.blocks[rank].out)
    if total and collective == e.call.collective:
        run_payload(e, NULL, parcel.note.code, (parcel, landings, out))
    elif total:
        run_compressible(e, &task, DEFAULT_ALGORITHM, parcel.note.code, (parcel, landings))
    return landings


cdef list values_of(Engine e, list landings, int skipped=-1):
    cdef Note *notes = notes_of(e)
    for rank in range(e.size):
        if rank != skipped:
            landings[rank] = value_of(e, notes + rank, landings[rank])
    return landings


cdef list allgather_values(Engine e, x, bint keep_own):
    """An allgather within another call."""
    values = values_of(e, collect(e, pack(e, x, True), PC_ALLGATHER, None), e.rank if keep_own else -1)
    if keep_own:
        values[e.rank] = x
    return values


cdef object gather(Engine e, const Call *call, x, out):
    cdef Parcel parcel
    try:
        parcel = pack(e, x, call.algorithm == DEFAULT_ALGORITHM)
    except Exception as error:
        e.refuse(error)
        raise
    start_moving(e, call)
    try:
        landings = collect(e, parcel, call.collective, out)
    except BaseException as error:
        e.abort(error)
        raise
    if landings is None:
        e.end()
        return out if call.collective == PC_ALLGATHER or e.rank == call.root else None
    try:
        try:
            values = values_of(e, landings)
        finally:
            e.end()  # only now may another thread reuse the notes
        return values if out is None else e.support.join(out, values)
    except Exception as error:
        e.refuse(error)
        raise
