# An engine holds one communicator's native resources, and numbers its calls.

from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap

MOST_SLOT_RANKS = PC_MOST_SLOT_RANKS


def memory_file():
    return pc_memory_file()


def segment_size(int local_size, bint with_slots):
    return pc_fifos_size(local_size) + (pc_slots_size(local_size) if with_slots else 0)


cdef dict algorithm_names = {}


cdef const char *algorithm_name(str name) except NULL:
    """The name, in memory that is never freed."""
    encoded = algorithm_names.setdefault(name, name.encode())
    return <bytes>encoded


cdef tuple describe_error(error):
    """The Cause and the text that tell other ranks of an exception."""
    try:
        text = str(error)
    except Exception:
        text = ""
    cdef int cause = PC_CAUSE_MISMATCH if isinstance(error, MismatchError) else PC_CAUSE_ERROR
    if cause == PC_CAUSE_ERROR:
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return cause, text.replace("\0", " ").encode(errors="replace")


@cython.final
cdef class Engine:
    cdef pc_monitor *monitor  # NULL once released
    cdef pc_waiter waiter
    cdef Call call
    cdef readonly bint busy
    cdef bint unconfirmed  # some rank may have finished the last call without hearing from all
    cdef bint own_gil  # no other rank is a thread of this process
    cdef pc_slots *slots  # if they hold all the ranks; otherwise the executor may have some
    cdef pc_executor executor
    cdef pc_block *blocks  # two for each rank
    cdef pc_arena headers, fused, fields, messages
    cdef uint64_t calls
    # Totals from outside collectives, which update the waiter's without the GIL.
    cdef uint64_t other_bytes_sent, other_bytes_received
    cdef double other_waited
    cdef int element_size  # of the data being compressed; 0 if unknown

    cdef public Trace trace  # None unless the job is traced
    cdef public uint64_t trace_id
    cdef const char *algorithm  # of the call's last schedule, if it has run any

    cdef public object submit_queue  # None unless submitted calls are pending
    cdef pc_worker *worker
    cdef int requests  # handed to the worker, and not yet collected

    cdef readonly PointToPoint point_to_point
    cdef object request_type
    cdef pc_transport *fifos
    cdef pc_transport *tcp
    cdef MpiTransport mpi
    cdef char *segment
    cdef size_t segment_size
    cdef dict plans

    cdef readonly Endpoint endpoint
    cdef readonly uint64_t identity
    cdef readonly int rank, size
    cdef readonly int users  # threads inside a call
    cdef public bint reported  # the fault has been raised to the program
    cdef public size_t refused  # the id of the last error that was counted as a call
    cdef public bint closed
    cdef public object callbacks  # see _core/callbacks.py
    cdef readonly dict known_options  # (collective, algorithm, compress) -> codes, once Python has checked them

    def __cinit__(self, Endpoint endpoint not None, uint64_t identity, members, int rank, double timeout,
                  double report_after, unsigned spins):
        cdef int[::1] job_ranks = np.array(members, np.intc)
        self.rank, self.size, self.plans, self.known_options = rank, len(members), {}, {}
        self.blocks = <pc_block *>calloc(2 * self.size, sizeof(pc_block))
        self.executor.transports = <pc_transport **>calloc(self.size, sizeof(pc_transport *))
        if self.blocks and self.executor.transports:
            self.monitor = pc_monitor_open(endpoint.endpoint, identity, &job_ranks[0], self.size, rank)
        if not self.monitor:
            raise MemoryError
        self.endpoint, self.identity = endpoint, identity
        endpoint.holders += 1
        self.waiter.monitor = self.monitor
        self.waiter.timeout = timeout
        self.waiter.spins = spins
        self.waiter.report_after = report_after
        self.waiter.report, self.waiter.context = report_wait, <void *>self

    # Setting up. Each transport takes the peers that have none yet.

    cdef int route(self, pc_transport *transport, peers) except -1:
        if not transport:
            raise MemoryError
        for peer in peers:
            if not self.executor.transports[<int>peer]:
                self.executor.transports[<int>peer] = transport
        return 0

    def attach_segment(self, int fd, list local_peers, bint with_slots):
        cdef int count = len(local_peers)
        cdef int[::1] local_ranks = np.zeros(self.size, np.intc)
        for index, peer in enumerate(local_peers):
            local_ranks[<int>peer] = index
        self.segment_size = segment_size(count, with_slots)
        cdef void *memory = mmap(NULL, self.segment_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
        if memory == MAP_FAILED:
            raise_errno(errno)
        self.segment = <char *>memory
        self.fifos = pc_fifos_open(self.segment, local_ranks[self.rank], count, &local_ranks[0], self.size)
        self.route(self.fifos, local_peers)
        if not with_slots:
            return
        cdef int[::1] members = np.array(local_peers, np.intc)
        cdef pc_slots *slots = pc_slots_open(self.segment + pc_fifos_size(count), local_ranks[self.rank], count,
                                             &members[0])
        if not slots:
            raise MemoryError
        if count == self.size:
            self.slots = slots
        else:
            self.executor.team = slots

    def attach_tcp(self, bint between_hosts, bint near):
        self.waiter.between_hosts = between_hosts
        self.tcp = pc_tcp_open(self.monitor, not between_hosts, near)
        self.route(self.tcp, range(self.size))

    def attach_mpi(self, MpiTransport transport not None, peers):
        self.mpi = transport
        self.route(&transport.handle.transport, peers)

    def set_thread_peers(self, peers):
        """Marks the ranks that are threads of this process, whose bytes cross no wire."""
        self.own_gil = len(peers) == 1
        for peer in peers:
            self.monitor.members[<int>peer].uncounted = True

    def open_messages(self, type request_type not None, bint may_use_mpi):
        """It comes after the transports. `request_type` is the class of the futures."""
        assert issubclass(request_type, MessageRequest)
        self.request_type, self.point_to_point = request_type, PointToPoint(self, may_use_mpi)

    def greet(self, bint impatient):
        """Connects the control plane to the neighbouring ranks. Poll it until it returns True."""
        return <bint>pc_monitor_greet(self.monitor, impatient)

    # The course of a call: `start`, then `end` or `abort`; or `refuse` alone. Python starts one through
    # `begin`. Both `start` and `refuse` get their call's number from `enter`.

    @property
    def failed(self):
        return self.monitor != NULL and pc_monitor_failed(self.monitor)

    cpdef int check(self) except -1:
        """Raises if no more calls can be made."""
        if self.closed and (self.submit_queue is None or not self.failed):
            raise ValueError("This communicator is closed.")
        if pc_monitor_failed(self.monitor):
            self.raise_fault()
        return 0

    cpdef int raise_fault(self) except -1:
        """Raises whatever made a C function give up."""
        error = interruptions.pop(threading.get_ident(), None)
        if error is not None:
            raise error
        cdef pc_fault *fault = &self.monitor.fault
        if fault.kind == PC_STOPPED:  # a thread ends quietly on SystemExit
            raise ValueError("This communicator is closed.") if threading.main_thread().is_alive() else SystemExit
        self.mark_reported()
        raise self.explain_fault()

    cdef object explain_fault(self):
        cdef pc_fault *fault = &self.monitor.fault
        return self.callbacks.explain(FaultRecord(
            _codes.Fault(fault.kind), fault.cause, fault.text.decode(errors="replace"), fault.call, fault.reporter,
            [fault.ranks[i] for i in range(fault.rank_count)],
            [read_signature(&fault.calls[0]), read_signature(&fault.calls[1])]))

    cdef int mark_reported(self) except -1:
        if self.submit_queue is None or not self.submit_queue.is_worker():
            self.reported = True
        return 0

    cpdef int catch_up(self) except -1:
        """Waits for the submitted calls."""
        while self.submit_queue is not None and self.submit_queue.wait():
            pass
        return 0

    cdef inline int enter(self, pc_signature *signature) except -1:
        if self.submit_queue is not None:
            self.catch_up()
        if self.closed or pc_monitor_failed(self.monitor):
            self.check()
        if self.busy or self.requests:
            raise RuntimeError(
                "This communicator is already in a collective, on another thread or further up this "
                "one. Ranks must make their calls in one order: give each thread its own "
                "communicator, from comm.split(0).")
        self.busy = True
        self.users += 1
        self.calls += 1
        pc_wait_for_call(&self.waiter, signature)
        self.waiter.idle, self.waiter.idles_often = idle, len(idle_hooks) > 0
        self.waiter.in_background = self.submit_queue is not None
        return 0

    cdef inline bint needs_barrier(self, const Call *call) noexcept:
        """Must this call start with a barrier? It also records the call, for the next answer.

        A rank that needs nothing from the others returns unaware of a mismatch. It must raise in its next call, so
        the second of two such calls in a row compares signatures first.
        """
        cdef bint one_way = call.collective in (PC_REDUCE, PC_SCAN, PC_BROADCAST, PC_SCATTER)
        cdef bint overdue = one_way and self.unconfirmed
        self.unconfirmed = one_way and not overdue
        return overdue

    cdef inline int start(self, const Call *call, pc_signature *signature) except -1:
        self.enter(signature)
        self.call = call[0]
        if self.needs_barrier(call):
            try:
                synchronize(self)
            except BaseException as error:
                self.abort(error)
                raise
        return 0

    def begin(self, codes, tuple description=None):
        """Starts a call, given its codes and the Description of its value, if ranks must agree on it."""
        cdef Call parsed = parse_call(codes)
        cdef pc_signature signature
        sign_call(&signature, &parsed)
        if description is not None:
            sign_description(&signature, description)
        self.start(&parsed, &signature)

    cpdef void end(self) noexcept:
        pc_monitor_complete(self.monitor)
        self.busy = False
        self.users -= 1

    cpdef int abort(self, error) except -1:
        """Ends a call that was left halfway, and with it the communicator."""
        self.fail(error, self.waiter.call)
        self.busy = False
        self.users -= 1
        return 0

    cpdef int fail(self, error, uint64_t call=0) except -1:
        """Tells every rank that this one cannot go on, and why."""
        if self.monitor and not pc_monitor_failed(self.monitor):
            cause, text = describe_error(error)
            pc_monitor_raise(self.monitor, cause, call, text)
        self.mark_reported()
        return 0

    cpdef int refuse(self, error) except -1:
        """Counts a bad argument as a call.

        All refusals have one signature, so the ranks stay in step if they all refuse, and otherwise find a mismatch
        with this cause.
        """
        cdef pc_signature signature
        cause, text = describe_error(error)
        sign_refusal(&signature, cause, text)
        self.enter(&signature)
        self.unconfirmed, self.refused = True, id(error)
        self.end()
        return 0

    def use_algorithm(self, str name not None):
        """Tells a trace which schedule Python runs for this call."""
        self.algorithm = algorithm_name(name)

    def lost_ranks(self):
        """Returns the ranks that the fault names, if it is their death or a failure outside any call."""
        if not self.monitor:  # it has been released
            return []
        cdef pc_fault *fault = &self.monitor.fault
        lost = fault.kind in (PC_DIED, PC_DISCONNECTED, PC_SILENT) or fault.kind == PC_FAILED and not fault.call
        return [fault.ranks[0]] if lost else []

    def failed_only_after_leaving(self):
        """Did the fault come after our goodbye, from a wait for a message that no rank was left to
        send? That wait raises. Whether the ranks that have left hear of it is a matter of timing."""
        return self.monitor.leaving and self.monitor.fault.kind == PC_LEFT and not self.monitor.fault.call

    def counters(self):
        return (self.calls, self.waiter.bytes_sent + self.other_bytes_sent,
                self.waiter.bytes_received + self.other_bytes_received, self.waiter.waited + self.other_waited)

    def add_byte_counts(self, sent, received):
        self.other_bytes_sent += sent
        self.other_bytes_received += received

    # The agreement after a failure: see control/membership.h.

    cdef pc_monitor *open_monitor(self) except NULL:
        if not self.monitor:
            raise ValueError("This communicator is closed.")
        return self.monitor

    def suspected_ranks(self):
        """Returns the ranks that the fault says are out of reach."""
        cdef pc_fault *fault = &self.open_monitor().fault
        return [fault.ranks[0]] if fault.kind in (PC_DISCONNECTED, PC_SILENT) else []

    def health(self, int rank):
        return pc_member_health(self.open_monitor(), rank)

    def cut_off(self, int rank):
        pc_member_cut_off(self.open_monitor(), rank)

    def send_vote(self, int rank, bytes data not None):
        pc_vote_send(self.open_monitor(), rank, <const char *>data, len(data))

    def receive_vote(self):
        """(sender, data) of the oldest that is unread, or None."""
        cdef pc_vote *vote = pc_vote_receive(self.open_monitor())
        try:
            return (vote.rank, vote.data[:vote.size]) if vote else None
        finally:
            free(vote)

    # Closing.

    def pump(self):
        """Moves queued messages on. Returns a rank that has yet to get one, else -1."""
        return -1 if self.point_to_point is None or not self.monitor else self.point_to_point.flush()

    def leave(self):
        """Tells the other ranks that we are closing. Poll it: it returns one that has yet to confirm our last
        call, else -1."""
        return pc_monitor_leave(self.monitor)

    def time_out(self, int awaited):
        with nogil:
            pc_monitor_time_out(self.monitor, pc_monitor_entered(self.monitor), awaited, "")

    def stop(self):
        """Ends this rank's waits, and tells nobody."""
        pc_monitor_stop(self.monitor)

    def release(self):
        """Frees everything. No thread may be inside a call, except to ask after a request."""
        assert self.closed
        if not self.monitor:
            return
        if self.worker:
            pc_worker_close(self.worker)
            self.worker = NULL
        if self.point_to_point:
            self.point_to_point.release()
        if self.fifos:
            self.fifos.close(self.fifos)
        if self.tcp:
            self.tcp.close(self.tcp)
        if self.slots:
            pc_slots_close(self.slots)
            self.slots = NULL
        if self.executor.team:
            pc_slots_close(self.executor.team)
            self.executor.team = NULL
        if self.segment:
            munmap(self.segment, self.segment_size)
        if self.mpi is None or not self.mpi.handle.has_abandoned:
            free(self.executor.scratch.data)
            free(self.executor.staging.data)
            free(self.headers.data)
            free(self.fused.data)
        free(self.fields.data)
        free(self.messages.data)
        free(self.executor.tables.data)
        free(self.executor.transports)
        free(self.blocks)
        pc_monitor_close(self.monitor)
        self.monitor = NULL
        self.endpoint.release()

    # Whole calls, for Python to make once it has checked their arguments.

    def reduce_plain(self, codes, x, out):
        """Reduces what the compiled path can take as it is; else returns NotImplemented."""
        cdef Call call = parse_call(codes)
        cdef pc_signature signature
        if not try_sign_value(self, &signature, &call, x, out):
            return NotImplemented
        return reduce_plain(self, &call, &signature, x, out)

    def move(self, codes, x, counts, out):
        """A broadcast, scatter, gather or allgather."""
        cdef Call call = parse_call(codes)
        return move(self, &call, x, counts, out)

    def poll_for_growth(self, unsigned char flags):
        """The whole call of a grow() that admits nobody. Returns the ranks' flags, joined by "or"."""
        cdef Call call = Call(PC_GROW, PC_NO_OP, 0, PC_DEFAULT_ALGORITHM, PC_UNCOMPRESSED, False)
        cdef pc_field field = field_for(PC_UINT8, PC_OR, 1)
        cdef pc_signature signature
        sign_call(&signature, &call)
        self.start(&call, &signature)
        try:
            set_block(self.blocks, &flags, &flags, 1)
            run_short_phase(self, PC_ALLREDUCE, &field)
        except BaseException as error:
            self.abort(error)
            raise
        self.end()
        return flags

    # The primitives of a call that Python has begun.

    def synchronize(self):
        synchronize(self)

    def reduce_leaves(self, list leaves, list outs):
        """Reduces numbers and plain arrays by element. An item of `outs` is a plain array or None."""
        return reduce_leaves(self, leaves, outs)

    def reduce_scatter(self, x, starts, out):
        """Reduces a plain array, and returns this rank's rows, from starts[rank] on."""
        return reduce_scatter(self, x, starts, out)

    def exchange_rows(self, x, list counts, out):
        """An alltoall of a plain array. Returns `out` if the rows fit there, and else a new array."""
        return exchange_rows(self, x, counts, out)

    def redirect(self, call):
        """Makes the rest of the call's phases those of another collective or op."""
        self.call = parse_call(call)

    def allgather(self, x, bint keep_own=False):
        """Allgathers any value. With `keep_own`, our own item is `x` itself and not a copy."""
        return allgather_values(self, x, keep_own)

    def transfer(self, list parts):
        """Sends or fills each (peer, sending, uint8 array), as it is."""
        transfer(self, parts)

    def exchange(self, list sends, list sources):
        """Sends each (peer, packed value) while receiving one from each source."""
        return exchange_values(self, sends, sources)

    def pack(self, x):
        """Serialises `x` to a header and a body, which may share its memory."""
        return pack(self, x, True)

    def unpack(self, PackedValue packed not None):
        """Returns the value that was received, or a copy of one that was packed here."""
        return unpack(self, packed)


cdef int report_wait(void *engine, uint64_t call, int peer) noexcept with gil:
    try:
        return (<Engine>engine).callbacks.report_wait()
    except BaseException as error:
        if call and (<Engine>engine).requests:  # the worker has nobody to raise it to
            return 0
        interruptions[threading.get_ident()] = error
        return -1


cdef inline void *reserve(pc_arena *arena, size_t size) except NULL:
    cdef void *memory = pc_arena_reserve(arena, size)
    if not memory:
        raise MemoryError
    return memory
