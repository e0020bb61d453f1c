# Turns a value into its description, and collects the buffers that lie out of band.

@cython.final
@cython.freelist(16)
cdef class Met:
    """An object that the value may hold again."""

    cdef object x  # which keeps its id from being used again
    cdef list lowered  # None until it is whole
    cdef int height, number


@cython.final
@cython.freelist(4)
cdef class Encoder:
    cdef list buffers
    cdef size_t size
    cdef bint allow_pickle
    cdef dict met  # by id
    cdef int deepest, shared
    cdef list objects  # those that need pickle
    cdef list apart  # what lies out of band, each followed by its description

    cdef list out_of_band(self, buffer):
        cdef size_t size = memoryview(buffer).nbytes
        if self.buffers is None:
            self.buffers = []
        self.buffers.append(buffer)
        place = [self.size, size]
        self.size += aligned(size)
        return place

    cdef list keep_apart(self, x, list lowered):
        if self.apart is None:
            self.apart = []
        self.apart.append(x)
        self.apart.append(lowered)
        return lowered

    cdef inline int reach(self, int depth) except -1:
        if depth > LIMIT:
            raise too_deep()
        self.deepest = max(self.deepest, depth)
        return 0

    cdef list lower_all(self, list items, int depth, int tag):
        """Takes `items` over."""
        cdef Py_ssize_t i
        self.reach(depth)
        for i in range(len(items)):
            if is_atom(items[i]):
                continue
            if may_recur(PyList_GET_ITEM(items, i)) and not is_short_tuple(items[i]):
                items[i] = self.lower_once(items[i], depth)
            else:
                items[i] = self.lower(items[i], depth)
        items.append(tag)
        return items

    cdef list lower_once(self, x, int depth):
        cdef int outer = self.deepest
        cdef Met new = Met.__new__(Met)
        if self.met is None:
            self.met = {}
        cdef Met met = self.met.setdefault(address(x), new)
        if met is new:
            met.x, self.deepest = x, depth
            lowered = self.lower(x, depth)
            met.lowered = lowered if type(lowered) is list else [lowered, LONG_ATOM]
            met.height, self.deepest = self.deepest - depth, max(self.deepest, outer)
            return met.lowered
        if met.lowered is None:
            raise too_deep()
        self.reach(depth + met.height)
        if not met.number:
            met.number = self.shared = self.shared + 1
            met.lowered += (met.number, SHARED)
        return [met.number, REFERENCE]

    cdef object lower(self, x, int depth):
        if is_atom(x):
            return x
        kind = type(x)
        if kind is list:
            if len(x) >= MANY_NUMBERS and (numbers := join_numbers(x)) is not None:
                self.reach(depth + 1)
                return [*numbers, NUMBERS]
            if len(x) >= MANY_WORDS and (words := join_words(x)) is not None:
                self.reach(depth + 1)
                return self.keep_apart(x, [*self.out_of_band(words), len(x), WORDS])
            return self.lower_all(list(x), depth + 1, LIST)
        if kind is dict:
            return self.lower_all([*x, *x.values()], depth + 1, DICT)
        if kind is Bundle:
            return self.lower_all(list(x), depth, BUNDLE)
        if kind in SEQUENCE_TAGS:
            return self.lower_all(list(x), depth + 1, SEQUENCE_TAGS[kind])
        if kind in MAPPING_TAGS:
            return self.lower_all([*x, *x.values(), x.__dict__ or None], depth + 1, MAPPING_TAGS[kind])
        if kind is defaultdict and x.default_factory in FACTORIES:
            return self.lower_all([*x, *x.values(), FACTORIES.index(x.default_factory)], depth + 1, DEFAULTDICT)
        if kind is ndarray or kind is np.memmap or isinstance(x, np.generic):
            return self.lower_array(x, x, depth, 0)
        if kind is int:
            return [x.to_bytes(x.bit_length() // 8 + 1, "little", signed=True), BIG_INT]
        if kind is complex:
            return [x.real, x.imag, COMPLEX]
        if kind is str or kind is bytes and len(x) < IN_BAND_BYTES:
            return x
        if kind is bytes or kind is bytearray:
            return self.keep_apart(x, [*self.out_of_band(x), BYTES if kind is bytes else BYTEARRAY])
        if kind is range or kind is slice:
            return self.lower_all([x.start, x.stop, x.step], depth + 1, RANGE if kind is range else SLICE)
        if kind is Sparse:
            return self.lower_all([x.indices, x.values], depth, SPARSE)
        if kind is DeviceHeader:
            return self.lower_all([np.empty(0, x.dtype), x.shape, x.longest], depth, DEVICE_HEADER)
        library = library_for(kind)
        if library is not None and library.is_plain(x):
            return self.lower_array(x, library.to_host(x), depth, library.code)
        return self.leave_to_pickle(x)

    cdef list lower_array(self, x, host, int depth, int library):
        array = np.asarray(host)
        if array.dtype == object:
            items = list(array.flat)  # a second reference, as views share the array's one
            return self.lower_all([*items, *array.shape, array.ndim], depth + 1, OBJECT_ARRAY)
        name = name_dtype(array.dtype)
        if name is None:
            return self.leave_to_pickle(x)
        if type(name) is not str:
            name = self.lower(name, 0)
        if isinstance(x, np.generic):
            return [name, array.tobytes(), SCALAR]
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        lowered = [name, *self.out_of_band(raw), *array.shape, ARRAY]
        return self.keep_apart(x, [lowered, library, FOREIGN] if library else lowered)

    cdef list leave_to_pickle(self, x):
        if not self.allow_pickle:
            raise TypeError(
                f"A {type(x).__qualname__} can only be sent by pickle, and this communicator has "
                "allow_pickle=False. Send numbers, strings, bytes, arrays, and lists, tuples, sets and "
                "dicts of those.")
        if self.objects is None:
            self.objects = []
        self.objects.append(x)
        return []

    cdef int leave_tensors_to_their_objects(self) except -1:
        """A model's own parameter must arrive as one, even if a list beside the model holds it."""
        tensors = [x for x in self.apart[::2] if type(x) is not ndarray and library_for(type(x))]
        reached = by_value().reached_from(self.objects) if tensors else ()
        if any([address(x) in reached for x in tensors]):
            others = [x for x in self.apart[::2] if address(x) not in reached]
            self.buffers, self.size, self.apart = None, 0, []
            for x in others:
                self.lower(x, 0)
        return 0

    cdef list lower_by_pickle(self, x):
        """All of `x`, once `lower` has been through it."""
        cdef list buffers = [], lowered = []
        cdef dict numbers = {}
        try:
            if self.apart is not None:
                self.leave_tensors_to_their_objects()
                numbers = {address(one): i for i, one in enumerate(self.apart[::2])}
                lowered = self.apart[1::2]
            data = dump(x, self.objects, numbers, buffers)
        except Exception as error:
            raise unpicklable(x, self.objects, error) from error
        for buffer in buffers:
            lowered.append([*self.out_of_band(buffer.raw()), BUFFER])
        lowered += (data if len(data) < IN_BAND_BYTES else [*self.out_of_band(data), BUFFER], len(buffers), PICKLE)
        return lowered
