# A value as one pickle. The arrays that the wire has its own form for stay apart from it, and the
# pickle refers to them by number.

cdef object BytesIO = io.BytesIO


class Pickler(pickle.Pickler):
    __slots__ = ()

    def reducer_override(self, x):
        if isinstance(x, cnp.dtype):  # as the pickle of every array and NumPy scalar holds
            longdouble.check(x)
        if isinstance(x, dict) or isinstance(x, ndarray) and type(x) is not ndarray:
            return attributes.reduce(x)
        return NotImplemented


class PicklerOfTheRest(Pickler):
    __slots__ = ("apart",)

    def persistent_id(self, x):
        return (<dict>self.apart).get(address(x))


class Unpickler(pickle.Unpickler):
    __slots__ = ("apart",)

    def persistent_load(self, number):
        return self.apart[number]


cdef object by_value():
    return importlib.import_module("pycollective._values.by_value")


cdef bytes dump(x, list objects, dict apart, list buffers):
    """`objects` are what makes `x` need pickle. `apart` has the arrays' numbers by id."""
    file = BytesIO()
    try:  # by name if possible, so that the receiver gets its own classes
        pickler = (PicklerOfTheRest if apart else Pickler)(file, 5, True, buffers.append)
        if apart:
            pickler.apart = apart
        pickler.dump(x)
    except (pickle.PicklingError, AttributeError):
        buffers.clear()
        file = BytesIO()
        pickler = by_value().Pickler(file, 5, buffers.append)
        pickler.apart, pickler.objects = apart, objects
        pickler.dump(x)
    return file.getvalue()


cdef object load(data, list apart, list buffers):
    if not apart:
        return pickle.loads(data, buffers=buffers)
    unpickler = Unpickler(BytesIO(data), buffers=buffers)
    unpickler.apart = apart
    return unpickler.load()


cdef object unpicklable(x, list objects, error):
    name = type(objects[0] if len(set(map(type, objects))) == 1 else x).__qualname__
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return ValueError(f"This {name} is nested too deeply to pickle.")
    return TypeError(f"A {name} cannot be sent, as it cannot be pickled: {error}")
