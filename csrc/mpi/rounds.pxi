# A round moves blocks of bytes whose sizes only their senders know: first a header for each, then
# the blocks that were too long to be inline in their headers.

cdef enum:
    HEADER_BYTES = 40  # a header then shares its cache line with its slot's sequence number
    NO_BLOCK = -1

cdef struct BlockHeader:
    Py_ssize_t size
    char data[HEADER_BYTES]


@cython.final
@cython.freelist(4)
@cython.no_gc
cdef class Round:
    """Senders `give`, all `exchange_headers`, receivers `take`, and all `exchange_blocks`."""

    cdef Path path
    cdef int collective, root, count
    cdef pc_block *blocks
    cdef BlockHeader *headers
    cdef list kept  # copies that were made to be given

    def __cinit__(self, Path path, int collective, int root):
        self.path, self.collective, self.root = path, collective, root
        self.count = 1 if collective == PC_BROADCAST else path.size
        self.blocks = <pc_block *>calloc(self.count, 2 * sizeof(pc_block) + sizeof(BlockHeader))
        if not self.blocks:
            raise MemoryError
        self.headers = <BlockHeader *>(self.blocks + 2 * self.count)

    def __dealloc__(self):
        free(self.blocks)

    cdef inline void give(self, int block, const char *data, Py_ssize_t size) noexcept:
        self.blocks[block].source, self.headers[block].size = data, size
        if 0 < size <= HEADER_BYTES:
            memcpy(self.headers[block].data, data, size)

    cdef int keep(self, owner) except -1:
        if self.kept is None:
            self.kept = []
        self.kept.append(owner)
        return 0

    cdef int exchange_headers(self, int name) except -1:
        cdef pc_block *blocks = self.blocks + self.count
        cdef char *headers = <char *>self.headers
        if self.collective in (PC_BROADCAST, PC_SCATTER):
            blocks[0] = pc_block(headers, headers, self.count * sizeof(BlockHeader), 0)
            return self.path.run(name, PC_BROADCAST, 0, self.root, 0, blocks)
        for rank in range(self.count):
            header = headers + rank * sizeof(BlockHeader)
            blocks[rank] = pc_block(header, header, sizeof(BlockHeader), 0)
        return self.path.run(name, PC_ALLGATHER, 0, self.root, 0, blocks)

    cdef inline void take(self, int block, char *target) noexcept:
        self.blocks[block].out = target
        if 0 < self.headers[block].size <= HEADER_BYTES:
            memcpy(target, self.headers[block].data, self.headers[block].size)

    cdef int exchange_blocks(self, int name, memory) except -1:
        """`memory` owns what is given and taken: after a failure, peers may still be using it."""
        cdef bint needed = False
        for block in range(self.count):
            if self.headers[block].size > HEADER_BYTES:
                self.blocks[block].size, needed = self.headers[block].size, True
        if needed:
            self.path.run(name, self.collective, 0, self.root, 0, self.blocks, (self.kept, memory))
        self.path.calls += 1
        return 0
