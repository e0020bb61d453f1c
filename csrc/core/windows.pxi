# A shared window: the memory of comm.empty. It is unmapped when the last array over it goes.

@cython.final
cdef class Window:
    cdef pc_window window

    def __cinit__(self, int fd, uint64_t identity, size_t size):
        cdef void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
        if memory == MAP_FAILED:
            raise_errno(errno)
        self.window.id, self.window.memory, self.window.size = identity | 1, <char *>memory, size
        pc_window_add(&self.window)

    def __dealloc__(self):
        if self.window.memory:
            pc_window_remove(&self.window)
            munmap(self.window.memory, self.window.size)

    def part(self, size_t start, size_t size):
        """A uint8 array over some of it."""
        assert start + size <= self.window.size
        array = bytes_at(self.window.memory + start, size)
        cnp.set_array_base(array, self)
        return array


WINDOW_BYTES = PC_WINDOW_BYTES
