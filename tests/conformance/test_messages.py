"""send, recv and probe."""

import math

import numpy as np
import pytest

from tests.conformance.test_movement import samples
from tests.serial import assert_same


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def test_any_value_in_order(comm):
    after, before = neighbours(comm)
    for value in samples(comm.rank):
        comm.send(value, after)
    assert_same([comm.recv(before) for _ in samples(before)], samples(before))


def test_tags(comm):
    after, before = neighbours(comm)
    for i in range(12):
        comm.send(np.full(20 * i, i), after, tag=2**40 * (i % 3))
    for i in sorted(range(12), key=lambda i: -(i % 3)):
        assert_same(comm.recv(before, tag=2**40 * (i % 3)), np.full(20 * i, i))


def test_send_does_not_wait_and_x_may_change(comm):
    after, before = neighbours(comm)
    x = np.full(1_000_000, comm.rank)
    comm.send(x, after)
    x[:] = -1
    comm.barrier()
    assert comm.recv(before, out=x) is x
    assert_same(x, np.full(1_000_000, before))


def test_a_wrong_out_loses_nothing(comm):
    after, before = neighbours(comm)
    comm.send(np.arange(100), after)
    comm.send("next", after)
    with pytest.raises(ValueError, match=r"out is int64\[3\], but the result is int64\[100\]"):
        comm.recv(before, out=np.arange(3))
    assert_same([comm.recv(before), comm.recv(before)], [np.arange(100), "next"])


def test_probe_names_a_source_whose_message_is_here(comm):
    assert comm.probe() is None and comm.probe(timeout=0.01) is None
    comm.barrier()
    for dest in range(comm.size):
        comm.send("for later", dest, tag=1)
        comm.send(np.full(50_000 * comm.rank, dest), dest)
    sources = []
    for _ in range(comm.size):
        sources.append(comm.probe(timeout=math.inf))
        assert_same(comm.recv(sources[-1]), np.full(50_000 * sources[-1], comm.rank))
    assert sorted(sources) == list(range(comm.size)) and comm.probe() is None
    assert [comm.recv(comm.probe(tag=1), tag=1) for _ in sources] == ["for later"] * comm.size
    with pytest.raises(ValueError, match="timeout=-1 must be 0 or more"):
        comm.probe(timeout=-1)
    with pytest.raises(TypeError, match="For no limit"):
        comm.probe(timeout=None)
    comm.barrier()


def test_close_delivers(comm):
    with comm.split(0) as sub:
        if sub.rank == 0:
            sub.send(np.ones(1_000_000), sub.size - 1)
        if sub.rank == sub.size - 1:
            assert sub.recv(0).sum() == 1_000_000


def test_messages_that_nobody_receives_do_not_hold_close_up(comm):
    with comm.split(0) as sub:
        sub.send(np.ones(100), neighbours(sub)[0])
    assert comm.allreduce(1) == comm.size


def test_bad_arguments(comm):
    for call in (
        lambda: comm.send(1, -1),
        lambda: comm.recv(comm.size),
        lambda: comm.recv(0, tag=-1),
    ):
        with pytest.raises(ValueError, match=r"not a rank|use recv_any"):
            call()
    with pytest.raises(ValueError, match="would wait forever"):
        comm.recv(comm.rank)
