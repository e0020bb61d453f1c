"""grow, join and address."""

import gc
import os
import signal
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import pycollective as pc
from pycollective._bootstrap import network
from tests.comm.crowd import LOST, Crowd, die, until
from tests.processes import free_address, launcher, run, script


def grow_to(comm, size):
    while comm.size < size:
        comm = comm.grow()
        time.sleep(0.002)
    return comm


def waiting_at(comm):
    return len(comm._group.port._waiting)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_members_keep_their_order_and_newcomers_follow(transport):
    def check(comm, name):
        assert comm.transport == transport
        assert comm.allreduce(np.ones(50_000))[-1] == 5
        assert (
            comm.sendrecv(comm.rank, (comm.rank + 1) % 5, (comm.rank - 1) % 5)
            == (comm.rank - 1) % 5
        )
        assert comm.grow() is comm and comm.split(comm.rank % 2).size == 3 - comm.rank % 2
        return comm.allgather(name)

    def member():
        old = pc.init()
        with ThreadPoolExecutor() as pool:
            assert old.grow() is old
            address = old.address
            assert (address == os.environ["PYCOLLECTIVE_ADDRESS"]) == (old.rank == 0)
            name = f"via {old.rank}"
            guest = old.rank != 1 and pool.submit(lambda: check(pc.join(address), name))
            until(lambda: waiting_at(old) == bool(guest))
            unmatched = old.irecv((old.rank + 1) % 3)
            comm = old.grow()
            assert unmatched.cancelled() or unmatched.exception(10)
            assert pc.init() is comm and comm.address == address
            with pytest.raises(ValueError, match="closed"):
                old.grow()
            names = check(comm, old.rank)
            assert not guest or guest.result() == names
        return names

    with Crowd(3) as crowd:
        outcomes = [one.outcome() for one in crowd.found(member, transport=transport)]
    assert outcomes == [[0, 1, 2, "via 0", "via 2"]] * 3


def test_a_port_opens_on_first_use_and_closes_with_the_communicator():
    def is_open():
        with socket.socket() as probe:
            return probe.connect_ex(network.parse_address(address)) == 0

    address, threads = free_address(), threading.active_count()
    with pc.connect(address, 1, 0, "t") as comm:
        assert not is_open() and threading.active_count() == threads
        assert comm.address == address and is_open()
        assert comm.grow() is comm
    assert not is_open() and threading.active_count() == threads


def test_newcomers_that_fail_disturb_nothing():
    address = free_address()
    with pc.connect(address, 1, 0, "t") as comm, Crowd(1) as crowd:
        with pytest.raises(pc.CollectiveTimeout, match="Connection refused"):
            pc.join(address, "t", join_timeout=0.1)
        assert comm.grow() is comm
        with pytest.raises(pc.CollectiveError, match="refused this rank's token"):
            pc.join(address, "wrong")
        with pytest.raises(pc.MismatchError, match="transport='auto', but this process has"):
            pc.join(address, "t", transport="tcp")
        with pytest.raises(pc.CollectiveTimeout, match="had not admitted this process"):
            pc.join(address, "t", join_timeout=0.3)
        with pytest.raises(pc.PeerError, match="is running already"):
            pc.connect(address, 2, 1, "t")
        assert comm.grow() is comm
        for number in (signal.SIGKILL, signal.SIGSTOP):
            newcomer = crowd.start(lambda: pc.join(address, "t"))
            until(lambda: waiting_at(comm))
            newcomer.signal(number)
            time.sleep(0.05)
            assert comm.grow() is comm
        assert comm.allreduce(1) == 1


def test_a_newcomer_that_waits_at_a_lost_rank_goes_to_another(tmp_path):
    def member():
        comm = pc.init().grow()
        if comm.rank == 1:
            (tmp_path / "draft").write_text(comm.address)
            (tmp_path / "draft").rename(tmp_path / "address")
            until(lambda: waiting_at(comm))
            die()
        with pytest.raises(pc.PeerError):
            comm.barrier()
        return grow_to(comm.shrink(), 2).allgather("member")

    with Crowd(2) as crowd:
        ranks = crowd.found(member)
        until((tmp_path / "address").exists)
        address = (tmp_path / "address").read_text()
        ranks.append(crowd.start(lambda: pc.join(address).allgather("newcomer")))
        names = ["member", "newcomer"]
        assert [one.outcome() for one in ranks] == [names, LOST, names]


def test_a_survivor_takes_over_the_address_of_rank_0():
    def member():
        comm = pc.init()
        with pytest.raises(pc.PeerError):
            die() if comm.rank == 0 else comm.barrier()
        return grow_to(comm.shrink(), 2).allgather("member")

    with Crowd(2) as crowd:
        address = crowd.address
        ranks = [crowd.start(lambda: pc.join(address).allgather("newcomer")), *crowd.found(member)]
        names = ["member", "newcomer"]
        assert [one.outcome() for one in ranks] == [names, LOST, names]


def test_what_cannot_grow_says_so(tmp_path):
    with pc.connect(free_address(), 1, 0, "t") as comm:
        with comm.split(0) as part, pytest.raises(pc.CollectiveError, match="whole job"):
            part.grow()
        with pytest.raises(pc.CollectiveError, match="whole job"):
            comm.run_threads(lambda threads: threads.address, 2)
        with comm.shrink(), pytest.raises(pc.CollectiveError, match="shrunk already"):
            comm.grow()
    program = """
        def work(comm, state):
            state.commit()
            return comm.allreduce(state.x)

        assert pc.elastic(work, {"x": 2}) == 4
        pc.init().grow()
    """
    done = run([*launcher("mpirun", 2), script(tmp_path, program)], check=False)
    assert "RuntimeWarning: A job that MPI started cannot grow" in done.stderr
    assert "CollectiveError: A job that MPI started cannot grow" in done.stderr and done.returncode


@pytest.mark.heavy
@pytest.mark.footprint
def test_resources_stay_level_over_many_generations():
    def usage():
        gc.collect()
        process = psutil.Process()
        counts = process.num_fds(), process.num_threads(), len(process.memory_maps(grouped=False))
        return np.array([*counts, tracemalloc.get_traced_memory()[0]])

    def member():
        tracemalloc.start()
        comm, samples = pc.init(), []
        for _ in range(60):
            comm = grow_to(comm, 2)
            with pytest.raises(pc.PeerError):
                comm.barrier()
            with comm:
                comm = comm.shrink()
            samples += [usage()] if len(samples) in (15, 59) else [None]
        return samples[59] - samples[15]

    def newcomer():
        for _ in range(60):
            with pc.init() as comm:
                time.sleep(0.005)
                comm._engine.fail(RuntimeError("it leaves"))

    with Crowd(1) as crowd:
        crowd.start(newcomer)
        descriptors, threads, maps, memory = crowd.start(member, 0).outcome()
    assert descriptors <= 2 and threads == 0 and maps <= 4 and memory < 20_000
