"""A rank of the elastic job of churn.py and faults.py. It tells them of every step.

A step is in integers, so its result is the same at any rank count, and depends on every row and on
every step before. It changes the state twice, with a collective call between.
"""

import json
import os
import sys
import time
import zlib

import numpy as np
import psutil

import pycollective as pc

ROWS, WIDTH = 16, 1024
# After each change come some steps without a pause, so that a fault finds the ranks inside a call.
BURST, PAUSE = 15, "0.01"
DATA = np.random.default_rng(0).integers(2**63, size=(ROWS, WIDTH), dtype=np.uint64)


def initial():
    return {"w": np.ones(WIDTH, np.uint64), "step": 0, "lineage": 0}


def advance(w, step, rows, total):
    """Takes a step in place. `total` sums an array over the ranks."""
    w += total(((rows ^ w) * np.uint64(2 * step + 3)).sum(axis=0))
    w ^= np.roll(total(((rows + w) >> np.uint64(7)).sum(axis=0)), 1)


def usage(inherited=0):
    process = psutil.Process()
    return [process.memory_info().rss / 2**20 - inherited, process.num_threads(), process.num_fds()]


def main(folder, name):
    events = os.open(f"{folder}/events", os.O_WRONLY)
    inherited, *_ = usage()  # a forked rank holds the ledger, which grows with every step

    def tell(kind, **facts):
        line = json.dumps({"kind": kind, "pid": os.getpid(), "time": time.monotonic(), **facts})
        os.write(events, f"{line}\n".encode())

    def work(comm, state):
        members, rows, first = comm.allgather(os.getpid()), DATA[comm.shard(ROWS)], state.step
        tell("start", step=first, address=comm.address)
        while not comm.allreduce(os.path.exists(f"{folder}/finish"), "or"):
            advance(state.w, state.step, rows, comm.allreduce)
            parent = state.lineage  # it tells apart the same step of different members
            state.step, state.lineage = state.step + 1, hash((parent, *members))
            state.commit()
            facts = {"step": state.step, "digest": zlib.crc32(state.w), "parent": parent}
            tell("step", **facts, members=members)
            if state.step == first + 5:
                tell("usage", size=comm.size, usage=usage(inherited))
            if state.step > first + BURST:
                time.sleep(float(os.environ.get("BENCH_PAUSE", PAUSE)))
        return state.step, zlib.crc32(state.w)

    tell("hello", name=name)
    step, digest = pc.elastic(work, initial())
    tell("result", step=step, digest=digest)


if __name__ == "__main__":
    main(*sys.argv[1:])
