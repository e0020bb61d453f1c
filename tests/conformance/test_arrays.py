"""Reductions of arrays. Values are small integers, so that every order of adding is exact."""

import ml_dtypes
import numpy as np
import pytest

import pycollective as pc
from tests.serial import assert_same, assert_same_bits, check_reductions, fold

INTEGERS = ["i1", "i2", "i4", "i8", "q", "u1", "u2", "u4", "u8"]
INEXACT = ["f2", ml_dtypes.bfloat16, "f4", "f8", "g", "c8", "c16", "G"]
# Either side of each size at which the algorithm, a slot or a slice changes.
LENGTHS = [0, 1, 3, 30, 31, 256, 257, 1023, 2049, 8192, 8193, 16385, 70_001]


def draw(comm, shape, dtype="f8", low=-3, high=4):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.integers(low, high, shape)).astype(dtype) for _ in range(comm.size)]


def share(comm, array):
    return np.array_split(array, comm.size)[comm.rank]


def test_every_dtype_and_op(comm):
    cases = [
        (dtype, op) for dtype in INTEGERS + INEXACT for op in ("sum", "prod", "min", "max", "mean")
    ]
    cases += [(dtype, op) for dtype in [*INTEGERS, "?"] for op in ("and", "or", "xor")]
    for dtype, op in [*cases, ("?", "min"), ("?", "max"), ("?", "mean")]:
        values = draw(comm, 67, dtype, *((-128, 128) if dtype in INTEGERS else (-2, 3)))
        if np.dtype(dtype).kind == "c":
            values = [value + 1j * np.sign(value[::-1].real) for value in values]
        total = fold(values, op)
        if op == "mean" and total.dtype.kind == "c":  # NumPy multiplies by a rounded reciprocal
            total = (fold(values).view(total.real.dtype) / comm.size).view(total.dtype)
        assert_same(comm.allreduce(values[comm.rank], op), total)
        assert_same(comm.reduce_scatter(values[comm.rank], op), share(comm, total))


def test_lengths(comm):
    for length in LENGTHS:
        values = draw(comm, length)
        check_reductions(comm, values)
        assert_same(comm.reduce_scatter(values[comm.rank]), share(comm, fold(values)))


@pytest.mark.parametrize("collective", ["allreduce", "reduce", "scan", "reduce_scatter"])
def test_every_algorithm(comm, collective):
    for length in (0, 2, 1001, 300_007):
        values = draw(comm, length, "f4")
        total = fold(values[: comm.rank + 1] if collective == "scan" else values)
        for algorithm in pc.algorithms(collective):
            for root in range(comm.size) if collective == "reduce" and length < 9999 else [0]:
                options = {"root": root} if collective == "reduce" else {}
                result = getattr(comm, collective)(
                    values[comm.rank], algorithm=algorithm, **options
                )
                expected = share(comm, total) if collective == "reduce_scatter" else total
                assert_same(result, None if options and root != comm.rank else expected)


def test_several_passes_in_place(comm):
    length = 66_000 * comm.size + 7  # more than one slice for each block
    for algorithm in (None, *pc.algorithms("allreduce")):
        x = np.arange(length) + comm.rank
        assert comm.allreduce(x, out=x, algorithm=algorithm) is x
        assert_same(x, np.arange(length) * comm.size + sum(range(comm.size)))


def test_shapes(comm):
    for shape in [(), (0, 3), (3, 0), (2, 3, 4), (1,) * 20]:
        check_reductions(comm, draw(comm, shape))
        check_reductions(comm, draw(comm, shape, "i2"), "mean")


def test_ranks_may_differ_in_strides_and_byte_order(comm):
    values = draw(comm, (6, 4))
    own = values[comm.rank]
    unaligned = np.frombuffer(b"\0" + own.tobytes(), offset=1).reshape(6, 4)
    forms = [own, np.asfortranarray(own), np.repeat(own, 2, 1)[:, ::2], own[::-1].copy()[::-1]]
    forms += [unaligned, own.astype(">f8")]
    for shift in range(len(forms)):
        x = forms[(comm.rank + shift) % len(forms)]
        assert_same(comm.allreduce(x), fold(values).astype(x.dtype))
        assert_same(comm.reduce_scatter(x), share(comm, fold(values)).astype(x.dtype))
        assert_same(x.astype("f8"), values[comm.rank])
    assert_same(comm.allreduce(np.broadcast_to(2.0, (3, 2))), np.full((3, 2), 2.0 * comm.size))


@pytest.mark.parametrize("length", [10, 20_000])
def test_out(comm, length):
    values = draw(comm, length)
    own, total = values[comm.rank], fold(values)
    for out in (np.empty(length), np.empty(2 * length)[::2]):
        assert comm.allreduce(own, out=out) is out
        assert_same(out, total)

    memory = np.append(own, 0)
    assert_same(comm.allreduce(memory[:-1], out=memory[1:]), total)
    x = own.copy()
    assert_same(comm.allreduce(x[::-1], out=x), total[::-1])
    x = own.copy()
    assert_same(comm.scan(x, out=x), fold(values[: comm.rank + 1]))
    for options in ({}, {"compress": "lz4"}, *({"algorithm": a} for a in pc.algorithms("scan"))):
        x = own.copy()
        assert comm.scan(x, exclusive=True, out=x, **options) is (x if comm.rank else None)
        assert_same(x, fold(values[: comm.rank or 1]))

    x, is_root = own.copy(), comm.rank == comm.size - 1
    assert comm.reduce(x, root=comm.size - 1, out=x) is (x if is_root else None)
    assert_same(x, total if is_root else own)

    rows = comm.shard(length)
    for target in (rows, slice(rows.stop - rows.start)):
        x = own.copy()
        assert_same(comm.reduce_scatter(x, out=x[target]), total[rows])


def test_counts(comm):
    for unit in (1, 5000):
        counts = [unit * (rank * 2 % 3) for rank in range(comm.size)]
        values = draw(comm, (sum(counts), 2))
        expected = np.split(fold(values), np.cumsum(counts))[comm.rank]
        for algorithm in (None, *pc.algorithms("reduce_scatter")):
            assert_same(
                comm.reduce_scatter(values[comm.rank], counts=counts, algorithm=algorithm), expected
            )


def test_nan_wins(comm):
    for dtype in INEXACT:
        x = np.ones(40, dtype)
        x[comm.rank] = np.nan
        for op in ("min", "max"):
            for algorithm in (None, "native"):
                result = comm.allreduce(x, op, algorithm=algorithm)
                assert_same(result != result, np.arange(40) < comm.size)


def test_same_bits_on_every_rank_and_run(comm):
    rng = np.random.default_rng(comm.rank)
    for length in (50, 5000):
        x = rng.standard_normal(length) * 10.0 ** rng.integers(-8, 8, length)
        x[:20] = rng.choice([0.0, -0.0, np.nan, -np.nan, np.inf], 20)
        for algorithm in (None, *pc.algorithms("allreduce")[:-1]):
            for op in ("sum", "min"):
                result = comm.allreduce(x, op, algorithm=algorithm)
                assert_same_bits(comm, result)
                assert result.tobytes() == comm.allreduce(x, op, algorithm=algorithm).tobytes()
    assert_same_bits(comm, comm.allreduce(x.astype("g"), algorithm="recursive_doubling"))


def test_mean_of_halves_does_not_overflow(comm):
    x = np.full(3, 60000, "f2")
    sparse = pc.Sparse([1, 2, 9], x)
    for value in (x, x[0], (x[0], x), {"w": x}, {"w": (x,), "loss": 1.0}, sparse):
        assert_same(comm.allreduce(value, "mean"), value)
        assert_same(comm.scan(value, "mean"), value)
    assert_same(comm.reduce_scatter([x] * comm.size, "mean"), x)
    assert_same(comm.reduce_scatter({"w": x}, "mean"), comm.scatter({"w": x}))


def test_concat(comm):
    for dtype in ("f4", "U3"):
        values = [np.full((rank % 3, 2), rank, dtype) for rank in range(comm.size)]
        check_reductions(comm, values, "concat")
        assert_same(
            comm.reduce_scatter(values[comm.rank], "concat"), share(comm, np.concatenate(values))
        )
