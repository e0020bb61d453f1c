"""Collective communication for Python, over shared memory, TCP or MPI.

import pycollective as pc

comm = pc.init()
total = comm.allreduce(x)
"""

from pycollective._comm.communicator import Communicator
from pycollective._comm.start import connect, from_mpi, init
from pycollective._errors import CollectiveError, CollectiveTimeout, MismatchError, PeerError
from pycollective._launch.function import run
from pycollective._schedules.selection import algorithms
from pycollective._values.sparse import Sparse
from pycollective._version import VERSION

__version__ = VERSION
del VERSION

__all__ = [
    "CollectiveError",
    "CollectiveTimeout",
    "Communicator",
    "MismatchError",
    "PeerError",
    "Sparse",
    "algorithms",
    "connect",
    "from_mpi",
    "init",
    "run",
]
