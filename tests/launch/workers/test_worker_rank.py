"""Ranks as tasks of a scheduler: how they join, and that a late one cannot."""

import concurrent.futures
import contextlib
import sys
import threading

import pytest

import pycollective as pc
from pycollective._bootstrap.settings import JOIN_TIMEOUT, resolve
from pycollective._launch.workers import driver
from pycollective._launch.workers.worker_rank import WorkerRank
from tests.processes import ROOT, free_address, script, started
from tests.test_examples import blocks


def worker_ranks(*ranks):
    return [WorkerRank(rank, resolve(), exclusive=False) for rank in ranks]


def test_a_task_that_is_run_again_fails_and_leaves_the_job_alone():
    first, second, again = worker_ranks(0, 1, 1)
    join_info = first.listen(["node", "node"])
    assert join_info.address.startswith("127.0.0.1:") and join_info.token not in repr(join_info)
    joined, retried = threading.Event(), threading.Event()

    def rank(comm):
        joined.set()
        retried.wait(60)
        return comm.allreduce(1)

    job = lambda: join_info, lambda: (rank, ())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = [pool.submit(worker_rank.work, *job) for worker_rank in (first, second)]
        assert joined.wait(60)
        late = again.work(*job)
        retried.set()
    assert driver.results(future.result() for future in futures) == [2, 2]
    with pytest.raises(pc.PeerError, match="cannot rejoin"):
        driver.results([late])


def test_cancelling_rank_0_releases_those_that_wait_to_join():
    first, second = worker_ranks(0, 1)
    join_info = first.listen(["node"] * 3)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        job = lambda: join_info, lambda: (print, ())
        futures = [pool.submit(worker_rank.work, *job) for worker_rank in (first, second)]
        while not first.started:
            concurrent.futures.wait(futures, 0.01)
        first.cancel("the test says so")
    for future in futures:
        with pytest.raises(pc.PeerError, match="rank 0"):
            driver.results([future.result()])


def test_busy_slots_are_waited_for_briefly_unless_join_timeout_is_set(monkeypatch):
    assert driver.slot_timeout(JOIN_TIMEOUT, resolve()) == 10
    assert driver.slot_timeout(300, resolve(join_timeout=300)) == 300
    monkeypatch.setenv("PYCOLLECTIVE_JOIN_TIMEOUT", "45")
    assert driver.slot_timeout(JOIN_TIMEOUT, resolve()) == 45


@pytest.mark.heavy
def test_the_mapper_for_hadoop_streaming(tmp_path):
    [mapper] = blocks(ROOT / "docs/systems/schedulers.md")
    command = [sys.executable, script(tmp_path, mapper), free_address(), 2]
    token = {"PYCOLLECTIVE_TOKEN": "a test's"}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(command, token))]
        for task, text in enumerate(["a b\nb c\n", "b c\n"]):
            (tmp_path / str(task)).write_text(text)
            split = stack.enter_context(open(tmp_path / str(task)))
            env = {**token, "mapreduce_task_partition": str(task)}
            processes.append(stack.enter_context(started(command, env, stdin=split)))
        outputs = [process.communicate(timeout=90) for process in processes]
    assert outputs == [("[('b', 3), ('c', 2)]\n", ""), ("", ""), ("", "")]
