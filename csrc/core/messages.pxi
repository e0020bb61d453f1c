# Point-to-point messages, on the matcher of csrc/messages. A value's header is its message's description.

from libc.math cimport INFINITY

# Up to this size, a message is copied with the GIL held. Getting it back from a thread that computes
# would take a switch interval, 5 ms.
cdef enum:
    SHORT_MESSAGE = 1 << 16

cdef extern from "base/platform.h" nogil:
    void pc_nap(double seconds)

cdef extern from *:
    """
    #define new_instance(type, empty) ((PyTypeObject *)(type))->tp_new((PyTypeObject *)(type), empty, NULL)
    """
    object new_instance(object subclass, tuple empty)  # without calling __init__

assert sizeof(ValueHeader) == PC_DESCRIPTION_BYTES


cdef inline ValueHeader *header_of(pc_transfer *t) noexcept nogil:
    return <ValueHeader *>t.description


cdef flag fits(const void *message, const void *receive) noexcept nogil:
    cdef const ValueHeader *value = <const ValueHeader *>message
    cdef const ValueHeader *out = <const ValueHeader *>receive
    return (value.kind == ARRAY_VALUE and value.code == out.code and value.ndim == out.ndim
            and not memcmp(value.words, out.words, out.ndim * sizeof(cnp.npy_intp)))


cdef inline void describe_send(pc_transfer *t, PackedValue packed, int dest, uint64_t tag) noexcept:
    memset(t, 0, sizeof(pc_transfer))
    header_of(t)[0] = packed.header
    t.sending, t.peer, t.tag = True, dest, tag
    if packed.header.has_body:
        t.data, t.size = data_of(packed.body), packed.header.size


cdef inline int describe_receive(pc_transfer *t, int source, tag, out) except -1:
    """A tag of None is any."""
    memset(t, 0, sizeof(pc_transfer))
    t.peer, t.any_tag, t.tag = source, tag is None, 0 if tag is None else tag
    cdef int code = plain_code(out, NPY_ARRAY_CARRAY)
    if code >= 0 and ndim_of(out) <= HEADER_WORDS:
        header_of(t).code, header_of(t).ndim, t.data, t.size = code, ndim_of(out), data_of(out), size_of(out)
        memcpy(header_of(t).words, shape_of(out), ndim_of(out) * sizeof(cnp.npy_intp))
    return 0


@cython.final
@cython.auto_pickle(False)
cdef class MessageBuffer:
    """Owns the memory that the matcher received a body into."""

    cdef char *data

    def __dealloc__(self):
        free(self.data)


cdef object take_body(pc_transfer *t):
    """Returns the body as an array, or None if the value needs none."""
    cdef ValueHeader *header = header_of(t)
    cdef MessageBuffer owner
    cdef cnp.dtype dtype
    if t.size <= SHORT_MESSAGE:
        body = recv_buffer_for(header, None)
        if t.size:
            memcpy(data_of(body), t.buffer, t.size)
        return body
    owner, dtype = MessageBuffer.__new__(MessageBuffer), descriptor_of(header.code)
    owner.data, t.buffer = t.buffer, NULL
    Py_INCREF(dtype)
    body = PyArray_NewFromDescr(ndarray, <void *>dtype, header.ndim, header.words, NULL, owner.data,
                                NPY_ARRAY_CARRAY, NULL)
    cnp.set_array_base(body, owner)
    return body


@cython.final
cdef class PointToPoint:
    """One communicator's messages. Its methods neither check arguments nor wait for submitted calls."""

    cdef Engine engine
    cdef pc_matcher *matcher  # NULL once released
    cdef bint uses_mpi
    cdef int watched  # unfinished requests, for which the notifier runs

    def __cinit__(self, Engine engine not None, bint may_use_mpi):
        cdef size_t[::1] transports = np.zeros(engine.size, np.uintp)
        for peer in range(engine.size):
            transports[peer] = <size_t>engine.executor.transports[peer]
            if engine.executor.transports[peer].abandon and not may_use_mpi:
                transports[peer] = <size_t>engine.tcp
        self.engine, self.uses_mpi = engine, may_use_mpi and engine.mpi is not None
        self.matcher = pc_matcher_open(engine.monitor, <pc_transport **>&transports[0], fits)
        if not self.matcher:
            raise MemoryError

    # Every call of the matcher stands between these two. MPI may call Python on any thread that is
    # inside it, so it is never entered with the GIL.

    cdef inline PyThreadState *enter(self, bint takes_long) noexcept:
        self.engine.users += 1
        return PyEval_SaveThread() if takes_long or self.uses_mpi else NULL

    cdef inline void leave(self, PyThreadState *state) noexcept:
        if state:
            PyEval_RestoreThread(state)
        self.engine.users -= 1

    cdef inline bint post(self, pc_transfer *t, void *owner) noexcept:
        cdef PyThreadState *state = self.enter(t.sending and t.peer == self.engine.rank and t.size > SHORT_MESSAGE)
        cdef bint kept = pc_matcher_post(self.matcher, t, owner)
        self.leave(state)
        return kept

    cdef bint cancel(self, pc_transfer *t) noexcept:
        cdef PyThreadState *state = self.enter(False)
        cdef bint cancelled = pc_matcher_cancel(self.matcher, t)
        self.leave(state)
        return cancelled

    cdef void abort(self) noexcept:
        if not self.matcher:
            return
        cdef PyThreadState *state = self.enter(False)
        pc_matcher_abort(self.matcher)
        self.leave(state)

    cdef int flush(self) noexcept:
        cdef PyThreadState *state = self.enter(True)
        cdef int awaited = pc_matcher_flush(self.matcher)
        self.leave(state)
        return awaited

    cdef int collect(self) except -1:
        """Finishes the requests that have ended."""
        cdef PyThreadState *state
        cdef void *owner
        while self.matcher:
            state = self.enter(False)
            owner = pc_matcher_collect(self.matcher)
            self.leave(state)
            if not owner:
                break
            request = <MessageRequest>owner
            Py_DECREF(request)
            request.finish()
        return 0

    cdef inline int let_go(self) except -1:
        """Drops the requests that have ended, and with them their values, unless the notifier will.

        It alone may run the callbacks of requests that nobody asked about: one that makes a request would recurse.
        """
        return 0 if self.watched else self.collect()

    cdef int release(self) except -1:
        cdef pc_matcher *matcher = self.matcher
        self.abort()
        try:
            self.collect()
        finally:
            while self.engine.users:  # a request can be polled even after close() has seen no users
                with nogil:
                    pc_nap(1e-4)
            self.matcher = NULL
            with nogil:
                pc_matcher_close(matcher)
        return 0

    cdef inline void prepare(self, pc_waiter *waiter) noexcept:
        """Sets up a waiter apart from the engine's, since another thread may be in a collective."""
        cdef Engine e = self.engine
        memset(waiter, 0, sizeof(pc_waiter))
        waiter.monitor, waiter.spins, waiter.timeout = e.monitor, e.waiter.spins, e.waiter.timeout
        waiter.idle, waiter.idles_often, waiter.between_hosts = idle, len(idle_hooks) > 0, e.waiter.between_hosts
        waiter.report, waiter.context, waiter.report_after = report_wait, <void *>e, e.waiter.report_after

    cdef inline void describe_wait(self, pc_waiter *waiter, const char *name, pc_transfer *t) noexcept:
        waiter.name, waiter.sending, waiter.any_peer = name, t.sending, t.peer == PC_ANY_SOURCE
        waiter.has_tag, waiter.tag = not t.any_tag, t.tag

    cdef int wait(self, pc_waiter *waiter, pc_transfer *t, double seconds, bint or_any_request=False) noexcept:
        """As pc_matcher_wait. It keeps the GIL unless the wait or the message is long."""
        waiter.thread_state = self.enter(t.size > SHORT_MESSAGE or t.peeks and seconds or or_any_request
                                         or not self.engine.own_gil)
        if not waiter.thread_state:
            waiter.release_gil = release_gil
        cdef int status = pc_matcher_wait(self.matcher, waiter, t, or_any_request, seconds)
        self.leave(<PyThreadState *>waiter.thread_state)
        if not or_any_request:
            self.engine.other_waited += waiter.waited
        return status

    cdef inline void count(self, pc_transfer *t) noexcept:
        cdef size_t size = sizeof(ValueHeader) + t.size
        if self.engine.monitor.members[t.peer].uncounted:
            return
        if t.sending:
            self.engine.other_bytes_sent += size
        else:
            self.engine.other_bytes_received += size

    cdef bytes what_was_missed(self, pc_transfer *t):
        """The text of the fault when the peer has left. That of a receive needs none."""
        return f"receiving what rank {self.engine.rank} sent it".encode() if t.sending else b""

    cdef inline int blamed(self, pc_transfer *t) noexcept:
        return (self.engine.rank + 1) % self.engine.size if t.peer == PC_ANY_SOURCE else t.peer

    cdef int complete(self, const char *method, pc_transfer *t, memory, double seconds=INFINITY) except -1:
        """Waits for a transfer. If that fails, so does the communicator. `memory` owns its data."""
        cdef Engine e = self.engine
        cdef pc_waiter waiter
        cdef int status = 0
        if t.state == PC_IN_FLIGHT:
            self.prepare(&waiter)
            self.describe_wait(&waiter, method, t)
            if t.peeks:
                waiter.timeout = INFINITY
            if seconds < INFINITY:
                waiter.report_after = INFINITY
            status = self.wait(&waiter, t, seconds)
            if t.peeks:
                self.cancel(t)
        if not status and (t.state == PC_DELIVERED or t.state == PC_CANCELLED):
            return 0
        if t.peeks and e.closed and not interruptions:  # by another thread, which is no failure to tell the ranks of
            e.check()
        e.users += 1
        try:
            if not status and t.state == PC_PEER_LEFT:
                pc_monitor_fail(e.monitor, PC_LEFT, self.blamed(t), 0, self.what_was_missed(t))
            e.raise_fault()
        except BaseException as error:
            e.fail(error)
            raise
        finally:
            self.abort()
            self.spare_if_in_use(memory)
            e.users -= 1

    cdef int spare_if_in_use(self, memory) except -1:
        if self.uses_mpi and self.engine.mpi.handle.has_abandoned:
            abandoned.append(memory)
        return 0

    cdef object value_of(self, pc_transfer *t, out):
        """Returns what a receive got. If `out` cannot take it, the message stays first in line for one that can."""
        cdef PyThreadState *state
        self.count(t)
        if t.data:
            unload_header(header_of(t), t.data)
            if t.buffer:
                state = self.enter(t.size > SHORT_MESSAGE)
                memcpy(t.data, t.buffer, t.size)
                self.leave(state)
            return out
        body = take_body(t)
        value = value_of(self.engine, header_of(t), body)
        if out is None:
            return value
        try:
            return self.engine.callbacks.store(out, value, False)
        except (TypeError, ValueError):
            if self.matcher:
                t.data = data_of(body) if t.size else NULL
                state = self.enter(False)
                pc_matcher_put_back(self.matcher, t)
                self.leave(state)
            raise

    cdef int require_a_sender(self, pc_transfer *t) except -1:
        """Raises if only this rank could send what a posted receive is about to wait for."""
        cdef Engine e = self.engine
        if (t.peer == e.rank or e.size == 1) and self.cancel(t):
            tag = "" if t.any_tag else f" with tag {t.tag}"
            raise ValueError(f"recv: rank {e.rank} has sent itself nothing{tag}, so this call would wait "
                             "forever. Send first.")
        return 0

    cdef int send_packed(self, PackedValue packed, int dest, uint64_t tag) except -1:
        cdef pc_transfer t
        describe_send(&t, packed, dest, tag)
        cdef PyThreadState *state = self.enter(t.size > SHORT_MESSAGE)
        pc_matcher_send(self.matcher, &self.engine.waiter, &t)
        self.leave(state)
        self.count(&t)
        return self.engine.raise_fault() if t.state == PC_ABORTED else 0

    cpdef int send(self, x, int dest, uint64_t tag) except -1:
        cdef PackedValue packed = pack(self.engine, x, True)
        self.engine.check()
        self.engine.calls += 1
        return self.send_packed(packed, dest, tag)

    cdef object recv(self, pc_transfer *t, int source, tag, out):
        """`t` is left describing the message."""
        describe_receive(t, source, tag, out)
        self.engine.check()
        self.engine.calls += 1
        self.post(t, NULL)
        try:
            self.require_a_sender(t)
            self.complete(<const char *>"recv_any" if source == PC_ANY_SOURCE else <const char *>"recv", t, out)
            return self.value_of(t, out)
        finally:
            free(t.buffer)

    cdef object sendrecv(self, x, int dest, int source, tag, out):
        """A `dest` or `source` of -1 is none."""
        cdef pc_transfer sent, received
        cdef PackedValue packed = pack(self.engine, x, True) if dest >= 0 else PackedValue.__new__(PackedValue)
        describe_send(&sent, packed, dest, tag)
        describe_receive(&received, source, tag, out)
        self.engine.check()
        self.engine.calls += 1
        if dest < 0:
            sent.state = PC_DELIVERED
        elif source == self.engine.rank or overlap(sent.data, sent.size, received.data, received.size):
            self.send_packed(packed, dest, tag)
            sent.state = PC_DELIVERED
        else:
            # The offer leaves before any acceptance of the peer's, so that both bodies move at once.
            sent.waits = True
            self.post(&sent, NULL)
            self.count(&sent)
        if source < 0:
            self.complete("sendrecv", &sent, packed)
            return None
        self.post(&received, NULL)
        try:
            self.require_a_sender(&received)
            self.complete("sendrecv", &received, (packed, out))
            self.complete("sendrecv", &sent, packed)
            return self.value_of(&received, out)
        finally:
            free(received.buffer)

    cdef object probe(self, tag, double seconds):
        cdef pc_transfer t
        memset(&t, 0, sizeof(t))
        t.peer, t.tag, t.peeks, t.outlasts_peers = PC_ANY_SOURCE, tag, True, seconds < INFINITY
        self.engine.check()
        self.post(&t, NULL)
        self.complete("probe", &t, None, seconds)
        return t.peer if t.state == PC_DELIVERED else None

    cdef MessageRequest new_request(self, owner, memory):
        self.let_go()
        self.engine.check()
        self.engine.calls += 1
        cdef MessageRequest request = new_instance(self.engine.request_type, ())
        request.messages, request.owner, request.memory = self, owner, memory
        return request

    cdef MessageRequest start(self, MessageRequest request):
        Py_INCREF(request)
        if not self.post(&request.transfer, <void *>request):
            Py_DECREF(request)
            request.finish()
        return request

    cdef MessageRequest isend(self, owner, x, int dest, uint64_t tag):
        """`owner` is the communicator, which stays open while the request is in flight."""
        cdef PackedValue packed = pack(self.engine, x, True)
        cdef MessageRequest request = self.new_request(owner, packed)
        describe_send(&request.transfer, packed, dest, tag)
        request.transfer.waits = True
        return self.start(request)

    cpdef MessageRequest irecv(self, owner, int source, tag, view, out):
        """A `source` of -1 is any. `view` is what the core can write of `out`."""
        cdef MessageRequest request = self.new_request(owner, view)
        request.out = out
        describe_receive(&request.transfer, source, tag, view)
        return self.start(request)
