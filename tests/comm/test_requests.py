"""Requests in jobs of their own: memory, timeouts, deaths and exit."""

import asyncio
import concurrent.futures
import time

import numpy as np
import psutil
import pytest

import pycollective as pc
from tests.processes import JOBS, run_job


@pytest.mark.footprint
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_isend_holds_a_fast_sender_back(transport):
    def rank(comm):
        x, process = np.ones(1 << 20), psutil.Process()
        start, most = process.memory_info().rss, 0
        stop = comm.irecv(1 - comm.rank, tag=1)  # which makes both read all that comes
        for _ in range(30):
            if comm.rank == 0:
                comm.isend(x + 1, 1).result()
            else:
                time.sleep(0.01)
                assert comm.recv(0)[-1] == 2
            most = max(most, process.memory_info().rss)
        assert stop.cancel()
        return (most - start) / x.nbytes

    assert max(pc.run(rank, 2, transport=transport, timeout=60)) < 4


def test_the_timeout_applies_only_while_the_program_waits():
    def rank(world):
        for sends in (True, False):
            comm = world.split(0)
            if world.rank == 0:
                request = comm.isend(np.ones(10**5), 1, tag=1) if sends else comm.irecv(1)
                text = "had not received what was sent" if sends else "had sent nothing"
                if not sends:
                    concurrent.futures.wait([request])
                with pytest.raises(pc.CollectiveTimeout, match=f"rank 1 {text}"):
                    request.result()
            else:
                kept = comm.irecv(0)
                kept.add_done_callback(id)
                while not kept.done():
                    time.sleep(0.01)
                assert "rank 0's timeout" in str(kept.exception())

    pc.run(rank, 2, timeout=2)


def test_the_timeout_ends_with_an_await_that_is_given_up():
    def rank(comm):
        if comm.rank == 0:
            request = comm.isend(np.ones(10**5), 1)
            with pytest.raises(asyncio.TimeoutError):
                asyncio.run(asyncio.wait_for(request, 0.01))
        time.sleep(1.6)
        assert request.result() is None if comm.rank == 0 else comm.recv(0).all()

    pc.run(rank, 2, timeout=1)


def test_the_body_of_an_as_completed_loop_is_no_wait():
    def rank(comm):
        requests = [comm.irecv(0), comm.irecv(0)]
        comm.send(1, 0)
        for request in concurrent.futures.as_completed(requests):
            if request.result() == 1:
                time.sleep(1.2)
                comm.send(2, 0)
        return requests[1].result()

    assert pc.run(rank, 1, timeout=0.5) == [2]


def test_a_death_ends_every_request_and_the_rest_go_on(tmp_path):
    program = """
        import concurrent.futures
        comm = pc.init()
        requests = [comm.irecv(2), comm.irecv(1 - comm.rank % 2)]
        requests.append(comm.isend(np.ones(10**5), 2, tag=1))  # which no receive matches
        comm.send(None, 2, tag=2)
        if comm.rank == 2:
            comm.recv(0, tag=2), comm.recv(1, tag=2), os.kill(os.getpid(), signal.SIGKILL)
        assert not concurrent.futures.wait(requests[:2]).not_done
        assert [one.exception().ranks for one in requests] == [[2]] * 3
        os.write(1, f"{comm.shrink().allgather(comm.rank)}\\n".encode())
    """
    assert run_job(tmp_path, JOBS[0], program).stdout == "[0, 1]\n" * 2


def test_closing_ends_the_requests_that_other_threads_ask_after():
    def poll(request):
        while not request.done():
            time.sleep(0)

    def rank(world):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            for _ in range(10):
                comm = world.split(0)
                polled, awaited = (comm.irecv(0, out=np.empty(10**5)) for _ in range(2))
                threads = pool.submit(poll, polled), pool.submit(concurrent.futures.wait, [awaited])
                comm.close()
                for thread in threads:
                    thread.result(30)
                assert all("closed" in str(one.exception(0)) for one in (polled, awaited))

    pc.run(rank, 1)


def test_an_error_that_nobody_reads_is_raised_at_close():
    def rank(comm):
        concurrent.futures.wait([comm.irecv(0, out=np.empty(2)), comm.isend(np.ones(3), 0)])
        with pytest.raises(ValueError, match=r"out is float64\[2\]"):
            comm.close()

    pc.run(rank, 1)


def test_requests_go_on_where_mpi_allows_no_threads_and_exit_delivers(tmp_path):
    program = """
        import concurrent.futures, mpi4py
        mpi4py.rc.thread_level = "single" if int(os.environ["PMI_RANK"]) else "multiple"
        comm = pc.init()
        other = 1 - comm.rank
        requests = [comm.irecv(other), comm.isend(np.ones(10**6), other)]
        concurrent.futures.wait(requests)
        comm.irecv(other, tag=9).add_done_callback(id)
        if comm.rank:
            comm.isend(requests[0].result(), 0)
        else:
            time.sleep(0.2)
            print(comm.recv(1).sum())
    """
    done = run_job(tmp_path, JOBS[2], program, size=2)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1000000.0\n", "")
