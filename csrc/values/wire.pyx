"""Any value to bytes and back, with exact types.

    | length of the description, and flags (8 bytes) | description, as msgpack | padding | buffers, each aligned |

In the description, None, bools, ints, floats, strs and short bytes stand for themselves. Everything
else is a list whose last item is a tag. Array data and other large buffers lie out of band, and are
decoded as views. What the value holds twice is described once, and referred to by number after that.

If any part has no tag of its own, the whole value is one pickle, with protocol 5, so that its parts
still share what they did. Only its arrays are described, and lie out of band as before.

A small value of plain Python has a description of another form, which small_values.pxi gives.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.list cimport PyList_GET_ITEM
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

import importlib
import io
import pickle
from collections import Counter, OrderedDict, defaultdict

import msgpack
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from pycollective._core.codes import Bundle
from pycollective._values import attributes, longdouble
from pycollective._core.callbacks import DeviceHeader
from pycollective._values.libraries import LIBRARIES, library_for
from pycollective._values.sparse import Sparse

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)
    char *PyUnicode_DATA(object text)
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    object PyUnicode_DecodeLatin1(const char *text, Py_ssize_t length, const char *errors)

cnp.import_array()

include "identity.pxi"
include "number_lists.pxi"
include "pickling.pxi"
include "small_values.pxi"

cdef enum:
    LIST, BUNDLE, TUPLE, SET, FROZENSET, DICT, COUNTER, ORDERED_DICT, DEFAULTDICT
    BIG_INT, COMPLEX, BYTES, BYTEARRAY, RANGE, SLICE, ARRAY, OBJECT_ARRAY, SCALAR, SPARSE, PICKLE
    WORDS  # a long list of short ASCII strs, such as a vocabulary: their lengths, then their text
    FOREIGN  # an array, and the code of the library that it belongs to
    DEVICE_HEADER
    BUFFER  # of a pickle
    LONG_ATOM  # a str or bytes, in a list so that it can be shared
    SHARED  # follows a description and its number
    REFERENCE  # to such a number
    NUMBERS  # a long list of ints or of floats: their bytes, and their width

cdef enum:
    ALIGNMENT = 64
    IN_BAND_BYTES = 1 << 16
    MANY_WORDS = 100
    MANY_NUMBERS = 40
    LONG_TEXT = 1024  # what is shorter costs less to repeat than to look up, as does a short tuple
    SHORT_TUPLE = 8
    KEPT_PACKER_BYTES = 1 << 20
    PyBUF_READ = 0x100

cdef uint64_t ENTANGLED = 1ULL << 63, SMALL = 1ULL << 62
cdef tuple FACTORIES = (None, int, float, list, set, dict, str, Counter)
cdef dict SEQUENCE_TAGS = {tuple: TUPLE, set: SET, frozenset: FROZENSET}
cdef dict MAPPING_TAGS = {Counter: COUNTER, OrderedDict: ORDERED_DICT}
cdef type ndarray = np.ndarray
cdef object unpackb = msgpack.unpackb
# A call takes this Packer away while it packs, so no other thread and no signal handler can meet it.
cdef object idle_pack = None


cdef inline size_t aligned(size_t size) noexcept nogil:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


cdef inline bint is_atom(x) except -1:
    cdef int overflow = 0
    if type(x) is str:
        return PyUnicode_GET_LENGTH(x) < LONG_TEXT
    if type(x) is float or x is None or type(x) is bool:
        return True
    if type(x) is int:
        PyLong_AsLongLongAndOverflow(x, &overflow)
        return not overflow
    return type(x) is bytes and len(<bytes>x) < LONG_TEXT


cdef inline bint is_short_tuple(x) except -1:
    if type(x) is not tuple or len(<tuple>x) > SHORT_TUPLE:
        return False
    for item in <tuple>x:
        if not is_atom(item):
            return False
    return True


cdef object join_words(list words):
    """Five times as fast as msgpack is on them. None if they are not all such words."""
    cdef cnp.npy_intp size = len(words)
    for word in words:
        if type(word) is not str or not PyUnicode_IS_ASCII(word) or PyUnicode_GET_LENGTH(word) > 255:
            return None
        size += PyUnicode_GET_LENGTH(word)
    joined = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    cdef unsigned char *length = <unsigned char *>cnp.PyArray_BYTES(joined)
    cdef unsigned char *text = length + len(words)
    for word in words:
        length[0] = PyUnicode_GET_LENGTH(word)
        memcpy(text, PyUnicode_DATA(word), length[0])
        text += length[0]
        length += 1
    return joined


cdef list part_words(joined, size_t count):
    cdef const unsigned char *lengths = <const unsigned char *>cnp.PyArray_BYTES(joined)
    cdef size_t at = count
    if count > <size_t>len(joined) or count + joined[:count].sum() != len(joined):
        raise ValueError("A peer sent a value that points outside itself.")
    words = []
    for i in range(count):
        words.append(PyUnicode_DecodeLatin1(<const char *>lengths + at, lengths[i], NULL))
        at += lengths[i]
    return words


cdef object name_dtype(dtype):
    """What `find_dtype` turns back into the dtype, or None."""
    if dtype.char in "gGV":
        longdouble.check(dtype)
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name
    if dtype.hasobject or dtype.metadata or dtype.isalignedstruct or not dtype.itemsize:
        return None
    if dtype.names is None:
        return dtype.str if dtype.isbuiltin != 2 else None
    try:
        name = dtype_to_descr(dtype)
    except ValueError:
        return None
    return name if descr_to_dtype(name) == dtype else None


cdef object find_dtype(name):
    if type(name) is str and name[0] not in "<>|":
        importlib.import_module("ml_dtypes")
    dtype = np.dtype(name) if type(name) is str else descr_to_dtype(name)
    if dtype.hasobject:
        raise ValueError("A peer sent raw bytes as Python objects.")
    return dtype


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


cdef size_t write(char *target, source) except? 0:
    """Returns the size with its padding."""
    cdef Py_buffer view
    PyObject_GetBuffer(source, &view, PyBUF_SIMPLE)
    cdef size_t size = view.len
    with nogil:
        memcpy(target, view.buf, size)
        memset(target + size, 0, aligned(size) - size)
    PyBuffer_Release(&view)
    return aligned(size)


cdef bytes describe(lowered):
    global idle_pack
    cdef bytes description
    pack, idle_pack = idle_pack, None
    if pack is None:
        pack = msgpack.Packer().pack
    try:
        description = pack(lowered)
    except UnicodeEncodeError:
        return msgpack.packb(lowered, unicode_errors="surrogatepass")
    if len(description) <= KEPT_PACKER_BYTES:
        idle_pack = pack
    return description


cdef object encode_small(x):
    cdef SmallValue small
    small.size = small.container_count = 0
    if not write_small(&small, x):
        return None
    cdef uint64_t first_word = small.size | SMALL
    cdef cnp.npy_intp size = 8 + small.size
    encoded = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    memcpy(cnp.PyArray_BYTES(encoded), &first_word, 8)
    memcpy(cnp.PyArray_BYTES(encoded) + 8, small.data, small.size)
    return encoded


def encode(bint allow_pickle, x, items_depth=None):
    """A new uint8 array. With `items_depth` it is of list(x), whose items count as that deep."""
    if items_depth is None and (small := encode_small(x)) is not None:
        return small
    cdef Encoder encoder = Encoder.__new__(Encoder)
    encoder.allow_pickle = allow_pickle
    lowered = encoder.lower(x, 0) if items_depth is None else encoder.lower_all(list(x), items_depth, LIST)
    if encoder.objects is not None:
        lowered = encoder.lower_by_pickle(list(x) if items_depth is not None or type(x) is Bundle else x)
    cdef bytes description = describe(lowered)
    cdef uint64_t length = len(description)
    cdef uint64_t first_word = length | (ENTANGLED if encoder.shared or encoder.objects is not None else 0)
    cdef size_t at = 8 + length if encoder.buffers is None else aligned(8 + length)
    cdef cnp.npy_intp size = at + encoder.size
    encoded = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    cdef char *data = cnp.PyArray_BYTES(encoded)
    memcpy(data, &first_word, 8)
    memcpy(data + 8, <const char *>description, length)
    memset(data + 8 + length, 0, at - 8 - length)
    for buffer in encoder.buffers or ():
        at += write(data + at, buffer)
    return encoded


def is_entangled(cnp.ndarray encoded not None):
    """Might the parts of this value share something, so that they should travel together?"""
    cdef uint64_t first_word = 0
    memcpy(&first_word, cnp.PyArray_BYTES(encoded), min(8, cnp.PyArray_NBYTES(encoded)))
    return first_word & ENTANGLED != 0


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


def decode(bint allow_pickle, cnp.ndarray encoded not None):
    """The value, which may keep views of `encoded`, a contiguous uint8 array."""
    cdef uint64_t first_word = 0, size = cnp.PyArray_NBYTES(encoded)
    cdef char *data = cnp.PyArray_BYTES(encoded)
    if size >= 8:
        memcpy(&first_word, data, 8)
    cdef uint64_t length = first_word & ~(ENTANGLED | SMALL)
    if size < 8 or length > size - 8:
        raise ValueError("A peer sent a value that is cut short.")
    cdef const unsigned char *at = <const unsigned char *>data + 8
    if first_word & SMALL:
        return read_small(&at, at + min(length, <uint64_t>SMALL_BYTES))
    lowered = unpackb(PyMemoryView_FromMemory(data + 8, length, PyBUF_READ), unicode_errors="surrogatepass")
    if type(lowered) is not list:
        return lowered
    cdef Decoder decoder = Decoder.__new__(Decoder)
    decoder.encoded, decoder.start, decoder.allow_pickle = encoded, aligned(8 + length), allow_pickle
    return decoder.lift(lowered)
