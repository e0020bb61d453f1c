"""A rank of a trial of faults.py: it makes random collectives until the fault, and then shrinks."""

import json
import os
import random
import signal
import sys
import threading
import time

import numpy as np

import pycollective as pc

SILENCE = 1.5


def plan(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 8)
    return size, rng.choice(["shm", "tcp"]), rng.randrange(size)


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


def main(fault, seed):
    _, transport, victim = plan(seed)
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


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
