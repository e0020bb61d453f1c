"""Measures calls over a long link: 200 Mbit and 25 ms each way, between two hosts.

    python bench/long_links.py    # as root, with iproute2

The script rewrites a table of docs/network.md, and exits with status 1 if a target is missed.
"""

import itertools
import json
import sys
import time

import numpy as np
import shaped
from report import Targets, publish, table

import pycollective as pc
from pycollective import train
from tests import long_link

DELAY, BYTES_A_SECOND, LONG_BYTES = 0.025, 25e6, 40_000_000
LONG = "allreduce of 40 MB, over the wire's time"
ITERATION = "an iteration of `minimize` on 60 variables"
MOST_CROSSINGS = {
    "a dict of 500 keys, fresh": 2,
    "the same, repeated": 2,
    "a `Sparse` of 500": 2,
    '1,000 floats with `"bfloat16"`': 2,
    ITERATION: 1,
}


def seconds(comm, call, repeats):
    """The median time of a call on the slowest rank, after one that opens the sockets."""
    stamps = []
    for _ in range(repeats + 2):
        stamps.append(time.perf_counter())
        call()
    return comm.allreduce(float(np.median(np.diff(stamps)[1:])), "max")


def iteration_seconds(comm):
    """A mean, since ranks that start apart take turns to wait for twice the delay and for none."""
    scales, stamps = np.linspace(1, 3, 60), []
    train.minimize(
        lambda w: (scales @ (w - 1) ** 2 / 2, scales * (w - 1)),
        np.zeros(60),
        comm,
        callback=lambda _: stamps.append(time.perf_counter()),
    )
    return comm.allreduce(float(np.mean(np.diff(stamps))), "max")


def measure():
    """Runs on each rank."""
    comm, numbers = pc.init(), itertools.count()
    long, out = np.ones(LONG_BYTES // 8), np.empty(LONG_BYTES // 8)
    wire = seconds(comm, lambda: comm.allreduce(long, out=out), 3) / (LONG_BYTES / BYTES_A_SECOND)
    assert (out == comm.size).all()
    kept, sparse = dict.fromkeys(range(500), 1.0), pc.Sparse(np.arange(500) * 1000, np.ones(500))
    calls = [
        lambda: comm.allreduce({f"key{next(numbers)}": 1.0 for _ in range(500)}),
        lambda: comm.allreduce(kept),
        lambda: comm.allreduce(sparse),
        lambda: comm.allreduce(np.ones(1000), compress="bfloat16"),
    ]
    times = [*(seconds(comm, call, 9) for call in calls), iteration_seconds(comm)]
    if comm.rank == 0:
        print(json.dumps([wire, *(one / DELAY for one in times)]))


def main():
    targets, columns = Targets(), []
    with long_link.network(DELAY, BYTES_A_SECOND) as machines:
        for ranks in (1, 2):
            placement = [host for host in machines for _ in range(ranks)]
            ((wire, *crossings),) = shaped.run(placement, [__file__, "rank"])
            targets.at_most(f"{LONG}, {ranks} a host", wire, 1.15)
            for (name, most), count in zip(MOST_CROSSINGS.items(), crossings, strict=True):
                targets.at_most(f"whole crossings of {name}, {ranks} a host", round(count), most)
            columns.append([f"{figure:.2f}" for figure in (wire, *crossings)])
    names = [LONG, *(f"{name}, in crossings" for name in MOST_CROSSINGS)]
    rows = list(zip(names, *columns, strict=True))
    publish("network.md", "long", table(["", "1 rank a host", "2 ranks a host"], rows))
    targets.finish()


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["rank"] else main()
