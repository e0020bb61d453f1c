# Reductions by element, of leaves: plain arrays and numbers. The leaves of a tuple are copied into
# one buffer and reduced in one phase, except those so large that the copy costs more than a phase.

cdef enum:
    UNFUSED_BYTES_IN_SLOTS = 32 << 10
    UNFUSED_BYTES = 1 << 20
    FUSED_BYTES = 8 << 20


cdef inline pc_field field_for(int code, int op, size_t end) noexcept:
    return pc_field(end, KERNELS[code][PC_SUM if op == PC_MEAN else op], SHIFTS[code])


cdef inline bint keeps_result(Engine e) noexcept:
    return e.rank == e.call.root if e.call.collective == PC_REDUCE else e.rank > 0 or not e.call.exclusive


cdef inline int contributors(Engine e) noexcept:
    return e.rank + 1 - e.call.exclusive if e.call.collective == PC_SCAN else e.size


cdef inline void finish_mean(Engine e, int code, char *data, size_t size) noexcept:
    cdef double divisor = contributors(e)
    if e.call.op == PC_MEAN and data:
        with nogil:
            KERNELS[code][<int>PC_MEAN](data, data, &divisor, size >> SHIFTS[code])


cdef inline bint try_sign_leaf(pc_signature *signature, x, int op, out) except -1:
    """Signs a leaf that the compiled path can reduce as it is; else returns False."""
    cdef int code = input_code(x)
    if code >= 0:
        sign_array(signature, code, shape_of(x), ndim_of(x))
        return KERNELS[code][op] != NULL and (out is None or can_hold(out, code, shape_of(x), ndim_of(x)))
    code = number_code(x)
    sign_number(signature)
    return code >= 0 and out is None and KERNELS[code][PC_SUM if op == PC_MEAN else op] != NULL


cdef inline object reduce_array(Engine e, x, out):
    cdef int code = input_code(x)
    cdef size_t size = size_of(x)
    cdef pc_field field = field_for(code, e.call.op, size)
    cdef char *target = NULL
    if keeps_result(e):
        if out is None:
            out = new_array(code, shape_of(x), ndim_of(x))
        target = data_of(out)
        if target != data_of(x) and overlap(target, size, data_of(x), size):
            x = x.copy()
    set_block(e.blocks, data_of(x), target, size)
    run_payload(e, &field, code, None if e.mpi is None else (x, out))
    finish_mean(e, code, target, size)
    return out


cdef inline size_t room_for(leaf) noexcept:
    return pc_round_up(size_of(leaf), PC_UNIT) if type(leaf) is ndarray else <size_t>PC_UNIT


cdef inline object mean_of(total, int count):
    """NumPy 1 would widen a float32 scalar that is divided by an int."""
    keeps_type = isinstance(total, numpy_scalar) and isinstance(total, np.inexact)
    return type(total)(total / count) if keeps_type else total / count


cdef bint any_escaped(Engine e, bint here) except -1:
    """Does any rank hold an ESCAPED cell? After reduce and scan their cells differ, so they must ask."""
    cdef pc_field field = field_for(PC_BOOL, PC_OR, 1)
    cdef char escaped = here
    if e.call.collective != PC_ALLREDUCE:
        set_block(e.blocks, &escaped, &escaped, 1)
        run_short_phase(e, PC_ALLREDUCE, &field)
    return escaped


cdef int reduce_fused(Engine e, list leaves, list results, Py_ssize_t first, Py_ssize_t last,
                      size_t total, size_t unfused) except -1:
    """Reduces the short leaves from `first` to before `last`. `results` starts as the outs."""
    cdef char *buffer = <char *>reserve(&e.fused, total)
    cdef pc_field *fields = <pc_field *>reserve(&e.fields, (last - first + 1) * sizeof(pc_field))
    cdef pc_field *field = fields
    cdef size_t at = 0, room
    cdef bint numbers = False, escaped = False, keeps = keeps_result(e)
    cdef int code, op = e.call.op
    cdef Py_ssize_t i
    for i in range(first, last):
        leaf = leaves[i]
        room = room_for(leaf)
        if room >= unfused or not room:
            continue
        memset(buffer + at + room - PC_UNIT, 0, PC_UNIT)
        if type(leaf) is ndarray:
            memcpy(buffer + at, data_of(leaf), size_of(leaf))
            field[0] = field_for(input_code(leaf), op, at + room)
        else:
            numbers = True
            fill_cell(<Cell *>(buffer + at), leaf, op)
            field[0] = pc_field(at + room, CELL_KERNELS[op], CELL_SHIFT)
        at += room
        field += 1
    set_block(e.blocks, buffer, buffer if keeps else NULL, total)
    run_payload(e, fields, -1, None)

    at = 0
    for i in range(first, last if keeps else first):
        leaf = leaves[i]
        room = room_for(leaf)
        if room >= unfused:
            continue
        if type(leaf) is ndarray:
            code = input_code(leaf)
            if results[i] is None:
                results[i] = new_array(code, shape_of(leaf), ndim_of(leaf))
            memcpy(data_of(results[i]), buffer + at, size_of(leaf))
            finish_mean(e, code, data_of(results[i]), size_of(leaf))
        elif (<Cell *>(buffer + at)).tag == ESCAPED:
            escaped = True
        else:
            results[i] = read_cell(<Cell *>(buffer + at))
            if op == PC_MEAN:
                results[i] = mean_of(results[i], contributors(e))
        at += room
    if numbers and any_escaped(e, escaped):
        reduce_escaped(e, leaves, results, [i for i in range(first, last) if type(leaves[i]) is not ndarray])
    return 0


cdef int reduce_escaped(Engine e, list leaves, list results, list positions) except -1:
    rows = allgather_values(e, [leaves[i] for i in positions], True)[:contributors(e)]
    if keeps_result(e):
        for column, i in enumerate(positions):
            results[i] = e.callbacks.reduce_numbers([row[column] for row in rows], e.call.op)
    return 0


cdef list apart_from(list leaves, list outs):
    """Returns the leaves, copied if reducing one could overwrite another that is still to come."""
    cdef size_t reach = 0
    extents = []
    for leaf, out in zip(leaves, outs):
        if out is not None:
            extents.append((<size_t>data_of(out), size_of(out)))
        if type(leaf) is ndarray and leaf is not out:
            extents.append((<size_t>data_of(leaf), size_of(leaf)))
    for start, size in sorted(extents):
        if size and start < reach:
            return [leaf.copy() if type(leaf) is ndarray else leaf for leaf in leaves]
        reach = max(reach, start + size)
    return leaves


cdef list reduce_leaves(Engine e, list leaves, list outs):
    cdef size_t unfused = UNFUSED_BYTES_IN_SLOTS if e.slots else UNFUSED_BYTES, room, total = 0
    cdef Py_ssize_t i, first = 0, count = len(leaves), arrays = 0
    cdef list results = [None] * count if outs is None else outs[:]
    if count == 1 and type(leaves[0]) is ndarray:
        return [reduce_array(e, leaves[0], results[0])]
    for leaf in leaves:
        total += room_for(leaf)
        arrays += type(leaf) is ndarray
    if outs is not None and arrays > 1 and total >= unfused:
        leaves = apart_from(leaves, outs)
    total = 0
    for i in range(count):
        room = room_for(leaves[i])
        if room >= unfused:
            results[i] = reduce_array(e, leaves[i], results[i])
            continue
        if total + room > FUSED_BYTES:
            reduce_fused(e, leaves, results, first, i, total, unfused)
            first, total = i, 0
        total += room
    reduce_fused(e, leaves, results, first, count, total, unfused)
    return results


cdef object lay_out_scattering(Engine e, pc_block *blocks, x, starts, out):
    """Fills in a reduce_scatter's blocks, and returns the array for this rank's share."""
    cdef int rank, code = input_code(x), ndim = ndim_of(x)
    cdef size_t row_size = elements(shape_of(x) + 1, ndim - 1) << SHIFTS[code], start = 0, end
    cdef cnp.npy_intp shape[64]
    memcpy(shape, shape_of(x), ndim * sizeof(cnp.npy_intp))
    for rank in range(e.size):
        end = shard_start(shape_of(x)[0], e.size, rank + 1) if starts is None else <size_t>starts[rank + 1]
        blocks[rank] = pc_block(data_of(x) + start * row_size, NULL, (end - start) * row_size, start * row_size)
        if rank == e.rank:
            shape[0] = end - start
        start = end
    if out is None:
        out = new_array(code, shape, ndim)
    blocks[e.rank].out = data_of(out)
    return out


cdef inline bint clashes(const pc_block *own, x) noexcept:
    """Does the output overlap `x`, other than exactly on its own input?"""
    return own.out != own.source and overlap(own.out, own.size, data_of(x), size_of(x))


cdef object reduce_scatter(Engine e, x, starts, out):
    """Reduces and scatters an array. `starts` has the row boundaries; None means even shares."""
    cdef int code = input_code(x)
    cdef pc_field field = field_for(code, e.call.op, size_of(x))
    cdef pc_block *own = e.blocks + e.rank
    out = lay_out_scattering(e, e.blocks, x, starts, out)
    if clashes(own, x):
        x = x.copy()
        lay_out_scattering(e, e.blocks, x, starts, out)
    run_payload(e, &field, code, None if e.mpi is None else (x, out))
    finish_mean(e, code, own.out, own.size)
    return out


cdef bint can_hold_share(Engine e, out, x, int code) except -1:
    cdef size_t rows = shape_of(x)[0]
    return (plain_code(out, NPY_ARRAY_CARRAY) == code and ndim_of(out) == ndim_of(x)
            and same_shape(shape_of(out) + 1, shape_of(x) + 1, ndim_of(x) - 1)
            and <size_t>shape_of(out)[0]
            == shard_start(rows, e.size, e.rank + 1) - shard_start(rows, e.size, e.rank))


cdef bint try_sign_value(Engine e, pc_signature *signature, const Call *call, x, out) except -1:
    """Signs a call that needs no help from Python; else returns False."""
    cdef Py_ssize_t i
    if not PC_NO_OP < call.op < PC_KERNEL_OPS or call.compress > PC_LZ4:
        return False
    sign_call(signature, call)
    if call.collective == PC_REDUCE_SCATTER:
        return (type(x) is ndarray and ndim_of(x) > 0 and try_sign_leaf(signature, x, call.op, None)
                and (out is None or can_hold_share(e, out, x, input_code(x))))
    if type(x) is not tuple:
        return try_sign_leaf(signature, x, call.op, out)
    if call.op == PC_MIN or call.op == PC_MAX:
        return False
    if out is not None and (type(out) is not tuple or len(<tuple>out) != len(<tuple>x)):
        return False
    sign_tuple(signature, len(<tuple>x))
    for i in range(len(<tuple>x)):
        if not try_sign_leaf(signature, (<tuple>x)[i], call.op, None if out is None else (<tuple>out)[i]):
            return False
    return True


cdef inline object reduce_plain(Engine e, const Call *call, pc_signature *signature, x, out):
    e.start(call, signature)
    try:
        if call.collective == PC_REDUCE_SCATTER:
            result = reduce_scatter(e, x, None, out)
        elif type(x) is ndarray:
            result = reduce_array(e, x, out)
        elif type(x) is tuple:
            result = tuple(reduce_leaves(e, list(x), None if out is None else list(out)))
            if out is not None and all([item is not None for item in <tuple>out]):
                result = out
        else:
            result = reduce_leaves(e, [x], None)[0]
    except BaseException as error:
        e.abort(error)
        raise
    e.end()
    return result if keeps_result(e) else None
