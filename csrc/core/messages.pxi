# send, recv and probe. A message is an envelope, with the tag and the value's header, and then the body.

from libc.math cimport INFINITY

from collections import deque

cdef struct Envelope:
    uint64_t tag
    ValueHeader header

# Up to this size, what needs no waiting is copied with the GIL held. Getting it back from a thread
# that computes would take a switch interval, 5 ms.
cdef enum:
    SHORT_MESSAGE = 1 << 16

cdef double PROBE_SLICE_SECONDS = 0.05  # between looks at signals, and at messages from this rank


@cython.final
cdef class PointToPoint:
    cdef Engine engine
    cdef object sending  # a lock, so that an envelope and its body stay together
    cdef set receiving   # the sources that some thread is waiting for
    cdef dict unexpected  # (source, tag) -> packed values that arrived before their recv
    cdef bint probing
    cdef int turn        # the source that a probe looks at first, so that none is starved

    def __cinit__(self, Engine engine not None):
        self.engine, self.sending, self.receiving, self.unexpected = engine, threading.Lock(), set(), {}

    cdef int queue_unexpected(self, int source, uint64_t tag, PackedValue packed) except -1:
        self.unexpected.setdefault((source, tag), deque()).append(packed)
        return 0

    cdef int post(self, int dest, const void *data, size_t size) except -1:
        cdef int error
        cdef pc_send_queue *send_queue = self.engine.send_queue
        if size <= SHORT_MESSAGE and self.engine.mpi is None and not pc_send_queue_pending(send_queue):
            error = pc_send_queue_post(send_queue, dest, data, size)
        else:
            with nogil:
                error = pc_send_queue_post(send_queue, dest, data, size)
        if not self.engine.monitor.members[dest].uncounted:
            self.engine.other_bytes_sent += sizeof(pc_message_header) + size
        return raise_errno(error) if error else 0

    cpdef int send(self, x, int dest, uint64_t tag) except -1:
        cdef Engine e = self.engine
        cdef PackedValue packed = pack(e, x, True)
        cdef Envelope envelope
        envelope.tag, envelope.header = tag, packed.header
        e.check()
        e.calls += 1
        if dest == e.rank:
            if packed.borrowed:
                packed.body, packed.borrowed = packed.body.copy(), False
            return self.queue_unexpected(dest, tag, packed)
        e.users += 1
        try:
            with self.sending:
                e.monitor.members[dest].p2p_sent += 1
                self.post(dest, &envelope, sizeof(envelope))
                if packed.header.has_body:
                    self.post(dest, data_of(packed.body), packed.header.size)
        except BaseException as error:
            e.fail(error)
            raise
        finally:
            e.users -= 1
        return 0

    cdef int fetch(self, pc_waiter *waiter, int source, void *data, size_t size, memory) except -1:
        cdef Engine e = self.engine
        cdef pc_transport *transport = e.executor.transports[source]
        cdef pc_message message
        cdef iovec spans[2]
        cdef int status
        prepare_message(&message, spans, source, PC_P2P_CHANNEL, False, e.monitor.id, data, size)
        if (self.probing and size <= SHORT_MESSAGE and e.mpi is None
                and transport.arrived(transport, source) >= message.total):
            status = pc_exchange(e.executor.transports, waiter, &message, 1)
        else:
            with nogil:
                status = pc_exchange(e.executor.transports, waiter, &message, 1)
        return raise_task_failure(e, memory) if status else 0

    cdef void prepare(self, pc_waiter *waiter) noexcept:
        """Sets up a waiter apart from the engine's, since another thread may be in a collective."""
        cdef Engine e = self.engine
        memset(waiter, 0, sizeof(pc_waiter))
        waiter.monitor, waiter.spins, waiter.timeout = e.monitor, e.waiter.spins, e.waiter.timeout
        waiter.idle, waiter.idles_often = idle, len(idle_hooks) > 0
        waiter.report, waiter.context, waiter.report_after = report_wait, <void *>e, e.waiter.report_after

    cdef PackedValue take(self, pc_waiter *waiter, int source, uint64_t tag, out):
        """Receives the source's next message. Returns it if it has this tag, and else queues it as unexpected."""
        cdef Envelope envelope
        cdef PackedValue packed = PackedValue.__new__(PackedValue)
        self.fetch(waiter, source, &envelope, sizeof(envelope), None)
        packed.header = envelope.header
        packed.body = recv_buffer_for(&packed.header, out if envelope.tag == tag else None)
        if packed.header.has_body:
            self.fetch(waiter, source, data_of(packed.body), packed.header.size, packed)
        self.engine.monitor.members[source].p2p_received += 1
        if envelope.tag == tag:
            return packed
        self.queue_unexpected(source, envelope.tag, packed)
        return None

    cdef PackedValue wait_for(self, int source, uint64_t tag, out, bint only_next=False):
        cdef Engine e = self.engine
        cdef PackedValue packed = None
        cdef pc_waiter waiter
        self.prepare(&waiter)
        self.receiving.add(source)
        e.users += 1
        try:
            while packed is None:
                packed = self.take(&waiter, source, tag, out)
                if only_next:
                    break
            return packed
        except BaseException as error:
            e.fail(error)
            raise
        finally:
            e.users -= 1
            e.other_bytes_received += waiter.bytes_received
            e.other_waited += waiter.waited
            self.receiving.remove(source)

    def has_message(self, int source, uint64_t tag, out):
        """Takes in one rank's messages that have begun to arrive, up to one with this tag, which
        lands in `out` for a recv that must follow."""
        cdef Engine e = self.engine
        cdef pc_transport *transport
        e.check()
        while (source, tag) not in self.unexpected:
            if source == e.rank or self.probing or source in self.receiving:
                return False
            transport = e.executor.transports[source]
            if transport.arrived(transport, source) <= 0:
                return False
            packed = self.wait_for(source, tag, out, True)
            if packed is not None:
                self.queue_unexpected(source, tag, packed)
        return True

    def has_ended(self, int source):
        """Has the rank left, with all its messages taken in? Poll it, as it also asks the rank."""
        self.engine.check()
        pc_monitor_probe(self.engine.monitor, source)
        return pc_monitor_who_left(self.engine.monitor, 0, source) >= 0

    cdef int raise_if_all_have_left(self) except -1:
        """Raises if all the other ranks have left, and their messages are in."""
        cdef Engine e = self.engine
        for distance in range(1, e.size):
            if not self.has_ended((e.rank + distance) % e.size):
                return 0
        pc_monitor_fail(e.monitor, PC_LEFT, (e.rank + 1) % e.size, 0, "")
        return e.raise_fault()

    cdef object probe(self, uint64_t tag, double seconds):
        cdef Engine e = self.engine
        cdef double start = pc_now(), now = start
        cdef pc_waiter waiter
        cdef int source, first
        e.check()
        if self.probing or self.receiving:
            raise RuntimeError("probe: another thread is already in recv or probe on this "
                               "communicator. Give each thread its own, from comm.split(0).")
        self.prepare(&waiter)
        self.probing = True
        e.users += 1
        try:
            while True:
                for key in self.unexpected:
                    if key[1] == tag:
                        return key[0]
                first, waiter.call_waited = self.turn, now - start
                with nogil:
                    source = pc_probe_wait(e.executor.transports, &waiter, first,
                                           min(start + seconds - now, PROBE_SLICE_SECONDS))
                waiter.waited += pc_now() - now
                if source == PC_GAVE_UP:
                    e.raise_fault()
                if source != PC_NO_MESSAGE:
                    self.turn, waiter.call_waited = (source + 1) % e.size, 0
                    packed = self.take(&waiter, source, tag, None)
                    if packed is not None:
                        self.queue_unexpected(source, tag, packed)
                        return source
                PyErr_CheckSignals()
                now = pc_now()
                if source == PC_NO_MESSAGE and now >= start + seconds:
                    return None
                if source == PC_NO_MESSAGE and seconds == INFINITY and e.size > 1:
                    self.raise_if_all_have_left()
        except BaseException as error:
            if not e.closed:  # by another thread, which is no failure to tell the ranks of
                e.fail(error)
            raise
        finally:
            e.users -= 1
            e.other_bytes_received += waiter.bytes_received
            e.other_waited += waiter.waited
            self.probing = False

    cpdef object recv(self, int source, uint64_t tag, out):
        cdef Engine e = self.engine
        cdef PackedValue packed
        e.check()
        e.calls += 1
        key = (source, tag)
        if key in self.unexpected:
            packed = self.unexpected[key].popleft()
            if not self.unexpected[key]:
                del self.unexpected[key]
        elif source == e.rank:
            raise ValueError(f"recv: rank {source} has sent itself nothing with tag {tag}, so this "
                             "call would wait forever. Send first.")
        elif self.probing or source in self.receiving:
            raise RuntimeError(f"recv: another thread is already waiting for rank {source} on this "
                               "communicator. Give each thread its own, from comm.split(0).")
        else:
            packed = self.wait_for(source, tag, out)
        if out is not None and packed.body is out:
            return out
        value = unpack(e, packed)
        if out is None:
            return value
        try:
            return e.callbacks.store(out, value, False)
        except (TypeError, ValueError):  # the message stays first in line, for a recv that can take it
            self.unexpected.setdefault(key, deque()).appendleft(packed)
            raise
