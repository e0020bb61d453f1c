"""Measures jobs of a cluster's shape, on network namespaces.

    python bench/cluster.py [traffic] [broadcast]    # as root, with iproute2

`traffic` counts the bytes that a host of several ranks sends in one allreduce. `broadcast` times a
broadcast and a reduce on up to 32 hosts. The script rewrites two tables of docs/network.md, and
exits with status 1 if a target is missed.
"""

import functools
import json
import sys
import time
from pathlib import Path

import numpy as np
import shaped
from report import Targets, publish, table

import pycollective as pc
from pycollective._schedules import selection

KEYS = 100_000
SLOW_SHAPER, SLOW_BYTES_A_SECOND = "rate 50mbit burst 16k", shaped.BYTES_A_SECOND / 20
BROADCAST_BYTES, HOSTS = 4 << 20, (5, 8, 16, 32)

# Of two hosts with four ranks each: the ranks that take part, in their order.
PLACEMENTS = {
    "1 rank a host": [0, 4],
    "4 ranks a host": [0, 1, 2, 3, 4, 5, 6, 7],
    "the same, dealt round": [0, 4, 1, 5, 2, 6, 3, 7],
    "4 ranks and 1": [0, 1, 2, 3, 4],
}


def values():
    floats, words = np.ones(2_000_000, np.float32), [f"key{i:07}" for i in range(KEYS)]
    sparse = pc.Sparse(np.arange(KEYS) * 1000, np.ones(KEYS))
    return {
        "float32": (floats, "sum", None),
        '`"bfloat16"`': (floats, "sum", "bfloat16"),
        '`"int8"`': (floats, "sum", "int8"),
        "dict": (dict.fromkeys(words, 1.0), "sum", None),
        "the dict again": (dict.fromkeys(words, 2.0), "sum", None),
        "`Sparse`": (sparse, "sum", None),
        "set": (set(words), "union", None),
    }


def count_traffic():
    """Runs on each rank. Rank 0 prints the most MB that a host sent, for each placement."""
    world, counter = pc.init(), Path("/sys/class/net/eth0/statistics/tx_bytes")
    for ranks in PLACEMENTS.values():
        inside, row = world.rank in ranks, []
        comm = world.split(0 if inside else None, key=ranks.index(world.rank) if inside else 0)
        for x, op, compress in values().values():
            before = int(counter.read_text())
            world.barrier()
            if inside:
                comm.allreduce(x, op, compress=compress)
            world.barrier()
            row.append(world.allreduce(int(counter.read_text()) - before, "max") / 1e6)
        if world.rank == 0:
            print(json.dumps(row))


def traffic(targets):
    with shaped.hosts.network(2) as machines:
        rows = shaped.run([host for host in machines for _ in range(4)], [__file__, "rank"])
    names = list(values())
    for label, row in list(zip(PLACEMENTS, rows, strict=True))[1:]:
        for name, sent, alone in zip(names, row, rows[0], strict=True):
            targets.at_most(f"bytes of {name}, {label}, over 1 rank a host", sent / alone, 1.15)
    targets.at_most("bytes of int8 over float32", rows[0][2] / rows[0][0], 0.27)
    lines = [
        [label, *(f"{mb:.2f}" for mb in row)] for label, row in zip(PLACEMENTS, rows, strict=True)
    ]
    publish("network.md", "traffic", table(["MB", *names], lines))


def time_broadcasts():
    """Runs on each rank. Rank 0 prints the median seconds of each call, for each host count."""
    world, x = pc.init(), np.empty(BROADCAST_BYTES // 8)
    for hosts in HOSTS:
        comm, row = world.split(0 if world.rank < hosts else None), []
        for call, expected in (("broadcast", 1), ("reduce", hosts)) if comm else ():
            seconds, run = [], functools.partial(getattr(comm, call), x, out=x)
            for _ in range(4):  # the first opens the sockets
                x[:] = call == "reduce" or comm.rank == 0
                comm.barrier()
                start = time.perf_counter()
                result = run()
                seconds.append(comm.allreduce(time.perf_counter() - start, "max"))
                assert result is None or (result == expected).all()
            row.append(np.median(seconds[1:]))
        if world.rank == 0:
            print(json.dumps(row))


def broadcast(targets):
    with shaped.network(max(HOSTS), SLOW_SHAPER) as machines:
        rows = shaped.run(machines, [__file__, "root"])
    ratios = np.array(rows).T / (BROADCAST_BYTES / SLOW_BYTES_A_SECOND)
    lines = []
    for call, row in zip(("broadcast", "reduce"), ratios, strict=True):
        for hosts, ratio in zip(HOSTS, row, strict=True):
            targets.at_most(f"{call} on {hosts} hosts, over the wire's time", ratio, 1.25)
        lines.append([call, *(f"{ratio:.2f}" for ratio in row)])
    predicted = selection.cheapest(selection.Link().prices, "broadcast", 4096, 128 << 20)[1]
    floor = shaped.floor("broadcast", 4096, 128 << 20)
    targets.at_most("predicted for 128 MiB on 4,096 hosts", predicted / floor, 1.2)
    publish("network.md", "flat", table(["over the wire's time, by hosts", *HOSTS], lines))


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        count_traffic()
    elif sys.argv[1:] == ["root"]:
        time_broadcasts()
    else:
        targets = Targets()
        for part in (traffic, broadcast):
            if part.__name__ in sys.argv or not sys.argv[1:]:
                part(targets)
        targets.finish()
