"""What holds on every engine. Ranks signal to the test by files, which the hosts share."""

import concurrent.futures
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import pycollective as pc
from tests.processes import ROOT, run

NAME = os.environ["ENGINE"]


def test_a_job_on_two_hosts(engine):
    offset = 10

    def rank(comm, own):
        own += comm.rank  # writable, and this rank's alone
        large = comm.allreduce(np.full(300_000, comm.rank + 1.0))
        threads = comm.run_threads(lambda sub: sub.allreduce(1), 2)
        place = comm.rank, comm.local_size, comm.transport, pc.init() is comm
        return place, own.tolist(), comm.allreduce(offset), set(large), threads

    assert engine.run(rank, 4, args=(np.zeros(2),)) == [
        ((rank, 2, "shm+tcp", True), [rank, rank], 40, {10}, [8, 8]) for rank in range(4)
    ]


def test_keywords_and_the_drivers_variables_reach_the_ranks(engine, monkeypatch):
    def rank(comm):
        with pytest.raises(TypeError, match="allow_pickle"):
            comm.allgather(range)
        return comm.transport

    monkeypatch.setenv("PYCOLLECTIVE_TRANSPORT", "tcp")
    assert engine.run(rank, 2, allow_pickle=False) == ["tcp", "tcp"]


def test_the_first_failure_is_raised_with_its_traceback(engine):
    class OwnError(Exception):
        pass

    def rank(comm):
        if comm.rank == 2:
            raise OwnError("the cause")
        try:
            comm.barrier()
        except pc.PeerError as error:
            raise ValueError("a secondary failure") from error

    with pytest.raises(OwnError, match="the cause") as caught:
        engine.run(rank, 3)
    assert "on rank 2" in str(caught.value.__cause__) and "in rank" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("rank", "kind", "text"),
    [
        (lambda comm: sys.exit(3), pc.PeerError, r"rank 0 called sys.exit\(3\)"),
        (lambda comm: threading.Lock(), TypeError, "cannot be sent back"),
    ],
)
def test_other_endings(engine, rank, kind, text):
    with pytest.raises(kind, match=text):
        engine.run(rank, 1)


def test_a_failure_does_not_wait_for_a_rank_that_makes_no_call(engine, tmp_path):
    def rank(comm):
        comm.barrier()
        if comm.rank:
            raise KeyError("the cause")
        while not (tmp_path / "go").exists():
            time.sleep(0.05)

    try:
        with pytest.raises(KeyError, match="the cause"):
            engine.run(rank, 2)
    finally:
        (tmp_path / "go").touch()


@pytest.mark.parametrize("victim", [0, 3])
def test_a_dead_worker_fails_the_call_and_the_next_is_clean(engine, tmp_path, victim):
    def rank(comm):
        with open(tmp_path / "starts", "a") as starts:
            print(comm.rank, file=starts)
        comm.barrier()
        comm.barrier()
        if comm.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()

    with pytest.raises(pc.PeerError, match=f"rank {victim} died") as caught:
        engine.run(rank, 4)
    assert caught.value.ranks == [victim]
    assert engine.run(lambda comm: comm.allreduce(1), 4) == [4] * 4
    assert sorted((tmp_path / "starts").read_text().split()) == ["0", "1", "2", "3"]


def test_too_few_slots(engine):
    with pytest.raises(pc.CollectiveError, match=r"needs 5 .* ha(s|ve) 4"):
        engine.run(print, 5, join_timeout=1e6)


def test_two_jobs_at_once(engine, tmp_path):
    def rank(comm, job):
        (tmp_path / f"{job}-{comm.rank}").touch()
        while len(list(tmp_path.iterdir())) < 2 * comm.size:
            time.sleep(0.05)
        return comm.allreduce(job), pc.init() is comm

    size = 4 if NAME == "dask" else 2  # on Dask they can share workers
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [pool.submit(engine.run, rank, size, (job,)) for job in (1, 10)]
        assert [job.result() for job in jobs] == [[(n * size, True)] * size for n in (1, 10)]


def test_an_interrupt_ends_the_ranks(engine, tmp_path, until):
    def rank(comm):
        import fcntl

        with open(tmp_path / f"lock{comm.rank}", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            comm.barrier()
            (tmp_path / "running").touch()
            while True:
                comm.barrier()
                time.sleep(0.05)

    def interrupt():
        until((tmp_path / "running").exists)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        engine.run(rank, 2)
    for number in range(2):
        run(["flock", tmp_path / f"lock{number}", "true"])


@pytest.mark.skipif(NAME == "ray", reason="its actors end with the job")
def test_nothing_is_left_in_the_workers(engine):
    def rank(comm, fail):
        import gc
        import pathlib

        gc.collect()
        maps = pathlib.Path("/proc/self/maps").read_text()
        tasks = pathlib.Path("/proc/self/task")
        seen = {
            "groups": len(pc._comm.lifecycle._open),
            "ranks": len(pc._comm.start._worker_ranks),
            "segments": maps.count("memfd:"),
            "variables": [name for name in os.environ if "PYCOLLECTIVE" in name],
        }
        counts = len(os.listdir("/proc/self/fd")), len(list(tasks.iterdir()))
        seen_by_all = comm.allgather((os.getpid(), seen, counts))
        comm.kept = comm.split(0)  # and never closed
        if fail:
            raise KeyError(seen_by_all)
        return seen_by_all

    history = {}
    for attempt in range(6):
        try:
            seen_by_all = engine.run(rank, 4, (attempt % 2,))[0]
        except KeyError as error:
            [seen_by_all] = error.args
        for pid, seen, counts in seen_by_all:
            assert seen == {"groups": 1, "ranks": 1, "segments": 1, "variables": []}
            history.setdefault(pid, []).append(counts)
    longest = np.array(max(history.values(), key=len))
    assert len(longest) > 2, "workers were not reused"
    # A job has over ten descriptors, and a thread. The engine's own come and go.
    assert (longest[-2:].min(axis=0) - longest[:2].max(axis=0) < [10, 3]).all(), longest


@pytest.mark.parametrize(
    "options",
    [{"nprocs": 0}, {"args": 1}, {"args": (threading.Lock(),)}, {"transport": "mpi"}, {"fn": 1}],
)
def test_bad_arguments(engine, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        engine.run(**{"fn": print, "nprocs": 2, **options})


def test_the_example(engine):
    output = run([sys.executable, ROOT / "examples" / f"on_{NAME}.py"], timeout=170).stdout
    assert "as scikit-learn's" in output
