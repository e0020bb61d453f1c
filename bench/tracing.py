"""Measures what tracing adds to a call, and draws the manual's picture of a trace.

    python bench/tracing.py

Two ranks join a plain job and a traced one in turn. The script rewrites a table of
docs/debugging.md, and docs/trace.png.
"""

import itertools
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

# The calls in a row, and the rounds. The events of a burst fit in memory, and are written after it.
LOOPS = {"a burst": (20_000, 9), "sustained": (400_000, 3)}


def allreduce(comm, x, calls):
    for _ in range(calls):
        comm.allreduce(x, out=x)


def sendrecv(comm, x, calls):
    other, y = 1 - comm.rank, x.copy()
    for _ in range(calls):
        comm.sendrecv(x, other, other, out=y)


def measure(world, case, loop, path):
    """The µs of a call, by round, plain and traced. A sustained loop's include all the writing."""
    if hasattr(os, "sched_setaffinity"):  # or the two may start on one core, and stay there
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[-world.rank]])
    calls, rounds = LOOPS[loop]
    times = np.empty((rounds, 2))
    for turn, traced in np.ndindex(times.shape):
        os.environ["PYCOLLECTIVE_TRACE"] = path * traced
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        with pc.connect(f"127.0.0.1:{world.broadcast(port)}", 2, world.rank, "bench") as comm:
            case(comm, np.zeros(1), 100)
            start = time.perf_counter()
            case(comm, np.zeros(1), calls)
            end = time.perf_counter()
        world.barrier()
        times[turn, traced] = ((end if loop == "a burst" else time.perf_counter()) - start) / calls
    return times * 1e6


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
    with tempfile.TemporaryDirectory() as folder:
        for case, loop in itertools.product((allreduce, sendrecv), LOOPS):
            times = pc.run(measure, 2, (case, loop, f"{folder}/cost.json"))[0]
            name, added = f"`{case.__name__}`, {loop}", np.median(times[:, 1] - times[:, 0])
            targets.at_most(f"µs that tracing adds to {name}", added, 1)
            rows.append([name, *map(figure, [*np.median(times, 0), added])])
        os.environ["PYCOLLECTIVE_TRACE"] = f"{folder}/steps.json"
        pc.run(uneven_steps, 4)
        draw(Path(folder, "steps.json"))
    publish("debugging.md", "cost", table(["8 bytes, µs a call", "plain", "traced", "added"], rows))
    targets.finish()
