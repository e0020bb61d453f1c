"""Decides which MPI communicators are backed by a pycollective communicator, and from when."""

import functools
import weakref

from mpi4py import MPI

import pycollective as pc
from pycollective._core import IDLE_HOOKS
from pycollective._transports import mpi
from pycollective.mpi._collectives import Path, is_calling

# Joining takes milliseconds, which a communicator that is made for a few calls would not win back.
CALLS_BEFORE_JOINING = 64
# Each holds a thread, sockets and shared memory, and MPI programs may keep thousands.
MOST_COMMUNICATORS = 16

_joined: weakref.WeakSet[pc.Communicator] = weakref.WeakSet()
_KEY = MPI.Comm.Create_keyval(delete_fn=lambda comm, key, path: path.close())


def path_of(comm: MPI.Intracomm) -> Path:
    path = comm.Get_attr(_KEY)
    if not isinstance(path, Path):
        wait = 0 if comm == MPI.COMM_WORLD else CALLS_BEFORE_JOINING
        path = Path(comm.rank, comm.size, _join if comm.size > 1 else None, wait)
        comm.Set_attr(_KEY, path)
    return path


def _join(accelerated: MPI.Intracomm) -> pc.Communicator | None:
    """Joins if the ranks share a host. Between hosts, messages would go through MPI anyway."""
    comm = MPI.Intracomm(accelerated)
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    willing = bytearray([host.size == comm.size and len(_joined) < MOST_COMMUNICATORS])
    host.Free()
    comm.Allreduce(MPI.IN_PLACE, [willing, MPI.C_BOOL], MPI.LAND)
    if not willing[0]:
        return None
    communicator = pc.from_mpi(comm)
    if not communicator._group.has_slots:
        communicator.close()
        return None
    _make_progress_on_any_thread()
    _joined.add(communicator)
    return communicator


@functools.cache
def _make_progress_on_any_thread() -> None:
    """Lets a wait drive MPI from whichever thread is in an accelerated call.

    Without MPI_THREAD_MULTIPLE, waits otherwise call MPI from the first thread only.
    """
    if not mpi.is_thread_safe():
        IDLE_HOOKS.append(lambda: mpi.make_progress() if is_calling() else None)
