"""Collective communication for Python, over shared memory, TCP or MPI.

`init` returns a `Communicator`, whose methods combine and move arrays, dicts and other values
between the ranks of a job. Start a script on two ranks with `pycollective run -n 2 script.py`, or
with mpirun, srun or torchrun. `run` starts the ranks from Python.

Examples
--------
On rank 0 of 2 ranks:

>>> import numpy as np
>>> import pycollective as pc
>>> comm = pc.init()
>>> comm.allreduce(np.ones(3))
array([2., 2., 2.])
"""

from pycollective._comm.communicator import Communicator
from pycollective._comm.elastic import elastic
from pycollective._comm.start import connect, from_mpi, init, join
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
    "elastic",
    "from_mpi",
    "init",
    "join",
    "run",
]
