# Reductions of buffers. MPI has all ranks pass the same op, datatype and count, so those decide.

cdef type Op = MPI.Op


cdef inline bint is_usable(Message m) noexcept:
    """Can the kernels work on it where it lies?"""
    return m.direct and <size_t>m.address % min(m.layout.size, 16) == 0


cdef inline int code_for(Path path, comm, int collective, op, int root, DatatypeInfo layout) except -1:
    """The op's code, or 0 if the call is MPI's."""
    if not path.takes(comm):
        return 0
    cdef int code = layout.ops.get(op.handle, 0)
    if not code:
        path.decline(collective, root)
    return code


cdef inline int check_datatypes(Message send, Message recv) except -1:
    if send.layout is not recv.layout and send.layout.datatype != recv.layout.datatype:
        raise ValueError
    return 0


cdef bint reduce_whole(comm, int collective, sendbuf, recvbuf, op, int root, bint exclusive=False) except -1:
    cdef Path path = path_for(comm, root)
    cdef Message send, recv = None
    if path is None or not isinstance(op, Op):
        return False
    try:
        if collective != PC_REDUCE or path.rank == root:
            recv = read_blocks(recvbuf, True)
        send = recv if recv is not None and is_in_place(sendbuf) else read_blocks(sendbuf, False)
        if recv is not None and (check_datatypes(send, recv) or send.count != recv.count):
            return False
    except Exception:
        return False
    cdef int code = code_for(path, comm, collective, op, root, send.layout)
    if not code:
        return False

    cdef pc_block block = pc_block(send.address, NULL, send.size_of(0), 0)
    if exclusive and path.rank == 0:
        recv = None
    if recv is not None:
        block.out = recv.address
    given = result = None
    if not is_usable(send) or (block.source != block.out and overlap(block.source, block.size, block.out, block.size)):
        given = send.pack(0)
        block.source = data_of(given)
    if recv is not None and not is_usable(recv):
        result = new_bytes(block.size) if given is None else given
        block.out = data_of(result)
    cdef pc_task task = new_task(collective, root, &block, NULL)
    task.exclusive = exclusive
    path.run_task(collective, code, send.layout.code, &task)
    if result is not None:
        recv.unpack(result, 0)
    path.calls += 1
    return True


cdef bint reduce_scatter(comm, sendbuf, recvbuf, counts, op, bint in_blocks) except -1:
    cdef Path path = path_for(comm)
    cdef Message send, recv
    cdef bint in_place = is_in_place(sendbuf)
    cdef Py_ssize_t size, total = 0
    cdef int rank
    if path is None or not isinstance(op, Op):
        return False
    try:
        recv = read_blocks(recvbuf, True, path.size if in_blocks and in_place else 1)
        send = read_blocks(recvbuf if in_place else sendbuf, False, path.size if in_blocks else 1)
        check_datatypes(send, recv)
        if in_blocks:
            counts, send.count = [send.count] * path.size, send.count * path.size
        counts = [natural(count) for count in one_for_each(counts, path.size)]
        if send.count != sum(counts) or not (in_place or recv.count == counts[path.rank]):
            return False
    except Exception:
        return False
    cdef int code = code_for(path, comm, PC_REDUCE_SCATTER, op, 0, send.layout)
    if not code:
        return False

    given = None if is_usable(send) else send.pack(0)
    cdef char *source = send.address if given is None else data_of(given)
    cdef Round shares = Round.__new__(Round, path, PC_REDUCE_SCATTER, 0)
    for rank in range(path.size):
        size = counts[rank] * send.layout.size
        shares.blocks[rank] = pc_block(source + total, NULL, size, total)
        total += size
    cdef pc_block *own = shares.blocks + path.rank
    result, own.out = None, recv.address
    if not is_usable(recv) or (own.out != own.source and overlap(own.out, own.size, source, total)):
        result = new_bytes(own.size)
        own.out = data_of(result)
    path.run(PC_REDUCE_SCATTER, PC_REDUCE_SCATTER, code, 0, send.layout.code, shares.blocks)
    if result is not None:
        recv.count = counts[path.rank]
        copy_received(result, recv, 0)
    path.calls += 1
    return True


cdef object counts_of_all(comm, sendbuf, recvbuf):
    """Without recvcounts, mpi4py asks each rank how much it can receive."""
    if path_for(comm) is None or is_in_place(sendbuf):
        return None
    try:
        count = read_blocks(recvbuf, True).count
        read_blocks(sendbuf, False)
    except Exception:
        return None
    counts = np.full((<Path>comm._path).size, count, np.int64)
    if not collect(comm, PC_ALLGATHER, None, counts, 0, False):
        Intracomm.Allgather(comm, IN_PLACE, counts)
    return counts


class Reductions(Intracomm):
    def Allreduce(self, sendbuf, recvbuf, op=SUM):
        if not reduce_whole(self, PC_ALLREDUCE, sendbuf, recvbuf, op, 0):
            Intracomm.Allreduce(self, sendbuf, recvbuf, op)

    def Reduce(self, sendbuf, recvbuf, op=SUM, int root=0):
        if not reduce_whole(self, PC_REDUCE, sendbuf, recvbuf, op, root):
            Intracomm.Reduce(self, sendbuf, recvbuf, op, root)

    def Scan(self, sendbuf, recvbuf, op=SUM):
        if not reduce_whole(self, PC_SCAN, sendbuf, recvbuf, op, 0):
            Intracomm.Scan(self, sendbuf, recvbuf, op)

    def Exscan(self, sendbuf, recvbuf, op=SUM):
        if not reduce_whole(self, PC_SCAN, sendbuf, recvbuf, op, 0, True):
            Intracomm.Exscan(self, sendbuf, recvbuf, op)

    def Reduce_scatter_block(self, sendbuf, recvbuf, op=SUM):
        if not reduce_scatter(self, sendbuf, recvbuf, None, op, True):
            Intracomm.Reduce_scatter_block(self, sendbuf, recvbuf, op)

    def Reduce_scatter(self, sendbuf, recvbuf, recvcounts=None, op=SUM):
        if recvcounts is None and isinstance(op, Op):
            recvcounts = counts_of_all(self, sendbuf, recvbuf)
        if not reduce_scatter(self, sendbuf, recvbuf, recvcounts, op, False):
            Intracomm.Reduce_scatter(self, sendbuf, recvbuf, recvcounts, op)
