"""Injects seeded faults: one rank is killed, stops, raises, exits or disagrees at a random time.

    python bench/faults.py [--trials 500] [--seed 0]

In each trial, 2 to 8 ranks on shared memory or TCP make random collectives and check every result.
Each survivor must raise the right error, naming the right rank; then all shrink, and go on. It
exits with 1 on any hang, wrong result or wrong error, or if anything is left behind.
"""

import argparse
import collections
import glob
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import psutil

import pycollective as pc

FAULTS = ("kill", "stop", "raise", "exit", "mismatch")
SILENCE = 1.5
LIMIT = 60


def plan(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 8)
    return size, rng.choice(["shm", "tcp"]), FAULTS[seed % len(FAULTS)], rng.randrange(size)


def checked_call(comm, rng, wrong=False):
    """Makes one random collective call, and raises AssertionError if its result is wrong."""
    name = rng.choice(
        ["allreduce", "reduce", "broadcast", "reduce_scatter", "allgather", "gather", "scatter"]
    )
    n, root, salt = (
        rng.choice([1, 100, 5000, 100_000]),
        rng.randrange(comm.size),
        rng.random() // 0.01,
    )
    options = {"algorithm": rng.choice([None] * 6 + list(pc.algorithms(name)))}
    options |= {"root": root} if name in ("reduce", "broadcast", "gather", "scatter") else {}
    if wrong:
        options["compress"] = "lz4"
    values = np.arange(n) + salt + np.arange(comm.size)[:, None]
    result = getattr(comm, name)(values[comm.rank], **options)
    expected = (
        values.sum(axis=0) if "reduce" in name else values if "gather" in name else values[root]
    )
    if name in ("reduce", "gather") and comm.rank != root:
        expected = None
    elif name.endswith("scatter"):
        expected = expected[comm.shard(n)]
    assert np.array_equal(result, expected), f"{name} gave a wrong result"


def say(**facts):
    print(json.dumps({**facts, "time": time.monotonic()}), flush=True)


def one_rank(seed):
    _, transport, fault, victim = plan(seed)
    comm, rng = pc.init(transport=transport, silence_timeout=SILENCE), random.Random(seed)
    delay, step = rng.random() / 20, rng.randrange(20)

    def strike(*_):
        say(struck=True)
        if fault == "raise":
            raise KeyError("planned")
        if fault == "exit":
            sys.exit(0)
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

    if comm.rank == victim and fault in ("kill", "stop"):
        threading.Timer(delay, strike).start()
    elif comm.rank == victim and fault != "mismatch":
        signal.signal(signal.SIGALRM, strike)
        signal.setitimer(signal.ITIMER_REAL, delay + 1e-4)
    try:
        for count in range(10**9):
            wrong = fault == "mismatch" and comm.rank == victim and count == step
            if wrong:
                say(struck=True)
            checked_call(comm, rng, wrong)
    except pc.CollectiveError as error:
        say(error=type(error).__name__, ranks=error.ranks, text=str(error))
    if (fault, comm.size, victim) == ("stop", 2, 0):
        return say(size=1)  # half of the ranks, without the lowest, may not go on
    comm, rng = comm.shrink(), random.Random(seed)
    for _ in range(5):
        checked_call(comm, rng)
    say(size=comm.size)


def trial(seed):
    """Runs one job. Returns what went wrong or None, and the seconds until all survivors raised."""
    size, _, fault, victim = plan(seed)
    command = [
        sys.executable,
        "-m",
        "pycollective",
        "run",
        "-n",
        str(size),
        __file__,
        "--rank",
        str(seed),
    ]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT, check=False)
    except subprocess.TimeoutExpired as error:
        return f"it hung: {error.stdout} {error.stderr}", 0
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    survivors = size - (fault != "mismatch")
    errors = [line for line in lines if "error" in line]
    kind = "MismatchError" if fault == "mismatch" else "PeerError"
    named = [line for line in errors if line["error"] == kind and victim in line["ranks"]]
    resumed = [line for line in lines if line.get("size") == survivors]
    status = 128 + signal.SIGKILL if (fault, size, victim) == ("stop", 2, 0) else 0
    if len(named) != survivors or len(resumed) != survivors or done.returncode != status:
        return f"status {done.returncode}\n{done.stdout}{done.stderr}", 0
    struck = next(line["time"] for line in lines if "struck" in line)
    return None, max(line["time"] for line in errors) - struck


def leftovers(folder):
    """Returns the processes and files that a trial left behind.

    Sockets and shared memory have no names, so they cannot outlive the processes.
    """
    processes = psutil.process_iter(["environ"])
    ours = [one for one in processes if (one.info["environ"] or {}).get("TMPDIR") == folder]
    return [*ours, *os.listdir(folder), *glob.glob("/dev/shm/*pycollective*")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank is not None:
        return one_rank(args.rank)
    failures, delays = 0, collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder  # which also marks the processes as ours
        for seed in range(args.seed, args.seed + args.trials):
            problem, delay = trial(seed)
            if problem := problem or leftovers(folder):
                failures += 1
                print(f"seed {seed}, {plan(seed)}: {problem}", flush=True)
            delays[plan(seed)[2]].append(delay)
    for fault, seconds in delays.items():
        print(f"{fault:9} all raised in {np.median(seconds):.2f} s, at worst {max(seconds):.2f} s")
    print(f"{args.trials - failures} of {args.trials} trials were clean")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
