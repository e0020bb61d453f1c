# Arrays as the compiled path takes them, and the kernels for their dtypes.

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(type, void *descr, int ndim, const cnp.npy_intp *shape,
                                void *strides, void *data, int flags, void *base)
    object PyArray_Scalar(void *data, cnp.dtype descr, void *base)
    int NPY_ARRAY_CARRAY_RO, NPY_ARRAY_CARRAY

cdef pc_kernel KERNELS[PC_DTYPE_COUNT][PC_KERNEL_OPS]
cdef unsigned SHIFTS[PC_DTYPE_COUNT]
cdef signed char CODES[256]  # by NumPy's type number
cdef list DESCRIPTORS = [None] * PC_DTYPE_COUNT
cdef type ndarray = np.ndarray
cdef type numpy_scalar = np.generic

SIMD_LEVELS = ("baseline", "avx2", "avx512")[:pc_simd_level() + 1]


def use_kernels(level):
    """Switches to the kernels for one of SIMD_LEVELS."""
    global simd_kernels
    simd_kernels = importlib.import_module(f"pycollective._core.kernels.{level}")
    for name, row in simd_kernels.table().items():
        for op, kernel in row.items():
            KERNELS[<int>_codes.DTYPES.index(name)][<int>_codes.OPS.index(op)] = <pc_kernel><size_t>kernel


cdef void learn_dtypes():
    memset(CODES, -1, sizeof(CODES))
    SHIFTS[<int>PC_BFLOAT16] = 1
    for code, name in reversed(list(enumerate(_codes.DTYPES))):
        if name != "bfloat16":
            DESCRIPTORS[code] = np.dtype(name)
            SHIFTS[<int>code] = DESCRIPTORS[code].itemsize.bit_length() - 1
            CODES[<int>DESCRIPTORS[code].num] = code
    CODES[<int>np.dtype("q").num] = PC_INT64
    CODES[<int>np.dtype("Q").num] = PC_UINT64


learn_dtypes()
use_kernels(SIMD_LEVELS[len(SIMD_LEVELS) - 1])


cdef cnp.dtype descriptor_of(int code):
    if DESCRIPTORS[code] is None:
        DESCRIPTORS[code] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    return DESCRIPTORS[code]


cdef inline int code_of(cnp.dtype dtype) except -2:
    """The dtype's code, or -1 if it has no kernels."""
    if dtype.byteorder == b">":
        return -1
    if <unsigned>dtype.type_num < 256:
        return CODES[dtype.type_num]
    if dtype is DESCRIPTORS[PC_BFLOAT16]:
        return PC_BFLOAT16
    return PC_BFLOAT16 if dtype.name == "bfloat16" and dtype == descriptor_of(PC_BFLOAT16) else -1


def dtype_code(cnp.dtype dtype not None):
    return code_of(dtype)


def forget_dtype(cnp.dtype dtype not None):
    CODES[dtype.type_num] = -1


def sum_kernel(cnp.dtype dtype not None):
    cdef int code = code_of(dtype)
    assert code > PC_BOOL
    return <size_t>KERNELS[code][<int>PC_SUM]


cdef inline int plain_code(x, int flags) except -2:
    """The dtype code of an ndarray, not a subclass, with the flags; else -1."""
    if type(x) is not ndarray or not cnp.PyArray_CHKFLAGS(<cnp.ndarray>x, flags):
        return -1
    return code_of(<cnp.dtype>cnp.PyArray_DESCR(<cnp.ndarray>x))


cdef inline int input_code(x) except -2:
    return plain_code(x, NPY_ARRAY_CARRAY_RO)


cdef inline char *data_of(x) noexcept:
    return cnp.PyArray_BYTES(<cnp.ndarray>x)


cdef inline int ndim_of(x) noexcept:
    return cnp.PyArray_NDIM(<cnp.ndarray>x)


cdef inline cnp.npy_intp *shape_of(x) noexcept:
    return cnp.PyArray_DIMS(<cnp.ndarray>x)


cdef inline size_t elements(const cnp.npy_intp *shape, int ndim) noexcept:
    cdef size_t count = 1
    for axis in range(ndim):
        count *= shape[axis]
    return count


cdef inline size_t size_of(x) noexcept:
    return elements(shape_of(x), ndim_of(x)) * cnp.PyArray_ITEMSIZE(<cnp.ndarray>x)


cdef inline bint same_shape(const cnp.npy_intp *a, const cnp.npy_intp *b, int ndim) noexcept:
    for axis in range(ndim):
        if a[axis] != b[axis]:
            return False
    return True


cdef inline bint can_hold(out, int code, const cnp.npy_intp *shape, int ndim) except -1:
    """Can a result of this dtype and shape be written straight into `out`?"""
    return (plain_code(out, NPY_ARRAY_CARRAY) == code and ndim_of(out) == ndim
            and same_shape(shape_of(out), shape, ndim))


cdef inline object new_array(int code, const cnp.npy_intp *shape, int ndim):
    cdef cnp.dtype dtype = descriptor_of(code)
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(ndarray, <void *>dtype, ndim, shape, NULL, NULL, 0, NULL)


cdef inline object new_bytes(cnp.npy_intp size):
    return new_array(PC_UINT8, &size, 1)


cdef inline object bytes_at(const void *data, cnp.npy_intp size):
    """A uint8 array over memory that the caller keeps alive."""
    return cnp.PyArray_SimpleNewFromData(1, &size, cnp.NPY_UINT8, <void *>data)


cdef inline bint overlap(const char *a, size_t a_size, const char *b, size_t b_size) noexcept:
    return a_size and b_size and a < b + b_size and b < a + a_size


cdef inline size_t shard_start(size_t rows, int size, int rank) noexcept:
    """The first row of a rank's shard, as np.array_split deals them."""
    return rows // size * rank + min(<size_t>rank, rows % size)
