# Small values of plain Python, such as a dict of settings, in a form that takes a third of msgpack's time.
#
# Each part starts with a byte for its type. A number's bytes follow it; or a byte for the length, and then the
# characters of an ASCII str or the parts of a container.

cdef enum:
    SMALL_NONE, SMALL_FALSE, SMALL_TRUE, SMALL_BYTE, SMALL_INT, SMALL_FLOAT
    SMALL_STR, SMALL_LIST, SMALL_TUPLE, SMALL_DICT

cdef enum:
    SMALL_BYTES = 512
    SMALL_CONTAINERS = 8
    SMALL_ITEMS = 16  # of one container

cdef struct SmallValue:
    unsigned char data[SMALL_BYTES]
    size_t size
    void *containers[SMALL_CONTAINERS]
    int container_count


cdef inline bint put(SmallValue *small, int tag, const void *data, size_t size) noexcept:
    if small.size + 1 + size > SMALL_BYTES:
        return False
    small.data[small.size] = tag
    memcpy(small.data + small.size + 1, data, size)
    small.size += 1 + size
    return True


cdef bint put_container(SmallValue *small, x, int tag) except -1:
    cdef unsigned char length = len(x)
    if len(x) > SMALL_ITEMS or small.container_count == SMALL_CONTAINERS or not put(small, tag, &length, 1):
        return False
    for i in range(small.container_count):
        if small.containers[i] == <void *>x:  # it must arrive as one object
            return False
    small.containers[small.container_count] = <void *>x
    small.container_count += 1
    if tag == SMALL_DICT:
        for key, value in (<dict>x).items():
            if not (write_small(small, key) and write_small(small, value)):
                return False
        return True
    for item in x:
        if not write_small(small, item):
            return False
    return True


cdef bint write_small(SmallValue *small, x) except -1:
    """Appends `x`; or returns False if it is too large, or has a part of another type."""
    cdef int overflow = 0
    cdef int64_t integer
    cdef double real
    cdef unsigned char byte
    if type(x) is str:
        if not PyUnicode_IS_ASCII(x) or PyUnicode_GET_LENGTH(x) > 255:
            return False
        byte = PyUnicode_GET_LENGTH(x)
        if small.size + 2 + byte > SMALL_BYTES:
            return False
        memcpy(small.data + small.size + 2, PyUnicode_DATA(x), byte)
        put(small, SMALL_STR, &byte, 1)
        small.size += byte
        return True
    if type(x) is int:
        integer = PyLong_AsLongLongAndOverflow(x, &overflow)
        byte = <unsigned char>integer
        return not overflow and (
            put(small, SMALL_BYTE, &byte, 1) if byte == integer else put(small, SMALL_INT, &integer, 8))
    if type(x) is float:
        real = x
        return put(small, SMALL_FLOAT, &real, 8)
    if x is None or type(x) is bool:
        return put(small, SMALL_NONE if x is None else SMALL_TRUE if x is True else SMALL_FALSE, small, 0)
    if type(x) is dict:
        return put_container(small, x, SMALL_DICT)
    return (type(x) is list or type(x) is tuple) and put_container(
        small, x, SMALL_LIST if type(x) is list else SMALL_TUPLE)


cdef inline const unsigned char *advance(const unsigned char **at, const unsigned char *end, size_t size) except NULL:
    if <size_t>(end - at[0]) < size:
        raise ValueError("A peer sent a value that is cut short.")
    at[0] += size
    return at[0] - size


cdef object read_small(const unsigned char **at, const unsigned char *end):
    """The caller has checked the size against SMALL_BYTES, which bounds this recursion."""
    cdef int tag = advance(at, end, 1)[0]
    cdef int64_t integer
    cdef double real
    if tag <= SMALL_TRUE:
        return None if tag == SMALL_NONE else tag == SMALL_TRUE
    if tag == SMALL_INT:
        memcpy(&integer, advance(at, end, 8), 8)
        return integer
    if tag == SMALL_FLOAT:
        memcpy(&real, advance(at, end, 8), 8)
        return real
    cdef int length = advance(at, end, 1)[0]
    if tag == SMALL_BYTE:
        return length
    if tag == SMALL_STR:
        return PyUnicode_DecodeLatin1(<const char *>advance(at, end, length), length, NULL)
    if tag != SMALL_DICT:
        items = [read_small(at, end) for _ in range(length)]
        return items if tag == SMALL_LIST else tuple(items)
    pairs = {}
    for _ in range(length):
        key = read_small(at, end)
        pairs[key] = read_small(at, end)
    return pairs
