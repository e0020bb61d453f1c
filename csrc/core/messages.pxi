# send, recv and probe. A letter is an envelope, with the tag and a parcel's note, and then the body.

from libc.math cimport INFINITY

from collections import deque

cdef struct Envelope:
    uint64_t tag
    Note note

# Up to this size, what needs no waiting is copied with the GIL held. Getting it back from a thread
# that computes would take a switch interval, 5 ms.
cdef enum:
    SHORT_LETTER = 1 << 16

cdef double PROBE_SLICE_SECONDS = 0.05  # between looks at signals, and at letters from this rank


@cython.final
cdef class Mailbox:
    cdef Engine engine
    cdef object sending  # a lock: a letter's two messages must not be parted
    cdef set receiving   # the sources that some thread is waiting for
    cdef dict early      # (source, tag) -> parcels that arrived before their recv
    cdef bint probing
    cdef int turn        # the source that a probe looks at first, so that none is starved

    def __cinit__(self, Engine engine not None):
        self.engine, self.sending, self.receiving, self.early = engine, threading.Lock(), set(), {}

    cdef int put_aside(self, int source, uint64_t tag, Parcel parcel) except -1:
        self.early.setdefault((source, tag), deque()).append(parcel)
        return 0

    cdef int post(self, int dest, const void *data, size_t size) except -1:
        cdef int error
        cdef pc_outbox *outbox = self.engine.outbox
        if size <= SHORT_LETTER and self.engine.mpi is None and not pc_outbox_backlog(outbox):
            error = pc_outbox_post(outbox, dest, data, size)
        else:
            with nogil:
                error = pc_outbox_post(outbox, dest, data, size)
        if not self.engine.channel.members[dest].uncounted:
            self.engine.waiter.bytes_sent += sizeof(pc_header) + size
        return raise_errno(error) if error else 0

    cpdef int send(self, x, int dest, uint64_t tag) except -1:
        cdef Engine e = self.engine
        cdef Parcel parcel = pack(e, x, True)
        cdef Envelope envelope
        envelope.tag, envelope.note = tag, parcel.note
        e.check()
        e.calls += 1
        if dest == e.rank:
            if parcel.borrowed:
                parcel.body, parcel.borrowed = parcel.body.copy(), False
            return self.put_aside(dest, tag, parcel)
        e.users += 1
        try:
            with self.sending:
                e.channel.members[dest].letters_sent += 1
                self.post(dest, &envelope, sizeof(envelope))
                if parcel.note.has_body:
                    self.post(dest, data_of(parcel.body), parcel.note.size)
        except BaseException as error:
            e.fail(error)
            raise
        finally:
            e.users -= 1
        return 0

    cdef int fetch(self, pc_waiter *waiter, int source, void *data, size_t size, memory) except -1:
        cdef Engine e = self.engine
        cdef pc_link *link = e.executor.links[source]
        cdef pc_message message
        cdef iovec spans[2]
        cdef int status
        address(&message, spans, source, PC_MAIL_LANE, False, e.channel.id, data, size)
        if self.probing and size <= SHORT_LETTER and e.mpi is None and link.arrived(link, source) >= message.total:
            status = pc_exchange(e.executor.links, waiter, &message, 1)
        else:
            with nogil:
                status = pc_exchange(e.executor.links, waiter, &message, 1)
        return give_up(e, memory) if status else 0

    cdef void prepare(self, pc_waiter *waiter) noexcept:
        """A waiter apart from the engine's, since another thread may be in a collective."""
        cdef Engine e = self.engine
        memset(waiter, 0, sizeof(pc_waiter))
        waiter.channel, waiter.spins, waiter.timeout = e.channel, e.waiter.spins, e.waiter.timeout
        waiter.idle, waiter.idles_often = idle, len(idle_hooks) > 0
        waiter.report, waiter.context, waiter.report_after = report_wait, <void *>e, e.waiter.report_after

    cdef Parcel take(self, pc_waiter *waiter, int source, uint64_t tag, out):
        """The source's next letter if it has this tag. Any other is put aside."""
        cdef Envelope envelope
        cdef Parcel parcel = Parcel.__new__(Parcel)
        self.fetch(waiter, source, &envelope, sizeof(envelope), None)
        parcel.note = envelope.note
        parcel.body = landing_for(&parcel.note, out if envelope.tag == tag else None)
        if parcel.note.has_body:
            self.fetch(waiter, source, data_of(parcel.body), parcel.note.size, parcel)
        self.engine.channel.members[source].letters_received += 1
        if envelope.tag == tag:
            return parcel
        self.put_aside(source, envelope.tag, parcel)
        return None

    cdef Parcel wait_for(self, int source, uint64_t tag, out, bint only_next=False):
        cdef Engine e = self.engine
        cdef Parcel parcel = None
        cdef pc_waiter waiter
        self.prepare(&waiter)
        self.receiving.add(source)
        e.users += 1
        try:
            while parcel is None:
                parcel = self.take(&waiter, source, tag, out)
                if only_next:
                    break
            return parcel
        except BaseException as error:
            e.fail(error)
            raise
        finally:
            e.users -= 1
            e.waiter.bytes_received += waiter.bytes_received
            e.waiter.waited += waiter.waited
            self.receiving.remove(source)

    def has_letter(self, int source, uint64_t tag, out):
        """Takes in one rank's letters that have begun to arrive, up to one with this tag, which
        lands in `out` for a recv that must follow."""
        cdef Engine e = self.engine
        cdef pc_link *link
        e.check()
        while (source, tag) not in self.early:
            if source == e.rank or self.probing or source in self.receiving:
                return False
            link = e.executor.links[source]
            if link.arrived(link, source) <= 0:
                return False
            parcel = self.wait_for(source, tag, out, True)
            if parcel is not None:
                self.put_aside(source, tag, parcel)
        return True

    def has_ended(self, int source):
        """Has the rank left, with all its letters taken in? Poll it, as it also asks the rank."""
        self.engine.check()
        pc_channel_probe(self.engine.channel, source)
        return pc_channel_deserter(self.engine.channel, 0, source) >= 0

    cdef int give_up_on_leavers(self) except -1:
        """Raises if all the other ranks have left, and their letters are in."""
        cdef Engine e = self.engine
        for distance in range(1, e.size):
            if not self.has_ended((e.rank + distance) % e.size):
                return 0
        pc_channel_fail(e.channel, PC_LEFT, (e.rank + 1) % e.size, 0, "")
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
                for key in self.early:
                    if key[1] == tag:
                        return key[0]
                first, waiter.call_waited = self.turn, now - start
                with nogil:
                    source = pc_inbox_wait(e.executor.links, &waiter, first,
                                           min(start + seconds - now, PROBE_SLICE_SECONDS))
                waiter.waited += pc_now() - now
                if source == PC_GAVE_UP:
                    e.raise_fault()
                if source != PC_NO_LETTER:
                    self.turn, waiter.call_waited = (source + 1) % e.size, 0
                    parcel = self.take(&waiter, source, tag, None)
                    if parcel is not None:
                        self.put_aside(source, tag, parcel)
                        return source
                PyErr_CheckSignals()
                now = pc_now()
                if source == PC_NO_LETTER and now >= start + seconds:
                    return None
                if source == PC_NO_LETTER and seconds == INFINITY and e.size > 1:
                    self.give_up_on_leavers()
        except BaseException as error:
            if not e.closed:  # by another thread, which is no failure to tell the ranks of
                e.fail(error)
            raise
        finally:
            e.users -= 1
            e.waiter.bytes_received += waiter.bytes_received
            e.waiter.waited += waiter.waited
            self.probing = False

    cpdef object recv(self, int source, uint64_t tag, out):
        cdef Engine e = self.engine
        cdef Parcel parcel
        e.check()
        e.calls += 1
        key = (source, tag)
        if key in self.early:
            parcel = self.early[key].popleft()
            if not self.early[key]:
                del self.early[key]
        elif source == e.rank:
            raise ValueError(f"recv: rank {source} has sent itself nothing with tag {tag}, so this "
                             "call would wait forever. Send first.")
        elif self.probing or source in self.receiving:
            raise RuntimeError(f"recv: another thread is already waiting for rank {source} on this "
                               "communicator. Give each thread its own, from comm.split(0).")
        else:
            parcel = self.wait_for(source, tag, out)
        if out is not None and parcel.body is out:
            return out
        value = open_parcel(e, parcel)
        if out is None:
            return value
        try:
            return e.support.fill(out, value)
        except (TypeError, ValueError):  # the letter stays first in line, for a recv that can take it
            self.early.setdefault(key, deque()).appendleft(parcel)
            raise
