# Bcast, Scatter, Gather and Allgather of buffers. Ranks may describe the same data by different
# datatypes, so all of it travels as bytes, and every good call is ours.

cdef int give_block(Round round, int block, Message m, int index) except -1:
    if m.direct:
        round.give(block, m.start_of(index), m.size_of(index))
    else:
        data = m.pack(index)
        round.keep(data)
        round.give(block, data_of(data), len(data))
    return 0


cdef bint would_clobber(Round round, int block, const char *target) noexcept:
    """Would taking a block there overwrite one that this rank gives?"""
    cdef bint gives_all = round.collective == PC_SCATTER
    cdef int own = 0 if round.collective == PC_BROADCAST else round.path.rank
    for given in range(0 if gives_all else own, round.count if gives_all else own + 1):
        source = round.blocks[given].source
        if source and (given != block or source != target) and overlap(
                source, round.headers[given].size, target, round.headers[block].size):
            return True
    return False


cdef object take_block(Round round, int block, Message m, int index):
    """Returns None, or the array that the block goes to on its way to `m`."""
    cdef Py_ssize_t size = round.headers[block].size
    if not size or (m.direct and size <= m.size_of(index) and not would_clobber(round, block, m.start_of(index))):
        round.take(block, m.start_of(index))
        return None
    data = new_bytes(size)
    round.take(block, data_of(data))
    return data


cdef int copy_received(data, Message m, int index) except -1:
    """Copies a received block to its place. As in MPI_Recv, it may be shorter than the room, but not longer."""
    if len(data) > m.size_of(index):
        raise MPI.Exception(MPI.ERR_TRUNCATE)
    if not m.direct:
        return m.unpack(data, index)
    if len(data):
        memcpy(m.start_of(index), data_of(data), len(data))
    return 0


cdef inline Message read_all(spec, bint writable, Path path, bint vector):
    return read_vector(spec, writable, path.size) if vector else read_blocks(spec, writable, path.size)


cdef bint broadcast(comm, buf, int root) except -1:
    cdef Path path = path_for(comm, root)
    if path is None:
        return False
    try:
        m = read_blocks(buf, path.rank != root)
    except Exception:
        return False
    if not path.takes(comm):
        return False
    cdef Round round = Round.__new__(Round, path, PC_BROADCAST, root)
    if path.rank == root:
        give_block(round, 0, m, 0)
        round.blocks.out = <char *>round.blocks.source  # which spares it a copy of its own
    round.exchange_headers(PC_BROADCAST)
    data = None if path.rank == root else take_block(round, 0, m, 0)
    round.exchange_blocks(PC_BROADCAST, (m, data))
    if data is not None:
        copy_received(data, m, 0)
    return True


cdef bint scatter(comm, sendbuf, recvbuf, int root, bint vector) except -1:
    cdef Path path = path_for(comm, root)
    cdef Message send = None, recv = None
    if path is None:
        return False
    try:
        if path.rank == root:
            send = read_all(sendbuf, False, path, vector)
        if path.rank != root or not is_in_place(recvbuf):
            recv = read_blocks(recvbuf, True)
    except Exception:
        return False
    if not path.takes(comm):
        return False
    cdef Round round = Round.__new__(Round, path, PC_SCATTER, root)
    for rank in range(path.size if path.rank == root else 0):
        if rank != root or recv is not None:
            give_block(round, rank, send, rank)
    round.exchange_headers(PC_SCATTER)
    data = None if recv is None else take_block(round, path.rank, recv, 0)
    round.exchange_blocks(PC_SCATTER, (send, recv, data))
    if data is not None:
        copy_received(data, recv, 0)
    return True


cdef bint collect(comm, int collective, sendbuf, recvbuf, int root, bint vector) except -1:
    cdef Path path = path_for(comm, root)
    cdef Message send = None, recv = None
    cdef list detours = []
    if path is None:
        return False
    try:
        if collective == PC_ALLGATHER or path.rank == root:
            recv = read_all(recvbuf, True, path, vector)
        if recv is None or not is_in_place(sendbuf):
            send = read_blocks(sendbuf, False)
    except Exception:
        return False
    if not path.takes(comm):
        return False
    cdef Round round = Round.__new__(Round, path, collective, root)
    if send is not None:
        give_block(round, path.rank, send, 0)
    elif collective == PC_ALLGATHER:
        give_block(round, path.rank, recv, path.rank)
    round.exchange_headers(collective)
    for rank in range(0 if recv is None else path.size):
        if rank != path.rank or send is not None:
            data = take_block(round, rank, recv, rank)
            if data is not None:
                detours.append((data, rank))
    round.exchange_blocks(collective, (send, recv, detours))
    for data, index in detours:
        copy_received(data, recv, index)
    return True


cdef bint barrier(comm) except -1:
    cdef Path path = path_for(comm)
    cdef char nothing = 0
    cdef pc_block block = pc_block(&nothing, &nothing, 0, 0)
    if path is None or not path.takes(comm):
        return False
    path.run(PC_BARRIER, PC_ALLREDUCE, 0, 0, 0, &block)
    path.calls += 1
    return True


class Movement(Intracomm):
    def Barrier(self):
        if not barrier(self):
            Intracomm.Barrier(self)

    def barrier(self):
        if not barrier(self):
            Intracomm.barrier(self)

    def Bcast(self, buf, int root=0):
        if not broadcast(self, buf, root):
            Intracomm.Bcast(self, buf, root)

    def Scatter(self, sendbuf, recvbuf, int root=0):
        if not scatter(self, sendbuf, recvbuf, root, False):
            Intracomm.Scatter(self, sendbuf, recvbuf, root)

    def Scatterv(self, sendbuf, recvbuf, int root=0):
        if not scatter(self, sendbuf, recvbuf, root, True):
            Intracomm.Scatterv(self, sendbuf, recvbuf, root)

    def Gather(self, sendbuf, recvbuf, int root=0):
        if not collect(self, PC_GATHER, sendbuf, recvbuf, root, False):
            Intracomm.Gather(self, sendbuf, recvbuf, root)

    def Gatherv(self, sendbuf, recvbuf, int root=0):
        if not collect(self, PC_GATHER, sendbuf, recvbuf, root, True):
            Intracomm.Gatherv(self, sendbuf, recvbuf, root)

    def Allgather(self, sendbuf, recvbuf):
        if not collect(self, PC_ALLGATHER, sendbuf, recvbuf, 0, False):
            Intracomm.Allgather(self, sendbuf, recvbuf)

    def Allgatherv(self, sendbuf, recvbuf):
        if not collect(self, PC_ALLGATHER, sendbuf, recvbuf, 0, True):
            Intracomm.Allgatherv(self, sendbuf, recvbuf)

    def Alltoall(self, sendbuf, recvbuf):
        if not alltoall(self, sendbuf, recvbuf, EQUAL):
            Intracomm.Alltoall(self, sendbuf, recvbuf)

    def Alltoallv(self, sendbuf, recvbuf):
        if not alltoall(self, sendbuf, recvbuf, COUNTED):
            Intracomm.Alltoallv(self, sendbuf, recvbuf)

    def Alltoallw(self, sendbuf, recvbuf):
        if not alltoall(self, sendbuf, recvbuf, TYPED):
            Intracomm.Alltoallw(self, sendbuf, recvbuf)
