"""Broadcast, scatter, gather, allgather and alltoall."""

import collections
import datetime

import ml_dtypes
import numpy as np
import pytest

import pycollective as pc
from tests.serial import assert_same

LENGTHS = [0, 1, 11, 12, 1000, 8193, 40_000]


def samples(rank):
    return [
        None,
        rank,
        1.5,
        np.float32(rank),
        "é" * rank,
        np.array(rank),
        np.arange(12.0).reshape(3, 4).T + rank,
        np.full((1,) * 14, rank),
        np.array(["a", "bc"] * rank),
        np.arange(3).astype("M8[D]"),
        np.arange(40, dtype=">i4"),
        np.ones(3, ml_dtypes.bfloat16),
        np.zeros(2, [("a", "i4"), ("b", "f8", 2)]),
        np.array([None, {"rank": rank}], object),
        (rank, [np.ones(20_000), b"x"], {1: {2}}),
        collections.Counter(a=rank),
        datetime.date(2020, 1, 1 + rank),
    ]


def gathered(comm, root, values):
    return values if comm.rank == root else None


def test_any_value(comm):
    root = comm.size - 1
    for values in zip(*map(samples, range(comm.size)), strict=True):
        own, values = values[comm.rank], list(values)
        assert_same(comm.broadcast(own if comm.rank == root else None, root=root), values[root])
        assert_same(comm.scatter(values if comm.rank == root else None, root=root), own)
        assert_same(comm.allgather(own), values)
        assert_same(comm.gather(own, root=root), gathered(comm, root, values))
        assert_same(comm.alltoall([own] * comm.size), values)


def test_kinds_may_differ_by_rank(comm):
    for shift in range(0, 17, 4):
        values = [samples(rank)[(rank + shift) % 17] for rank in range(comm.size)]
        assert_same(comm.allgather(values[comm.rank]), values)


def test_results_are_copies(comm):
    for x in (np.ones(3), np.ones(300), [np.ones(3)]):
        everyone = [x] * comm.size
        own = [comm.allgather(x)[comm.rank], comm.alltoall(everyone)[comm.rank]]
        for result in (*own, comm.broadcast(x), comm.scatter(everyone)):
            result[0] += 1
            assert np.all(np.asarray(x) == 1)


def uneven(comm, length):
    return [np.arange(length * (rank % 3), dtype="f8") + rank for rank in range(comm.size)]


@pytest.mark.parametrize("length", LENGTHS)
def test_every_algorithm_and_root(comm, length):
    parts = uneven(comm, length)
    whole, counts = np.concatenate(parts), list(map(len, parts))
    for algorithm in (None, *pc.algorithms("allgather")):
        assert_same(comm.allgather(parts[comm.rank], algorithm=algorithm), parts)
    for root in range(comm.size) if length == 12 else [comm.size // 2]:
        x = whole if comm.rank == root else None
        for algorithm in (None, *pc.algorithms("broadcast")):
            assert_same(comm.broadcast(x, root=root, algorithm=algorithm), whole)
        for algorithm in (None, *pc.algorithms("gather")):
            result = comm.gather(parts[comm.rank], root=root, algorithm=algorithm)
            assert_same(result, gathered(comm, root, parts))
        for algorithm in (None, *pc.algorithms("scatter")):
            assert_same(
                comm.scatter(x, root=root, counts=counts, algorithm=algorithm), parts[comm.rank]
            )
            assert_same(
                comm.scatter(x, root=root, algorithm=algorithm), whole[comm.shard(len(whole))]
            )


@pytest.mark.parametrize("algorithm", [None, "native"])
def test_out(comm, algorithm):
    for rows in (1, comm.size + 2, 17_000 * comm.size):
        whole, own = np.arange(2.0 * rows).reshape(rows, 2), comm.shard(rows)
        for make in (np.zeros_like, lambda x: np.zeros_like(x, order="F")):
            out = make(whole)
            assert comm.allgather(whole[own], out=out, algorithm=algorithm) is out
            assert_same(out, whole)
            out = make(whole)
            assert comm.gather(whole[own], out=out, algorithm=algorithm) is gathered(comm, 0, out)
            assert_same(out, whole * (comm.rank == 0))
            assert comm.broadcast(out, out=out, algorithm=algorithm) is out
            assert_same(out, whole)
            out = make(whole[own])
            assert comm.scatter(whole, out=out, algorithm=algorithm) is out
            assert_same(out, whole[own])

        for place in (own, slice(rows - (own.stop - own.start), rows)):
            out = np.zeros_like(whole)
            out[place] = whole[own]
            assert_same(comm.allgather(out[place], out=out, algorithm=algorithm), whole)
            assert_same(comm.scatter(out, out=out[place], algorithm=algorithm), whole[own])


def test_out_for_numbers_tuples_and_other_dtypes(comm):
    ranks = np.arange(comm.size)
    assert_same(comm.allgather(comm.rank, out=np.empty_like(ranks)), ranks)
    out = (np.empty_like(ranks), np.empty(comm.size, "U1"))
    assert comm.allgather((np.array([comm.rank]), np.array([str(comm.rank)])), out=out) is out
    assert_same(out, (ranks, ranks.astype("U1")))
    pair = (np.full(2, comm.rank), np.full(3, comm.rank + 1.0))
    assert comm.broadcast(pair, out=pair) is pair
    assert_same(pair, (np.zeros(2, int), np.ones(3)))


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3), (9000,)])
def test_stacked_out(comm, shape):
    whole = np.arange(comm.size * np.prod(shape)).reshape(comm.size, *shape)
    for dtype, order in (("f8", "C"), ("f8", "F"), ("U5", "C")):
        expected = whole.astype(dtype)
        x, out = expected[comm.rank, ...], np.zeros_like(expected, order=order)
        assert comm.gather(x, out=out) is gathered(comm, 0, out)
        assert_same(out, np.zeros_like(out) if comm.rank else expected)
        out[comm.rank] = x
        assert comm.allgather(out[comm.rank, ...], out=out) is out
        assert_same(out, expected)


def test_arrays_that_differ_cannot_be_stacked(comm):
    if comm.size > 1:
        with pytest.raises(ValueError, match=r"float64\[2\].*float64\[1\].*stacked"):
            comm.allgather(np.ones(1 if comm.rank else 2), out=np.empty((comm.size, 2)))


def test_many_broadcasts_in_a_row(comm):
    assert [comm.broadcast(i) for i in range(300)] == list(range(300))
