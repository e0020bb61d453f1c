# Turns a description, and the buffers that follow it, back into the value.

cdef dict pair_up(list items):
    cdef Py_ssize_t i, count = len(items) // 2
    return {items[i]: items[count + i] for i in range(count)}


@cython.final
@cython.freelist(4)
cdef class Decoder:
    cdef object encoded
    cdef size_t start
    cdef dict shared
    cdef bint allow_pickle

    cdef object buffer_at(self, offset, size):
        view = self.encoded[self.start + offset : self.start + offset + size]
        if offset < 0 or len(view) != size:
            raise ValueError("A peer sent a value that points outside itself.")
        return view

    cdef object lift(self, list items):
        """msgpack has bounded the depth of this recursion: a description is SHARED once at most."""
        cdef Py_ssize_t i
        cdef int tag = items.pop()
        if tag == SHARED:
            number = items.pop()
            if items[len(items) - 1] == SHARED:
                raise ValueError("A peer sent a value that points outside itself.")
            if self.shared is None:
                self.shared = {}
            value = self.shared[number] = self.lift(items)
            return value
        for i in range(len(items)):
            if type(items[i]) is list:
                items[i] = self.lift(items[i])
        if tag == LIST or tag == BUNDLE:
            return items
        if tag == TUPLE:
            return tuple(items)
        if tag == DICT:
            return pair_up(items)
        if tag == ARRAY:
            return self.buffer_at(items[1], items[2]).view(find_dtype(items[0])).reshape(items[3:])
        if tag == REFERENCE:
            return self.shared[items[0]]
        if tag == LONG_ATOM:
            return items[0]
        if tag == BUFFER:
            return self.buffer_at(items[0], items[1])
        if tag == WORDS:
            return part_words(self.buffer_at(items[0], items[1]), items[2])
        if tag == NUMBERS:
            return part_numbers(items[0], items[1])
        if tag == SCALAR:
            return np.frombuffer(items[1], find_dtype(items[0])).copy()[0]
        if tag == SET or tag == FROZENSET:
            return set(items) if tag == SET else frozenset(items)
        if tag == COUNTER or tag == ORDERED_DICT:
            own = items.pop()
            value = (Counter if tag == COUNTER else OrderedDict)(pair_up(items))
            return value if own is None else attributes.assign(value, own)
        if tag == DEFAULTDICT:
            return defaultdict(FACTORIES[items.pop()], pair_up(items))
        if tag == BIG_INT:
            return int.from_bytes(items[0], "little", signed=True)
        if tag == BYTES or tag == BYTEARRAY:
            return (bytes if tag == BYTES else bytearray)(memoryview(self.buffer_at(items[0], items[1])))
        if tag == OBJECT_ARRAY:
            shape = [items.pop() for _ in range(items.pop())][::-1]
            return np.fromiter(items, object, len(items)).reshape(shape)
        if tag == FOREIGN:
            return LIBRARIES[items[1]].from_host(items[0])
        if tag == DEVICE_HEADER:
            return DeviceHeader(items[0].dtype, items[1], items[2])
        if tag == PICKLE:
            return self.lift_by_pickle(items)
        return {COMPLEX: complex, RANGE: range, SLICE: slice, SPARSE: Sparse}[tag](*items)

    cdef object lift_by_pickle(self, list items):
        if not self.allow_pickle:
            raise TypeError("A peer sent a pickled value, but this rank has allow_pickle=False.")
        count, data = items.pop(), items.pop()
        return load(data, items[: len(items) - count], items[len(items) - count :])
