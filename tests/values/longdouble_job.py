"""Two ranks whose longdouble differs; with --pretend, rank 1 only says that it does."""

import os
import sys
import types

import numpy as np
import pytest

import pycollective as pc
from pycollective._bootstrap import job

if "--pretend" in sys.argv:
    job.LONGDOUBLE_BITS += int(os.environ["PYCOLLECTIVE_RANK"])
world = pc.init()
other = 1 - world.rank


def calls(x):
    record = np.zeros(2, [("a", "i4"), ("b", [("c", x.dtype, 2)])])
    for value in (x, x[0], (1, x), {"a": x[0]}, {"a": x}):
        yield lambda comm, value=value: comm.allreduce(value)
    yield lambda comm: comm.allreduce(pc.Sparse([1, 2], x))
    yield lambda comm: comm.allreduce({x[0]: 1})
    yield lambda comm: comm.allreduce(x, "concat")
    yield lambda comm: comm.allreduce(x, np.add)
    yield lambda comm: comm.reduce_scatter(x)
    yield lambda comm: comm.scan(x)
    yield lambda comm: comm.alltoall(x)
    yield lambda comm: comm.alltoall(record)
    held = types.SimpleNamespace(x=x), types.SimpleNamespace(x=x[0]), (lambda x=x: x)
    for value in (x, x[0], x.astype(x.dtype.newbyteorder()), [x], record, *held):
        yield lambda comm, value=value: comm.allgather(value)
        yield lambda comm, value=value: comm.gather(value)
        yield lambda comm, value=value: comm.send(value, other)


for dtype in (np.longdouble, np.clongdouble):
    for call in calls(np.ones(2, dtype)):
        comm = world.split(0)
        with pytest.raises(TypeError, match="longdouble cannot be sent"):
            call(comm)
        world.barrier()
assert world.allreduce(np.full(3, 1.5)).tolist() == [3, 3, 3]
print("all were refused")
