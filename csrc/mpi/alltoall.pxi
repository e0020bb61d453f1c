# Alltoall, Alltoallv, Alltoallw and alltoall. As in a Round, headers with the sizes go first.

@cython.final
@cython.freelist(4)
@cython.no_gc
cdef class Transpose:
    """All ranks `give` a block to each rank, `exchange_headers`, `take` one from each, and `exchange_blocks`."""

    cdef Path path
    cdef pc_block *blocks  # for each rank, and then from each; so too the headers and strides
    cdef pc_share_header *headers
    cdef pc_strides *strides  # NULL unless some block has gaps
    cdef size_t longest

    def __cinit__(self, Path path):
        self.path = path
        self.blocks = <pc_block *>calloc(2 * path.size, 2 * sizeof(pc_block) + sizeof(pc_share_header))
        if not self.blocks:
            raise MemoryError
        self.headers = <pc_share_header *>(self.blocks + 4 * path.size)

    def __dealloc__(self):
        free(self.blocks)
        free(self.strides)

    cdef char *reach(self, int block, Message m, int rank) except? NULL:
        """Returns the first byte of a message's block for `rank`, and notes how the rest lie if it has gaps."""
        cdef DatatypeInfo layout = m.layout_at(rank)
        cdef Py_ssize_t count = m.count_of(rank)
        if layout.dense or not m.size_of(rank):
            return m.start_of(rank)
        if not self.strides:
            self.strides = <pc_strides *>calloc(2 * self.path.size, sizeof(pc_strides))
            if not self.strides:
                raise MemoryError
        cdef pc_strides *strides = self.strides + block
        strides[0] = layout.strides
        if count > 1:
            strides.counts[strides.axes], strides.steps[strides.axes] = count, layout.extent
            strides.axes += 1
        self.longest = max(self.longest, <size_t>(PC_INLINE_SHARE_BYTES + 1))  # so that no block is inline
        return m.start_of(rank) + layout.offset

    cdef inline void give(self, int rank, const char *data, size_t size) noexcept:
        self.blocks[rank].source, self.blocks[rank].size = data, size
        self.longest = max(self.longest, size)

    cdef int exchange_headers(self) except -1:
        cdef int rank, size = self.path.size
        cdef pc_block *blocks = self.blocks + 2 * size
        for rank in range(size):
            self.headers[rank].length, self.headers[rank].longest = self.blocks[rank].size, self.longest
            if self.blocks[rank].size and self.longest <= PC_INLINE_SHARE_BYTES:
                memcpy(self.headers[rank].data, self.blocks[rank].source, self.blocks[rank].size)
        cdef pc_task task = share_headers_task(blocks, self.headers, self.path.rank, size)
        self.path.run_task(PC_ALLTOALL, 0, 0, &task)
        for rank in range(size, 2 * size):
            self.blocks[rank].size = self.headers[rank].length
            self.longest = max(self.longest, self.headers[rank].longest)
        return 0

    cdef inline Py_ssize_t size_from(self, int rank) noexcept:
        return self.blocks[self.path.size + rank].size

    cdef inline void take(self, int rank, char *target) noexcept:
        self.blocks[self.path.size + rank].out = target

    cdef int exchange_blocks(self) except -1:
        cdef int rank, size = self.path.size
        cdef pc_task task
        if self.longest > PC_INLINE_SHARE_BYTES:
            task = alltoall_task(self.blocks, self.path.rank, size, self.longest)
            task.strides = self.strides
            self.path.run_task(PC_ALLTOALL, 0, 0, &task)
        else:
            for rank in range(size, 2 * size):
                if self.blocks[rank].size:
                    memcpy(self.blocks[rank].out, self.headers[rank].data, self.blocks[rank].size)
        self.path.calls += 1
        return 0


cdef enum Blocks:
    EQUAL, COUNTED, TYPED


cdef inline Message read_for_all(spec, bint writable, Path path, Blocks kind):
    return read_typed(spec, writable, path.size) if kind == TYPED else read_all(spec, writable, path, kind == COUNTED)


cdef bint alltoall(comm, sendbuf, recvbuf, Blocks kind) except -1:
    cdef Path path = path_for(comm)
    cdef Message send, recv
    cdef int rank
    if path is None:
        return False
    try:
        recv = read_for_all(recvbuf, True, path, kind)
        send = recv if is_in_place(sendbuf) else read_for_all(sendbuf, False, path, kind)
    except Exception:
        return False
    if kind == TYPED:  # a library's transposes, each of which may win back the time to join
        path.calls_to_wait = 0
    if not path.takes(comm):
        return False
    cdef Transpose transpose = Transpose.__new__(Transpose, path)
    cdef bint apart = send is recv or not overlap(send.address, send.length, recv.address, recv.length)
    cdef list copies = [], detours = []
    for rank in range(path.size):
        if apart and send.is_reachable(rank):
            transpose.give(rank, transpose.reach(rank, send, rank), send.size_of(rank))
        else:
            data = send.pack(rank)
            copies.append(data)
            transpose.give(rank, data_of(data), len(data))
        if recv.is_reachable(rank):
            transpose.take(rank, transpose.reach(path.size + rank, recv, rank))
    transpose.exchange_headers()
    for rank in range(path.size):
        if transpose.size_from(rank) > (recv.size_of(rank) if recv.is_reachable(rank) else 0):
            data = new_bytes(transpose.size_from(rank))
            detours.append((data, rank))
            transpose.take(rank, data_of(data))
            if transpose.strides:
                transpose.strides[path.size + rank].axes = 0
    transpose.exchange_blocks()
    for data, index in detours:
        copy_received(data, recv, index)
    return True


cdef list transpose_pickles(Path path, list given):
    cdef Transpose transpose = Transpose.__new__(Transpose, path)
    cdef int rank
    for rank in range(path.size):
        transpose.give(rank, PyBytes_AsString(given[rank]), PyBytes_Size(given[rank]))
    transpose.exchange_headers()
    received = [given[rank] if rank == path.rank else PyBytes_FromStringAndSize(NULL, transpose.size_from(rank))
                for rank in range(path.size)]
    for rank in range(path.size):
        transpose.take(rank, PyBytes_AsString(received[rank]))
    transpose.exchange_blocks()
    return received
