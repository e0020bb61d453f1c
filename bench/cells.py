"""The program that each rank of the array benchmarks runs. It times pycollective against a peer.

    cells.py PEER TRANSPORT CELL...

A peer is another library. A cell is one measurement, written KIND:BYTES, and rank 0 prints a line
of JSON for each. The method is that of `pycollective bench`. No cell is begun once BENCH_SECONDS
have passed.
"""

import json
import math
import os
import sys
import tempfile
import time

import numpy as np

import pycollective as pc
from pycollective._cli import bench_cases
from pycollective._cli.bench_cases import Contender

GLOO = {
    "allreduce": "dist.all_reduce(tx)",
    "reduce": "dist.reduce(tx, 0); out = x",
    "broadcast": "dist.broadcast(tx, 0)",
    "reduce_scatter": "dist.reduce_scatter_single(tout, tx)",
    "allgather": "dist.all_gather_single(tout, tx)",
    "gather": "dist.gather(tx, outs)",
    "scatter": "dist.scatter(tout, xs)",
    "alltoall": "dist.all_to_all_single(tout, tx)",
    "fresh": "out = x.copy(); dist.all_reduce(from_numpy(out))",
}

# Our statement and mpi4py's for the other calls. Both leave the part to be checked in `out`.
OTHER_CALLS = {
    "fresh": ("out = comm.allreduce(x)", "out = empty(len(x)); world.Allreduce(x, out)"),
    "float": ("out = comm.allreduce(value)", "out = world.allreduce(value)"),
    "pair": (
        "loss, out = comm.allreduce((value, x))",
        "loss = world.allreduce(value); out = empty(len(x)); world.Allreduce(x, out)",
    ),
    "alltoall": ("comm.alltoall(x, out=out)", "world.Alltoall(x, out)"),
    "dict": ("out = comm.broadcast(settings)['rate']", "out = world.bcast(settings)['rate']"),
    "ints": ("out = comm.allgather(ints)[-1][-1]", "out = world.allgather(ints)[-1][-1]"),
}
OBJECTS = {
    "settings": {"rate": 0.1, "epochs": 30, "loss": "hinge", "shuffle": True},
    "ints": list(range(1000)),
}


class Gloo:
    def __init__(self, comm):
        import torch
        import torch.distributed as dist

        self.torch, self.dist, self.comm = torch, dist, comm
        self.version = f"torch {torch.__version__.partition('+')[0]}"
        self.folder = tempfile.TemporaryDirectory() if comm.rank == 0 else None
        store = comm.broadcast(self.folder and f"file://{self.folder.name}/store")
        dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)

    def contender(self, kind, case):
        tx, tout = map(self.torch.from_numpy, (case.x, case.out))
        xs, outs = (None if self.comm.rank else list(t.chunk(self.comm.size)) for t in (tx, tout))
        names = {"tx": tx, "tout": tout, "xs": xs, "outs": outs}
        names |= {"dist": self.dist, "from_numpy": self.torch.from_numpy}
        return Contender(GLOO[kind], case, names)

    def close(self):
        self.dist.destroy_process_group()
        self.comm.barrier()
        if self.folder:
            self.folder.cleanup()


class Mpi:
    def __init__(self, comm):
        from mpi4py import MPI

        self.module = MPI
        self.version = ".".join(map(str, MPI.get_vendor()[1]))

    def contender(self, kind, case):
        if kind not in OTHER_CALLS:
            return bench_cases.mpi4py(kind, case, self.module)
        names = {"world": self.module.COMM_WORLD, "empty": np.empty, "value": case.x.item(0)}
        return Contender(OTHER_CALLS[kind][1], case, names | OBJECTS)

    def close(self):
        pass


def compressed(comm, kind, size):
    """Returns an allreduce with compression and one without, to be timed.

    The values are chosen so that their sums are exact, in any order and when rounded. Random values
    have random bits throughout, and are added as integers.
    """

    def pattern(rank):
        rng, count = np.random.default_rng(rank), size // 8
        if kind == "int8":  # each group's largest value is 126, so its step is 1
            return np.resize(np.arange(127, dtype=np.float32), 2 * count) * (rank == 0)
        if kind == "bfloat16":
            return rng.integers(0, 16, 2 * count).astype(np.float32)
        if kind == "lz4-random":
            return rng.integers(0, 2**62 // comm.size, count)
        return rng.integers(0, 2**50, count) / 2**50 * (rng.random(count) < 0.05)

    own, total = pattern(comm.rank), sum(map(pattern, range(comm.size)))
    x = own.copy()
    floats = [array.view(f"f{x.itemsize}") for array in (own, x, x, total)]
    case, call = bench_cases.Case(*floats, size), "comm.allreduce(a, out=a, compress=how)"
    return {
        "ours": Contender(call, case, {"a": x, "how": kind.partition("-")[0]}),
        "plain": Contender(call, case, {"a": x, "how": None}),
    }


def overlapped(comm, case):
    """Returns an allreduce, a computation, and the two overlapped, to be timed.

    The computation is a Python loop that holds the GIL, and takes as long as the allreduce.
    """

    def compute(steps):
        for _ in range(steps):
            sum(range(10_000))

    def computing(steps, before="", after="out = expected"):
        names = {"compute": compute, "expected": case.expected}
        return Contender(f"{before}compute({steps}); {after}", case, names)

    allreduce = bench_cases.ours("allreduce", case)
    timings = bench_cases.race(comm, {"allreduce": allreduce, "trial": computing(3000)}, 3)
    steps = round(3000 * timings["allreduce"].seconds / timings["trial"].seconds)
    both = computing(steps, "future = comm.submit(comm.allreduce, x, out=x); ", "future.result()")
    return {"ours": both, "allreduce": allreduce, "computation": computing(steps)}


def case_for(comm, name, size):
    if name == "alltoall":  # what comes is each rank's part of a scatter
        case = bench_cases.make_case(comm, "scatter", size)
        expected = np.concatenate([case.expected + rank for rank in range(comm.size)])
        return case._replace(out=np.empty_like(expected), expected=expected)
    case = bench_cases.make_case(
        comm, name if name in bench_cases.COLLECTIVES else "allreduce", size
    )
    expected = {"dict": OBJECTS["settings"]["rate"], "ints": OBJECTS["ints"][-1]}
    return case._replace(expected=expected.get(name, case.expected))


def contenders(comm, peer, kind, size):
    """Returns the statements to time for one cell, by name.

    `kind` is a collective, a key of OTHER_CALLS, or "shared" for comm.empty's arrays; those are
    compared with the peer. "forced.COLLECTIVE", "overlap" and the compressions are compared with
    other calls of our own.
    """
    if kind in ("lz4-zeros", "lz4-random", "bfloat16", "int8"):
        return compressed(comm, kind, size)
    name = kind.removeprefix("forced.")
    case = case_for(comm, name, size)
    if name != kind:
        names = [
            None,
            *(one for one in pc.algorithms(name) if one != "native" or comm.transport == "mpi"),
        ]
        return {one or "ours": bench_cases.ours(name, case, algorithm=one) for one in names}
    if kind == "overlap":
        return overlapped(comm, case)
    if kind == "shared":
        x = comm.empty(case.x.shape)
        ours, kind = bench_cases.ours("allreduce", case._replace(x=x, out=x)), "allreduce"
    elif kind in OTHER_CALLS:
        ours = Contender(OTHER_CALLS[kind][0], case, {"value": case.x.item(0), **OBJECTS})
    else:
        ours = bench_cases.ours(kind, case)
    return {"ours": ours, **({"peer": peer.contender(kind, case)} if peer else {})}


def main(peer_name, transport, *cells):
    if cores := os.environ.get("BENCH_CORES"):
        os.sched_setaffinity(0, map(int, cores.split(",")))
    comm = pc.init(transport=transport)
    assert comm.transport == os.environ.get("BENCH_TRANSPORT", transport), comm.transport
    race(comm, peer_name, cells)


def race(comm, peer_name, cells):
    deadline = time.monotonic() + float(os.environ.get("BENCH_SECONDS", math.inf))
    peer = None if peer_name == "none" else Gloo(comm) if peer_name == "Gloo" else Mpi(comm)
    for cell in cells:
        if comm.broadcast(time.monotonic() > deadline):
            break
        kind, size = cell.split(":")
        rounds = int(os.environ.get("BENCH_ROUNDS", bench_cases.ROUNDS))
        timings = bench_cases.race(comm, contenders(comm, peer, kind, int(size)), rounds)
        assert not any(timing.wrong for timing in timings.values()), f"{cell}: {timings}"
        if comm.rank == 0:
            row = {"kind": kind, "bytes": int(size), "version": peer and peer.version}
            row["seconds"] = {name: timing.seconds for name, timing in timings.items()}
            print(json.dumps(row), flush=True)
    if peer:
        peer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
