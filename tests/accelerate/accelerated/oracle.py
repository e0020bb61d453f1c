"""For the cases that run inside an MPI job: bare mpi4py is the oracle."""

import contextlib

import numpy as np
from mpi4py import MPI

from pycollective.mpi import accelerate

bare = MPI.COMM_WORLD
comm = accelerate(bare)
rank, size = bare.rank, bare.size
last = size - 1


def values(count, dtype="f8"):
    """Small whole numbers, so that no order of operations rounds or overflows."""
    return np.random.default_rng([rank, count]).integers(0, 4, count).astype(dtype)


@contextlib.contextmanager
def taking(ours, communicator=comm):
    before = communicator.accelerated_calls
    yield
    assert (communicator.accelerated_calls > before) == ours


def same(call, *arrays, ours=True):
    """call(communicator, *copies of the arrays) must return and leave what it does under mpi4py."""
    expected, actual = ([array.copy("K") for array in arrays] for _ in range(2))
    result = call(bare, *expected)
    with taking(ours):
        assert repr(call(comm, *actual)) == repr(result)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
