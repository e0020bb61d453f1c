"""Times k-means on Fashion-MNIST, against scikit-learn in the same run and with one slow rank.

python bench/kmeans.py [speed] [balance]

The data is Debian's dataset-fashion-mnist. The slow rank shares its core with two busy processes,
which needs Linux. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn import cluster
from threadpoolctl import threadpool_limits
from training import fashion, timed, verdict

import pycollective as pc
from pycollective import train

ROUNDS = 3
INERTIA = 1951350.5703
SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"


def options(folder):
    return {"n_clusters": 10, "init": fashion(folder, slice(10))[0], "n_init": 1, "max_iter": 30}


def fit(comm, X, start, balance=False):
    model = train.KMeans(**start, balance=balance, comm=comm)
    with threadpool_limits(1):
        seconds, _ = timed(comm, lambda: model.fit(X))
    return seconds, model.inertia_


def exact(name, inertia):
    error = abs(inertia / INERTIA - 1)
    return verdict(f"{name}: inertia {inertia:.4f}, off by {error:.0e} (1e-9)", error <= 1e-9)


def speed(folder):
    X, start = fashion(folder)[0], options(folder)

    def ours(comm):
        return fit(comm, fashion(folder, comm.shard(60000))[0], start)

    def peer():
        with threadpool_limits(2):
            seconds, model = timed(None, lambda: cluster.KMeans(**start).fit(X))
        return seconds, model.inertia_

    rounds = [(peer(), pc.run(ours, 2)[0]) for _ in range(ROUNDS)]
    (theirs, their_inertia), (seconds, inertia) = np.median(rounds, axis=0)
    print(f"scikit-learn, 2 threads: {theirs:.2f} s, inertia {their_inertia:.4f}")
    yield exact(f"2 ranks, {seconds:.2f} s", inertia)
    yield verdict(f"{theirs / seconds:.2f}× scikit-learn (1.3)", theirs / seconds >= 1.3)


@contextlib.contextmanager
def rivals(count):
    """Runs `count` busy processes on this process's core while the block lasts."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            rival = subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE)
            stack.enter_context(rival).stdout.readline()
            stack.callback(rival.kill)
        yield


def balance(folder):
    def ours(comm, cores):
        X, start = fashion(folder, comm.shard(60000))[0], options(folder)
        os.sched_setaffinity(0, {cores[comm.rank]})
        even = [fit(comm, X, start, on) for on in (False, False, True)][1:]
        with rivals(2 * comm.rank):
            return even, [[fit(comm, X, start, on) for on in (False, True)] for _ in range(ROUNDS)]

    even, rounds = pc.run(ours, 2, (sorted(os.sched_getaffinity(0)),))[0]
    (plain, _), (balanced, inertia) = np.median(rounds, axis=0)
    print(f"equal ranks: {even[0][0]:.2f} s, and {even[1][0]:.2f} s with balance=True")
    print(
        f"one rank at a third of its speed: {plain:.2f} s, and {balanced:.2f} s with balance=True"
    )
    yield exact("balanced", inertia)
    yield verdict(f"{plain / balanced:.2f}× as fast with it (1.5)", plain / balanced >= 1.5)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (speed, balance)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)} (default: all)")
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    args = parser.parse_args()
    results = []
    for name in args.cases or cases:
        if name not in cases:
            parser.error(f"there is no case {name!r}")
        if not args.fashion.exists():
            print(f"{name} is skipped: there is no {args.fashion}")
        elif name == "balance" and len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2:
            print(f"{name} is skipped: it needs Linux and two cores")
        else:
            results += cases[name](args.fashion)
    sys.exit(not all(results))
