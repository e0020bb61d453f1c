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


include "lowering.pxi"
include "lifting.pxi"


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
