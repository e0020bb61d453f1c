"""Measures the time and the sockets that joining a job takes, as the number of ranks grows.

    python bench/joining.py

The ranks are running already, and join a second job over TCP on loopback. With few cores the time
on the clock is the sum of all their work, so a rank's own CPU time is what shows the growth.
The script rewrites a table of docs/network.md.
"""

import math
import socket
import time

import numpy as np
import psutil
from report import Targets, figure, publish, table

import pycollective as pc

RANKS = [4, 8, 16, 32, 64, 128]


def join(world, port):
    process = psutil.Process()
    world.barrier()
    before = [process.num_fds(), time.process_time(), time.perf_counter()]
    address = f"127.0.0.1:{port}"
    with pc.connect(
        address, size=world.size, rank=world.rank, token="bench", transport="tcp"
    ) as comm:
        comm.allreduce(1)
        times = [time.process_time(), time.perf_counter()]
        time.sleep(2)  # lets the connections that only served to join close
        after = [process.num_fds(), *times]
        time.sleep(1)
        world.barrier()
    return np.subtract(after, before)


if __name__ == "__main__":
    targets, columns = Targets(), []
    for ranks in RANKS:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        # On shared memory the outer barrier would open sockets too, all to the last rank to arrive.
        sockets, cpu, clock = np.transpose(pc.run(join, ranks, args=(port,), transport="tcp"))
        times = map(figure, np.array([cpu[1:].mean(), cpu[0], clock.max()]) * 1e3)
        columns.append([f"{sockets.mean():.0f}", f"{sockets.max():.0f}", *times])
        targets.at_most(
            f"most sockets of {ranks} ranks, over log₂", sockets.max() / math.log2(ranks), 6
        )
    labels = ["sockets a rank, mean", "most", "CPU ms a rank, mean", "rank 0's", "ms on the clock"]
    lines = [[label, *row] for label, row in zip(labels, zip(*columns, strict=True), strict=True)]
    publish("network.md", "joining", table(["ranks", *RANKS], lines))
    targets.finish()
