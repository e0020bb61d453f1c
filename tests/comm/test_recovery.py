"""shrink, and restarts."""

import contextlib
import itertools
import os
import signal
import socket
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import pycollective as pc
from pycollective._comm.agreement import Agreement
from pycollective._comm.group import Group
from pycollective._comm.recovery import _Recovery
from pycollective._transports import shm
from tests.processes import CLI, ROOT, free_address, launcher, run, script, started


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def survive(comm, losses):
    """Shrinks until a communicator works. Returns the old ranks of its members."""
    old_rank = comm.rank
    for _ in range(losses + 1):
        try:
            assert comm.allreduce(np.ones(50_000))[-1] == comm.size
            return comm.allgather(old_rank)
        except pc.PeerError:
            comm = comm.shrink()
    pytest.fail("there were more failures than losses")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("lost", [[0], [1, 2, 4]])
def test_survivors_go_on_in_their_old_order(transport, lost):
    def rank(comm):
        sibling = comm.split(0)  # which has failed too, and must not spoil the exit
        return die() if sibling.rank in lost else survive(comm, len(lost))

    survivors = [rank for rank in range(5) if rank not in lost]
    expected = [None if rank in lost else survivors for rank in range(5)]
    assert pc.run(rank, 5, transport=transport) == expected


@pytest.mark.parametrize("votes", range(4))
@pytest.mark.parametrize("told", [pytest.param(0, marks=pytest.mark.heavy), 2])
def test_another_rank_dies_during_shrink(votes, told):
    """It dies at each of its votes: before it, or when it has sent it to some of the others."""

    def rank(comm):
        send, count = _Recovery.send, itertools.count()

        def send_or_die(*arguments):
            return die() if next(count) == 4 * votes + told else send(*arguments)

        if comm.rank == 1:
            _Recovery.send = send_or_die
        return die() if comm.rank == 0 else survive(comm, 2)

    assert pc.run(rank, 5) == [None, None, *[[2, 3, 4]] * 3]


@pytest.mark.parametrize("victim", [1, 2])
def test_a_rank_that_dies_before_the_new_group_is_connected_is_not_in_it(victim):
    def rank(comm):
        if comm.rank == victim:
            Group.connect = die
        with pytest.raises(pc.PeerError):
            die() if comm.rank == 0 else comm.barrier()
        return comm.shrink().allgather(comm.rank)

    survivors = [3 - victim, 3]
    assert pc.run(rank, 4) == [survivors if rank in survivors else None for rank in range(4)]


@pytest.mark.parametrize(
    "attempt", [0, *(pytest.param(n, marks=pytest.mark.heavy) for n in range(1, 10))]
)
def test_a_rank_that_raises_as_soon_as_its_shrink_returns(attempt):
    def rank(comm):
        old, poll = comm.rank, Agreement.poll
        if old == 1 + attempt % 3:
            Agreement.poll = lambda self: time.sleep(0.05) or poll(self)
        with pytest.raises(pc.PeerError):
            die() if old == 4 else comm.barrier()
        comm = comm.shrink()
        if old == 0:
            raise KeyError
        return comm.size, survive(comm, 1)

    assert pc.run(rank, 5) == [None, *[(4, [1, 2, 3])] * 3, None]


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.heavy)])
def test_a_hundred_mismatches_lose_no_rank_and_no_descriptor(transport):
    def rank(comm):
        descriptors = []
        for _ in range(100):
            with pytest.raises(pc.MismatchError):
                comm.allreduce(np.ones(3 + comm.rank))
            comm = comm.shrink()
            descriptors.append(psutil.Process().num_fds())
        assert descriptors[-1] <= descriptors[10] + 8
        return comm.allgather(comm.rank)

    assert pc.run(rank, 3, transport=transport) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("paused", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_the_last_of_eight_goes_on_with_no_launcher_to_tell_it(tmp_path, paused):
    program = f"""
        comm = pc.init()
        pids = comm.allgather(os.getpid())
        if {paused} and comm.rank == 0:
            os.kill(pids[6], signal.SIGSTOP)
            time.sleep(2.2)
            os.kill(pids[6], signal.SIGCONT)
            time.sleep(1.5)
        comm.barrier()
        time.sleep(0.2)
        if comm.rank != 6:
            os.kill(os.getpid(), signal.SIGKILL)
        print(comm.shrink().size)
    """
    env = {
        "PYCOLLECTIVE_ADDRESS": free_address(),
        "PYCOLLECTIVE_SIZE": "8",
        "PYCOLLECTIVE_TOKEN": "t",
    }
    command = [sys.executable, script(tmp_path, program)]
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(started(command, {**env, "PYCOLLECTIVE_RANK": str(rank)}))
            for rank in range(8)
        ]
        assert ranks[6].communicate(timeout=60) == ("1\n", "")


@pytest.mark.heavy
def test_a_rank_that_raises_is_lost_and_a_busy_one_is_waited_for():
    def rank(comm):
        if comm.rank == 0:
            raise KeyError
        time.sleep(6 * (comm.rank == 2))  # past the launcher's grace
        return survive(comm, 1)

    assert pc.run(rank, 3) == [None, [1, 2], [1, 2]]


def test_shrink_releases_ranks_that_wait_in_its_sub_communicators():
    def rank(world):
        row, column = world.split(world.rank // 2), world.split(world.rank % 2)
        world.barrier()
        if world.rank == 3:
            die()
        with pytest.raises(pc.PeerError) as caught:
            while True:
                row.barrier()
                column.barrier()
        assert world.rank != 2 or "in the job, 1 was 3" in str(caught.value)
        return world.shrink().allgather(world.rank)

    assert pc.run(rank, 4, join_timeout=30) == [[0, 1, 2]] * 3 + [None]


def test_a_rank_that_only_leaves_a_sub_communicator_is_not_lost():
    def rank(world):
        with contextlib.suppress(KeyError), world.split(0) as sub:
            if world.rank == 2:
                raise KeyError
            assert survive(sub, 1) == [0, 1]
        total = world.allreduce(1)
        time.sleep(0.5 * (world.rank == 2))
        return total

    assert pc.run(rank, 3) == [3, 3, 3]


def test_ranks_that_never_needed_the_lost_one_end_well(capsys):
    def rank(world):
        half = world.split(world.rank // 2)
        world.barrier()
        time.sleep(0.3)
        if world.rank == 3:
            raise KeyError("the cause")
        time.sleep(0.3)
        return survive(half, 1)

    assert pc.run(rank, 4) == [[0, 1], [0, 1], [0], None]
    assert "KeyError: 'the cause'" in capsys.readouterr().err


def test_a_stopped_rank_that_wakes_alone_does_not_go_on(tmp_path):
    def rank(comm):
        pids = comm.allgather(os.getpid())
        if comm.rank == 0:
            os.kill(pids[0], signal.SIGSTOP)
            with pytest.raises(pc.PeerError, match="must stop"):
                survive(comm, 1)
            return (tmp_path / "stopped").touch()
        members = survive(comm, 1)
        comm.close()
        os.kill(pids[0], signal.SIGCONT)
        deadline = time.monotonic() + 20
        while not (tmp_path / "stopped").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return members

    assert pc.run(rank, 3, silence_timeout=1) == [None, [1, 2], [1, 2]]
    assert (tmp_path / "stopped").exists()


@pytest.mark.parametrize("call", ["allreduce", "gather"])
def test_a_rank_that_wakes_after_it_was_cut_off_writes_to_nobody(call):
    def rank(comm):
        out, pids = comm.empty(3_000_000), comm.allgather(os.getpid())
        out[:], x = 7, out if call == "allreduce" else np.zeros(1_000_000)
        if comm.rank == 2:  # it has said where its arrays are, and waits for the others to
            threading.Timer(0.1, os.kill, (pids[2], signal.SIGSTOP)).start()
        else:
            while psutil.Process(pids[2]).status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
        with pytest.raises(pc.PeerError):
            getattr(comm, call)(x, out=out)
        if comm.rank == 2:
            return None
        comm = comm.shrink()
        out[:] = 1
        comm.barrier()
        with contextlib.suppress(ProcessLookupError):
            os.kill(pids[2], signal.SIGCONT)
        time.sleep(0.3)
        return np.unique(comm.allreduce(out, out=out)).tolist()

    assert pc.run(rank, 3, silence_timeout=1.5) == [[2], [2], None]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_stopped_during_empty_wakes_to_a_peer_error(victim):
    def rank(comm):
        pids = comm.allgather(os.getpid())
        if comm.rank == victim:
            name = "recv_fds" if victim else "send_fds"
            original = getattr(socket, name)

            def after_a_stop(*arguments):
                os.kill(os.getpid(), signal.SIGSTOP)
                setattr(socket, name, original)
                return original(*arguments)

            setattr(socket, name, after_a_stop)
        with pytest.raises(pc.PeerError):
            comm.empty(1_000_000)
            comm.barrier()
        os.kill(pids[victim], signal.SIGCONT)

    pc.run(rank, 2, silence_timeout=0.8)


def test_timeout_covers_empty():
    def rank(comm):
        if comm.rank == 0:
            shm._create = lambda size, create=shm._create: time.sleep(3) or create(size)
        with pytest.raises(pc.CollectiveError, match="rank 0 had not connected when timeout ran"):
            comm.empty(1_000_000)

    pc.run(rank, 2, timeout=1.5)


def test_mpi_cannot_shrink(tmp_path):
    path = script(tmp_path, "pc.init(transport='mpi').shrink()")
    assert "MPI cannot go on" in run([*launcher("mpirun", 2), path], check=False).stderr


@pytest.mark.parametrize(("restarts", "status"), [(1, 5), (2, 0)])
def test_max_restarts(tmp_path, restarts, status):
    program = """
        comm = pc.init()
        if comm.rank == 1 and os.environ["PYCOLLECTIVE_RESTARTS"] != "2":
            sys.exit(5)
        print(comm.allreduce(1))
    """
    done = run(
        [*CLI, "run", "-n", 2, "--max-restarts", restarts, script(tmp_path, program)], check=False
    )
    assert (done.returncode, done.stdout) == (status, "" if status else "2\n2\n")
    assert done.stderr.count("Starting again") == restarts


def test_the_example():
    done = run([*launcher("run", 3), ROOT / "examples" / "survive.py"])
    assert "rank 0 died" in done.stdout and "reached the optimum" in done.stdout


@pytest.mark.heavy
def test_a_short_fault_run():
    done = run([sys.executable, ROOT / "bench" / "faults.py", "--trials", 10], timeout=170)
    assert "10 of 10 trials were clean" in done.stdout
