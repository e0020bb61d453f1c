"""Tasks of unequal length, which rank 0 hands to whichever rank is free.

pycollective run -n 4 examples/task_farm.py
"""

import math

import pycollective as pc

TASKS = [(start, start + 2000) for start in range(2, 100_002, 2000)]


def count_primes(start, stop):
    return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(start, stop))


def hand_out(comm, tasks):
    """Answers each result with the next task, or with None when there is none left."""
    results, waiting, workers = {}, enumerate(tasks), comm.size - 1
    while workers:
        done, worker, _ = comm.recv_any()
        results.update(done)
        comm.send(task := next(waiting, None), worker)
        workers -= task is None
    return [results[number] for number in range(len(tasks))]


def work(comm):
    done = {}
    while task := comm.sendrecv(done, 0, 0):
        number, bounds = task
        done = {number: count_primes(*bounds)}


comm = pc.init()
if comm.size == 1:
    raise SystemExit("Start 2 ranks or more, since rank 0 only hands out the tasks.")
if comm.rank == 0:
    counts = hand_out(comm, TASKS)
    assert counts == [count_primes(*bounds) for bounds in TASKS]
    print(f"{comm.size - 1} workers found {sum(counts):,} primes")
else:
    work(comm)
