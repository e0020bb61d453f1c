"""Connects csrc/transports/mpi.h to the C functions of the MPI that mpi4py has loaded.

They take a third of the time of mpi4py's methods, and need no GIL.
"""

from typing import TYPE_CHECKING

from pycollective._core import MpiTransport
from pycollective._transports import mpi

if TYPE_CHECKING:
    from mpi4py import MPI

NAMES = ("MPI_Isend", "MPI_Irecv", "MPI_Test", "MPI_Cancel", "MPI_Iprobe", "MPI_Error_string")


def is_available() -> bool:
    return all(map(mpi.function_address, NAMES))


def open_on(comm: "MPI.Intracomm", identity: int, threads: int) -> MpiTransport:
    addresses = list(map(mpi.function_address, NAMES))
    return MpiTransport(addresses, comm.handle, mpi.load().BYTE.handle, identity, threads)
