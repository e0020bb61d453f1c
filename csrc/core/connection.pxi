# Wraps base/connection.h, for Python code that talks to another rank before or beside a communicator.

from libc.errno cimport EAGAIN, EBADF, errno
from libc.math cimport INFINITY

import socket as _socket
from importlib.util import find_spec as _find_spec

cdef extern from "base/openssl.h":
    void pc_openssl_locate(const char *python_module, const char *chosen)

cdef extern from "base/connection.h" nogil:
    enum: PC_ENCRYPT_DIFFERS, PC_NO_OPENSSL_HERE, PC_NO_OPENSSL_THERE
    const char *pc_strerror(int error)
    bint pc_tls_is_available()
    const char *pc_tls_library()
    Py_ssize_t pc_connection_move_within(pc_connection *connection, bint sending, void *data, size_t size,
                                         double seconds)
    void pc_connection_close(pc_connection *connection)

ENCRYPT_DIFFERS = PC_ENCRYPT_DIFFERS
NO_OPENSSL_HERE = PC_NO_OPENSSL_HERE
NO_OPENSSL_THERE = PC_NO_OPENSSL_THERE


cdef int raise_errno(int number) except -1:
    raise OSError(number, os.fsdecode(<bytes>pc_strerror(number)))


cdef int locate_openssl() except -1:
    spec = _find_spec("_ssl")
    cdef bytes module = os.fsencode(spec.origin) if spec and spec.has_location else b""
    cdef bytes chosen = os.environb.get(b"PYCOLLECTIVE_OPENSSL", b"")
    pc_openssl_locate(module, chosen)


locate_openssl()


def openssl():
    """Loads OpenSSL, and returns its version. Raises OSError with the reasons if there is none that will do."""
    cdef bint available
    with nogil:
        available = pc_tls_is_available()
    text = os.fsdecode(<bytes>pc_tls_library())
    if not available:
        raise OSError(text)
    return text


@cython.final
cdef class Connection:
    """An authenticated connection, with TLS if it leaves the host. Its methods are a socket's.

    It serves one thread at a time, and starts with a timeout of 0. After a send has timed out, only close it.
    """

    cdef pc_connection native
    cdef double timeout

    def __cinit__(self):
        self.native.fd = -1

    def __dealloc__(self):
        pc_connection_close(&self.native)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        pc_connection_close(&self.native)

    cdef pc_connection release(self) noexcept:
        cdef pc_connection connection = self.native
        self.native.fd, self.native.tls = -1, NULL
        return connection

    def detach(self):
        """Gives up the descriptor of a connection within this host."""
        if self.native.tls:
            raise ValueError("An encrypted connection is more than its descriptor.")
        return self.release().fd

    def fileno(self):
        return self.native.fd

    def getsockname(self):
        with _socket.socket(fileno=os.dup(self.native.fd)) as duplicate:
            return duplicate.getsockname()

    def getpeername(self):
        with _socket.socket(fileno=os.dup(self.native.fd)) as duplicate:
            return duplicate.getpeername()

    def settimeout(self, seconds):
        self.timeout = INFINITY if seconds is None else seconds

    cdef Py_ssize_t move(self, bint sending, char *data, size_t size, double deadline) except -1:
        cdef Py_ssize_t moved
        cdef int error
        while True:
            if self.native.fd < 0:
                raise_errno(EBADF)
            with nogil:
                moved = pc_connection_move_within(&self.native, sending, data, size, min(deadline - pc_now(), 0.05))
                error = errno
            if moved >= 0:
                return moved
            if error != EAGAIN or not self.timeout:
                raise_errno(error)
            PyErr_CheckSignals()
            if pc_now() >= deadline:
                raise TimeoutError("timed out")

    def sendall(self, bytes data not None):
        cdef double deadline = pc_now() + self.timeout
        cdef Py_ssize_t sent = 0
        while sent < len(data):
            sent += self.move(True, <char *>data + sent, len(data) - sent, deadline)

    def recv(self, size_t size):
        cdef bytearray data = bytearray(size)
        return (<char *>data)[:self.move(False, data, size, pc_now() + self.timeout)] if size else b""
