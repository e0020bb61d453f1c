"""comm.submit: order, every kind of value, and errors."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import pycollective as pc


def test_submitted_calls_give_what_direct_ones_do(comm):
    x, last = np.arange(20_000.0) + comm.rank, comm.size - 1
    calls = [
        (comm.allreduce, (x,), {}),
        (comm.allreduce, (x, "mean"), {"algorithm": "ring"}),
        (comm.reduce, (x,), {"root": last, "op": "mean"}),
        (comm.scan, (x, "mean"), {}),
        (comm.reduce, (x[:5],), {}),
        (comm.reduce_scatter, (), {"x": x, "op": "mean"}),
        (comm.allreduce, (x[::2],), {"compress": "lz4"}),
        (comm.allreduce, (x,), {}),
        (comm.allreduce, ({"a": 1, comm.rank: x[:3]},), {}),
        (comm.allreduce, ((1.5, x), "sum"), {}),
        (comm.broadcast, ("text",), {"root": last}),
        (comm.gather, ({comm.rank},), {}),
        (comm.alltoall, ([comm.rank] * comm.size,), {}),
        (comm.barrier, (), {}),
        (lambda: comm.allreduce(comm.allreduce(1)), (), {}),
    ]
    expected = [call(*args, **kwargs) for call, args, kwargs in calls]
    futures = [comm.submit(call, *args, **kwargs) for call, args, kwargs in calls]
    assert all(isinstance(f, concurrent.futures.Future) and not f.cancel() for f in futures)
    np.testing.assert_equal([future.result() for future in futures], expected)
    # One rank may submit what another calls directly.
    for (call, args, kwargs), result in zip(calls, expected, strict=True):
        if comm.rank % 2:
            np.testing.assert_equal(comm.submit(call, *args, **kwargs).result(), result)
        else:
            np.testing.assert_equal(call(*args, **kwargs), result)


def test_a_direct_call_runs_after_them(comm):
    x = np.ones(3)
    futures = [comm.submit(comm.allreduce, x, out=x) for _ in range(5)]
    assert comm.broadcast(x)[0] == comm.size**5
    assert all(future.done() and future.result() is x for future in futures)


def test_a_send_does_not_wait_for_a_submitted_recv(comm):
    before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    if comm.size > 1:
        message = comm.submit(comm.recv, before)
        comm.send(comm.rank, after)
        assert message.result() == before
    comm.submit(comm.send, "first", after)
    comm.send("second", after)
    assert [comm.recv(before), comm.recv(before)] == ["first", "second"]


def test_await(comm):
    async def main():
        with pytest.raises(TypeError, match="list"):
            await comm.submit(comm.allreduce, [1])
        return await asyncio.gather(*(comm.submit(comm.allreduce, k) for k in range(3)))

    assert asyncio.run(main()) == [0, comm.size, 2 * comm.size]


def test_bad_arguments(comm):
    x = np.ones(3)
    with pytest.raises(TypeError, match="submit takes a method"):
        comm.submit(x)
    with comm.split(0) as other, pytest.raises(ValueError, match="another communicator"):
        comm.submit(other.barrier)
    with pytest.raises(ValueError, match="closed"):
        other.submit(other.barrier)
    for args, kwargs in [((x, "sum", x), {}), ((x,), {"x": x}), ((x,), {"root": 0}), ((), {})]:
        assert isinstance(comm.submit(comm.allreduce, *args, **kwargs).exception(), TypeError)
    waits_for_later = comm.submit(lambda: comm.submit(comm.barrier).result())
    assert isinstance(waits_for_later.exception(), RuntimeError)
    assert comm.allreduce(1) == comm.size


def test_close_finishes_them_and_raises_an_error_that_nobody_saw(comm):
    sub = comm.split(0)
    sub.submit(sub.allreduce, [1])
    total = sub.submit(sub.allreduce, np.ones(2))
    with pytest.raises(TypeError, match="list"):
        sub.close()
    assert total.done() and total.result()[0] == comm.size


@pytest.mark.parametrize("seen", [True, False])
def test_a_mismatch(comm, seen):
    sub = comm.split(0)
    futures = [sub.submit(sub.allreduce, np.ones(1 + (comm.rank > 0))) for _ in range(3)]
    if comm.size > 1 and seen:
        assert all(isinstance(future.exception(), pc.MismatchError) for future in futures)
        assert isinstance(sub.submit(sub.barrier).exception(), pc.MismatchError)
    elif comm.size > 1:
        with pytest.raises(pc.MismatchError):
            sub.close()
    sub.close()
