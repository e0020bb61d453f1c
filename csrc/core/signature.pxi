# Writes and reads a call's signature: the integers that all ranks must agree on. To "sign" is to add some.
#
# They are the fields of `Call`, and then the description of the value, which starts with a Form of
# _core/codes.py. control/signature.h hashes them, and keeps the first ones for error messages.

cdef struct Call:
    int collective, op, root, algorithm, compress, exclusive


cdef Call parse_call(codes) except *:
    """From the tuple that Call.codes gives in Python."""
    cdef Call call
    call.collective, call.op, call.root, call.algorithm, call.compress, call.exclusive = codes
    return call


cdef inline void sign_call(pc_signature *signature, const Call *call) noexcept:
    """The options share one integer, a byte each, since hashing them apart costs a short call 4%.
    Three of its bytes are free, and any more options can follow the root as integers of their own."""
    pc_signature_start(signature)
    pc_sign(signature, call.collective | call.op << 8 | call.algorithm << 16 | <uint64_t>call.compress << 24
            | <uint64_t>call.exclusive << 32)
    pc_sign(signature, call.root)


cdef tuple read_call(integers):
    """Returns the codes that sign_call wrote, as Call.codes has them."""
    collective, op, algorithm, compress, exclusive = next(integers).to_bytes(5, "little")
    return collective, op, next(integers), algorithm, compress, exclusive


cdef inline void sign_number(pc_signature *signature) noexcept:
    pc_sign(signature, PC_FORM_NUMBER)


cdef inline void sign_lengths(pc_signature *signature, const cnp.npy_intp *lengths, int count) noexcept:
    pc_sign(signature, count)
    for i in range(count):
        pc_sign(signature, lengths[i])


cdef inline void sign_array(pc_signature *signature, int dtype, const cnp.npy_intp *shape, int ndim) noexcept:
    pc_sign(signature, PC_FORM_ARRAY)
    pc_sign(signature, dtype)
    sign_lengths(signature, shape, ndim)


cdef inline void sign_rows(pc_signature *signature, int dtype, const cnp.npy_intp *shape, int ndim) noexcept:
    pc_sign(signature, PC_FORM_ROWS)
    pc_sign(signature, dtype)
    sign_lengths(signature, shape + 1, ndim - 1)


cdef inline void sign_tuple(pc_signature *signature, Py_ssize_t length) noexcept:
    """Its items must follow."""
    pc_sign(signature, PC_FORM_TUPLE)
    pc_sign(signature, length)


cdef inline void sign_counts(pc_signature *signature, const pc_block *blocks, int count, int dtype) noexcept:
    """The elements of each rank's block. The array must follow."""
    pc_sign(signature, PC_FORM_COUNTS)
    pc_sign(signature, count)
    for rank in range(count):
        pc_sign(signature, blocks[rank].size >> SHIFTS[dtype])


cdef int sign_sequence(pc_signature *signature, integers) except -1:
    pc_sign(signature, len(integers))
    for integer in integers:
        pc_sign(signature, integer)
    return 0


cdef void sign_text(pc_signature *signature, bytes text) noexcept:
    cdef unsigned char byte
    pc_sign(signature, len(text))
    for byte in text:
        pc_sign(signature, byte)


cdef int sign_description(pc_signature *signature, tuple description) except -1:
    """Signs a Description, with the same integers as the functions above."""
    cdef int form = description[0]
    pc_sign(signature, form)
    if form == PC_FORM_TUPLE:
        pc_sign(signature, len(description[1]))
        for item in description[1]:
            sign_description(signature, item)
    elif form == PC_FORM_COUNTS:
        sign_sequence(signature, description[1])
        sign_description(signature, description[2])
    elif form == PC_FORM_NAMED:
        sign_text(signature, (<str?>description[1]).encode())
    elif form != PC_FORM_NUMBER and form != PC_FORM_ANY:
        _, dtype, shape = description
        if type(dtype) is str:
            pc_sign(signature, PC_DTYPE_COUNT)
            sign_text(signature, (<str>dtype).encode())
        else:
            pc_sign(signature, dtype)
        sign_sequence(signature, shape)
    return 0


cdef void sign_refusal(pc_signature *signature, int cause, bytes message) noexcept:
    """All refusals have the same hash. The message is kept in place of the integers."""
    pc_signature_start(signature)
    signature.refused = cause
    signature.cut = <size_t>len(message) > sizeof(signature.bytes)
    signature.size = min(<size_t>len(message), sizeof(signature.bytes))
    memcpy(signature.bytes, <const char *>message, signature.size)


cdef object read_signature(const pc_signature *signature):
    """A SignedCall or a Refusal; or None if the call is no longer on record, or is garbled."""
    cdef bytes data = (<const char *>signature.bytes)[:min(signature.size, sizeof(signature.bytes))]
    if signature.refused:
        return Refusal(signature.refused, data.decode(errors="ignore") + "..." * signature.cut)
    integers, value, shift = [], <object>0, <object>0
    for byte in bytearray(data):
        value |= <object>(byte & 127) << shift
        shift += 7
        if byte < 128:
            integers.append(value)
            value = shift = 0
    rest = iter(integers)
    try:
        return SignedCall(read_call(rest), read_description(rest) if len(integers) > 2 else "")
    except (StopIteration, ValueError, OverflowError):
        return None


cdef list read_sequence(integers):
    return [next(integers) for _ in range(next(integers))]


cdef str read_description(integers):
    """As a user would write it, such as "float64[3, 4]"; with "..." where the record ends."""
    try:
        form = next(integers)
        if form == PC_FORM_TUPLE:
            items = []
            for _ in range(next(integers)):
                items.append(read_description(integers))
                if items[len(items) - 1] == "...":
                    break
            return f"({', '.join(items)})"
        if form == PC_FORM_COUNTS:
            counts = read_sequence(integers)
            return f"{read_description(integers)} with counts={counts}"
        if form == PC_FORM_NAMED:
            return bytes(read_sequence(integers)).decode()
        if form not in (PC_FORM_ARRAY, PC_FORM_ROWS, PC_FORM_SPARSE):
            return "a number" if form == PC_FORM_NUMBER else "a value"
        code = next(integers)
        dtype = _codes.DTYPES[code] if code < PC_DTYPE_COUNT else bytes(read_sequence(integers)).decode()
        shape = [":"] * (form != PC_FORM_ARRAY) + [str(length) for length in read_sequence(integers)]
        return f"{'a Sparse of ' * (form == PC_FORM_SPARSE)}{dtype}[{', '.join(shape)}]"
    except StopIteration:
        return "..."
