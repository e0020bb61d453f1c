# The lower-case collectives. Objects go by MPI.pickle, and ops are applied in mpi4py's own order,
# so the results are mpi4py's.

cdef object pickler = MPI.pickle
cdef frozenset OBJECT_OPS = _datatypes.OBJECT_OPS

# In a reduction each rank unpickles every value that it needs, where mpi4py's tree unpickles about
# log2(size) + 2 of them in a row. So it pays on few ranks, and for numbers on a few more.
cdef enum:
    MOST_RANKS_FOR_OBJECTS = 4
    MOST_RANKS_FOR_NUMBERS = 16


cdef list exchange(Path path, int name, int collective, int root, list given):
    """`given` has this rank's pickles: one, or for a scatter one for each rank, or none. Returns
    those that it receives; or None on all ranks, if one of them gave None."""
    cdef Round round = Round.__new__(Round, path, collective, root)
    cdef int block, first = path.rank if collective in (PC_GATHER, PC_ALLGATHER) else 0
    cdef list received = []
    for block, data in enumerate(given):
        if data is None:
            round.give(first + block, NULL, NO_BLOCK)
        else:
            round.give(first + block, PyBytes_AsString(data), PyBytes_Size(data))
    round.exchange_headers(name)
    for block in range(round.count):
        if round.headers[block].size == NO_BLOCK:
            return None
    for block in range(round.count):
        if collective == PC_SCATTER and block != path.rank or collective == PC_GATHER and path.rank != root:
            continue
        if round.blocks[block].source:
            data = given[block - first]
            round.blocks[block].out = <char *>round.blocks[block].source
        else:
            data = PyBytes_FromStringAndSize(NULL, round.headers[block].size)
            round.take(block, PyBytes_AsString(data))
        received.append(data)
    round.exchange_blocks(name, (given, received))
    return received


cdef inline object load(data):
    return pickler.loads(data) if data else None


cdef list dump(values):
    return [pickler.dumps(value) for value in values]


cdef object call_before_joining(Path path, comm, values, method, tuple arguments):
    """Lets MPI make a call, before we have joined. It counts unless it fails before another rank hears of it."""
    try:
        result = method(comm, *arguments)
    except Exception:
        try:
            dump(values)
        except Exception:
            pass
        else:
            path.takes(comm)
        raise
    path.takes(comm)
    return result


cdef inline bint is_before_joining(Path path) noexcept:
    return path.join is not None and path.calls_to_wait > 0


cdef object move_objects(Path path, comm, int collective, int root, values, method, tuple arguments):
    """`values` are what this rank gives. `method` and `arguments` make the same call in MPI."""
    if path is None:
        return method(comm, *arguments)
    with path.lock:  # mpi4py too lets several threads make these calls
        if is_before_joining(path):
            return call_before_joining(path, comm, values, method, arguments)
        given = dump(values)
        if not path.takes(comm):
            return method(comm, *arguments)
        if collective == PC_ALLTOALL:
            pickles = transpose_pickles(path, given)
        else:
            pickles = exchange(path, collective, collective, root, given)
    received = [load(data) for data in pickles]
    return received[0] if collective in (PC_BROADCAST, PC_SCATTER) else received or None


cdef object fold(list pickles, op, int start, int end):
    """Reduces the values in the order of mpi4py's binomial tree."""
    cdef int half = 1
    if end - start == 1:
        return load(pickles[start])
    while 2 * half < end - start:
        half *= 2
    return op(fold(pickles, op, start, start + half), fold(pickles, op, start + half, end))


cdef object fold_before(list pickles, op, int rank, bint inclusive):
    """Reduces the earlier ranks' values as mpi4py's recursive doubling does: the nearest first."""
    cdef int width
    result = load(pickles[rank]) if inclusive else None
    while rank:
        width = rank & -rank
        before = fold(pickles, op, rank - width, rank)
        result = op(before, result) if inclusive else before
        rank, inclusive = rank - width, True
    return result


cdef object reduce_objects(comm, int name, int root, value, op, method, tuple arguments, bint inclusive=True):
    cdef Path path = path_for(comm, root)
    if path is None or path.size > MOST_RANKS_FOR_NUMBERS:
        return method(comm, *arguments)
    # A function of the program's could give each rank a different answer, or count its calls.
    cdef bint suits = (isinstance(op, Op) and op.handle in OBJECT_OPS
                       and (path.size <= MOST_RANKS_FOR_OBJECTS or isinstance(value, numbers.Number)))
    with path.lock:
        if is_before_joining(path):
            return call_before_joining(path, comm, (value,), method, arguments)
        given, pickles = dump((value,)) if suits else [None], None
        if path.takes(comm):
            pickles = exchange(path, name, PC_GATHER if name == PC_REDUCE else PC_ALLGATHER, root, given)
        if pickles is None:
            return method(comm, *arguments)
    if name == PC_SCAN:
        return fold_before(pickles, op, path.rank, inclusive)
    return fold(pickles, op, 0, path.size) if pickles else None


class Objects(Intracomm):
    def bcast(self, obj, int root=0):
        cdef Path path = path_for(self, root)
        values = (obj,) if path is not None and path.rank == root else ()
        return move_objects(path, self, PC_BROADCAST, root, values, Intracomm.bcast, (obj, root))

    def scatter(self, sendobj, int root=0):
        cdef Path path = path_for(self, root)
        values = ()
        if path is not None and path.rank == root:
            values = sendobj = [None] * path.size if sendobj is None else list(sendobj)
            if len(values) != path.size:
                path = None
        return move_objects(path, self, PC_SCATTER, root, values, Intracomm.scatter, (sendobj, root))

    def gather(self, sendobj, int root=0):
        return move_objects(path_for(self, root), self, PC_GATHER, root, (sendobj,), Intracomm.gather, (sendobj, root))

    def allgather(self, sendobj):
        return move_objects(path_for(self), self, PC_ALLGATHER, 0, (sendobj,), Intracomm.allgather, (sendobj,))

    def alltoall(self, sendobj):
        cdef Path path = path_for(self)
        if path is not None:
            sendobj = [None] * path.size if sendobj is None else list(sendobj)
            if len(sendobj) != path.size:
                path = None
        return move_objects(path, self, PC_ALLTOALL, 0, sendobj, Intracomm.alltoall, (sendobj,))

    def reduce(self, sendobj, op=SUM, int root=0):
        return reduce_objects(self, PC_REDUCE, root, sendobj, op, Intracomm.reduce, (sendobj, op, root))

    def allreduce(self, sendobj, op=SUM):
        return reduce_objects(self, PC_ALLREDUCE, 0, sendobj, op, Intracomm.allreduce, (sendobj, op))

    def scan(self, sendobj, op=SUM):
        return reduce_objects(self, PC_SCAN, 0, sendobj, op, Intracomm.scan, (sendobj, op))

    def exscan(self, sendobj, op=SUM):
        return reduce_objects(self, PC_SCAN, 0, sendobj, op, Intracomm.exscan, (sendobj, op), False)
