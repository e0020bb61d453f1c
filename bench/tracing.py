"""Measures what tracing adds to a call, and draws the manual's picture of a trace.

    python bench/tracing.py

Two ranks hold a traced communicator and a plain one, and time them in turn. The times include
writing the file. The script rewrites a table of docs/debugging.md, and docs/trace.png.
"""

import json
import os
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from report import DOCS, Targets, figure, publish, table

import pycollective as pc

CALLS, ROUNDS = 20_000, 9


def allreduce(comm, x):
    for _ in range(CALLS):
        comm.allreduce(x, out=x)


def broadcast(comm, x):
    for _ in range(CALLS):
        comm.broadcast(x, out=x)


def sendrecv(comm, x):
    other, y = 1 - comm.rank, x.copy()
    for _ in range(CALLS):
        comm.sendrecv(x, other, other, out=y)


CASES = allreduce, broadcast, sendrecv


def measure(plain, folder, port):
    """The µs of each case's call, by round, plain and traced."""
    os.environ["PYCOLLECTIVE_TRACE"] = f"{folder}/cost.json"
    times = np.empty((len(CASES), ROUNDS, 2))
    with pc.connect(f"127.0.0.1:{port}", 2, plain.rank, "bench") as traced:
        for case, turn, side in np.ndindex(times.shape):
            plain.barrier()
            start = time.perf_counter()
            CASES[case]((plain, traced)[side], np.zeros(1))
            times[case, turn, side] = (time.perf_counter() - start) / CALLS * 1e6
    return times


def uneven_steps(comm):
    """A job in which rank 2 has twice the work of the others."""
    row, weights = comm.split(comm.rank // 2), np.ones(1_000_000)
    comm.allreduce(weights, out=weights)
    comm.barrier()
    for _ in range(3):
        time.sleep(0.04 if comm.rank == 2 else 0.02)
        row.allgather(weights[:200_000])
        time.sleep(0.01)
        comm.allreduce(weights, "mean", out=weights)


def draw(path):
    events = [one for one in json.loads(path.read_text())["traceEvents"] if one["ph"] == "X"]
    origin = max(one["ts"] for one in events if one["name"] == "barrier")
    colors = {"allgather": "C0", "allreduce": "C1"}
    picture = Figure(figsize=(10, 2.6), layout="constrained")
    axes = picture.subplots()
    for one in (one for one in events if one["ts"] > origin):
        start, waited = (one["ts"] - origin) / 1e3, one["args"]["waited_us"] / 1e3
        bar = {"y": one["pid"], "height": 0.6, "color": colors[one["name"]]}
        axes.barh(left=start, width=waited, alpha=0.35, **bar)
        axes.barh(left=start + waited, width=one["dur"] / 1e3 - waited, **bar)
    axes.set(xlabel="ms", xlim=0, ylim=(3.6, -0.6))
    axes.set_yticks(range(4), [f"rank {rank}" for rank in range(4)])
    keys = [
        Patch(color=color, alpha=alpha, label=name + state)
        for name, color in colors.items()
        for alpha, state in ((1, ""), (0.35, ", waiting"))
    ]
    picture.legend(handles=keys, loc="outside upper center", ncols=4, frameon=False)
    picture.savefig(DOCS / "trace.png", dpi=80)


if __name__ == "__main__":
    targets, rows = Targets(), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        for case, times in zip(CASES, pc.run(measure, 2, (folder, port))[0], strict=True):
            added = np.median(times[:, 1] - times[:, 0])
            targets.at_most(f"µs that tracing adds to {case.__name__}", added, 1)
            rows.append([f"`{case.__name__}`", *map(figure, [*np.median(times, 0), added])])
        os.environ["PYCOLLECTIVE_TRACE"] = f"{folder}/steps.json"
        pc.run(uneven_steps, 4)
        draw(Path(folder, "steps.json"))
    publish("debugging.md", "cost", table(["8 bytes, µs a call", "plain", "traced", "added"], rows))
    targets.finish()
