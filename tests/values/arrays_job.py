"""What the array row of the interface promises, for any library. The oracle is NumPy.

Each check runs in every rank of a job, and takes the communicator and a `Library`.
"""

import collections
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest

import pycollective as pc

UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
Pair = collections.namedtuple("Pair", "loss gradient")


class Library(NamedTuple):
    type: type
    make: Callable[[np.ndarray], Any]  # a copy
    read: Callable[[Any], np.ndarray]
    dtypes: tuple[Any, ...] = ("float64", "float32", "float16", "int32", "uint8", "complex64")

    def same(self, got, expected):
        assert type(got) is self.type
        assert not getattr(got, "requires_grad", False)
        np.testing.assert_array_equal(self.read(got), np.asarray(expected), strict=True)

    def zeros(self, like):
        return self.make(np.zeros_like(like))


def values(rank, shape=(7, 3), dtype="float64"):
    """Small enough for every sum and product to be exact."""
    return np.asarray(np.random.default_rng(rank).integers(0, 4, shape)).astype(dtype)


def everyone(comm, *layout):
    return [values(rank, *layout) for rank in range(comm.size)]


def serial(parts, op):
    if op == "mean":
        narrow = parts[0].dtype.itemsize == 2
        wide = np.float64 if parts[0].dtype.kind in "biu" else np.float32 if narrow else None
        total = np.sum(parts, axis=0, dtype=wide) / len(parts)
        return total.astype(parts[0].dtype) if narrow else total
    return UFUNCS[op].reduce(parts, dtype=parts[0].dtype)


def reductions(comm, lib):
    last = comm.size - 1
    for dtype in map(np.dtype, lib.dtypes):
        ops = {"c": ["sum", "prod"], "i": [*UFUNCS, "mean"], "u": ["sum", "mean", "xor"]}
        for op in ops.get(dtype.kind, ["sum", "prod", "min", "max", "mean"]):
            parts = everyone(comm, (7, 3), dtype)
            x, total = lib.make(parts[comm.rank]), serial(parts, op)
            lib.same(comm.allreduce(x, op), total)
            lib.same(comm.scan(x, op), serial(parts[: comm.rank + 1], op))
            lib.same(comm.reduce_scatter(x, op), total[comm.shard(7)])
            result = comm.reduce(x, op, root=last)
            assert (result is None) == (comm.rank != last)
            if result is not None:
                lib.same(result, total)
            lib.same(x, parts[comm.rank])


def shapes_and_strides(comm, lib):
    for shape in [(), (0,), (3, 0), (1,), (6, 50, 3)]:
        parts = everyone(comm, shape)
        x = lib.make(parts[comm.rank])
        lib.same(comm.allreduce(x), serial(parts, "sum"))
        lib.same(comm.broadcast(x), parts[0])
        for got, part in zip(comm.allgather(x), parts, strict=True):
            lib.same(got, part)
        if shape:
            lib.same(comm.reduce_scatter(x), serial(parts, "sum")[comm.shard(shape[0])])
            lib.same(comm.scatter(x), parts[0][comm.shard(shape[0])])
    parts = everyone(comm, (12, 40))
    x, total = lib.make(parts[comm.rank]), serial(parts, "sum")
    for view in (lambda a: a.T, lambda a: a[1::2, ::3]):
        lib.same(comm.allreduce(view(x)), view(total))
        lib.same(comm.broadcast(view(x)), view(parts[0]))
        lib.same(comm.scatter(view(x)), view(parts[0])[comm.shard(len(view(x)))])
        lib.same(comm.allgather(view(x))[-1], view(parts[-1]))
        out, expected = lib.zeros(total), np.zeros_like(total)
        comm.allreduce(view(x), out=view(out))
        view(expected)[...] = view(total)
        lib.same(out, expected)
        comm.broadcast(view(x), out=view(out))
        view(expected)[...] = view(parts[0])
        lib.same(out, expected)


def movement(comm, lib):
    root = comm.size - 1
    for dtype in (*lib.dtypes, "bool"):
        parts = [values(rank, (40 * rank + 5, 3), dtype) for rank in range(comm.size)]
        x = lib.make(parts[comm.rank])
        given, rows = x if comm.rank == root else None, len(parts[root])
        for options in ({}, {"compress": "lz4"}):
            lib.same(comm.broadcast(given, root=root, **options), parts[root])
            lib.same(comm.scatter(given, root=root, **options), parts[root][comm.shard(rows)])
            for got, part in zip(comm.allgather(x, **options), parts, strict=True):
                lib.same(got, part)
        gathered = comm.gather(x, root=root)
        assert (gathered is None) == (comm.rank != root)
        for got, part in zip(gathered or [], parts, strict=False):
            lib.same(got, part)
        counts = [rows] + [0] * root
        lib.same(comm.scatter(given, root=root, counts=counts), parts[root][: counts[comm.rank]])
    for name in pc.algorithms("broadcast"):
        if name != "native":
            lib.same(comm.broadcast(x, algorithm=name), parts[0])


def outs(comm, lib):
    parts = everyone(comm, (10 * comm.size, 9))
    total, own, rows = serial(parts, "sum"), parts[comm.rank], comm.shard(10 * comm.size)
    for call, expected in ((comm.allreduce, total), (comm.broadcast, parts[0])):
        x = lib.make(own)
        assert call(x, out=x) is x
        lib.same(x, expected)
        out = np.empty_like(own)
        assert call(lib.make(own), out=out) is out and (out == expected).all()
        out = lib.zeros(own)
        assert call(own, out=out) is out
        lib.same(out, expected)
        room = lib.make(np.concatenate([own, own[:1]]))
        lib.same(call(room[:-1], out=room[1:]), expected)
    for call, expected in ((comm.reduce_scatter, total), (comm.scatter, parts[0])):
        for place in (rows, slice(1, 11) if comm.size > 1 else rows):
            x = lib.make(own)
            lib.same(call(x, out=x[place]), expected[rows])
    for place in (rows, slice(0, 10)):
        x = lib.make(own)
        assert comm.allgather(x[place], out=x) is x
        ranks = range(comm.size)
        starts = [10 * rank * (place is rows) for rank in ranks]
        lib.same(x, np.concatenate([parts[r][starts[r] : starts[r] + 10] for r in ranks]))
    x, out = lib.make(own), lib.zeros(np.concatenate(parts))
    assert comm.gather(x, out=out) is (None if comm.rank else out)
    lib.same(out, np.concatenate(parts) * (comm.rank == 0))
    assert comm.reduce(x, out=x) is (None if comm.rank else x)
    lib.same(x, own if comm.rank else total)
    out = lib.make(np.zeros(comm.size))
    lib.same(
        comm.allgather(lib.make(np.array(comm.rank * 1.0)), out=out), np.arange(comm.size * 1.0)
    )
    counts = [0] * (comm.size - 1) + [len(own)]
    lib.same(comm.reduce_scatter(lib.make(own), counts=counts), total[: counts[comm.rank]])


def alltoall_and_stacking(comm, lib):
    parts = everyone(comm, (40 * comm.size, 3))
    x = lib.make(parts[comm.rank])
    expected = np.concatenate([np.split(part, comm.size)[comm.rank] for part in parts])
    for compress in (None, "lz4"):
        lib.same(comm.alltoall(x, compress=compress), expected)
    lib.same(comm.alltoall(x[:, ::2]), expected[:, ::2])
    counts = [len(x)] + [0] * (comm.size - 1)
    lib.same(comm.alltoall(x, counts=counts), np.concatenate(parts)[: 0 if comm.rank else None])
    for out in (
        lib.zeros(np.stack(parts)),
        lib.zeros(np.stack(parts).repeat(2, axis=2))[:, :, ::2],
    ):
        assert comm.allgather(x, out=out) is out
        lib.same(out, np.stack(parts))
    for compress in (None, "float16"):
        out = lib.zeros(expected)
        result = comm.scan(x, exclusive=True, out=out, compress=compress)
        assert result is (out if comm.rank else None)
        lib.same(out, sum(parts[: comm.rank], np.zeros_like(expected)))
    assert comm.alltoall(x, out=x) is x
    lib.same(x, expected)


def containers(comm, lib):
    parts = everyone(comm)
    x, total, mean = lib.make(parts[comm.rank]), serial(parts, "sum"), serial(parts, "mean")
    pair = comm.allreduce(Pair(1.5, x))
    assert type(pair) is Pair and pair.loss == 1.5 * comm.size
    lib.same(pair.gradient, total)
    out = (lib.zeros(total), np.zeros_like(total))
    assert comm.allreduce((x, parts[comm.rank]), out=out) is out
    lib.same(out[0], total)
    assert (out[1] == total).all()
    lib.same(comm.allreduce({"a": x, "b": x[:2]}, "mean")["b"], mean[:2])
    merged = comm.allreduce({"all": x, comm.rank: x, "deep": {"pair": (1, x)}})
    lib.same(merged["all"], total)
    lib.same(merged["deep"]["pair"][1], total)
    for rank, part in enumerate(parts):
        lib.same(merged[rank], part)
    lib.same(comm.allreduce({"all": x, comm.rank: x})["all"], total)
    halves = everyone(comm, (7, 3), "float16")
    result = comm.allreduce({"h": lib.make(halves[comm.rank]), "n": 1}, "mean")
    lib.same(result["h"], serial(halves, "mean"))
    lib.same(comm.reduce_scatter([x] * comm.size), total)
    lib.same(comm.scatter([x] * comm.size), parts[0])
    lib.same(comm.broadcast({"w": [x]})["w"][0], parts[0])
    lib.same(comm.allgather((comm.rank, x))[-1][1], parts[-1])
    lib.same(comm.alltoall([x] * comm.size)[-1], parts[-1])
    lib.same(x, parts[comm.rank])


def whole_values(comm, lib):
    parts = [values(rank, (rank + 1, 2)) for rank in range(comm.size)]
    x = lib.make(parts[comm.rank])
    lib.same(comm.allreduce(x, "concat"), np.concatenate(parts))
    lib.same(comm.allreduce(x, "last"), parts[-1])

    def longer(a, b):
        assert type(a) is type(b) is lib.type
        return a if len(a) > len(b) else b

    lib.same(comm.allreduce(x, longer), parts[-1])
    joined = np.concatenate(parts)
    lib.same(comm.reduce_scatter(x, "concat"), joined[comm.shard(len(joined))])


def compression(comm, lib):
    parts = everyone(comm, (300,), "float32")
    x, total = lib.make(parts[comm.rank]), serial(parts, "sum")
    for compress in ("lz4", "float16", "bfloat16"):
        lib.same(comm.allreduce(x, compress=compress), total)
        lib.same(comm.reduce_scatter(x, compress=compress), total[comm.shard(300)])
    eighths, largest = comm.allreduce(x, compress="int8"), np.max(parts) * comm.size
    assert type(eighths) is lib.type and abs(lib.read(eighths) - total).max() <= 2 * largest / 251
    counts = lib.make(np.array([10**9 + 1]))
    exact = comm.allreduce((x, counts), compress="float16")[1]
    lib.same(exact, np.array([(10**9 + 1) * comm.size]))
    lib.same(comm.allreduce(x, algorithm="ring"), total)


def messages_and_futures(comm, lib):
    parts = everyone(comm, (50, 3))
    x, source = lib.make(parts[comm.rank]), (comm.rank - 1) % comm.size
    for value in (x, x.T, {"w": x}):
        comm.send(value, (comm.rank + 1) % comm.size)
    lib.same(comm.recv(source), parts[source])
    out = lib.zeros(parts[0].T)
    assert comm.recv(source, out=out) is out
    lib.same(out, parts[source].T)
    lib.same(comm.recv(source)["w"], parts[source])
    futures = [
        comm.submit(comm.broadcast, None if comm.rank else x),
        comm.submit(comm.allreduce, x, out=x),
    ]
    lib.same(futures[0].result(), parts[0])
    assert futures[1].result() is x
    lib.same(x, serial(parts, "sum"))


def refusals(comm, lib):
    x = lib.make(values(0))
    for error, text, call in [
        (TypeError, "array of float64", lambda: comm.allreduce(x, "xor")),
        (TypeError, "array of bool", lambda: comm.allreduce(lib.make(np.ones(2, bool)))),
        (TypeError, "0-d", lambda: comm.scatter(lib.make(np.array(1.0)))),
        (ValueError, "counts=", lambda: comm.scatter(x, counts=[1] * comm.size)),
        (ValueError, r"out is float64\[2, 3\]", lambda: comm.allreduce(x, out=x[:2])),
        (ValueError, r"out is float64\[2, 3\]", lambda: comm.broadcast(x, out=x[:2])),
        (ValueError, r"out is float64\[2, 3\]", lambda: comm.allgather(x, out=x[:2])),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert comm.allreduce(1) == comm.size
    if comm.size > 1:
        apart = comm.split(0)
        with pytest.raises(pc.MismatchError, match=r"float64\[7, 3\].*float64\[6, 3\]"):
            apart.allreduce(x[1:] if comm.rank else x)


CHECKS = [
    reductions,
    shapes_and_strides,
    movement,
    outs,
    alltoall_and_stacking,
    containers,
    whole_values,
    compression,
    messages_and_futures,
    refusals,
]


def run_all(comm, lib):
    warnings.simplefilter("error")
    for check in CHECKS:
        check(comm, lib)
