"""mpi4py's blocking collectives, compiled, as base classes of the accelerated communicators.

All ranks must take the same path, ours or MPI's. So the choice rests only on what MPI obliges them
to agree on, or on a vote, and never on what a rank's own buffer looks like. A call that mpi4py
would refuse goes to mpi4py, which raises its own exception before any rank hears of the call.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_AsString, PyBytes_FromStringAndSize, PyBytes_Size
from cpython.number cimport PyNumber_Index
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from codes cimport *
from core.native cimport *

import numbers
import threading

import numpy as np
from mpi4py import MPI

from pycollective import _core
from pycollective.mpi import _datatypes, _memory

cnp.import_array()

cdef object Intracomm = MPI.Intracomm
cdef object SUM = MPI.SUM

include "path.pxi"
include "foreign.pxi"
include "messages.pxi"
include "reductions.pxi"
include "rounds.pxi"
include "movement.pxi"
include "alltoall.pxi"
include "objects.pxi"
