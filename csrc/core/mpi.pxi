# An engine's end of the MPI transport.

# Requests that could not be finished, and the memory that MPI may still read or write for them.
cdef list abandoned = []


@cython.final
cdef class MpiTransport:
    cdef pc_mpi handle

    def __cinit__(self, addresses, uintptr_t comm, uintptr_t byte, uint64_t identity, int threads):
        cdef uintptr_t[6] functions = addresses
        pc_mpi_open(&self.handle, functions, comm, byte, identity, threads)
