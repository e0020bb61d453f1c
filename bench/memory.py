"""Measures the extra memory that an allreduce in place takes, and the shared memory of many ranks.

python bench/memory.py
"""

import resource
import sys
import threading
import time

import numpy as np
from report import Targets

import pycollective as pc
from pycollective._core import segment_size


def extra_memory(comm):
    x = np.ones(1 << 27)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    comm.allreduce(x, out=x)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return grown / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def pair_rate(comm, finished):
    """Returns the bytes a second each way between ranks 0 and 1, while the other ranks sleep."""
    x, out, times = np.ones(1 << 17), np.empty(1 << 17), []
    comm.barrier()
    for _ in range(200 if comm.rank < 2 else 0):
        start = time.perf_counter()
        comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank, out=out)
        times.append(time.perf_counter() - start)
    finished.wait()
    return times and x.nbytes / np.median(times)


def pair_rate_among(comm, ranks):
    return comm.run_threads(pair_rate, ranks, args=(threading.Barrier(ranks),))[0]


targets = Targets()
for transport in ("shm", "tcp"):
    extra = max(pc.run(extra_memory, 2, transport=transport))
    targets.at_most(f"MiB more a rank for 1 GiB in place on {transport}", extra, 64)
for ranks in (16, 64, 256):
    size = segment_size(ranks, True) / ranks / (1 << 20)
    targets.at_most(f"MiB of shared memory a rank, at {ranks} ranks", size, 1.05)
alone, among = (pc.run(pair_rate_among, 1, (ranks,))[0] for ranks in (2, 64))
print(f"1 MiB each way: {alone / 1e9:.2f} GB/s on 2 ranks, {among / 1e9:.2f} between 2 of 64")
targets.at_least("speed of a pair among 64 ranks, over that of 2 ranks", among / alone, 0.5)
targets.finish()
