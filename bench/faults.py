"""Injects seeded faults at random times, into jobs of 2 to 8 ranks on shared memory or TCP.

    python bench/faults.py [--trials 500] [--seed 0] [--jobs 4] [--faults kill,respawn] [--fresh]

In five kinds of trial, the ranks make random collectives and check every result, until one is
killed, stops, raises, exits or disagrees. Each survivor must raise the right error, naming the
right rank; then all shrink, and go on. The other kinds, in faults_elastic.py, lose and add the
ranks of an elastic job, whose every step is checked. A partition needs root, or is left out.

It exits with 1 on any hang, wrong result or wrong error, or if anything is left behind.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before NumPy starts threads, since we fork

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import glob
import json
import multiprocessing
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import faults_elastic
import faults_rank
import forking
import psutil
from churn_job import LIMIT, Failure, Job, require

ELASTIC = {trial.__name__: trial for trial in faults_elastic.TRIALS}
FAULTS = ["kill", "stop", "raise", "exit", "mismatch", *ELASTIC]


def shrinking_trial(fault, seed, fresh):
    """Returns the seconds until all survivors had raised."""
    size, _, victim = faults_rank.plan(seed)
    with tempfile.NamedTemporaryFile() as log:
        words = [*forking.LAUNCHER, "-n", size, faults_rank.__file__, fault, seed]
        launcher, end = forking.start(words, log.name, fresh=fresh), time.monotonic() + 2 * LIMIT
        while (status := launcher.poll()) is None and time.monotonic() < end:
            time.sleep(0.01)
        output = Path(log.name).read_text()
    require(status is not None, f"it hung: {output}")
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    survivors = size - (fault != "mismatch")
    errors = [line for line in lines if "error" in line]
    kind = "MismatchError" if fault == "mismatch" else "PeerError"
    named = [line for line in errors if line["error"] == kind and victim in line["ranks"]]
    resumed = [line for line in lines if line.get("size") == survivors]
    expected = 128 + signal.SIGKILL if (fault, size, victim) == ("stop", 2, 0) else 0
    good = len(named) == len(resumed) == survivors and status == expected
    require(good, f"status {status}\n{output}")
    struck = next(line["time"] for line in lines if "struck" in line)
    return max(line["time"] for line in errors) - struck


def elastic_trial(fault, seed, fresh):
    size, os.environ["PYCOLLECTIVE_TRANSPORT"], _ = faults_rank.plan(seed)
    if fault == "partition":
        os.environ["PYCOLLECTIVE_TRANSPORT"] = "auto"
    with Job(size, 3 if fault == "partition" else 1, fresh=fresh) as job:
        ELASTIC[fault](job, random.Random(f"{fault} {seed}"))
        job.finish()


def leftovers(folder):
    """Ends the processes that a trial left behind, and returns them and its files.

    Sockets and shared memory have no names, so they cannot outlive the processes.
    """
    processes = []
    with contextlib.suppress(ChildProcessError):  # which says that there are none
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                processes += (alive := psutil.Process().children(recursive=True))
                for process in alive:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
    return [*set(processes), *os.listdir(folder), *glob.glob("/dev/shm/*pycollective*")]


def trial(faults, fresh, seed):
    """Returns the fault, what went wrong or None, and the survivors' delay if it was measured."""
    fault, problem, delay = faults[seed % len(faults)], None, None
    forking.adopt_orphans()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder
        try:
            delay = (elastic_trial if fault in ELASTIC else shrinking_trial)(fault, seed, fresh)
        except Failure as failure:
            problem = str(failure)
        left = leftovers(folder)
    return fault, problem or (left and f"it left {left} behind"), delay


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--trials", type=int, default=500)
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=4, help="how many trials run at a time")
    add("--faults", help=f"some of {','.join(FAULTS)}")
    add("--fresh", action="store_true", help="start an interpreter for each rank, and fork none")
    args = parser.parse_args()
    faults = args.faults.split(",") if args.faults else FAULTS[: len(FAULTS) - bool(os.geteuid())]
    if unknown := set(faults) - set(FAULTS):
        parser.error(f"there is no fault {min(unknown)!r}")
    tempfile.tempdir = tempfile.gettempdir()  # ours, whatever a trial sets for its ranks
    seeds, clean, delays = (
        range(args.seed, args.seed + args.trials),
        [],
        collections.defaultdict(list),
    )
    began = shown = time.monotonic()
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(args.jobs, context) as pool:
        results = pool.map(functools.partial(trial, faults, args.fresh), seeds)
        for done, (seed, (fault, problem, delay)) in enumerate(zip(seeds, results, strict=True), 1):
            if problem:
                print(f"{fault}, seed {seed}, {faults_rank.plan(seed)}: {problem}", flush=True)
            else:
                clean.append(fault)
            if delay is not None:
                delays[fault].append(delay)
            if (now := time.monotonic()) > shown + 30:
                shown = now
                print(f"{now - began:5.0f} s: {len(clean)} of {done} are clean", flush=True)
    for fault in faults:
        line = f"{fault:10}{clean.count(fault):5} clean"
        if seconds := delays[fault]:
            line += f"; all raised in {statistics.median(seconds):.2f} s"
            line += f", at worst {max(seconds):.2f} s"
        print(line)
    each, cpu = (time.monotonic() - began) / args.trials, sum(os.times()[:4]) / args.trials
    print(f"A trial took {each:.2f} s, and {cpu:.2f} s of a core.")
    print(f"{len(clean)} of {args.trials} trials were clean")
    return int(len(clean) < args.trials)


if __name__ == "__main__":
    sys.exit(main())
