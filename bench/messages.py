"""Times point-to-point messages between two ranks against MPICH, Open MPI and Intel MPI.

    python bench/messages.py

The method is that of host.py. The script rewrites a table of docs/performance.md, and exits with
status 1 if a target is missed.
"""

import json
import statistics
import subprocess
import sys

import numpy as np
import peers
from host import against_best, cell, ratio
from report import Targets, publish, table

import pycollective as pc
from pycollective._cli.bench_cases import Case, Contender, race
from pycollective._cli.bench_report import size_text

SIZES = [8, 32 << 10, 1 << 20, 16 << 20]
PING_PONG, SWAP, HALO = "ping-pong, there and back", "`sendrecv`", "halo step"

# Our statement and mpi4py's. Each leaves the other rank's `x` in `out`.
STATEMENTS = {
    PING_PONG: (
        "(comm.recv(0, out=out), comm.send(x, 0)) if rank "
        "else (comm.send(x, 1), comm.recv(1, out=out))",
        "(world.Recv(out, 0), world.Send(x, 0)) if rank "
        "else (world.Send(x, 1), world.Recv(out, 1))",
    ),
    SWAP: (
        "comm.sendrecv(x, other, other, out=out)",
        "world.Sendrecv(x, other, recvbuf=out, source=other)",
    ),
    HALO: (
        "requests = [comm.irecv(other, out=out), comm.irecv(other, tag=1, out=below), "
        "comm.isend(x, other), comm.isend(x, other, tag=1)]; [one.result() for one in requests]",
        "Waitall([world.Irecv(out, other, 0), world.Irecv(below, other, 1), "
        "world.Isend(x, other, 0), world.Isend(x, other, 1)])",
    ),
}
CELLS = [(label, size) for label in (PING_PONG, SWAP) for size in SIZES] + [(HALO, 1 << 10)]


def time_cells():
    """Runs on each of two ranks. Rank 0 prints a line of JSON for each cell."""
    from mpi4py import MPI

    comm = pc.init()
    for label, size in CELLS:
        own, expected = (np.arange(size // 8) + 0.5 * r for r in (comm.rank, 1 - comm.rank))
        case = Case(own, own.copy(), np.empty_like(own), expected, size)
        names = {"rank": comm.rank, "other": 1 - comm.rank, "below": np.empty_like(own)}
        names |= {"world": MPI.COMM_WORLD, "Waitall": MPI.Request.Waitall}
        contenders = (Contender(statement, case, names) for statement in STATEMENTS[label])
        timings = race(comm, dict(zip(("ours", "peer"), contenders, strict=True)))
        assert not any(timing.wrong for timing in timings.values())
        seconds = {name: timing.seconds for name, timing in timings.items()}
        if comm.rank == 0:
            print(json.dumps({"label": label, "bytes": size, "seconds": seconds}))


def measure():
    for peer in peers.available():
        if peer != "Gloo":
            start, env = peers.command(peer, 2)
            output = subprocess.check_output([*start, __file__, "rank"], env=env, text=True)
            yield from (json.loads(line) | {"peer": peer} for line in output.splitlines())


def main():
    rows, targets, lines = list(measure()), Targets(), []
    for label in (PING_PONG, SWAP):
        cells = against_best(rows, label)
        for size, row in cells.items():
            targets.at_least(f"{label}, {size_text(size)}, {row['peer']}", ratio(row), 1)
        mean = statistics.geometric_mean(map(ratio, cells.values()))
        targets.at_least(f"{label}, geometric mean", mean, 1.3)
        lines.append([label, *map(cell, cells.values()), f"{mean:.1f}×"])
    (halo,) = against_best(rows, HALO).values()
    targets.at_least(f"{HALO}, {halo['peer']}", ratio(halo), 1)
    text = table(["2 ranks", *map(size_text, SIZES), "geometric mean"], lines)
    publish("performance.md", "messages", f"{text}\n\nA halo step of 1 KiB: {cell(halo)}.")
    targets.finish()


if __name__ == "__main__":
    time_cells() if sys.argv[1:] else main()
