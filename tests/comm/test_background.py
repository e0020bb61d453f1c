"""Submitted calls beside a program that holds the GIL, exits, is interrupted, or loses a rank."""

import concurrent.futures
import ctypes
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import pycollective as pc
from tests.processes import launcher, run, script


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_reductions_go_on_while_the_gil_is_held(transport, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")

    def rank(comm):
        fd, x = os.open(pipe, os.O_RDWR), np.ones(2_000_000)
        if comm.rank == 1:
            time.sleep(0.2)
        futures = [comm.submit(comm.allreduce, x, op, out=x) for op in ("sum", "mean")]
        futures.append(comm.submit(comm.allreduce, x, "prod", out=x, algorithm="ring"))
        if comm.rank == 0:  # it keeps the GIL until the other rank has all three results
            ctypes.PyDLL(None).read(fd, ctypes.create_string_buffer(1), 1)
        futures[-1].result(timeout=30)
        os.write(fd, b"!")
        return x.min(), x.max()

    assert pc.run(rank, 2, transport=transport) == [(4, 4)] * 2


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_future_carries_a_lost_rank_and_the_rest_go_on(transport):
    def rank(comm):
        x = comm.empty(100_000)
        x[:] = 1
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        futures = [comm.submit(comm.allreduce, x, out=x), comm.submit(comm.allreduce, {"a": 1})]
        lost = [list(future.exception().ranks) for future in futures]
        x[:] = 1
        comm = comm.shrink()
        return lost, comm.submit(comm.allreduce, x, out=x).result()[-1]

    survivor = ([[1], [1]], 2)
    assert pc.run(rank, 3, transport=transport) == [survivor, None, survivor]


@pytest.mark.parametrize("wait", ["result", "direct call", "close"])
def test_ctrl_c_ends_a_wait_for_submitted_calls(wait):
    def rank(world):
        comm = world.split(0)
        if comm.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            future = comm.submit(comm.allreduce, np.ones(3))
            with pytest.raises(concurrent.futures.TimeoutError):
                future.result(timeout=0.01)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                {"result": future.result, "direct call": comm.barrier, "close": comm.close}[wait]()
        world.barrier()
        if comm.rank == 1 and wait == "result":
            comm.allreduce(np.ones(3))
        elif comm.rank == 1:
            with pytest.raises(pc.PeerError, match="KeyboardInterrupt"):
                comm.allreduce(np.ones(3))
                comm.barrier()

    pc.run(rank, 2)


@pytest.mark.parametrize("name", ["run", "mpirun"])
def test_exit_finishes_them_and_a_long_wait_names_the_line(tmp_path, name):
    program = """
        comm = pc.init()
        if comm.rank == 0:
            comm.submit(comm.allreduce, np.ones(1))
            comm.submit(comm.allreduce, "a", "concat")
        else:
            time.sleep(1.5)
            print(comm.allreduce(np.ones(1)), comm.allreduce("b", "concat"))
    """
    path = script(tmp_path, program)
    done = run([*launcher(name, 2), path], {"PYCOLLECTIVE_REPORT_AFTER": "0.3"})
    assert done.stdout == "[2.] ab\n" and f"submitted it at {path}, line 7" in done.stderr


def test_an_error_that_nobody_saw_fails_the_job(tmp_path):
    path = script(tmp_path, "comm = pc.init()\ncomm.submit(comm.allreduce, [1])")
    done = run([*launcher("run", 2), path], check=False)
    assert done.returncode and "At exit: TypeError" in done.stderr


def test_empty_arrays_are_shared_checked_and_freed():
    def rank(comm):
        def mappings():
            with open("/proc/self/maps") as maps:
                return sum("memfd:pycollective" in line for line in maps)

        before, view = mappings(), comm.empty(100_000)[10:]
        held = mappings() - before
        del view
        with pytest.raises(pc.MismatchError, match=r"float64\[100000\].*float64\[100001\]"):
            comm.empty(100_000 + comm.rank)
        return held, mappings() - before

    assert pc.run(rank, 2) == [(1, 0)] * 2


def test_a_function_that_raises_on_one_rank_shifts_no_call():
    def rank(comm):
        def step():
            return comm.allreduce(np.ones(1) * (1 // (1 - comm.rank)))

        futures = [comm.submit(step), comm.submit(comm.allreduce, np.ones(1))]
        return [type(future.exception()) for future in futures]

    assert pc.run(rank, 2) == [[pc.PeerError] * 2, [ZeroDivisionError, pc.PeerError]]


def test_neither_a_callback_that_exits_nor_stop_iteration_hangs():
    def rank(comm):
        assert isinstance(comm.submit(next, iter(())).exception(), RuntimeError)
        gate = threading.Event()
        comm.submit(gate.wait).add_done_callback(sys.exit)
        gate.set()
        with pytest.raises(pc.PeerError, match="SystemExit"):
            comm.barrier()

    pc.run(rank, 1)


@pytest.mark.parametrize("wait", ["comm.barrier()", "comm.probe(timeout=float('inf'))"])
def test_exit_does_not_wait_for_a_submitted_recv_and_is_noticed(tmp_path, wait):
    program = f"comm = pc.init()\n{wait} if comm.rank else comm.submit(comm.recv, 1)"
    done = run([*launcher("run", 2), script(tmp_path, program)], check=False)
    assert done.returncode and "rank 0 closed its communicator or exited" in done.stderr
