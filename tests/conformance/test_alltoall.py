"""The alltoall of arrays. That of a list of any values is in test_movement.py."""

import ml_dtypes
import numpy as np
import pytest

from tests.serial import assert_same


def exchanged(comm, arrays, counts=None):
    """What this rank should get, if the ranks pass these arrays and counts."""
    if counts is None:
        shares = [np.array_split(x, comm.size) for x in arrays]
    else:
        shares = [np.split(x, np.cumsum(own)[:-1]) for x, own in zip(arrays, counts, strict=True)]
    return np.concatenate([theirs[comm.rank] for theirs in shares], dtype=arrays[0].dtype)


def numbered(lengths, *row):
    width = int(np.prod(row))
    return [(np.arange(n * width) + rank / 8).reshape(n, *row) for rank, n in enumerate(lengths)]


@pytest.mark.parametrize("compress", [None, "lz4"])
@pytest.mark.parametrize("rows", [0, 1, 4, 5, 3000, 70_000])  # inline, just past that, and sliced
def test_even_shares_and_counts(comm, rows, compress):
    arrays = numbered([rows * comm.size + rank % 3 for rank in range(comm.size)])
    x = arrays[comm.rank].copy()
    assert_same(comm.alltoall(x, compress=compress), exchanged(comm, arrays))
    assert_same(x, arrays[comm.rank])

    rng = np.random.default_rng(rows)
    lopsided = np.ones((comm.size, comm.size), int)
    lopsided[-1, 0] = rows
    for counts in (rng.integers(0, 3, lopsided.shape) * rows // 2, lopsided):
        arrays, own = numbered(counts.sum(axis=1)), counts[comm.rank]
        given = [own, own.tolist(), tuple(own)][comm.rank % 3]
        result = comm.alltoall(arrays[comm.rank], counts=given, compress=compress)
        assert_same(result, exchanged(comm, arrays, counts))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(bool),
        lambda x: x.astype(complex),
        lambda x: x.astype(ml_dtypes.bfloat16),
        lambda x: x.astype(">f8"),
        lambda x: x.astype("U6"),
        lambda x: x.astype(int).astype("M8[D]"),
        lambda x: x.astype([("key", "i2"), ("value", "f8", 2)]),
        lambda x: x.astype(object),
        lambda x: np.asfortranarray(x)[::-1],
        lambda x: x[:, :0],
        lambda x: x.astype("S3")[:, :0],
        lambda x: x.reshape(len(x), *[1] * 14, 6),
    ],
)
def test_dtypes_shapes_and_strides(comm, convert):
    arrays = list(
        map(convert, numbered([3 * comm.size * (r % 2) + 1 for r in range(comm.size)], 3, 2))
    )
    expected = exchanged(comm, arrays)
    assert_same(comm.alltoall(arrays[comm.rank]), expected)
    out = np.zeros_like(expected)
    assert comm.alltoall(arrays[comm.rank], out=out) is out
    assert_same(out, expected)


@pytest.mark.parametrize("rows", [1, 40_000])
def test_out(comm, rows):
    arrays = numbered([rows * comm.size] * comm.size, 2)
    x, expected = arrays[comm.rank], exchanged(comm, arrays)
    outs = [np.zeros_like(x), np.zeros_like(x, order="F")]
    for shift in range(2):  # so that the ranks take different paths
        given = np.asfortranarray(x) if (comm.rank + shift) % 2 else x
        for out in outs:
            assert comm.alltoall(given, out=out) is out
            assert_same(out, expected)
    for shift, compress in ((0, None), (0, "lz4"), (1, None)):
        both = np.concatenate([x, x[:1]])
        out = both[shift : len(x) + shift]
        assert_same(comm.alltoall(both[:-1], out=out, compress=compress), expected)
    assert_same(comm.alltoall(np.split(x, comm.size), out=np.zeros_like(x)), expected)
    assert_same(comm.submit(comm.alltoall, x).result(), expected)


def test_only_one_rank_is_in_place(comm):
    arrays = numbered([40_000 * comm.size] * comm.size)
    for rank in (0, comm.size - 1, None):
        x = arrays[comm.rank].copy()
        assert_same(comm.alltoall(x, out=x if comm.rank == rank else None), exchanged(comm, arrays))


def test_in_place_with_counts_that_move_the_shares(comm):
    counts = np.array([np.roll(np.arange(comm.size), rank) for rank in range(comm.size)]) * 9000
    arrays = numbered(counts.sum(axis=1))
    x = arrays[comm.rank].copy()
    assert comm.alltoall(x, counts=counts[comm.rank], out=x) is x
    assert_same(x, exchanged(comm, arrays, counts))


def test_compression_sends_less(comm):
    for x in (np.zeros(20_000 * comm.size), [np.zeros(20_000)] * comm.size):
        before = comm.stats().bytes_sent
        assert_same(comm.alltoall(x, compress="lz4"), x)
        assert comm.stats().bytes_sent - before < 5000 * comm.size
