"""How communicators end: by close(), at exit, and before MPI_Finalize."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pycollective as pc
from tests.processes import JOBS, launcher, run, run_job, script


@pytest.mark.parametrize("job", JOBS)
def test_exit_counts_as_a_last_call(tmp_path, job):
    done = run_job(tmp_path, job, "comm = pc.init(); comm.broadcast(1, root=comm.rank)", size=2)
    assert done.returncode and "MismatchError" in done.stderr and "broadcast(root=1)" in done.stderr


@pytest.mark.parametrize("job", JOBS)
def test_exit_delivers_messages(tmp_path, job):
    program = """
        comm = pc.init()
        if comm.rank == 0:
            comm.send(np.ones(3_000_000), 1)
        else:
            time.sleep(0.3)
            print(comm.recv(0).sum())
    """
    done = run_job(tmp_path, job, program, size=2)
    assert (done.returncode, done.stdout) == (0, "3000000.0\n")


@pytest.mark.parametrize("job", JOBS)
def test_a_message_that_nobody_receives_is_harmless(tmp_path, job):
    program = """
        import mpi4py
        mpi4py.rc.thread_level = "funneled"
        comm = pc.init()
        for length in (1, 5000, 1_000_000):
            with comm.split(0) as group:
                if comm.rank:
                    group.send(np.ones(length), 0)
                else:
                    time.sleep(0.1)
        with comm.split(0) as group:
            group.send("fresh", 1 - comm.rank)
            assert group.recv(1 - comm.rank) == "fresh"
    """
    done = run_job(tmp_path, job, program, size=2)
    assert (done.returncode, done.stderr) == (0, "")


def test_messages_that_nobody_receives_use_up_no_communicators(tmp_path):
    program = """
        comm = pc.init()
        with comm.split(0) as group:
            group.send(1, 1 - comm.rank)
            group.barrier()
        assert not group._group.mpi_comm
    """
    run([*launcher("mpirun", 2), script(tmp_path, program)], {"PYCOLLECTIVE_TRANSPORT": "mpi"})


def test_a_rank_that_has_closed_is_not_told_that_it_is_missed():
    def rank(world):
        comm = world.split(0)
        if comm.rank == 0:
            comm.send(np.ones(3_000_000), 2)  # which keeps it in close()
            comm.close()
        if comm.rank == 1:
            with pytest.raises(pc.PeerError, match="rank 0 closed"):
                comm.recv(0)
        world.barrier()
        if comm.rank == 2:
            with pytest.raises(pc.PeerError, match="rank 0 closed"):
                comm.recv(1)

    pc.run(rank, 3, timeout=30)


def test_closing_under_a_probe_is_no_failure():
    def rank(world):
        comm = world.split(0)
        if comm.rank == 0:
            comm.send(np.ones(3_000_000), 1)  # which keeps it in close()
            with ThreadPoolExecutor() as pool:
                probe = pool.submit(comm.probe, tag=1, timeout=math.inf)
                probe.add_done_callback(lambda _: world.send(None, 1))
                time.sleep(0.1)
                comm.close()
            assert isinstance(probe.exception(), ValueError)
        else:
            world.recv(0)
            assert comm.recv(0).sum() == 3_000_000

    pc.run(rank, 2, timeout=30)


def test_a_daemon_thread_in_recv_does_not_spoil_the_exit(tmp_path):
    program = """
        import threading
        comm = pc.init()
        if comm.rank == 0:
            threading.Thread(target=comm.recv, args=[1], daemon=True).start()
        comm.barrier()
        time.sleep(0.1 + comm.rank)
    """
    done = run_job(tmp_path, JOBS[0], program, size=2)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("thread_level", "finalize"),
    [("single", "MPI.Finalize"), ("single", "imported_early"), ("multiple", "MPI.Finalize")],
)
def test_a_program_that_finalizes_mpi_itself(tmp_path, thread_level, finalize):
    program = f"""
        import mpi4py
        mpi4py.rc.thread_level = "{thread_level}"
        from mpi4py import MPI
        imported_early = MPI.Finalize
        comm = pc.from_mpi(MPI.COMM_WORLD)
        comm.send(np.ones(1_000_000), 1 - comm.rank)
        comm.barrier()
        if comm.rank:
            time.sleep(0.1)
            assert comm.recv(0).sum() == 1e6
        {finalize}()
    """
    done = run_job(tmp_path, JOBS[2], program, size=2)
    assert (done.returncode, done.stderr) == (0, "")


def test_finalize_waits_for_a_close_on_another_thread(tmp_path):
    program = """
        import threading
        from mpi4py import MPI
        comm = pc.from_mpi(MPI.COMM_WORLD)
        if comm.rank:
            time.sleep(0.5)
            comm.recv(0)
        else:
            report = lambda *_: print(bool(comm._group.mpi_comm))
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=report), True)
            comm.send(np.ones(1_000_000), 1)
            threading.Thread(target=comm.close, daemon=True).start()
            while not comm._engine.closed:
                time.sleep(0.001)
        MPI.Finalize()
    """
    done = run_job(tmp_path, JOBS[2], program, size=2)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")


def test_no_thread_of_ours_is_in_mpi_once_it_finalizes(tmp_path):
    program = """
        from mpi4py import MPI
        from pycollective._core import IDLE_HOOKS
        from concurrent.futures import ThreadPoolExecutor

        class Watched(MPI.Intracomm):
            def Iprobe(self, *arguments):
                probes.append(arguments)

        def first_step_of_finalize(*_):
            os.write(1, f"{all(future.done() for future in futures)} ".encode())
            MPI.COMM_WORLD = Watched(MPI.COMM_WORLD)
            ThreadPoolExecutor().submit(IDLE_HOOKS[0]).result()
            os.write(1, f"{len(probes)} ".encode())

        comm, probes = pc.from_mpi(MPI.COMM_WORLD), []
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=first_step_of_finalize), True)
        futures = [comm.submit(comm.allreduce, np.ones(100_000)) for _ in range(200)]
        MPI.Finalize()
    """
    done = run_job(tmp_path, JOBS[2], program, size=2)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.split()) == ["0", "0", "True", "True"]
