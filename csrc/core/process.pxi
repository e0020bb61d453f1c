# What the waits of all communicators share: signal handlers, background work, the exit status.

from cpython.pylifecycle cimport Py_AtExit
from libc.stdio cimport fflush
from posix.unistd cimport _exit, sleep

# Functions that every sleeping wait calls. They keep MPI's pending messages moving.
IDLE_HOOKS = []
cdef list idle_hooks = IDLE_HOOKS

# By thread, an exception raised in a callback from C, until the C call has returned.
cdef dict interruptions = {}


cdef int idle() noexcept with gil:
    try:
        PyErr_CheckSignals()
        for hook in tuple(idle_hooks):
            hook()
    except BaseException as error:
        interruptions[threading.get_ident()] = error
        return -1
    return 0


def start_watchdog(double seconds, str text not None, int status):
    """See base/watchdog.h. Closing the descriptor cancels it."""
    cdef int fd = pc_watchdog_start(seconds, text.encode(), status)
    if fd < 0:
        raise_errno(-fd)
    return fd


cdef extern from "core/exit_status.h":
    int pc_exit_status
    int pc_watch_exit_status() except -1


def watch_exit_status():
    pc_watch_exit_status()


def exit_status():
    """What sys.exit was given, for an atexit function after watch_exit_status; else 0."""
    return pc_exit_status


cdef int failure_status
cdef unsigned exit_seconds
cdef int (*exit_finalize)() noexcept nogil


cdef void exit_with_failure() noexcept nogil:
    fflush(NULL)
    if exit_finalize and pc_watchdog_start(exit_seconds, "", failure_status) >= 0:
        exit_finalize()
    elif exit_seconds:
        sleep(exit_seconds)
        pc_abort_mpi_job(failure_status)
    _exit(failure_status)


def fail_at_exit(int status, unsigned seconds, uintptr_t finalize):
    """Makes the process end with `status`. If `seconds` is not 0, it aborts its MPI job that long after
    Python's clean-up, unless the function at `finalize`, which is MPI_Finalize or 0, has returned by then.
    mpi4py's own call of it, which would wait for ranks that may never come, is skipped."""
    global failure_status, exit_seconds, exit_finalize
    failure_status, exit_seconds, exit_finalize = status, seconds, <int (*)() noexcept nogil>finalize
    Py_AtExit(<void (*)() noexcept>exit_with_failure)
