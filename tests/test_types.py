"""What a user's type checker makes of the public calls."""

import re
import shutil
import sys
import typing
from pathlib import Path

import pycollective as pc
from pycollective._bootstrap.settings import TRANSPORTS
from pycollective._comm import annotations
from pycollective._core import codes
from tests.processes import launcher, run, script

PRELUDE = """
from collections import Counter
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycollective as pc


class Best(NamedTuple):
    gain: float
    rank: int


def better(a: Best, b: Best) -> Best:
    return max(a, b)


def step(comm: pc.Communicator, rate: float) -> str:
    return str(comm.allreduce(rate))


def pick() -> tuple[Literal["sum", "mean"], Literal["lz4", "float16"], int | None]:
    return "mean", "float16", 0


comm = pc.init()
floats: NDArray[np.float32] = np.ones(4, np.float32)
ints: NDArray[np.int32] = np.ones(4, np.int32)
joined: NDArray[np.float32] = np.ones(4 * comm.size, np.float32)
op, compress, color = pick()
"""

# mypy must infer each of these types, and at run time each value must have it.
INFERRED = """
assert_type(comm.allreduce(floats), NDArray[np.float32])
assert_type(comm.allreduce(ints, "max"), NDArray[np.int32])
assert_type(comm.allreduce(floats, "mean"), NDArray[np.float32])
assert_type(comm.allreduce(ints, "mean"), NDArray[np.float64])
assert_type(comm.allreduce(ints.astype(np.bool_), "mean"), NDArray[np.float64])
assert_type(comm.allreduce(floats, op, compress=compress), NDArray[np.float32])
assert_type(comm.allreduce(floats, np.maximum), NDArray[np.float32])
assert_type(comm.allreduce(floats, algorithm=pc.algorithms("allreduce")[0]), NDArray[np.float32])
assert_type(comm.allreduce(floats, "mean", out=floats), NDArray[np.float32])
assert_type(comm.allreduce((0.5, floats), out=(None, floats)), tuple[float, NDArray[np.float32]])
assert_type(comm.allreduce(1), int)
assert_type(comm.allreduce(1, "mean"), float)
assert_type(comm.allreduce(0.5), float)
assert_type(comm.allreduce(True), int)
assert_type(comm.allreduce(comm.rank > 0, "or"), bool)
assert_type(comm.allreduce(np.float32(1)), np.float32)
assert_type(comm.allreduce(np.float32(1), "mean"), np.float32)
assert_type(comm.allreduce(np.int8(1), "mean"), float)
assert_type(comm.allreduce({"a": 1}), dict[str, int])
assert_type(comm.allreduce({"a": 1}, "mean"), dict[str, float])
assert_type(comm.allreduce({"w": floats}), dict[str, NDArray[np.float32]])
assert_type(comm.allreduce(Counter("abc")), Counter[str])
assert_type(comm.allreduce((len(ints), 0.5)), tuple[int, float])
assert_type(comm.allreduce((1, 0.5), "mean"), Any)
assert_type(comm.allreduce(pc.Sparse([1], [1])), pc.Sparse)
assert_type(comm.allreduce(pc.Sparse([1], [1]), "mean"), pc.Sparse)
assert_type(comm.allreduce([1], "concat"), list[int])
assert_type(comm.allreduce({"a"}, "union"), set[str])
assert_type(comm.allreduce(Best(0.5, comm.rank), better), Best)
assert_type(comm.allreduce(Best(0.5, comm.rank), max), Best)
assert_type(comm.allreduce("a", lambda a, b: a + b), str)
assert_type(comm.allreduce(floats.view(np.recarray)), Any)  # it comes back as a plain array

assert_type(comm.scan(floats), NDArray[np.float32])
assert_type(comm.scan(ints, "mean"), NDArray[np.float64])
assert_type(comm.scan(1), int)
assert_type(comm.reduce(floats), NDArray[np.float32] | None)
assert_type(comm.reduce(floats, root=1, out=floats), NDArray[np.float32] | None)
assert_type(comm.reduce(1, "mean", root=1), float | None)
assert_type(comm.reduce_scatter(floats, counts=[1, 3]), NDArray[np.float32])
assert_type(comm.reduce_scatter(ints, "mean"), NDArray[np.float64])
assert_type(comm.reduce_scatter({"a": 1}), dict[str, int])
assert_type(comm.reduce_scatter([0.5, 1.5]), float)

assert_type(comm.broadcast(floats if comm.rank == 0 else None), NDArray[np.float32])
assert_type(comm.broadcast(Best(0.5, 1), root=1, compress="lz4"), Best)
assert_type(comm.broadcast(None), Any)
assert_type(comm.broadcast(floats, out=floats), NDArray[np.float32])
assert_type(comm.scatter(floats if comm.rank == 0 else None), NDArray[np.float32])
assert_type(comm.scatter(["a", "b"] if comm.rank == 0 else None), str)
assert_type(comm.scatter({"a": 1}), dict[str, int])
assert_type(comm.allgather(floats), list[NDArray[np.float32]])
assert_type(comm.allgather(floats, out=joined), NDArray[np.float32])
assert_type(comm.gather(comm.rank), list[int] | None)
assert_type(comm.gather(floats, out=joined), NDArray[np.float32] | None)
assert_type(comm.alltoall(["a", "b"]), list[str])
assert_type(comm.scan(1, exclusive=True), int | None)

comm.send(floats, comm.rank)
assert_type(comm.probe(), int | None)
assert_type(comm.recv(comm.rank, out=floats), NDArray[np.float32])
assert_type(comm.split(0).rank, int)
assert_type(comm.split(("row", 1), key=0), pc.Communicator)
assert_type(comm.split(None), pc.Communicator | None)
assert_type(comm.split(color), pc.Communicator | None)
assert_type(comm.empty(3), NDArray[np.float64])
assert_type(comm.empty((3, 2), np.int8), NDArray[np.int8])
assert_type(comm.stats().bytes_sent, int)
assert_type(comm.run_threads(step, 1, args=(0.5,)), list[str])

assert_type(comm.submit(step, comm, rate=0.5).result(), str)
assert_type(comm.submit(comm.barrier).result(), None)
assert_type(comm.submit(comm.allreduce, floats).result(), NDArray[np.float32])
assert_type(comm.submit(comm.allreduce, floats, "mean").result(), NDArray[np.float32])
assert_type(comm.submit(comm.allreduce, floats, "mean", out=floats).result(), NDArray[np.float32])
assert_type(comm.submit(comm.allreduce, ints, "mean").result(), NDArray[np.float64])
assert_type(comm.submit(comm.reduce, ints, "max", root=1).result(), NDArray[np.int32] | None)
assert_type(comm.submit(comm.allreduce, {"a": 1}).result(), dict[str, int])
assert_type(comm.submit(comm.allreduce, True).result(), int)
assert_type(comm.submit(comm.allgather, 0.5).result(), list[float])
assert_type(comm.submit(lambda: comm.reduce(1, "mean")).result(), float | None)
comm.submit(comm.reduce_scatter, floats, counts=[1, 3])
comm.submit(comm.scan, 1)
comm.submit(comm.broadcast, floats, root=1)
comm.submit(comm.scatter, floats, counts=[1, 3])
comm.submit(comm.gather, floats, out=joined)
comm.submit(comm.send, floats, comm.rank, tag=1)
comm.submit(comm.recv, comm.rank, tag=1)
comm.submit(comm.split, None)
comm.submit(comm.empty, 3, "int8")
"""

# mypy must report an error on each of these lines.
REFUSED = """
comm.allreduce(floats, "summ")
comm.reduce(1, op="summ")
comm.reduce_scatter(floats, "summ")
comm.scan(floats, "summ", out=floats)
comm.allreduce(floats, compress="zip")
comm.broadcast(floats, compress="float16")
comm.allreduce(floats, lambda a: a)
comm.allreduce(floats, root=0)
comm.allreduce(floats, out=[0.0])
comm.allreduce({"a"}, "mean")
comm.reduce(floats).sum()
comm.gather(1)[0]
comm.scatter(1)
comm.send(floats, "1")
comm.split(None).rank
comm.split(color).rank
comm.split([0])
comm.rank = 1
comm.submit(step, comm, "fast")
comm.submit(step, comm)
comm.submit(comm.allreduce, floats, "summ")
comm.submit(comm.allreduce(floats))
pc.init(transport="udp")
pc.run(step, 2, transport="udp")
pc.connect("host:1", 1, 0, transport="udp")
"""

CHECKED_AT_RUN_TIME = """
import types, typing

def has_type(value, expected):
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if origin in (typing.Union, types.UnionType):
        return any(has_type(value, one) for one in arguments)
    if origin is None:
        return expected is typing.Any or isinstance(value, expected or type(None))
    if origin in (np.ndarray, NDArray):
        return type(value) is np.ndarray and NDArray[value.dtype.type] == expected
    if origin is tuple:
        return type(value) is tuple and all(map(has_type, value, arguments))
    if origin is dict and not all(has_type(item, arguments[1]) for item in value.values()):
        return False
    return type(value) is origin and all(has_type(item, arguments[0]) for item in value)

def assert_type(value, expected):
    assert has_type(value, expected), (value, expected)
"""


def test_mypy_infers_the_results_and_refuses_bad_arguments(tmp_path):
    # On the search path, as after an installation, mypy reads the package only if it has py.typed.
    shutil.copytree(
        Path(pc.__file__).parent,
        tmp_path / "site" / "pycollective",
        ignore=shutil.ignore_patterns("*.so", "__pycache__"),
    )
    program = "from typing_extensions import assert_type\n" + PRELUDE + INFERRED + REFUSED
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "program.py"]
    env = {"PYTHONPATH": str(tmp_path / "site")}
    report = run(command, env, cwd=tmp_path, check=False, timeout=170).stdout
    numbers = sorted(set(map(int, re.findall(r"^program.py:(\d+): error", report, re.MULTILINE))))
    assert [program.splitlines()[n - 1] for n in numbers] == REFUSED.strip().splitlines(), report


def test_the_inferred_types_are_the_real_ones(tmp_path):
    run([*launcher("run", 2), script(tmp_path, CHECKED_AT_RUN_TIME + PRELUDE + INFERRED)])


def literals(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return set().union(*map(literals, typing.get_args(annotation)))


def test_the_literals_are_the_names_that_calls_accept():
    assert literals(annotations.Op) == set(codes.NAMED_OPS)
    assert literals(annotations.Compression) == set(codes.COMPRESSIONS) - {None}
    assert literals(annotations.Transport) == set(TRANSPORTS)
