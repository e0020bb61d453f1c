# The compiled half of the futures of isend and irecv. _comm/message_future.py has the other half.

import time
from concurrent.futures import CancelledError, TimeoutError as FutureTimeoutError

cdef enum:
    UNFINISHED, FINISHING, FINISHED


@cython.auto_pickle(False)
cdef class MessageRequest:
    cdef pc_transfer transfer
    cdef PointToPoint messages
    cdef object owner, memory, out, value, error
    cdef int stage
    cdef bint watched
    cdef Posting posting  # its event in a trace, which waits to learn the message's size
    cdef public bint _seen  # the program has asked for the outcome

    cdef int finish(self) except -1:
        """Turns the transfer that has ended into a value or an error, once."""
        cdef Engine e = self.messages.engine
        if self.stage != UNFINISHED:
            return 0
        self.stage = FINISHING
        e.users += 1
        try:
            if self.transfer.state == PC_DELIVERED and self.transfer.sending:
                self.messages.count(&self.transfer)
            elif self.transfer.state == PC_DELIVERED:
                value = self.messages.value_of(&self.transfer, self.memory)
                self.value = value if self.memory is self.out else self.out
            elif self.transfer.state != PC_CANCELLED:
                self.messages.spare_if_in_use(self.memory)
                self.error = self.explain()
        except BaseException as error:
            self.error = error
            e.callbacks.record_failure(self)
            if not isinstance(error, Exception):
                raise
        finally:
            free(self.transfer.buffer)
            e.users -= 1
            self.stage = FINISHED
            self.messages.watched -= self.watched
            if self.posting is not None:
                self.posting.record(e, &self.transfer, self.error)
            if self.watched:
                self.publish()
            self.owner = self.memory = self.out = None
        return 0

    cdef object explain(self):
        cdef Engine e = self.messages.engine
        if self.transfer.state == PC_PEER_LEFT:
            text = self.messages.what_was_missed(&self.transfer).decode()
            return e.callbacks.explain(FaultRecord(
                _codes.Fault.LEFT, 0, text, 0, e.rank, [self.messages.blamed(&self.transfer)], [None, None]))
        if not e.failed or e.monitor.fault.kind == PC_STOPPED:
            return ValueError("The communicator was closed before this request had ended.")
        return e.explain_fault()

    cdef int publish(self) except -1:
        self._publish(self.transfer.state == PC_CANCELLED, self.value, self.error)
        return 0

    cdef int give_up(self) except -1:
        """After a wait that gave up. An interruption leaves the request running."""
        cdef Engine e = self.messages.engine
        if threading.get_ident() in interruptions:
            e.raise_fault()
        if e.failed:
            self.messages.abort()
        return 0

    cdef inline const char *method(self) noexcept:
        if self.transfer.sending:
            return "isend"
        return "irecv"

    cpdef int _record_wait(self, double start) except -1:
        """Adds to the trace that this thread has waited for the request, from `start` until now."""
        cdef pc_event event
        memset(&event, 0, sizeof(event))
        event.name, event.algorithm, event.peer = "wait", "direct", self.transfer.peer
        event.start, event.end = start, pc_now()
        event.waited = event.end - start
        return record(self.messages.engine, &event, users_line(), None)

    def _new_wait(self, double waited, bint reports):
        """Returns a Wait that stands for the request, and has lasted `waited` seconds."""
        cdef Wait wait = Wait(self.messages.engine, "")
        self.messages.describe_wait(&wait.waiter, self.method(), &self.transfer)
        wait.waiter.since -= waited
        if not reports:
            wait.waiter.report_after = INFINITY
        return wait

    cdef bint wait(self, double seconds) except -1:
        cdef pc_waiter waiter
        cdef double start
        cdef Engine e = self.messages.engine
        if self.transfer.state == PC_IN_FLIGHT:
            if pc_monitor_failed(e.monitor) and e.monitor.fault.kind == PC_FORKED:
                e.raise_fault()
            if seconds == INFINITY and self.transfer.peer == e.rank and threading.active_count() == 1:
                raise ValueError(f"irecv: rank {e.rank} has sent itself nothing with tag {self.transfer.tag}, so "
                                 "this would wait forever. Send first.")
            self.messages.prepare(&waiter)
            self.messages.describe_wait(&waiter, self.method(), &self.transfer)
            start = pc_now() if seconds and e.trace is not None else 0
            status = self.messages.wait(&waiter, &self.transfer, seconds)
            if start:
                self._record_wait(start)
            if status:
                self.give_up()
            if self.transfer.state == PC_IN_FLIGHT:
                return False
        self.finish()
        while self.stage != FINISHED:  # on another thread
            time.sleep(1e-5)
        return True

    def done(self):
        return self.wait(0)

    def running(self):
        return not self.wait(0)

    def cancelled(self):
        return self.transfer.state == PC_CANCELLED

    def cancel(self):
        if self.transfer.state == PC_IN_FLIGHT and self.messages.cancel(&self.transfer):
            self.finish()
            self.messages.let_go()
        return self.transfer.state == PC_CANCELLED

    cpdef object exception(self, timeout=None):
        if not self.wait(INFINITY if timeout is None else max(timeout, 0)):
            raise FutureTimeoutError
        self.messages.let_go()
        if self.transfer.state == PC_CANCELLED:
            raise CancelledError
        self._seen = True
        if self.transfer.state == PC_ABORTED:
            self.messages.engine.reported = True
        return self.error

    def result(self, timeout=None):
        if MessageRequest.exception(self, timeout) is not None:
            raise self.error
        return self.value

    @property
    def _traced(self):
        return self.messages.engine.trace is not None

    @property
    def _peer(self):
        """The source or the destination; -1 while a receive from any source has not matched."""
        return self.transfer.peer

    def _watch(self):
        """Has `_publish` called when the request ends, by the notifier if it does not end at once."""
        self.wait(2e-5 if self.messages.engine.trace is None else 0)  # a trace would count that as a wait
        if self.stage == FINISHED:
            self.publish()
        else:
            self.watched = True
            self.messages.watched += 1
            self.messages.engine.callbacks.watch(self)

    def _serve(self, double seconds, waited):
        """Waits for any request of the communicator to end, and finishes those that have. If the program waits
        for this one, `waited` says how long it has, for the timeout; else it is None."""
        cdef pc_waiter waiter
        owner = self.owner  # no communicator may be freed under the wait
        if self.transfer.state == PC_IN_FLIGHT:
            self.messages.prepare(&waiter)
            waiter.in_background, waiter.sending = True, self.transfer.sending
            if waited is None:
                waiter.timeout = INFINITY
            else:
                waiter.call_waited = waited
            if self.messages.wait(&waiter, &self.transfer, seconds, True):
                self.give_up()
        self.messages.collect()
        del owner
