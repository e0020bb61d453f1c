"""Speeds up the collectives of a program that is written for mpi4py.

The only change to the program is a call of `accelerate` on its communicator. Or leave it as it is,
and run it with `python -m pycollective.mpi script.py`.
"""

from typing import TYPE_CHECKING, TypeVar

from pycollective._comm import process_exit

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["accelerate"]

_Comm = TypeVar("_Comm", bound="MPI.Intracomm")


def accelerate(comm: _Comm) -> _Comm:
    """Returns an mpi4py communicator whose blocking collectives run on pycollective.

    Every rank of `comm` must call it. The collectives keep mpi4py's meaning. Everything else goes
    to MPI, as do all calls of a communicator that spans hosts. Communicators that are made from
    the result, as by `Split`, are accelerated too.

    In any one collective call, all ranks must use an accelerated object, or none.

    Parameters
    ----------
    comm : mpi4py.MPI.Intracomm
        The communicator, such as `MPI.COMM_WORLD`.

    Returns
    -------
    mpi4py.MPI.Intracomm
        The same MPI communicator, as an instance of a subclass of its class. Its attribute
        `accelerated_calls` counts the calls that have run on pycollective.

    Raises
    ------
    TypeError
        If `comm` is not an intracommunicator.
    ValueError
        If `comm` is null or freed.

    Examples
    --------
    On rank 0 of 2 ranks, under mpirun:

    >>> import numpy as np
    >>> from mpi4py import MPI
    >>> import pycollective.mpi
    >>> comm = pycollective.mpi.accelerate(MPI.COMM_WORLD)
    >>> x = np.ones(3)
    >>> comm.Allreduce(MPI.IN_PLACE, x)
    >>> x, comm.accelerated_calls
    (array([2., 2., 2.]), 1)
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
