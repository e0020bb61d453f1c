import numpy as np
import pytest

import pycollective as pc
from tests.serial import assert_same, assert_same_bits, check_reductions, fold

ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "int8": 2 / 251}  # of values from 1 to 2


def mostly_zero(rank, length):
    rng = np.random.default_rng(rank)
    return rng.integers(1, 1 << 40, length) * (rng.random(length) < 0.05) * 1.0


def test_lz4_changes_no_result(comm):
    for length in (0, 5, 70_001):
        values = [mostly_zero(rank, length) for rank in range(comm.size)]
        own, rows = values[comm.rank], comm.shard(length)
        check_reductions(comm, values, compress="lz4")
        assert_same(comm.reduce_scatter(own, compress="lz4"), fold(values)[rows])
        assert_same(comm.broadcast(own, compress="lz4"), values[0])
        assert_same(comm.scatter(own, compress="lz4"), values[0][rows])
        assert_same(comm.allgather(own, compress="lz4"), values)
        assert_same(comm.gather(own, compress="lz4"), None if comm.rank else values)
    for algorithm in pc.algorithms("allreduce"):
        assert_same(comm.allreduce(own, compress="lz4", algorithm=algorithm), fold(values))
    noise = np.random.default_rng(0).bytes(300_001)
    assert comm.broadcast(noise, compress="lz4") == noise


@pytest.mark.parametrize(
    ("x", "op"),
    [
        (np.zeros(50_000), "sum"),
        ((1.0, np.arange(30_000), np.ones(3, "i1")), "sum"),
        ("text " * 20_000, "concat"),
        (dict.fromkeys(range(500), "value " * 50), "first"),
        (pc.Sparse(np.arange(20_000) * 100, np.ones(20_000)), "sum"),
    ],
    ids=["array", "tuple", "str", "dict", "sparse"],
)
def test_lz4_shrinks_every_kind(comm, x, op):
    sent, total = [], fold([x] * comm.size, op)
    for compress in ("lz4", None):
        before = comm.stats().bytes_sent
        assert_same(comm.allreduce(x, op, compress=compress), total)
        sent.append(comm.stats().bytes_sent - before)
    compressed, plain = comm.allreduce(tuple(sent))
    if isinstance(x, np.ndarray) and (hosts := comm.allreduce(int(comm.local_rank == 0))) > 1:
        crossing = 2 * (hosts - 1) * x.nbytes  # nothing else of a long array is compressed
        compressed, plain = compressed - (plain - crossing), crossing
    assert compressed <= plain / 2


@pytest.mark.parametrize("compress", ROUNDING)
def test_lossy_error_does_not_grow_with_ranks_or_scale(comm, compress):
    cases = [
        ("f4", 1, 150_001),
        ("f4", 1e36, 700),
        ("f4", 1e-30, 700),
        ("f8", 1e300, 700),
        ("f2", 1, 3),
    ]
    for dtype, scale, length in cases:
        values = [
            (np.random.default_rng(rank).uniform(1, 2, length) * scale).astype(dtype)
            for rank in range(comm.size)
        ]
        own, sums = values[comm.rank], np.cumsum(values, axis=0, dtype="f8")
        results = [
            (comm.allreduce(own, compress=compress), sums[-1]),
            (comm.allreduce(own, "mean", compress=compress), sums[-1] / comm.size),
            (comm.reduce_scatter(own, compress=compress), sums[-1][comm.shard(length)]),
            (comm.scan(own, compress=compress), sums[comm.rank]),
            (comm.scan(own, exclusive=True, compress=compress), [None, *sums][comm.rank]),
            (comm.reduce(own, compress=compress), None if comm.rank else sums[-1]),
        ]
        assert_same_bits(comm, results[0][0])
        for result, exact in results:
            assert result is exact is None or result.dtype == dtype
            if exact is not None:
                tolerance = 2.01 * ROUNDING[compress] + np.finfo(dtype).eps
                np.testing.assert_allclose(result, exact, rtol=tolerance)


@pytest.mark.parametrize("compress", ROUNDING)
def test_lossy_keeps_special_values(comm, compress):
    top = np.finfo("f4").max
    x = np.array([np.inf, np.nan, 0, top if comm.rank == 0 else 0], "f4")
    assert comm.allreduce(x, out=x, compress=compress) is x
    np.testing.assert_allclose(x, [np.inf, np.nan, 0, top], rtol=0.01)


def test_the_ranks_know_what_rounding_left_out(comm):
    values = [np.random.default_rng(rank).normal(size=3001) for rank in range(comm.size)]
    comm._context.rounding_errors = errors = []
    result = comm.allreduce(values[comm.rank], compress="int8")
    comm._context.rounding_errors = None
    assert abs(result - fold(values)).max() > 1e-3
    np.testing.assert_allclose(result + comm.allreduce(errors[0]), fold(values), atol=1e-12)


def test_lossy_tuples_keep_other_leaves_exact(comm):
    x = (
        2**40 + 1,
        np.full((2, 5), 1e-20, "f4"),
        np.full(3, 2**40 + 1),
        np.full(7, 1e20, "f4"),
        np.ones(2),
    )
    result, total = comm.allreduce(x, compress="float16"), fold([x] * comm.size)
    assert_same(result[:4:2], total[:4:2])
    for got, exact in zip(result[1:], total[1:], strict=True):
        assert (got.dtype, got.shape) == (exact.dtype, exact.shape)
        np.testing.assert_allclose(got, exact, rtol=2e-3)
