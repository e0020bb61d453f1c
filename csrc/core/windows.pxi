# The memory of comm.empty. It is unmapped when the last array over it goes.

@cython.final
cdef class Region:
    cdef pc_region region

    def __cinit__(self, int fd, uint64_t identity, size_t size):
        cdef void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
        if memory == MAP_FAILED:
            raise_errno(errno)
        self.region.id, self.region.memory, self.region.size = identity | 1, <char *>memory, size
        pc_region_add(&self.region)

    def __dealloc__(self):
        if self.region.memory:
            pc_region_remove(&self.region)
            munmap(self.region.memory, self.region.size)

    def part(self, size_t start, size_t size):
        """A uint8 array over some of it."""
        assert start + size <= self.region.size
        array = bytes_at(self.region.memory + start, size)
        cnp.set_array_base(array, self)
        return array


REGION_BYTES = PC_REGION_BYTES
