"""isend, irecv, sendrecv and recv_any."""

import asyncio
import concurrent.futures
import random
import sys
import threading
import weakref

import numpy as np
import pytest

import pycollective as pc
from tests.conformance.test_messages import neighbours
from tests.conformance.test_movement import samples
from tests.serial import assert_same

LONG = 100_000  # elements, which take several chunks and wait for their receive


def test_any_value_in_the_order_of_posting(comm):
    after, before = neighbours(comm)
    received = [comm.irecv(before) for _ in samples(before)]
    sent = [comm.isend(value, after) for value in samples(comm.rank)]
    assert_same([one.result() for one in reversed(received)], samples(before)[::-1])
    assert [one.result() for one in sent] == [None] * len(sent)
    for value, expected in zip(samples(comm.rank), samples(before), strict=True):
        assert_same(comm.sendrecv(value, after, before), expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_mix_of_calls_keeps_the_order_of_each_tag(comm, seed):
    def plan(source):
        rng = random.Random(f"{seed} {source}")
        lengths = [0, 1, 12, 13, 1000, 8192, 8193, 32768, 32769, LONG]
        return [
            (rng.randrange(comm.size), rng.randrange(3), rng.choice(lengths)) for _ in range(30)
        ]

    def value(source, number, length):
        return np.arange(length) + 1000 * source + number

    rng, requests = random.Random(f"{seed} at {comm.rank}"), []
    expected = {}
    for source in range(comm.size):
        for number, (dest, tag, length) in enumerate(plan(source)):
            if dest == comm.rank:
                expected.setdefault((source, tag), []).append(value(source, number, length))
    keys = [key for key, values in expected.items() for _ in values]
    rng.shuffle(keys)

    def receive(blocking):
        source, tag = key = keys.pop()
        want = expected[key].pop(0)
        out = rng.choice([None, np.empty_like(want), np.empty(2 * len(want), int)[::2]])
        if blocking:
            assert_same(comm.recv(source, tag=tag, out=out), want)
        else:
            requests.append((comm.irecv(source, tag=tag, out=out), want))

    for number, (dest, tag, length) in enumerate(plan(comm.rank)):
        if rng.random() < 0.5:
            comm.send(value(comm.rank, number, length), dest, tag=tag)
        else:
            requests.append((comm.isend(value(comm.rank, number, length), dest, tag=tag), None))
        if keys and rng.random() < 0.5:
            receive(blocking=False)
    while keys:
        receive(blocking=rng.random() < 0.5)
    rng.shuffle(requests)
    for request, want in requests:
        assert_same(request.result(), want)
    comm.barrier()


def test_nothing_waits_behind_a_request(comm):
    after, before = neighbours(comm)
    last, out = comm.irecv(before, tag=1), np.empty(LONG, int)
    blocked = comm.isend(np.ones(LONG), after, tag=2)
    first = comm.irecv(before, out=out)
    sent = comm.isend(np.full(LONG, comm.rank), after)
    if comm.rank == 0:
        sent.result()  # while the others are in the collective
    assert comm.allreduce(1) == comm.size
    assert first.result() is out and (out == before).all()
    assert not last.done() and (comm.size == 1 or not blocked.done())
    with pytest.raises(concurrent.futures.TimeoutError):
        last.result(0.002)
    comm.barrier()
    comm.send("last", after, tag=1)
    assert last.result() == "last" and comm.recv(before, tag=2).sum() == LONG
    assert blocked.result() is sent.result() is None


def test_the_standard_ways_to_wait(comm):
    after, before = neighbours(comm)
    requests = [comm.irecv(before, tag=tag) for tag in range(3)]
    called = threading.Event()
    requests[0].add_done_callback(lambda _: called.set())
    assert not concurrent.futures.wait(requests, timeout=0.002).done
    comm.barrier()
    sent = comm.isend(np.ones(LONG), after, tag=2)
    completed = concurrent.futures.as_completed(requests)
    assert next(completed) is requests[2]
    comm.barrier()
    comm.send("b", after, tag=1)
    assert next(completed).result() == "b"
    assert not concurrent.futures.wait([sent, comm.submit(comm.barrier)]).not_done
    comm.send("a", after)
    assert called.wait(30)

    async def main():
        return await asyncio.gather(comm.irecv(before), comm.isend(comm.rank, after), requests[0])

    assert asyncio.run(main()) == [before, None, "a"]


def test_callbacks_that_make_requests_do_not_recurse(comm):
    after, before = neighbours(comm)
    count, got, ended = sys.getrecursionlimit() // 2, [], threading.Event()

    def serve(request):
        got.append(request.result())
        if len(got) == count:
            return ended.set()
        comm.irecv(before, tag=1).add_done_callback(serve)

    for _ in range(count):
        comm.irecv(before).add_done_callback(lambda one: comm.isend(one.result(), after, tag=1))
    comm.barrier()
    for number in range(count):
        comm.send(number, after)
    comm.irecv(before, tag=1).add_done_callback(serve)
    assert ended.wait(30) and sorted(got) == list(range(count))
    comm.barrier()


def test_a_request_that_is_dropped_keeps_nothing(comm):
    after, before = neighbours(comm)
    request = comm.irecv(before)
    comm.barrier()
    comm.send(np.ones(LONG), after)
    value = weakref.ref(request.result())
    del request
    assert value() is None


def test_only_a_receive_that_has_not_matched_can_be_cancelled(comm):
    after, before = neighbours(comm)
    out = np.zeros(LONG)
    first, watched, kept = comm.irecv(before, out=out), comm.irecv(before), comm.irecv(before)
    watched.add_done_callback((called := []).append)
    assert first.cancel() and watched.cancel() and first.cancelled() and called == [watched]
    assert not concurrent.futures.wait([first, watched]).not_done
    with pytest.raises(concurrent.futures.CancelledError):
        first.result()
    comm.barrier()
    sent = comm.isend(np.ones(LONG), after)
    assert not sent.cancel() and kept.result().sum() == LONG and not kept.cancel()
    assert not out.any() and sent.result() is None


def test_a_wrong_out_loses_nothing(comm):
    after, before = neighbours(comm)
    for length in (3, LONG):
        wrong = comm.irecv(before, out=np.empty(4))
        sent = comm.isend(np.arange(length), after)
        assert "out is float64[4]" in str(wrong.exception())
        assert_same(comm.recv(before), np.arange(length))
        sent.result()


def test_sendrecv(comm):
    after, before = neighbours(comm)
    for length in (2, LONG):
        x, out = np.full(length, comm.rank), np.full(length, -1)
        up, down = after or None, before if comm.rank else None  # a line, and no ring
        assert comm.sendrecv(x, up, down, tag=5, out=out) is (out if comm.rank else None)
        assert (out == comm.rank - 1).all()
        assert comm.sendrecv(x, after, before, out=x) is x and (x == before).all()
    assert comm.sendrecv(1, None, None) is None
    pair = (np.empty(2), np.empty(1, int))
    assert comm.sendrecv((np.ones(2), np.arange(1)), np.int8(after), before, out=pair) is pair


def test_recv_any(comm):
    for dest in range(comm.size):
        comm.send("later", dest, tag=2**63)
        comm.send(np.full(LONG, comm.rank), dest, tag=1)
    out, sources = np.empty(LONG, int), []
    for _ in range(comm.size):
        message = comm.recv_any(tag=1, out=out)
        assert message.value is out and message.tag == 1 and (out == message.source).all()
        sources.append(message.source)
    assert sorted(sources) == list(range(comm.size))
    assert sorted(comm.recv_any() for _ in sources) == [
        ("later", s, 2**63) for s in sorted(sources)
    ]
    comm.barrier()


def test_a_rank_that_leaves_fails_only_the_requests_that_need_it(comm):
    if comm.size == 1:
        with pytest.raises(ValueError, match="would wait forever"):
            comm.recv_any()
        return
    with comm.split(0) as sub:
        if sub.rank == 0:
            never, unwanted = sub.irecv(1, tag=1), sub.isend(np.ones(LONG), 1)
            assert not concurrent.futures.wait([never]).not_done
            with pytest.raises(pc.PeerError, match=r"rank 1 closed .* without sending"):
                never.result()
            with pytest.raises(pc.PeerError, match="without receiving what rank 0 sent it"):
                unwanted.result()
            assert sub.recv(1).sum() == LONG
        elif sub.rank == 1:
            pending = sub.irecv(0, tag=9)
            sub.isend(np.ones(LONG), 0)  # close() delivers it
    if comm.rank == 1:
        assert "closed" in str(pending.exception(0))


def test_bad_arguments(comm):
    for call, error, text in [
        (lambda: comm.isend(1, comm.size), ValueError, "dest=.* not a rank"),
        (lambda: comm.isend((i for i in ""), 0), TypeError, "generator"),
        (lambda: comm.irecv(None), TypeError, "source"),
        (lambda: comm.irecv(0, out=[]), TypeError, "out must be"),
        (lambda: comm.sendrecv(1, -1, None), ValueError, "dest=-1"),
        (lambda: comm.sendrecv(1, None, -1), ValueError, "source=-1"),
        (lambda: comm.recv_any(tag=2**64), ValueError, "tag="),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert comm.probe() is None
    comm.barrier()
