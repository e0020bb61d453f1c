"""Long calls on real hosts of several ranks, and calls over a long link."""

import contextlib
import os
import signal
import sys

import numpy as np
import pytest

import pycollective as pc
from pycollective._schedules.selection import Link, Selector, cheapest
from tests import hosts, long_link
from tests.comm.test_resources import deny_cross_memory
from tests.processes import ROOT, started
from tests.serial import assert_same, assert_same_bits, fold


def run_on(placement, function):
    """Returns each rank's exit status, and all their output."""
    env = {
        "PYCOLLECTIVE_ADDRESS": f"{placement[0].address}:29400",
        "PYCOLLECTIVE_SIZE": str(len(placement)),
        "PYCOLLECTIVE_TOKEN": "teams",
    }
    code = f"import tests.collectives.test_teams as t; t.{function.__name__}(t.pc.init(timeout=90))"
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(placement):
            command, own = (
                [*host.prefix, sys.executable, "-c", code],
                {"PYCOLLECTIVE_RANK": str(rank)},
            )
            ranks.append(stack.enter_context(started(command, env | own, cwd=ROOT)))
        output = "".join("".join(rank.communicate(timeout=150)) for rank in ranks)
        return [rank.returncode for rank in ranks], output


def long_reductions(comm):
    assert comm._context.selector.schedule("allreduce", None, 0, 1 << 20).owners == 2
    for count in (33_001, 700_003):
        base = np.arange(count) % 1001
        x, total = base * (comm.rank + 1.0), base * float(sum(range(comm.size + 1)))
        assert_same(comm.allreduce(x), total)
        assert_same(comm.submit(comm.allreduce, x, compress="lz4").result(), total)
        assert_same(comm.submit(comm.allreduce, x, "max").result(), base * float(comm.size))
        shared = comm.empty(count)
        for root in (0, 3, 6):  # an owner, one on another host, and a rank that owns nothing
            shared[:] = x
            result = comm.reduce(shared, root=root, out=shared)
            assert (result == total).all() if comm.rank == root else (shared == x).all()
        shared[:] = x
        assert_same(comm.allreduce(shared), total)
        assert (comm.allreduce(shared, out=shared) == total).all()
        parts = comm.allreduce((x.astype(np.int32), comm.rank, x.astype(np.float32)))
        assert_same(parts, (total.astype(np.int32), 21, total.astype(np.float32)))

    deny_cross_memory(fatal=True)  # a late copy would land in a failed call's freed result
    result = comm.reduce(np.ones(16 << 20, np.uint8))  # whose shares are long enough for one
    assert comm.rank or (result == comm.size).all()

    noise = np.random.default_rng(comm.rank).normal(size=700_003)
    far = comm.split(0)
    far._context.selector = far._context.selector._replace(link=Link(round_trip=0.05))
    assert_same_bits(comm, comm.allreduce(noise))
    for compress in (None, "bfloat16"):
        results = [one.allreduce(noise, compress=compress) for one in (comm, far)]
        assert results[0].tobytes() == results[1].tobytes(), "how much is in flight shows"

    comm.barrier()
    if comm.rank == 5:
        os.kill(os.getpid(), comm.recv(0))
    with pytest.raises(pc.PeerError) as caught:
        comm.rank or comm.send(int(signal.SIGKILL), 5)
        comm.allreduce(shared, out=shared)
    assert list(caught.value.ranks) == [5]


@pytest.mark.heavy
def test_unequal_hosts_with_ranks_dealt_round():
    with hosts.network(3) as machines:
        statuses, output = run_on([machines[i] for i in (0, 1, 2, 1, 0, 2, 0)], long_reductions)
    assert statuses == [0, 0, 0, 0, 0, -signal.SIGKILL, 0], output


def long_movements(comm):
    def part(rank, count):
        return np.arange(count * (rank != 1) + rank) % 251 + rank

    schedule = comm._context.selector.schedule("broadcast", None, 3, 1 << 20)
    assert comm.rank != 3 or schedule.team_root == 1
    for count in (33_001, 700_003):
        for root in range(comm.size):
            x, expected = part(comm.rank, count), part(root, count)
            assert_same(comm.broadcast(x, root=root), expected)
            out = expected.copy() if comm.rank == root else np.zeros_like(expected)
            comm.broadcast(out, root=root, out=out, compress="lz4" if root % 2 else None)
            assert_same(out, expected)
        parts = [part(rank, count) for rank in range(comm.size)]
        assert_same(comm.allgather(parts[comm.rank]), parts)
        for theirs, own in zip(comm.allgather({"x": parts[comm.rank]}), parts, strict=True):
            assert_same(theirs["x"], own)

    with pytest.raises(pc.MismatchError):
        comm.barrier()  # so that no rank hears of it in the calls above
        for _ in range(2):
            comm.broadcast(x, root=2 * (comm.rank == 3))


def test_long_broadcasts_and_allgathers_end_in_shared_memory():
    with hosts.network(3) as machines:
        statuses, output = run_on([machines[i] for i in (0, 1, 0, 1, 0, 2)], long_movements)
    assert statuses == [0] * 6, output


def short_values(comm):
    assert comm._context.selector.link.round_trip >= 0.01
    dicts = [{f"k{key}": float(key) for key in range(r, 500, r + 1)} for r in range(comm.size)]
    assert list(comm.allreduce(dicts[comm.rank]).items()) == list(fold(dicts).items())
    parts = [pc.Sparse(np.arange(500) * (r + 1), np.ones(500)) for r in range(comm.size)]
    assert_same(comm.allreduce(parts[comm.rank]), fold(parts))
    assert (comm.allreduce(np.ones(1000), compress="bfloat16") == comm.size).all()
    assert (comm.allreduce(np.ones(1 << 19)) == comm.size).all()
    assert_same(comm.alltoall(np.full(1 << 19, comm.rank)), np.arange(4).repeat(1 << 17))


def test_a_long_link_is_noticed():
    with long_link.network(0.005, 100e6) as (a, b):
        statuses, output = run_on([a, a, b, b], short_values)
    assert statuses == [0] * 4, output


def test_only_settings_choose_the_algorithm():
    def choice(**link):
        return Selector(0, 16, "network", link=Link(**link)).schedule("allreduce", None, 0, 8 << 20)

    assert choice().algorithm == choice(round_trip=0.05).algorithm == "ring"
    assert choice(round_trip=0.05).slice > choice().slice
    assert choice(latency=0.025).algorithm == "recursive_halving"
    short = [cheapest(Link(rate).prices, "allreduce", 16, 16 << 10)[0] for rate in (1, 100)]
    assert short == ["recursive_halving", "recursive_doubling"]
