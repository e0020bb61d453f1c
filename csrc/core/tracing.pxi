# Records calls in a trace (base/trace.h). A communicator that is traced has its methods wrapped by `traced`, so one
# that is not pays nothing. A call that goes through no method puts `start_span` and `end_span` round itself.

cdef extern from "base/trace.h" nogil:
    ctypedef struct pc_trace
    ctypedef struct pc_event:
        const char *name
        const char *where
        const char *algorithm
        const char *error
        double start, end, waited
        uint64_t bytes, communicator, call
        int peer, thread
    int pc_trace_thread()
    ctypedef struct pc_trace_setup:
        int rank
        double offset, timeout
        int file
        const char *path
        pc_connection collector
        pc_connection *sources
        int source_count
        flag has_spare_core
    pc_trace *pc_trace_open(const pc_trace_setup *setup)
    bint pc_trace_add(pc_trace *trace, pc_event *event)
    bint pc_trace_add_json(pc_trace *trace, const char *text)
    void pc_trace_flush(pc_trace *trace)
    bint pc_trace_finish(pc_trace *trace, double seconds)
    void pc_trace_free(pc_trace *trace)

cdef extern from "Python.h":
    enum: METH_FASTCALL, METH_KEYWORDS
    ctypedef void *PyCFunction
    ctypedef struct PyMethodDef:
        const char *ml_name
        PyCFunction ml_meth
        int ml_flags
        const char *ml_doc
    object PyCFunction_New(PyMethodDef *definition, object bound)
    object PyInstanceMethod_New(object function)
    object PyObject_Vectorcall(object function, PyObject **args, size_t count, PyObject *keywords)

FOR_TRACE = PC_FOR_TRACE
cdef list COLLECTIVE_NAMES = [name.encode() for name in _codes.COLLECTIVES]


def now():
    """The clock of a trace."""
    return pc_now()


@cython.final
cdef class Trace:
    cdef pc_trace *trace
    cdef readonly int rank

    def __cinit__(self, int rank, double offset, double timeout, int file, bytes path not None,
                  Connection collector not None, list sources not None, bint has_spare_core):
        """Takes the connections over. On rank 0's host, `collector` is a closed one."""
        cdef Connection source
        cdef bytearray memory = bytearray(len(sources) * sizeof(pc_connection))
        cdef pc_connection *connections = <pc_connection *><char *>memory
        for i, source in enumerate(sources):
            connections[i] = source.native
        cdef pc_trace_setup setup = pc_trace_setup(rank, offset, timeout, file, path, collector.native, connections,
                                                   len(sources), has_spare_core)
        self.rank, self.trace = rank, pc_trace_open(&setup)
        if not self.trace:
            raise_errno(errno)
        for source in [collector, *sources]:
            source.release()

    def __dealloc__(self):
        if self.trace:
            pc_trace_free(self.trace)

    def add(self, bytes event not None):
        while not pc_trace_add_json(self.trace, event):
            self.flush()

    cpdef void flush(self) noexcept:
        with nogil:
            pc_trace_flush(self.trace)

    def finish(self, double seconds):
        cdef bint finished
        with nogil:
            finished = pc_trace_finish(self.trace, seconds)
        return finished


cdef int record(Engine e, pc_event *event, line, error) except -1:
    """Adds an event, once it has all but its place, its communicator and its error."""
    cdef Trace trace = e.trace
    cdef bytes where = b"", kind
    if trace is None:  # it was closed meanwhile
        return 0
    if line is not None:
        where = (<tuple>line)[3]
    event.where, event.communicator, event.error = where, e.trace_id, NULL
    if error is not None:
        kind = _frames.escape(type(error).__name__)
        event.error = kind
    while not pc_trace_add(trace.trace, event):
        trace.flush()
    return 0


# Between the two ends of a span, the event holds the engine's totals at its start.

cdef inline void read_totals(Engine e, pc_event *event, bint collective) noexcept:
    if collective:
        event.waited, event.bytes = e.waiter.waited, e.waiter.bytes_sent + e.waiter.bytes_received
    else:
        event.waited, event.bytes = e.other_waited, e.other_bytes_sent + e.other_bytes_received


cdef inline void start_span(Engine e, pc_event *event, const char *name, bint collective=True) noexcept:
    read_totals(e, event, collective)
    if collective:
        e.algorithm = NULL
    event.name, event.call, event.peer, event.thread, event.start = name, collective, -1, 0, pc_now()


cdef int end_span(Engine e, pc_event *event, Py_ssize_t size, error) except -1:
    """`size` is that of the call's value, or -1 to count what was sent and received."""
    cdef pc_event totals
    event.end = pc_now()
    read_totals(e, &totals, event.call)
    event.waited, event.bytes = totals.waited - event.waited, totals.bytes - event.bytes if size < 0 else size
    event.algorithm = "direct"
    if event.call:
        event.call = e.waiter.call
        if e.algorithm:
            event.algorithm = e.algorithm
        elif e.slots:
            event.algorithm = "shm"
    return record(e, event, users_line(), error)


cdef int record_request(Engine e, const pc_request *request, Plan plan, x) except -1:
    """Adds the event of a submitted call that the worker has run."""
    cdef pc_event event
    event.name, event.algorithm = <bytes>COLLECTIVE_NAMES[request.task.collective], "shm"
    if plan is not None:
        event.algorithm = plan.algorithm
    event.start, event.end, event.waited = request.started, request.ended, request.waited
    event.bytes, event.call, event.peer, event.thread = size_of(x), request.call, -1, 0
    return record(e, &event, users_line(), None)


@cython.final
@cython.freelist(16)
cdef class Posting:
    """The event of an isend or an irecv, until the request has ended."""

    cdef pc_event event
    cdef object line

    cdef int record(self, Engine e, pc_transfer *t, error) except -1:
        self.event.bytes, self.event.peer = header_of(t).size if t.state == PC_DELIVERED else 0, t.peer
        return record(e, &self.event, self.line, error)


cdef int end_posting(Engine e, pc_event *event, MessageRequest request) except -1:
    cdef Posting posting = Posting.__new__(Posting)
    event.end, event.waited, event.algorithm, event.thread = pc_now(), 0, "direct", pc_trace_thread()
    posting.event, posting.line = event[0], users_line()
    if request.stage == FINISHED:
        return posting.record(e, &request.transfer, request.error)
    request.posting = posting
    return 0


cdef inline Py_ssize_t value_size(x) noexcept:
    """The bytes of an array, a number or a tuple of those; else -1."""
    cdef Py_ssize_t total = 0, size
    if type(x) is ndarray:
        return size_of(x)
    if type(x) is not tuple:
        return 8 if type(x) is float or type(x) is int else -1
    for item in <tuple>x:
        size = -1 if type(item) is tuple else value_size(item)
        if size < 0:
            return -1
        total += size
    return total


@cython.final
cdef class TracedMethod:
    """A method of the communicator, and the names and positions of its value and its other rank."""

    cdef PyMethodDef definition
    cdef bytes name, doc
    cdef object method, value_name, peer_name
    cdef Py_ssize_t value_at, peer_at
    cdef bint collective


cdef inline object argument(PyObject **args, Py_ssize_t count, PyObject *keywords, Py_ssize_t position, name):
    if position < count:
        return <object>args[position]
    for i in range(len(<tuple>keywords) if keywords else 0):
        if (<tuple>keywords)[i] == name:
            return <object>args[count + i]
    return None


cdef object call_traced(TracedMethod traced, PyObject **args, Py_ssize_t count, PyObject *keywords):
    """It passes the arguments on as they are, since a tuple and a dict of them would cost 0.2 µs."""
    if not count or not isinstance(<object>args[0], BaseCommunicator):
        return PyObject_Vectorcall(traced.method, args, count, keywords)
    cdef Engine e = (<BaseCommunicator>args[0])._engine
    cdef pc_event event
    if traced.collective and e.submit_queue is not None:
        e.catch_up()  # that time belongs to the submitted calls
    start_span(e, &event, traced.definition.ml_name, traced.collective)
    if traced.peer_at:
        peer = argument(args, count, keywords, traced.peer_at, traced.peer_name)
        if (type(peer) is int or isinstance(peer, np.integer)) and 0 <= peer < e.size:
            event.peer = peer
    try:
        result = value = PyObject_Vectorcall(traced.method, args, count, keywords)
    except BaseException as error:
        end_span(e, &event, -1, error)
        raise
    if not traced.collective and isinstance(result, MessageRequest):
        end_posting(e, &event, result)
        return result
    if traced.value_at:
        value = argument(args, count, keywords, traced.value_at, traced.value_name)
    elif not traced.collective and not traced.peer_at and result is not None:
        value, event.peer = result[:2] if isinstance(result, tuple) else (None, result)  # recv_any's, or probe's
    end_span(e, &event, value_size(value), None)
    return result


def traced(method, bint collective, value_name, peer_name):
    """Wraps a communicator's method, given the names of the arguments that are its value and the other rank.

    None stands for the result.
    """
    cdef TracedMethod new = TracedMethod.__new__(TracedMethod)
    parameters = method.__code__.co_varnames
    new.method, new.collective, new.value_name, new.peer_name = method, collective, value_name, peer_name
    new.value_at = parameters.index(value_name) if value_name else 0
    new.peer_at = parameters.index(peer_name) if peer_name else 0
    new.name, new.doc = method.__name__.encode(), (method.__doc__ or "").encode()
    new.definition = PyMethodDef(new.name, <PyCFunction>call_traced, METH_FASTCALL | METH_KEYWORDS, new.doc)
    return PyInstanceMethod_New(PyCFunction_New(&new.definition, new))
