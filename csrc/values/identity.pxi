# Telling when a walk through a value meets an object for the second time, or goes too deep.

from cpython.ref cimport PyObject

from pycollective._core.codes import NESTING_LIMIT

cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject *x)

cdef int LIMIT = NESTING_LIMIT


cdef object too_deep():
    return ValueError(f"This value is nested more than {LIMIT} levels deep, or contains itself.")


cdef inline object address(x):
    return <size_t><void *>x


cdef inline bint may_recur(PyObject *item) noexcept:
    """False if only its container and one reference of ours hold it. Then it need not be
    remembered, which is also how marshal saves the time."""
    return Py_REFCNT(item) > 2
