"""Times pycollective.mpi.accelerate against bare mpi4py, in the same run.

    mpirun -np 2 python bench/accelerate.py [--all] [--fft] [CALL ...]

The target is an Allreduce 1.5 times as fast as MPICH's, at 8 B and at 1 MiB; the exit status is 1
if it is missed. --all adds the other collectives, which have no target; or name those to time.
--fft adds the transforms of mpi4py-fft, which must not be slower. pip builds that against FFTW
(Debian's libfftw3-dev).
"""

import argparse
import importlib.util
import statistics
import sys
import time

import numpy as np
from mpi4py import MPI

from pycollective.mpi import accelerate

TARGET, ROUNDS, ROUND_SECONDS = 1.5, 7, 0.02
SIZES = {"8 B": 8, "1 KiB": 1 << 10, "32 KiB": 32 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}

bare = MPI.COMM_WORLD
ours = accelerate(bare)
rank, size = bare.rank, bare.size

# Each call takes an input x, an output y of the same size, and `whole`, of that size for each rank.
BUFFER_CALLS = {
    "Allreduce": lambda c, x, y, whole: c.Allreduce(x, y),
    "Allreduce in place": lambda c, x, y, whole: c.Allreduce(MPI.IN_PLACE, x),
    "Reduce": lambda c, x, y, whole: c.Reduce(x, y),
    "Scan": lambda c, x, y, whole: c.Scan(x, y),
    "Exscan": lambda c, x, y, whole: c.Exscan(x, y),
    "Reduce_scatter_block": lambda c, x, y, whole: c.Reduce_scatter_block(whole, y),
    "Bcast": lambda c, x, y, whole: c.Bcast(x),
    "Scatter": lambda c, x, y, whole: c.Scatter(whole, y),
    "Scatterv": lambda c, x, y, whole: c.Scatterv([whole, [x.size] * size], y),
    "Gather": lambda c, x, y, whole: c.Gather(x, whole),
    "Gatherv": lambda c, x, y, whole: c.Gatherv(x, [whole, [x.size] * size]),
    "Allgather": lambda c, x, y, whole: c.Allgather(x, whole),
    "Allgatherv": lambda c, x, y, whole: c.Allgatherv(x, [whole, [x.size] * size]),
    "Alltoall": lambda c, x, y, whole: c.Alltoall(x, y),
    "Alltoall in place": lambda c, x, y, whole: c.Alltoall(MPI.IN_PLACE, x),
    "Alltoallv": lambda c, x, y, whole: c.Alltoallv(
        *([z, [x.size // size] * size] for z in (x, y))
    ),
}
OBJECT_CALLS = {
    "barrier": lambda c, x: c.barrier(),
    "allreduce": lambda c, x: c.allreduce(x),
    "reduce": lambda c, x: c.reduce(x),
    "scan": lambda c, x: c.scan(x),
    "bcast": lambda c, x: c.bcast(x),
    "scatter": lambda c, x: c.scatter([x] * size),
    "gather": lambda c, x: c.gather(x),
    "allgather": lambda c, x: c.allgather(x),
    "alltoall": lambda c, x: c.alltoall([x] * size),
}
OBJECTS = {"a float": 1.5, "1,000 ints": list(range(1000)), "1 MiB array": np.ones(1 << 17)}


def seconds(call, comm, arguments, repeats, written):
    """Returns the slowest rank's time for one call.

    A buffer that is never written would stay in the other rank's cache, so large ones are filled
    between calls, outside the timing.
    """
    clock, total = time.perf_counter, 0.0
    bare.Barrier()
    for _ in range(repeats if written else 1):
        for array in written:
            array.fill(0)
        start = clock()
        for _ in range(1 if written else repeats):
            call(comm, *arguments)
        total += clock() - start
    return bare.allreduce(total / repeats, MPI.MAX)


def compare(call, arguments, written=()):
    """Returns mpi4py's time and ours, in µs."""
    seconds(call, ours, arguments, 3, written)
    repeats = 3 + int(ROUND_SECONDS / seconds(call, bare, arguments, 3, written))
    rounds = [
        [seconds(call, comm, arguments, repeats, written) for comm in (bare, ours)]
        for _ in range(ROUNDS)
    ]
    return [statistics.median(times) * 1e6 for times in zip(*rounds, strict=True)]


def compare_buffers(name, nbytes):
    call, results = BUFFER_CALLS[name], []
    if name.startswith("Alltoall"):
        nbytes = max(nbytes // (8 * size), 1) * 8 * size
    for comm in (bare, ours):
        x = np.arange(nbytes / 8) + rank
        results.append((x, np.zeros_like(x), np.arange(x.size * size) * 2.0))
        call(comm, *results[-1])
    undefined = name == "Exscan" and rank == 0
    assert undefined or all(map(np.array_equal, *results)), f"{name} of {nbytes} B is wrong"
    x, y, whole = (np.zeros_like(array) for array in results[0])
    given = whole if "catter" in name else x
    return compare(call, (x, y, whole), [given] if nbytes > 1024 else [])


def compare_ffts(n):
    """Yields the times of a real n³ transform there and back, and then of its transposes alone."""
    from mpi4py_fft import PFFT, newDistArray

    plans = {id(comm): PFFT(comm, (n, n, n), dtype=float) for comm in (bare, ours)}
    u = newDistArray(plans[id(bare)], False)
    u[:] = np.random.default_rng(rank).random(u.shape)
    assert np.array_equal(*(plan.forward(u) for plan in plans.values())), "the FFT is wrong"

    def transform(comm):
        plans[id(comm)].backward(plans[id(comm)].forward(u))

    sides = [
        (np.ones(one.subshapeA, one.dtype), np.ones(one.subshapeB, one.dtype))
        for one in plans[id(bare)].transfer
    ]

    def transpose(comm):
        for transfer, (a, b) in zip(plans[id(comm)].transfer, sides, strict=True):
            if transfer.comm.size > 1:
                transfer.forward(a, b)
                transfer.backward(b, a)

    yield f"mpi4py-fft, {n}³", compare(transform, ())
    yield f"mpi4py-fft's Alltoallw between ranks, {n}³", compare(transpose, ())
    for plan in plans.values():
        plan.destroy()


def report(verdict, case, theirs, own):
    if rank == 0:
        times = f"{own:,.2f} µs against {MPI.get_vendor()[0]}'s {theirs:,.2f}"
        print(f"{verdict:7}{case}: {theirs / own:.2f}x; {times}", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--all", action="store_true")
parser.add_argument("--fft", action="store_true")
parser.add_argument("calls", nargs="*")
options, missed = parser.parse_args(), False
chosen = [*BUFFER_CALLS, *OBJECT_CALLS] if options.all else options.calls
for name in BUFFER_CALLS:
    for label, nbytes in SIZES.items():
        has_target = name.startswith("Allreduce") and label in ("8 B", "1 MiB")
        if name in chosen if chosen else has_target:
            theirs, own = compare_buffers(name, nbytes)
            met = theirs / own >= TARGET
            missed |= has_target and not met
            verdict = "" if not has_target else "met" if met else "MISSED"
            report(verdict, f"{name}, {label}", theirs, own)
for name in filter(chosen.__contains__, OBJECT_CALLS):
    call = OBJECT_CALLS[name]
    for label, value in {"no data": None}.items() if name == "barrier" else OBJECTS.items():
        assert repr(call(ours, value)) == repr(call(bare, value)), f"{name} of {label} is wrong"
        report("", f"{name}, {label}", *compare(call, (value,)))
if options.fft and not importlib.util.find_spec("mpi4py_fft"):
    sys.exit("--fft needs FFTW's headers, and then pip install mpi4py-fft.")
for n in (32, 64, 128) if options.fft else ():
    for case, (theirs, own) in compare_ffts(n):
        missed |= own > theirs
        report("MISSED" if own > theirs else "met", case, theirs, own)
sys.exit(missed)
