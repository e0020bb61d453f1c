# Numbers are reduced as cells: a type tag and a value, which the kernels below combine as
# Python would. What does not fit a cell (a big int, an overflow, a complex, mixed NumPy types)
# turns the cell into ESCAPED; all ranks then exchange the numbers themselves.

from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow

cdef extern from * nogil:
    bint __builtin_add_overflow(int64_t a, int64_t b, int64_t *result)
    bint __builtin_mul_overflow(int64_t a, int64_t b, int64_t *result)

cdef enum:
    ESCAPED, PYTHON_BOOL, PYTHON_INT, PYTHON_FLOAT, NUMPY_SCALAR  # plus the dtype's code
    CELL_SHIFT = 4

cdef union CellValue:
    int64_t integer
    double real

cdef struct Cell:
    int64_t tag
    CellValue value


cdef inline int number_code(x) except -2:
    """The dtype whose ops a number takes, or -1 if the compiled path does not know its type."""
    if type(x) is float:
        return PC_FLOAT64
    if type(x) is int or type(x) is bool:
        return PC_INT64
    if isinstance(x, numpy_scalar):
        return code_of(cnp.PyArray_DescrFromScalar(x))
    return -1


cdef int fill_cell(Cell *cell, x, int op) except -1:
    cdef int code, overflow = 0
    cell.tag = ESCAPED
    cell.value.integer = 0
    if type(x) is float:
        cell.tag = PYTHON_FLOAT
        cell.value.real = PyFloat_AS_DOUBLE(x)
    elif type(x) is int or type(x) is bool:
        cell.value.integer = PyLong_AsLongLongAndOverflow(x, &overflow)
        cell.tag = ESCAPED if overflow else PYTHON_INT if type(x) is int else PYTHON_BOOL
    else:
        code = number_code(x)
        if code >= 0 and SHIFTS[code] <= 3 and KERNELS[code][op] != NULL:
            cell.tag = NUMPY_SCALAR + code
            cnp.PyArray_ScalarAsCtype(x, &cell.value)
    return 0


cdef object read_cell(Cell *cell):
    if cell.tag == PYTHON_FLOAT:
        return cell.value.real
    if cell.tag == PYTHON_INT:
        return cell.value.integer
    if cell.tag == PYTHON_BOOL:
        return cell.value.integer != 0
    return PyArray_Scalar(&cell.value, descriptor_of(cell.tag - NUMPY_SCALAR), NULL)


cdef inline bint is_integer(const Cell *cell) noexcept nogil:
    return cell.tag == PYTHON_INT or cell.tag == PYTHON_BOOL


cdef inline bint is_double(const Cell *cell) noexcept nogil:
    return cell.tag == PYTHON_FLOAT or cell.tag == NUMPY_SCALAR + PC_FLOAT64


cdef inline Cell combine_cells(Cell a, Cell b, int op) noexcept nogil:
    cdef Cell result
    cdef bint overflow = False
    result.tag = ESCAPED
    result.value.integer = 0
    if is_integer(&a) and is_integer(&b):
        if op == PC_SUM:
            overflow = __builtin_add_overflow(a.value.integer, b.value.integer, &result.value.integer)
        elif op == PC_PROD:
            overflow = __builtin_mul_overflow(a.value.integer, b.value.integer, &result.value.integer)
        else:
            KERNELS[<int>PC_INT64][op](&result.value, &a.value, &b.value, 1)
        if not overflow:
            result.tag = PYTHON_INT if op == PC_SUM or op == PC_PROD else max(a.tag, b.tag)
        return result
    if is_integer(&a) and is_double(&b) or is_double(&a) and is_integer(&b):
        if op != PC_SUM and op != PC_PROD:
            return result  # the smaller of an int and a float keeps its type, and is exact
        if is_integer(&a):
            a.value.real = <double>a.value.integer
        else:
            b.value.real = <double>b.value.integer
    elif not (is_double(&a) and is_double(&b)):
        if a.tag == b.tag and a.tag >= NUMPY_SCALAR:
            result.tag = a.tag
            KERNELS[a.tag - NUMPY_SCALAR][op](&result.value, &a.value, &b.value, 1)
        return result
    result.tag = max(a.tag, b.tag)
    KERNELS[<int>PC_FLOAT64][op](&result.value, &a.value, &b.value, 1)
    return result


cdef inline void combine_all(void *out, const void *a, const void *b, size_t n, int op) noexcept nogil:
    for i in range(n):
        (<Cell *>out)[i] = combine_cells((<const Cell *>a)[i], (<const Cell *>b)[i], op)

cdef void cells_sum(void *out, const void *a, const void *b, size_t n) noexcept nogil:
    combine_all(out, a, b, n, PC_SUM)

cdef void cells_prod(void *out, const void *a, const void *b, size_t n) noexcept nogil:
    combine_all(out, a, b, n, PC_PROD)

cdef void cells_min(void *out, const void *a, const void *b, size_t n) noexcept nogil:
    combine_all(out, a, b, n, PC_MIN)

cdef void cells_max(void *out, const void *a, const void *b, size_t n) noexcept nogil:
    combine_all(out, a, b, n, PC_MAX)

cdef void cells_and(void *out, const void *a, const void *b, size_t n) noexcept nogil:
    combine_all(out, a, b, n, PC_AND)

cdef void cells_or(void *out, const void *a, const void *b, size_t n) noexcept nogil:
    combine_all(out, a, b, n, PC_OR)

cdef void cells_xor(void *out, const void *a, const void *b, size_t n) noexcept nogil:
    combine_all(out, a, b, n, PC_XOR)

cdef pc_kernel CELL_KERNELS[PC_KERNEL_OPS]
CELL_KERNELS[:] = [NULL, cells_sum, cells_prod, cells_min, cells_max, cells_sum, cells_and, cells_or,
                   cells_xor]
