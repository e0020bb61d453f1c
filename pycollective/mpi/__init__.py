"""For programs written against mpi4py.

comm = pycollective.mpi.accelerate(MPI.COMM_WORLD)
"""

from typing import TYPE_CHECKING, TypeVar

from pycollective._comm import process_exit

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["accelerate"]

_Comm = TypeVar("_Comm", bound="MPI.Intracomm")


def accelerate(comm: _Comm) -> _Comm:
    """The same MPI communicator, as an object whose blocking collectives run on pycollective.

    Every rank of `comm` must call it. The collectives keep mpi4py's meaning, and everything else
    goes to MPI, as do all calls of a communicator that spans hosts. Communicators made from the
    result are accelerated too. Its `accelerated_calls` counts the calls that ran here.

    In any one collective call, all ranks must use an accelerated object, or none.
    """
    if not isinstance(comm, process_exit.load_mpi().Intracomm):
        raise TypeError(
            "accelerate takes an mpi4py intracommunicator such as MPI.COMM_WORLD, not "
            f"{type(comm).__name__}."
        )
    if not comm:
        raise ValueError("accelerate was given a null or freed communicator.")
    from pycollective.mpi import _communicators  # not before now, since importing it starts MPI

    return _communicators.wrap(comm, join_now=True)
