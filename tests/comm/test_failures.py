"""Ranks that raise, die, stall or are interrupted, as real processes."""

import os
import signal
import time

import numpy as np
import psutil
import pytest

import pycollective as pc
from pycollective._comm import group
from tests.processes import JOBS, launcher, run, run_job, script


@pytest.mark.parametrize("job", JOBS)
def test_an_uncaught_exception_ends_the_job_and_reaches_the_others(tmp_path, job):
    program = """
        comm = pc.init()
        if comm.rank == 1:
            {}["the cause"]
        try:
            comm.allreduce(np.ones(100_000))
        except pc.PeerError as error:
            os.write(1, f"{error.ranks} {error}\\n".encode())
    """
    done = run_job(tmp_path, job, program)
    assert done.returncode and "Traceback" in done.stderr and "KeyError: 'the cause'" in done.stderr
    assert done.stdout.count("[1] rank 1 failed: KeyError: 'the cause'") == 2


@pytest.mark.parametrize("job", [JOBS[0], JOBS[2]])
def test_the_job_ends_though_the_others_are_busy_and_the_hook_is_replaced(tmp_path, job):
    program = """
        comm = pc.init()
        sys.excepthook = sys.__excepthook__
        1 / 0 if comm.rank else time.sleep(1000)
    """
    done = run_job(tmp_path, job, program, size=2)
    assert done.returncode and "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("job", "before", "leave"),
    [
        (JOBS[2], "", "sys.exit(3)"),
        (JOBS[2], "from mpi4py import MPI", "raise SystemExit(3)"),
        pytest.param(
            JOBS[2], "from sys import exit", "comm.close(); exit(3)", marks=pytest.mark.heavy
        ),
        pytest.param(
            JOBS[2], "", "comm.send(np.ones(3_000_000), 0); sys.exit(3)", marks=pytest.mark.heavy
        ),
        pytest.param(
            JOBS[0], "", "comm.broadcast(1, root=1); sys.exit(3)", marks=pytest.mark.heavy
        ),
    ],
)
def test_a_failing_exit_status_ends_the_job_though_the_others_are_busy(
    tmp_path, job, before, leave
):
    program = f"""
        {before}
        comm = pc.init()
        if comm.rank == 0:
            time.sleep(1000)
        file = open({str(tmp_path / "unclosed")!r}, "w")
        file.write("kept")
        {leave}
    """
    assert run_job(tmp_path, job, program, size=2).returncode == 3
    assert (tmp_path / "unclosed").read_text() == "kept"


@pytest.mark.parametrize(
    ("leave", "status"), [("sys.exit(3)", 3), ("sys.exit(comm.rank and 0)", 0)]
)
def test_ranks_that_all_exit_end_in_good_order(tmp_path, leave, status):
    program = f"""
        comm = pc.init()
        try:
            sys.exit(7)
        except SystemExit as error:
            assert error.code == 7
        comm.send(np.ones(1_000_000), 0) if comm.rank else print(comm.recv(1).sum())
        time.sleep({3 if status == 0 else 0} * (comm.rank == 0))
        {leave}
    """
    done = run_job(tmp_path, JOBS[2], program, size=2)
    assert (done.returncode, done.stdout, done.stderr) == (status, "1000000.0\n", "")


def test_the_exit_status_of_a_main_function_ends_the_job(tmp_path):
    (path := tmp_path / "main.py").write_text(
        "import sys, time\n"
        "def main():\n"
        "    import pycollective as pc\n"
        "    return 3 if pc.init().rank else time.sleep(1000)\n"
        "sys.exit(main())\n"
    )
    assert run([*launcher("mpirun", 2), path], check=False).returncode == 3


def test_a_rank_that_exits_after_its_own_bad_argument_lets_the_others_raise(tmp_path):
    program = """
        comm = pc.init()
        try:
            comm.allgather((i for i in "") if comm.rank == 1 else 1)
        except TypeError:
            pass
        except pc.PeerError as error:
            time.sleep(0.3)
            print(error)
    """
    command = [*launcher("mpirun", 3), "-m", script(tmp_path, program).stem]
    done = run(command, {"PYTHONUNBUFFERED": ""}, check=False, cwd=tmp_path)
    assert done.returncode and done.stdout.count("rank 1 raised TypeError") == 2


def test_a_rank_that_raises_before_mpi_init(tmp_path):
    path = script(tmp_path, "1 / int(os.environ['PMI_RANK']); pc.init(join_timeout=1)")
    done = run([*launcher("mpirun", 2), path], {"PYCOLLECTIVE_REPORT_AFTER": "0.5"}, check=False)
    assert done.returncode and "after 0.5 s, this rank is still waiting in MPI_Init" in done.stderr
    assert "CollectiveTimeout: join_timeout ran out" in done.stderr


def test_an_mpi_error_keeps_its_reason(tmp_path):
    program = """
        from pycollective._transports import mpi_transport
        original = mpi_transport.open_on
        mpi_transport.open_on = lambda comm, *rest: original(comm.Split(comm.rank), *rest)
        pc.init().barrier()
    """
    assert "Invalid rank" in run_job(tmp_path, JOBS[2], program, size=2).stderr


def test_a_rank_that_leaves_too_many_control_frames_unread_is_cut_off():
    def rank(comm):
        pids = comm.allgather(os.getpid())
        if comm.rank == 1:
            os.kill(pids[1], signal.SIGSTOP)
        else:
            while psutil.Process(pids[1]).status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
            for _ in range(100):
                comm._engine.send_vote(1, bytes(100_000))
        with pytest.raises(pc.PeerError, match="No buffer space" if comm.rank == 0 else "was lost"):
            for _ in range(2):
                comm.barrier()
        os.kill(pids[1], signal.SIGCONT)
        time.sleep(0.5)

    pc.run(rank, 2, timeout=20)


def test_more_ranks_than_the_shared_slots_serve():
    def rank(world):
        assert group.MOST_SLOT_RANKS == 1024
        group.MOST_SLOT_RANKS = 2
        comm = world.split(0)
        assert world._group.has_slots and not comm._group.has_slots
        return comm.allreduce(np.ones(50_000))[-1], comm.reduce_scatter(np.ones(9)).tolist()

    assert pc.run(rank, 3) == [(3, [3, 3, 3])] * 3


def test_a_rank_that_exits_before_joining(tmp_path):
    done = run_job(tmp_path, JOBS[0], "os.environ['PYCOLLECTIVE_RANK'] == '1' or pc.init()", size=2)
    assert done.returncode == 1 and "rank 1 exited without joining" in done.stderr


def outcomes(tmp_path, fn, size, **options):
    """What each surviving rank's fn raised, though pc.run itself may raise."""

    def rank(comm):
        try:
            fn(comm)
        except (pc.CollectiveError, KeyboardInterrupt) as error:
            text = f"{type(error).__name__} {getattr(error, 'ranks', '')} {error}"
            (tmp_path / str(comm.rank)).write_text(text)

    try:
        pc.run(rank, size, **options)
    except pc.PeerError as error:
        assert "killed" in str(error)
    return {int(path.name): path.read_text() for path in tmp_path.iterdir()}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("victim", [0, 3])
def test_a_killed_rank(tmp_path, transport, victim):
    def fn(comm):
        if comm.rank == victim:
            if os.fork() == 0:  # a child that lives on must not hide the death
                time.sleep(60)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        x = np.zeros(300_000)
        while True:
            comm.allreduce(x, out=x)
            comm.allgather(x)

    seen = outcomes(tmp_path, fn, 6, transport=transport)
    assert seen.keys() == set(range(6)) - {victim}
    assert all(text.startswith(f"PeerError [{victim}]") for text in seen.values()), seen


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_timeout_names_the_late_ranks(tmp_path, transport):
    def fn(comm):
        while comm.rank in (1, 3) and not ((tmp_path / "0").exists() and (tmp_path / "2").exists()):
            time.sleep(0.01)
        comm.allreduce(1.0)

    seen = outcomes(tmp_path, fn, 4, transport=transport, timeout=1.5)
    assert len(seen) == 4
    assert all(
        text.startswith("CollectiveTimeout [1, 3] allreduce call 1") for text in seen.values()
    )


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("wait", ["comm.barrier()", "comm.recv(1)"])
def test_ctrl_c_interrupts_a_wait(tmp_path, job, wait):
    program = f"""
        import threading
        comm = pc.init()
        side = comm.split(0)
        if comm.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            calls = comm.stats().calls

            def interrupt():
                while comm.stats().calls == calls:
                    time.sleep(0.01)
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=interrupt).start()
            try:
                {wait}
            except KeyboardInterrupt:
                side.barrier()
        else:
            side.barrier()
            try:
                while True:  # rank 0 had done its part of the first
                    comm.barrier()
            except pc.PeerError as error:
                print(error)
    """
    done = run_job(tmp_path, job, program, size=2)
    assert done.returncode == 0 and "rank 0 failed: KeyboardInterrupt" in done.stdout


def test_one_report_of_a_long_wait(tmp_path):
    program = """
        comm = pc.init()
        time.sleep(3 * (comm.rank == 2))
        start = time.process_time()
        comm.allreduce(np.ones(3))
        assert time.process_time() - start < 1, "it waited by spinning"
    """
    path = script(tmp_path, program)
    assert run([*launcher("run", 3), path], {"PYCOLLECTIVE_REPORT_AFTER": "1"}).stderr == (
        "pycollective: after 1 s, ranks 0 and 1 are still waiting in allreduce(float64[3], "
        f"op='sum'), call 1, for rank 2. Rank 0 is at {path}, line 8.\n"
    )


def test_a_rank_that_holds_the_gil_is_slow_and_not_dead():
    def rank(comm):
        import ctypes

        if comm.rank:
            ctypes.PyDLL(None).sleep(2)
        return comm.allreduce(1)

    assert pc.run(rank, 2, silence_timeout=0.8) == [2, 2]


def test_a_stopped_rank_is_cut_off():
    def rank(comm):
        pids = comm.allgather(os.getpid())
        if comm.rank == 1:
            os.kill(pids[1], signal.SIGSTOP)
        with pytest.raises(pc.PeerError, match="rank 1 was cut off"):
            for _ in range(2):  # the rank that wakes may still complete the first
                comm.barrier()
        os.kill(pids[1], signal.SIGCONT)

    pc.run(rank, 2, silence_timeout=0.8)


@pytest.mark.parametrize("job", [JOBS[0], JOBS[2]])
def test_a_ranks_own_children_are_not_ranks(tmp_path, job):
    program = """
        import multiprocessing
        comm = pc.init()
        def size(_):
            return comm.size
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert comm.allgather(pool.apply(size, [0])) == [1, 1]
    """
    command = [*launcher(job[0], 2), script(tmp_path, program)]
    run(command)


@pytest.mark.parametrize("job", [JOBS[0], JOBS[2]])
def test_a_forked_child_gets_an_error_and_disturbs_nothing(tmp_path, job):
    program = """
        comm = pc.init()
        if (child := os.fork()) == 0:
            try:
                comm.barrier()
            except pc.CollectiveError as error:
                sys.exit(7 * ("fork" in str(error)))
        print(comm.allreduce(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
    """
    done = run_job(tmp_path, job, program, size=2)
    assert (done.returncode, done.stdout.count("14")) == (0, 2)


def test_two_threads_in_one_communicator_are_refused():
    def rank(comm):
        import threading

        if comm.rank == 0:
            waiting = threading.Thread(target=comm.barrier)
            waiting.start()
            while comm.stats().calls == 0:
                time.sleep(0.01)
            with pytest.raises(RuntimeError, match="already in a collective"):
                comm.barrier()
            comm.send(None, 1)
            waiting.join()
        else:
            comm.recv(0)
            comm.barrier()

    pc.run(rank, 2)
