"""comm.empty, against the same calls on private arrays' serial answer."""

import numpy as np
import pytest

COUNT = 40_003  # float32s, enough to be shared


def rows(comm, count=COUNT, dtype=np.float32):
    return [(np.arange(count) % 251 + rank).astype(dtype) for rank in range(comm.size)]


def filled(comm, values):
    x = comm.empty(values[0].shape, values[0].dtype)
    x[:] = values[comm.rank]
    return x


def test_it_is_an_array_of_this_ranks_own(comm):
    for shape, dtype in [((), "f8"), (0, "i1"), ([300, 0], "f4"), ((300, 200), "c8"), (9**5, "U3")]:
        x, like = comm.empty(shape, dtype), np.empty(shape, dtype)
        assert (type(x), x.shape, x.dtype, x.flags.carray) == (np.ndarray, like.shape, dtype, True)
        x[...] = like[...] = comm.rank
        comm.barrier()
        assert np.array_equal(x, like)
    assert comm.empty(3).dtype == np.float64


@pytest.mark.parametrize(("op", "oracle"), [("sum", np.sum), ("max", np.max), ("mean", np.mean)])
def test_reductions(comm, op, oracle):
    values = rows(comm)
    expected, own, root = oracle(values, axis=0), comm.shard(COUNT), comm.size - 1
    x, y = filled(comm, values), comm.empty(COUNT, np.float32)
    assert np.array_equal(comm.allreduce(x, op, out=y), expected)
    assert np.array_equal(comm.allreduce(x, op), expected)
    assert np.array_equal(comm.reduce_scatter(x, op), expected[own])
    assert np.array_equal(comm.scan(x, op), oracle(values[: comm.rank + 1], axis=0))
    assert np.array_equal(x, values[comm.rank])
    for out in (y, x):
        y[:] = -1
        before = out.copy()
        comm.reduce(x, op, root=root, out=out)
        assert np.array_equal(out, expected if comm.rank == root else before)
    x[:] = values[comm.rank]
    assert comm.allreduce(x, op, out=x) is x and np.array_equal(x, expected)
    x[:] = values[comm.rank]
    assert np.array_equal(comm.reduce_scatter(x, op, out=x[own]), expected[own])


def test_the_bits_are_those_of_private_arrays(comm):
    private = np.random.default_rng(comm.rank).normal(size=COUNT)
    x = filled(comm, [private] * comm.size)
    assert comm.allreduce(x, out=x).tobytes() == comm.allreduce(private).tobytes()


def test_ranks_may_mix_arrays_and_views(comm):
    values = rows(comm)
    big, other = comm.empty(COUNT + 100, np.float32), comm.empty(COUNT, np.float32)
    choices = [big[comm.rank :][:COUNT], other, np.empty(COUNT, np.float32)]
    del big
    for step in (0, 1, 2):
        for shift in (0, 1):
            x, out = (choices[(step * comm.rank + k) % 3] for k in (0, shift))
            x[:] = values[comm.rank]
            assert np.array_equal(comm.allreduce(x, out=out), sum(values))


def test_it_serves_other_communicators_and_outlives_its_own(comm):
    values = rows(comm)
    with comm.split(0) as twin:
        x = filled(twin, values)
    with comm.split(comm.rank % 2, key=-comm.rank) as half:
        half.allreduce(x, out=x)
    assert np.array_equal(x, sum(values[comm.rank % 2 :: 2]))


def test_bad_arguments_leave_the_communicator_usable(comm):
    for error, arguments in [
        (ValueError, [-1]),
        (ValueError, [(0, 2**62, 2**62)]),
        (ValueError, [(1,) * 99]),
        (TypeError, [2.5]),
        (TypeError, [3, object]),
        (TypeError, [3, "no such dtype"]),
        (MemoryError, [(10**6, 10**9)]),
    ]:
        with pytest.raises(error):
            comm.empty(*arguments)
    assert comm.allreduce(1) == comm.size
