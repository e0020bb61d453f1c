"""The serial answers that collectives are held to, written apart from the library's own code."""

import copy
import functools
import math
import operator

import numpy as np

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
PYTHON = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": lambda a, b: math.nan if a != a or b != b else min(a, b),
    "max": lambda a, b: math.nan if a != a or b != b else max(a, b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "concat": operator.add,
    "union": operator.or_,
    "intersection": operator.and_,
}


def _pair(op, a, b):
    if isinstance(a, dict) and isinstance(b, dict):
        for key, value in b.items():
            a[key] = _pair(op, a[key], value) if key in a else value
        return a
    if callable(op):
        return op(a, b)
    if op in ("first", "last"):
        return a if op == "first" else b
    if isinstance(a, tuple):
        return getattr(type(a), "_make", tuple)(map(functools.partial(_pair, op), a, b))
    if isinstance(a, pc.Sparse):
        return pc.Sparse(
            np.concatenate([a.indices, b.indices]), np.concatenate([a.values, b.values])
        )
    if isinstance(a, np.ndarray):
        return np.concatenate([a, b]) if op == "concat" else np.asarray(UFUNCS[op](a, b))
    return (UFUNCS if isinstance(a, np.generic) or isinstance(b, np.generic) else PYTHON)[op](a, b)


def _map(function, x):
    if isinstance(x, dict):
        return type(x)({key: _map(function, value) for key, value in x.items()})
    if isinstance(x, tuple):
        return getattr(type(x), "_make", tuple)(_map(function, item) for item in x)
    if isinstance(x, pc.Sparse):
        indices, places = np.unique(x.indices, return_inverse=True)
        values = function(x.values)
        total = np.zeros((len(indices), *values.shape[1:]), values.dtype)
        np.add.at(total, places, values)
        return pc.Sparse(indices, total)
    return function(x)


def fold(values, op="sum"):
    values = copy.deepcopy(list(values))
    with np.errstate(all="ignore"):
        if op != "mean":
            total = functools.reduce(functools.partial(_pair, op), values)
            return _map(lambda x: x, total) if op == "sum" else total

        def widen(x):
            return x.astype(float) if getattr(x, "dtype", np.dtype(float)).kind in "biu" else x

        def divide(x):
            if isinstance(x, np.ndarray):
                return np.asarray(x / len(values), x.dtype)
            # NumPy 1 would widen a scalar.
            return type(x)(x / len(values)) if isinstance(x, np.generic) else x / len(values)

        return _map(divide, fold([_map(widen, value) for value in values]))


def assert_same(actual, expected):
    """Equal in value and type, all the way down, and in the order of keys."""
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert np.all((actual == expected) | ((actual != actual) & (expected != expected))), (
            actual,
            expected,
        )
    elif isinstance(expected, pc.Sparse):
        assert_same((actual.indices, actual.values), (expected.indices, expected.values))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), (actual, expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected or (actual != actual and expected != expected), (actual, expected)


def check_reductions(comm, values, op="sum", **options):
    """Holds allreduce, reduce and scan of values[rank] to the fold, and checks the input after."""
    x, total, root = copy.deepcopy(values[comm.rank]), fold(values, op), comm.size // 2
    assert_same(comm.allreduce(x, op, **options), total)
    assert_same(comm.reduce(x, op, root=root, **options), total if comm.rank == root else None)
    assert_same(comm.scan(x, op, **options), fold(values[: comm.rank + 1], op))
    before = fold(values[: comm.rank], op) if comm.rank else None
    assert_same(comm.scan(x, op, exclusive=True, **options), before)
    assert_same(x, values[comm.rank])


def assert_same_bits(comm, array):
    assert len(set(comm.allgather(array.tobytes()))) == 1
