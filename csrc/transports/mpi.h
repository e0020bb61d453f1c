/* The MPI transport: MPI_Isend and MPI_Irecv, on an MPI communicator of our own.
 *
 * The functions and handles are those of the library that mpi4py has loaded, so one binary serves
 * every MPI. A handle is an int in some and a pointer in others; either is passed in a register, and
 * fits in a zeroed uintptr_t. */
#pragma once
#include "transports/transport.h"

typedef uintptr_t pc_mpi_handle;
typedef int (*pc_mpi_post)(void *data, int count, pc_mpi_handle type, int peer, int tag, pc_mpi_handle comm,
                           pc_mpi_handle *request);

typedef struct {
    pc_transport transport;
    pc_mpi_post isend, irecv;
    int (*test)(pc_mpi_handle *request, int *done, void *status);
    int (*cancel)(pc_mpi_handle *request);
    int (*iprobe)(int peer, int tag, pc_mpi_handle comm, int *found, void *status);
    int (*error_string)(int error, char *text, int *length);
    pc_mpi_handle comm, byte;
    int first_tag;
    int threads;        /* how many consecutive ranks of ours each MPI rank holds */
    bool has_abandoned; /* MPI may still read or write the memory of a failed call */
} pc_mpi;

/* `functions` are the addresses of the six above, in that order. */
void pc_mpi_open(pc_mpi *mpi, const uintptr_t *functions, pc_mpi_handle comm, pc_mpi_handle byte, uint64_t identity,
                 int threads);
