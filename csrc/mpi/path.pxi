# A Path decides whether one MPI communicator's calls go to us or to MPI. All its Python objects share it.

cdef object run_blocks = _core.run_blocks
cdef tuple DECLINED = (PC_FORM_NAMED, "an op or datatype that is left to MPI")

# The thread that is inside a call, and so has the right to use MPI at any level of thread support.
cdef unsigned long caller = 0


def is_calling():
    return caller == <unsigned long>PyThread_get_thread_ident()


@cython.final
cdef class Path:
    cdef object engine  # None while calls go to MPI
    cdef object communicator, join, lock
    cdef Py_ssize_t calls_to_wait  # before `join`, which is None once it has been tried
    cdef readonly Py_ssize_t calls
    cdef int rank, size

    def __init__(self, int rank, int size, join, Py_ssize_t calls_to_wait):
        """join(comm) is collective, and returns a communicator of ours on all ranks or on none."""
        self.rank, self.size, self.join, self.calls_to_wait = rank, size, join, calls_to_wait
        self.lock = threading.RLock()

    def open(self, comm):
        try:
            if self.join is not None and (communicator := self.join(comm)) is not None:
                _core.stay_awake(communicator._engine)
                self.communicator, self.engine = communicator, communicator._engine
        finally:
            self.join = None  # not before, or another thread would think that joining had failed

    def close(self):
        """A communicator that is let go of frees itself, with no wait for the other ranks."""
        self.communicator = self.engine = self.join = None

    cdef inline bint is_shut(self) noexcept:
        return self.engine is None and self.join is None

    cdef inline bint takes(self, comm) except -1:
        """Counts a call whose arguments are good, so that all ranks join in the same one."""
        if self.join is not None:
            self.calls_to_wait -= 1
            if self.calls_to_wait < 0:
                self.open(comm)
        return self.engine is not None and not self.engine.closed  # as it is in late exit handlers

    cdef inline int run(self, int name, int collective, int op, int root, int code, pc_block *blocks,
                        memory=None) except -1:
        cdef pc_task task = new_task(collective, root, blocks, NULL)
        return self.run_task(name, op, code, &task, memory)

    cdef inline int run_task(self, int name, int op, int code, const pc_task *task, memory=None) except -1:
        global caller
        caller = PyThread_get_thread_ident()
        try:
            run_blocks(self.engine, name, op, code, <size_t>task, memory)
        finally:
            caller = 0
        return 0

    cdef int decline(self, int name, int root) except -1:
        """Puts on record a call that goes to MPI. Should a rank wait for it with us, in a program
        that breaks MPI's rules, it gets a MismatchError where it would hang."""
        self.engine.begin((name, PC_NO_OP, root, PC_DEFAULT_ALGORITHM, PC_UNCOMPRESSED, False), DECLINED)
        self.engine.end()
        return 0


cdef inline Path path_for(comm, int root=0):
    """Returns the communicator's Path; or None if the call goes to MPI whatever its other arguments are."""
    cdef Path path = comm._path
    return None if path is None or path.is_shut() or not 0 <= root < path.size else path
