"""Turns the errors of a command's ranks into a message and an exit status, with no traceback."""

import sys
from collections.abc import Callable

import pycollective as pc

BAD_INPUT = (ValueError, OSError, MemoryError, pc.MismatchError)  # every rank raises these


def report(comm: pc.Communicator, command: str, error: Exception) -> int:
    """Prints bad input on rank 0, and returns the exit status. Collective."""
    if comm.rank == 0:
        print(f"pycollective {command}: error: {error}", file=sys.stderr, flush=True)
    comm.barrier()  # mpirun ends all ranks as soon as one has failed
    return 2


def on_all_ranks(comm: pc.Communicator, command: str, job: Callable[[], None]) -> int:
    """Runs `job` and returns the exit status."""
    try:
        job()
    except BAD_INPUT as error:
        return report(comm, command, error)
    except pc.CollectiveError as error:
        print(f"pycollective {command}: rank {comm.rank}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
