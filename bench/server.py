"""Measures the parameter server: the accuracy of SGD in each mode, and the time of its calls.

python bench/server.py [accuracy] [calls] --a9a FOLDER

FOLDER holds a9a and a9a.t. The exit status is 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import pycollective as pc
from pycollective import train

ACCURACY, BOUND = 0.8498, 0.005
MODES = [
    {"sync": "average"},
    {"sync": "async"},
    {"sync": "stale"},
    {"sync": "stale", "staleness": 0},
]


def accuracy(args):
    def medians(comm):
        data = train.read_shard(args.a9a / "a9a", comm)
        test = train.read_shard(args.a9a / "a9a.t", comm, columns=data.columns)
        for mode in MODES:
            runs = []
            for seed in range(5):
                model = train.SGDClassifier("log_loss", random_state=seed, comm=comm, **mode)
                start = time.perf_counter()
                model.fit(data.X, data.y)
                runs.append((time.perf_counter() - start, model.score(test.X, test.y)))
            yield np.median(runs, axis=0)

    for size in (1, 2, 3, 4):
        results = pc.run(lambda comm: list(medians(comm)), size)[0]
        for mode, (seconds, score) in zip(MODES, results, strict=True):
            met = abs(score - ACCURACY) <= BOUND
            print(
                f"{'met   ' if met else 'MISSED'} a9a, {size} ranks, {mode}: median of 5 seeds "
                f"{score:.4f} ({ACCURACY} ± {BOUND}), {seconds:.2f} s"
            )
            yield met


def rounds(comm, shape, count, staleness):
    """Times a pull, a push and a clock, and an allreduce of the same update, in microseconds."""
    rng, repeats = np.random.default_rng(comm.rank), 50 if count is None and shape[0] > 1e5 else 500
    indices = None if count is None else rng.integers(shape[0], size=count)
    delta = np.ones((count or shape[0], *shape[1:]), np.float32)
    server = train.ParameterServer(np.zeros(shape, np.float32), comm, staleness=staleness)

    def serve():
        server.pull(indices)
        server.push(delta, indices)
        server.clock()

    def reduce():
        comm.allreduce(delta if count is None else pc.Sparse(indices, delta))

    def timed(work):
        comm.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return comm.allreduce(time.perf_counter() - start, "max") / repeats * 1e6

    times = np.median([(timed(serve), timed(reduce)) for _ in range(3)], axis=0)
    assert server.close().sum(dtype=np.float64) == 3 * repeats * comm.size * delta.size
    return times


def idle_share(comm):
    with train.ParameterServer(np.zeros(10), comm) as server:
        server.pull()
        start = time.process_time()
        time.sleep(2)
        return (time.process_time() - start) / 2


def calls(args):
    cases = {
        "1,000 floats": ((1000,), None),
        "1,000,000 floats": ((10**6,), None),
        "256 rows of 100,000 × 64": ((10**5, 64), 256),
    }
    for transport in ("shm", "tcp"):
        for name, case in cases.items():
            times = [pc.run(rounds, 2, (*case, s), transport=transport)[0] for s in (None, 0)]
            print(
                f"{transport}, {name}: asynchronous {times[0][0]:.0f} µs, synchronous "
                f"{times[1][0]:.0f} µs; allreduce {statistics.mean(t[1] for t in times):.0f} µs"
            )
        print(f"{transport}, idle: {max(pc.run(idle_share, 2, transport=transport)):.1%} of a core")
    return []


if __name__ == "__main__":
    cases = {case.__name__: case for case in (accuracy, calls)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)} (default: all)")
    parser.add_argument("--a9a", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    args = parser.parse_args()
    results = []
    for name in args.cases or cases:
        if name not in cases:
            parser.error(f"there is no case {name!r}")
        if name == "accuracy" and not (args.a9a / "a9a").exists():
            print(f"{name} is skipped: there is no {args.a9a / 'a9a'}")
            continue
        results += cases[name](args)
    sys.exit(not all(results))
