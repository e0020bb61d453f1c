"""Measures the extra memory that an allreduce in place takes.

python bench/memory.py
"""

import resource
import sys

import numpy as np
from report import Targets

import pycollective as pc


def extra_memory(comm):
    x = np.ones(1 << 27)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    comm.allreduce(x, out=x)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return grown / (1 << 20 if sys.platform == "darwin" else 1 << 10)


targets = Targets()
for transport in ("shm", "tcp"):
    extra = max(pc.run(extra_memory, 2, transport=transport))
    targets.at_most(f"MiB more a rank for 1 GiB in place on {transport}", extra, 64)
targets.finish()
