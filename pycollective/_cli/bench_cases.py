"""How one cell of the benchmark is measured.

The libraries take turns for 5 rounds, on the same ranks and buffers. A round is the mean time of a
call on the slowest rank, and the median round counts. Each rank rewrites its input before every
call, outside the clock, since data that never changes would stay in its readers' caches.
"""

import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycollective as pc

ROUNDS = 5
ROUND_SECONDS = 0.04
ALIGN_FROM_BYTES = 2 << 10  # from here on a barrier keeps the time to rewrite out of the clock

# Our call and mpi4py's. They are compiled into the loop, since a wrapper would cost as much as a
# short call does.
COLLECTIVES = {
    "allreduce": ("comm.allreduce(x, out=x{})", "world.Allreduce(IN_PLACE, x)"),
    "reduce": ("comm.reduce(x, out=out{})", "world.Reduce(x, out)"),
    "broadcast": ("comm.broadcast(x, out=x{})", "world.Bcast(x)"),
    "reduce_scatter": ("comm.reduce_scatter(x, out=out{})", "world.Reduce_scatter_block(x, out)"),
    "allgather": ("comm.allgather(x, out=out{})", "world.Allgather(x, out)"),
    "gather": ("comm.gather(x, out=out{})", "world.Gather(x, out)"),
    "scatter": ("comm.scatter(x, out=out{})", "world.Scatter(x, out)"),
}

_LOOP = """
def loop(calls, comm=comm, x=x, out=out, rewrite=rewrite, clock=clock):
    total = 0.0
    for _ in range(calls):
        rewrite()
        start = clock()
        {}
        total += clock() - start
    return total, out
"""

Floats = NDArray[np.float64]


class Case(NamedTuple):
    pattern: Floats  # what the input is rewritten with
    x: Floats
    out: Floats
    expected: Floats | None
    size: int


class Contender(NamedTuple):
    statement: str  # it leaves its result in `out`
    case: Case
    names: dict[str, Any]  # what it uses besides comm, x and out


class Timing(NamedTuple):
    seconds: float
    wrong: int


def _pattern(rank: int, count: int) -> Floats:
    return np.arange(count, dtype=np.float64) % 1021 + rank


def make_case(comm: pc.Communicator, name: str, size: int) -> Case:
    rank, ranks = comm.rank, comm.size
    shared_out = name in ("reduce_scatter", "allgather", "gather", "scatter")
    share = max(size // 8 // (ranks if shared_out else 1), 1)
    whole = share * ranks if shared_out else share
    pattern = _pattern(rank, share if name.endswith("gather") else whole)
    if name.endswith("gather"):
        expected = np.concatenate([_pattern(peer, share) for peer in range(ranks)])
    else:
        expected = _pattern(0, whole)
        if "reduce" in name:
            expected = expected * ranks + sum(range(ranks))
        if shared_out:
            expected = expected[rank * share : (rank + 1) * share].copy()
    x = pattern.copy()
    out = x if name in ("allreduce", "broadcast") else np.empty_like(expected)
    return Case(
        pattern, x, out, None if rank and name in ("reduce", "gather") else expected, whole * 8
    )


def _bus_factor(name: str, ranks: int) -> float:
    """The data that the busiest link must carry, for each byte of the array, as in nccl-tests."""
    others = (ranks - 1) / ranks
    return {"allreduce": 2 * others, "reduce": 1, "broadcast": 1}.get(name, others)


def _compile(comm: pc.Communicator, contender: Contender) -> Callable[[int], Timing]:
    case = contender.case
    target, source = case.x.data, case.pattern.data

    def rewrite() -> None:
        target[:] = source
        if case.size >= ALIGN_FROM_BYTES:
            comm.barrier()

    scope: dict[str, Any] = {"comm": comm, "x": case.x, "out": case.out, **contender.names}
    scope |= {"rewrite": rewrite, "clock": time.perf_counter}
    exec(_LOOP.format(contender.statement), scope)

    def time_calls(calls: int) -> Timing:
        case.out[:] = np.nan
        comm.barrier()
        seconds, out = scope["loop"](calls)
        slowest = comm.allreduce(seconds / calls, op="max")
        wrong = 0 if case.expected is None else int(np.count_nonzero(out != case.expected))
        return Timing(slowest, comm.allreduce(wrong))

    return time_calls


def race(
    comm: pc.Communicator, contenders: dict[str, Contender], rounds: int = ROUNDS
) -> dict[str, Timing]:
    timers = {name: _compile(comm, contender) for name, contender in contenders.items()}
    counts = {}
    for name, timer in timers.items():
        seconds = timer(1).seconds  # warms up connections, schedules and pages
        if seconds < 5 * ROUND_SECONDS:
            seconds = timer(min(max(int(ROUND_SECONDS / 10 / seconds), 1), 20)).seconds
        counts[name] = min(max(int(ROUND_SECONDS / seconds), 1), 10_000)
    timings = [{name: timer(counts[name]) for name, timer in timers.items()} for _ in range(rounds)]
    return {
        name: Timing(
            statistics.median(one[name].seconds for one in timings),
            sum(one[name].wrong for one in timings),
        )
        for name in timers
    }


def ours(name: str, case: Case, **options: Any) -> Contender:
    keywords = "".join(f", {key}={value!r}" for key, value in options.items() if value)
    return Contender(COLLECTIVES[name][0].format(keywords), case, {})


def mpi4py(name: str, case: Case, mpi: ModuleType) -> Contender:
    return Contender(
        COLLECTIVES[name][1], case, {"world": mpi.COMM_WORLD, "IN_PLACE": mpi.IN_PLACE}
    )


def measure(
    comm: pc.Communicator, mpi: ModuleType | None, name: str, size: int, algorithm: str | None
) -> dict[str, Any]:
    case = make_case(comm, name, size)
    contenders = {"": ours(name, case, algorithm=algorithm)}
    if mpi:
        contenders["mpi_"] = mpi4py(name, case, mpi)
    row: dict[str, Any] = {"collective": name, "bytes": case.size}
    for prefix, (seconds, wrong) in race(comm, contenders).items():
        row[f"{prefix}time_us"] = seconds * 1e6
        row[f"{prefix}algbw_GBps"] = case.size / seconds / 1e9
        row[f"{prefix}busbw_GBps"] = case.size / seconds / 1e9 * _bus_factor(name, comm.size)
        row[f"{prefix}wrong"] = wrong
    if mpi:
        row["speedup"] = row["mpi_time_us"] / row["time_us"]
    return row
