"""Times an 8 B allreduce in which one of two ranks is late, against MPICH, Open MPI and Intel MPI.

    python bench/late.py

A time runs from the late rank's arrival to the other's return, on the host's clock. It is the
median of many calls, in which the libraries take turns. The script rewrites a table of
docs/performance.md, and exits with status 1 if a target is missed.
"""

import json
import subprocess
import sys
import time

import numpy as np
import peers
from host import cell, ratio
from report import Targets, publish, table

import pycollective as pc

AWAKE, ASLEEP = (0.003, 0.03), 0.1  # seconds late
CALLS = 31


def time_delays():
    """Runs on each of two ranks. Rank 0 prints a line of JSON for each delay."""
    from mpi4py import MPI

    comm, x, out = pc.init(), np.ones(1), np.empty(1)
    calls = {
        "ours": lambda: comm.allreduce(x, out=out),
        "peer": lambda: MPI.COMM_WORLD.Allreduce(x, out),
    }
    for delay in (*AWAKE, ASLEEP):
        stamps = np.empty((len(calls), CALLS))
        for turn in range(CALLS):
            for row, call in enumerate(calls.values()):
                call()
                arrival = time.perf_counter() + delay
                while comm.rank == 0 and (now := time.perf_counter()) < arrival:
                    pass
                call()
                stamps[row, turn] = time.perf_counter() if comm.rank else now
        arrivals, returns = comm.allgather(stamps)
        if comm.rank == 0:
            seconds = dict(zip(calls, np.median(returns - arrivals, axis=1), strict=True))
            print(json.dumps({"delay": delay, "seconds": seconds}))


def main():
    rows, targets, cells = [], Targets(), {}
    for peer in peers.available():
        if peer != "Gloo":
            start, env = peers.command(peer, 2)
            output = subprocess.check_output([*start, __file__, "rank"], env=env, text=True)
            rows += [json.loads(line) | {"peer": peer} for line in output.splitlines()]
    for delay in (*AWAKE, ASLEEP):
        row = min((row for row in rows if row["delay"] == delay), key=ratio)
        name = f"{delay * 1e3:g} ms late"
        if delay == ASLEEP:
            targets.at_most(f"{name}, µs", row["seconds"]["ours"] * 1e6, 100)
        else:
            targets.at_most(f"{name}, our time over {row['peer']}'s", 1 / ratio(row), 1.5)
        cells[name] = cell(row)
    publish("performance.md", "late", table(["", *cells], [["allreduce, 8 B", *cells.values()]]))
    targets.finish()


if __name__ == "__main__":
    time_delays() if sys.argv[1:] else main()
