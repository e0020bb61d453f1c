"""The compiled core: from a communicator's methods down to the C layer, with no Python frame.

It is one module so that the C compiler can inline across its parts. Whatever is unusual about a
call goes up to Python through the interface in _core/callbacks.py, and comes back down through the
same primitives, so ranks that take different paths still use one protocol.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint8_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy, memset
from posix.uio cimport iovec

from codes cimport *
from core.native cimport *

import importlib
import os
import threading

import numpy as np

from pycollective._core import codes as _codes
from pycollective._core.callbacks import DeviceHeader, FaultRecord, Message, Refusal, SignedCall
from pycollective._errors import MismatchError

cnp.import_array()

include "arrays.pxi"
include "numbers.pxi"
include "signature.pxi"
include "process.pxi"
include "connection.pxi"
include "endpoint.pxi"
include "mpi.pxi"
include "engine.pxi"
include "windows.pxi"
include "phases.pxi"
include "packing.pxi"
include "movement.pxi"
include "alltoall.pxi"
include "reductions.pxi"
include "surveys.pxi"
include "tracing.pxi"
include "requests.pxi"
include "blocks.pxi"
include "messages.pxi"
include "message_requests.pxi"
include "communicator.pxi"
