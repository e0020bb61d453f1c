"""Measures dicts, Sparse, numbers and compression on 2 ranks, against their targets.

    mpirun -np 2 python bench/values.py

The peer is the faster of mpi4py's two ways to merge dicts: allreduce with a function, or allgather
and a loop. Keys are strings in shuffled order, half of them on both ranks. Times are of the slower
rank, and medians of 5 rounds in which the contenders take turns. It exits with 1 if a
target is missed.
"""

import statistics
import sys
import time
import tracemalloc

import numpy as np
from mpi4py import MPI

import pycollective as pc

ROUNDS = 5
world = MPI.COMM_WORLD
comm = pc.from_mpi(world)
missed = []


def report(case, figure, target, detail, at_most=False):
    met = figure <= target if at_most else figure >= target
    missed.extend([] if met else [case])
    if comm.rank == 0:
        bound = f"{'at most' if at_most else 'at least'} {target}"
        print(f"{case:<38} {figure:8.3f}  {bound:<14} {'ok' if met else 'MISSED':<7} {detail}")


def race(contenders, make_inputs):
    """Returns each contender's seconds a call. That includes freeing the result."""
    rounds = {name: [] for name in contenders}
    for number in range(ROUNDS + 1):
        for name, function in contenders.items():
            inputs = make_inputs(name, number)
            comm.barrier()
            start = time.perf_counter()
            for x in inputs:
                function(x)
            seconds = (time.perf_counter() - start) / len(inputs)
            rounds[name].append(comm.allreduce(seconds, op="max"))
    return {name: statistics.median(times[1:]) for name, times in rounds.items()}


def make_dict(count, salt):
    numbers = np.random.default_rng(comm.rank).permutation(count) + comm.rank * count // 2
    return {f"key{salt}-{i}": float(i) for i in numbers.tolist()}


def merge(a, b):
    for key, value in b.items():
        a[key] = a.get(key, 0.0) + value
    return a


def gather_and_merge(x):
    total, *rest = world.allgather(x)
    for other in rest:
        merge(total, other)
    return total


BY_HAND = {"allreduce": lambda x: world.allreduce(x, op=merge), "allgather": gather_and_merge}


def race_dicts(count):
    repeated, calls = make_dict(count, "r"), max(20_000 // count, 1)
    assert comm.allreduce(repeated) == gather_and_merge(repeated)

    def make_inputs(name, number):
        if name == "repeated":
            return [{key: value + number for key, value in repeated.items()} for _ in range(calls)]
        return [make_dict(count, number * calls + call) for call in range(calls)]

    times = race({"fresh": comm.allreduce, **BY_HAND}, make_inputs)
    times |= race({"repeated": comm.allreduce}, make_inputs)
    times["peer"] = min(times[name] for name in BY_HAND)
    for name, target in (("fresh", 3), ("repeated", 6)):
        detail = f"{times[name] * 1e3:.4g} ms against {times['peer'] * 1e3:.4g} ms"
        ratio = times["peer"] / times[name]
        report(f"dict, {count:,} {name} keys", ratio, target if count > 1000 else 1, detail)
    return times


def race_sparse(count, by_hand):
    for name, step in (("scattered", 1_000_003), ("adjacent", 1)):
        indices = (np.arange(count) + comm.rank * count // 2) * step
        x = pc.Sparse(np.random.default_rng(0).permutation(indices), np.ones(count))
        assert comm.allreduce(x).values.sum() == 2 * count
        seconds = race({"ours": comm.allreduce}, lambda *_, x=x: [x])["ours"]
        detail = f"{seconds * 1e3:.3g} ms against the dict's {by_hand * 1e3:.4g} ms"
        report(f"Sparse, {count:,} {name} indices", by_hand / seconds, 20, detail)


def peak_memory(function, x):
    tracemalloc.start()
    function(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def compare_growth(times):
    def plain(pairs):
        return dict(zip(*pairs, strict=True))

    def pairs(count):
        x = make_dict(count, "plain")
        return list(x), list(x.values())

    small, large = 100_000, 1_000_000
    floor = {n: race({"plain": plain}, lambda *_, n=n: [pairs(n)])["plain"] for n in (small, large)}
    ours = {n: peak_memory(comm.allreduce, make_dict(n, "memory")) for n in (small, large)}
    theirs = {n: peak_memory(plain, pairs(n)) for n in (small, large)}
    fresh = {n: times[n]["fresh"] for n in (small, large)}
    for what, a, b in (("time", fresh, floor), ("memory", ours, theirs)):
        growth, plain_growth = a[large] / a[small], b[large] / b[small]
        detail = f"{growth:.1f}x against dict(zip())'s {plain_growth:.1f}x"
        report(f"growth in {what} for 10x the keys", growth / plain_growth, 2, detail, at_most=True)


def compare_bytes():
    rng = np.random.default_rng(comm.rank)
    mostly_zero = rng.standard_normal(1 << 21) * (rng.random(1 << 21) < 0.05)
    cases = (
        ("lz4, float64 that is 95% zeros", mostly_zero, "sum", "lz4", 0.25),
        ("lz4, random bytes", rng.integers(0, 256, 1 << 24, np.uint8), "xor", "lz4", 1.01),
        ("bfloat16, float32", rng.standard_normal(1 << 22, np.float32), "sum", "bfloat16", 0.51),
    )
    with pc.from_mpi(world, transport="tcp") as tcp:
        for case, x, op, compress, target in cases:
            sent = []
            for option in (None, compress):
                before = tcp.stats().bytes_sent
                tcp.allreduce(x, op, compress=option)
                sent.append(comm.allreduce(tcp.stats().bytes_sent - before))
            report(case, sent[1] / sent[0], target, "of the bytes sent over TCP", at_most=True)


def race_numbers():
    def pair_by_hand(pair):
        total = np.empty_like(pair[1])
        world.Allreduce(pair[1], total)
        return world.allreduce(pair[0]), total

    cases = (
        ("a float", 1.5, world.allreduce, 5),
        ("(loss, grad) with 1,000 elements", (1.5, np.ones(1000)), pair_by_hand, 2),
    )
    for case, x, peer, target in cases:
        times = race({"ours": comm.allreduce, "peer": peer}, lambda *_, x=x: [x] * 200)
        detail = f"{times['ours'] * 1e6:.3g} µs against {times['peer'] * 1e6:.3g} µs"
        report(case, times["peer"] / times["ours"], target, detail)


if comm.size != 2:
    sys.exit("Run this on 2 ranks: mpirun -np 2 python bench/values.py")
race_numbers()
dict_times = {count: race_dicts(count) for count in (10, 1000, 100_000, 1_000_000)}
race_sparse(1_000_000, dict_times[1_000_000]["peer"])
compare_growth(dict_times)
compare_bytes()
sys.exit(bool(missed))
