# The compiled base of Communicator: the methods that can be called in a tight loop. Their
# types and docstrings are in pycollective/_comm/methods.

cdef dict OP_CODES = {name: code for code, name in enumerate(_codes.OPS) if code}
cdef object SUM_NAME = "sum"
cdef object TAGS = 1 << 64
cdef object DEVICE_HEADER = DeviceHeader


cdef inline int op_code(op) except -1:
    return PC_SUM if op is SUM_NAME else OP_CODES.get(op, PC_NO_OP) if type(op) is str else PC_NO_OP


cdef class BaseCommunicator:
    cdef readonly Engine _engine
    cdef PointToPoint point_to_point
    cdef object is_on_device
    cdef readonly int rank
    """This rank's number, from 0 to size - 1."""
    cdef readonly int size
    """The number of ranks in the communicator."""

    def __init__(self, Engine engine not None):
        self._engine, self.point_to_point = engine, engine.point_to_point
        self.rank, self.size = engine.rank, engine.size
        self.is_on_device = engine.callbacks.is_on_device

    cdef inline bint parse(self, Call *call, int collective, root, compress, algorithm) except -1:
        """Fills `call` from the options. Returns False if Python has to check them first."""
        call[0] = Call(collective, PC_NO_OP, 0, PC_DEFAULT_ALGORITHM, PC_UNCOMPRESSED, False)
        if root is not 0:
            if type(root) is not int or not 0 <= root < self.size:
                return False
            call.root = root
        if compress is None and algorithm is None:
            return True
        if not (compress is None or type(compress) is str) or not (algorithm is None or type(algorithm) is str):
            return False
        codes = self._engine.known_options.get((collective, algorithm, compress))
        if codes is not None:
            call.algorithm, call.compress = codes
        return codes is not None

    cdef inline int catch_up(self) except -1:
        """Waits for submitted calls, since this call's arguments may be the `out` of one."""
        return 0 if self._engine.submit_queue is None else self._engine.catch_up()

    def _start_request(self, int collective, x, op, root, out, algorithm):
        cdef Call call
        if not self.parse(&call, collective, root, None, algorithm):
            return None
        call.op = op_code(op)
        return start_request(self._engine, &call, x, out)

    cdef inline object reduction(self, int collective, x, op, root, counts, out, compress, algorithm,
                                 exclusive=False):
        cdef Call call
        cdef pc_signature signature
        self.catch_up()
        if counts is None and type(exclusive) is bool and self.parse(&call, collective, root, compress, algorithm):
            call.op, call.exclusive = op_code(op), exclusive is True
            if try_sign_value(self._engine, &signature, &call, x, out):
                return reduce_plain(self._engine, &call, &signature, x, out)
        return self._engine.callbacks.reduce(collective, x, op, root, counts, out, (compress, algorithm), exclusive)

    cdef inline object movement(self, int collective, x, root, counts, out, compress, algorithm):
        cdef Call call
        self.catch_up()
        if (self.parse(&call, collective, root, compress, algorithm)
                and (out is None or plain_code(out, NPY_ARRAY_CARRAY) >= 0)
                and not (may_be_foreign(x) and self.is_on_device(type(x)))):
            x = move(self._engine, &call, x, counts, out)
            if type(x) is not DEVICE_HEADER:  # else the root has passed an array on a GPU
                return x
        return self._engine.callbacks.move(self, collective, x, root, counts, out, (compress, algorithm))

    def allreduce(self, x, op="sum", *, out=None, compress=None, algorithm=None):
        return self.reduction(PC_ALLREDUCE, x, op, 0, None, out, compress, algorithm)

    def reduce(self, x, op="sum", *, root=0, out=None, compress=None, algorithm=None):
        return self.reduction(PC_REDUCE, x, op, root, None, out, compress, algorithm)

    def reduce_scatter(self, x, op="sum", *, counts=None, out=None, compress=None, algorithm=None):
        return self.reduction(PC_REDUCE_SCATTER, x, op, 0, counts, out, compress, algorithm)

    def scan(self, x, op="sum", *, exclusive=False, out=None, compress=None, algorithm=None):
        return self.reduction(PC_SCAN, x, op, 0, None, out, compress, algorithm, exclusive)

    def broadcast(self, x, *, root=0, out=None, compress=None, algorithm=None):
        return self.movement(PC_BROADCAST, x, root, None, out, compress, algorithm)

    def scatter(self, x, *, root=0, counts=None, out=None, compress=None, algorithm=None):
        return self.movement(PC_SCATTER, x, root, counts, out, compress, algorithm)

    def allgather(self, x, *, out=None, compress=None, algorithm=None):
        return self.movement(PC_ALLGATHER, x, 0, None, out, compress, algorithm)

    def gather(self, x, *, root=0, out=None, compress=None, algorithm=None):
        return self.movement(PC_GATHER, x, root, None, out, compress, algorithm)

    def alltoall(self, items, *, counts=None, out=None, compress=None):
        cdef Call call
        self.catch_up()
        if self.parse(&call, PC_ALLTOALL, 0, compress, None):
            result = alltoall(self._engine, &call, items, counts, out)
            if result is not NotImplemented:
                return result
        return self._engine.callbacks.alltoall(self, items, counts, out, compress)

    def barrier(self):
        cdef Call call = Call(PC_BARRIER, PC_NO_OP, 0, PC_DEFAULT_ALGORITHM, PC_UNCOMPRESSED, False)
        barrier(self._engine, &call)

    cdef inline bint is_plain_message(self, rank, tag, out) except -1:
        """Can a message's arguments do without Python's checks?"""
        return (type(rank) is int and 0 <= rank < self.size and (tag is 0 or type(tag) is int and 0 <= tag < TAGS)
                and (out is None or plain_code(out, NPY_ARRAY_CARRAY) >= 0))

    def send(self, x, dest, *, tag=0):
        if not self.is_plain_message(dest, tag, None):
            dest, tag, _ = self._engine.callbacks.check_message("dest", dest, tag, None)
        if self._engine.submit_queue is not None:
            self._engine.submit_queue.wait(but_receives=True)
        self.point_to_point.send(x, dest, tag)

    def recv(self, source, *, tag=0, out=None):
        cdef pc_transfer transfer
        view = out
        if not self.is_plain_message(source, tag, out):
            source, tag, view = self._engine.callbacks.check_message("source", source, tag, out)
        self.catch_up()
        value = self.point_to_point.recv(&transfer, source, tag, view)
        return value if view is out else out

    def recv_any(self, *, tag=None, out=None):
        cdef pc_transfer transfer
        view = out
        if not self.is_plain_message(0, 0 if tag is None else tag, out):
            _, number, view = self._engine.callbacks.check_message("source", 0, 0 if tag is None else tag, out)
            tag = None if tag is None else number
        self.catch_up()
        value = self.point_to_point.recv(&transfer, PC_ANY_SOURCE, tag, view)
        return tuple.__new__(Message, (value if view is out else out, transfer.peer, transfer.tag))

    def sendrecv(self, x, dest, source, *, tag=0, out=None):
        cdef int to = -1, origin = -1
        view = out
        if not self.is_plain_message(0 if source is None else source, tag, out):
            origin, tag, view = self._engine.callbacks.check_message(
                "source", 0 if source is None else source, tag, out)
            source = None if source is None else origin
        if dest is not None:
            to = dest if self.is_plain_message(dest, 0, None) else self._engine.callbacks.check_message(
                "dest", dest, 0, None)[0]
        self.catch_up()
        value = self.point_to_point.sendrecv(x, to, -1 if source is None else source, tag, view)
        return value if view is out or source is None else out

    def isend(self, x, dest, *, tag=0):
        if not self.is_plain_message(dest, tag, None):
            dest, tag, _ = self._engine.callbacks.check_message("dest", dest, tag, None)
        return self.point_to_point.isend(self, x, dest, tag)

    def irecv(self, source, *, tag=0, out=None):
        view = out
        if not self.is_plain_message(source, tag, out):
            source, tag, view = self._engine.callbacks.check_message("source", source, tag, out)
        return self.point_to_point.irecv(self, source, tag, view, out)

    def probe(self, *, tag=0, timeout=0):
        if not self.is_plain_message(0, tag, None):
            _, tag, _ = self._engine.callbacks.check_message("source", 0, tag, None)
        if not isinstance(timeout, (int, float, np.integer, np.floating)):
            raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}. "
                            "For no limit, pass math.inf.")
        if not timeout >= 0:
            raise ValueError(f"timeout={timeout} must be 0 or more.")
        self.catch_up()
        return self.point_to_point.probe(tag, timeout)
