"""pc.run."""

import os
import signal
import socket
import sys
import threading
import time

import pytest

import pycollective as pc
from pycollective._bootstrap import cores, launchers
from pycollective._launch import torchrun
from tests.processes import run, script, started


def test_a_closure_its_own_arguments_and_its_output(capsys):
    offset, shared = 10, []

    def rank(comm, own):
        own.append(comm.rank)
        print("out", comm.rank)
        print("err", comm.rank, file=sys.stderr)
        return own, comm.allreduce(offset), pc.init() is comm

    assert pc.run(rank, 3, args=(shared,)) == [([rank], 30, True) for rank in range(3)]
    captured = capsys.readouterr()
    assert sorted(captured.out.splitlines()) == ["out 0", "out 1", "out 2"]
    assert captured.err.count("err") == 3 and shared == []


def test_no_main_guard_and_classes_of_the_script(tmp_path):
    program = """
        class Box: pass
        boxes = pc.run(lambda comm: comm.broadcast(Box()), nprocs=2)
        print([type(box) is Box for box in boxes])
    """
    assert run([sys.executable, script(tmp_path, program)]).stdout == "[True, True]\n"


def test_the_first_failure_is_raised_with_its_traceback():
    def rank(comm):
        if comm.rank == 2:
            raise KeyError("the cause")
        comm.barrier()

    with pytest.raises(KeyError, match="the cause") as caught:
        pc.run(rank, 3)
    assert "on rank 2" in str(caught.value.__cause__) and "in rank" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("leave", "text"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by signal 9"),
        (lambda: os._exit(0), "rank 1 exited without returning"),
        (lambda: sys.exit(3), r"rank 1 called sys.exit\(3\)"),
        (lambda: None, "rank 1 closed its communicator or exited"),
    ],
)
def test_a_rank_that_ends_otherwise(leave, text):
    with pytest.raises(pc.PeerError, match=text) as caught:
        pc.run(lambda comm: leave() if comm.rank else comm.barrier(), 2)
    assert caught.value.ranks == [1]


def test_what_cannot_be_pickled():
    with pytest.raises(TypeError, match="cannot be sent to the ranks"):
        pc.run(print, 2, (threading.Lock(),))
    with pytest.raises(TypeError, match="cannot be sent back"):
        pc.run(lambda comm: threading.Lock(), 2)


@pytest.mark.parametrize(
    "options", [{"nprocs": 0}, {"nprocs": 2.0}, {"args": 1}, {"transport": "mpi"}, {"timeout": -1}]
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        pc.run(print, **{"nprocs": 2, **options})


def test_blas_threads_are_divided_unless_set(monkeypatch):
    def threads(comm):
        return os.environ.get("OPENBLAS_NUM_THREADS")

    for name in cores.THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert pc.run(threads, 2) == [str(max(cores.usable() // 2, 1))] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert pc.run(threads, 2) == [None] * 2


def test_ranks_get_torchruns_variables(monkeypatch):
    def variables(comm):
        if comm.rank == 0:  # as torch's store does
            socket.create_server(("", int(os.environ["MASTER_PORT"]))).close()
        names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"
        assert "TORCHELASTIC_USE_AGENT_STORE" not in os.environ
        assert comm.broadcast(os.environ["MASTER_PORT"]) == os.environ["MASTER_PORT"] != "1"
        os.environ["MASTER_PORT"] = "2"
        assert launchers.detect().launcher == "pycollective" and len(launchers._launches()) == 1
        return " ".join(os.environ[name] for name in names)

    outer = {"RANK": "5", "WORLD_SIZE": "6", "MASTER_PORT": "1"}
    for name, value in {**outer, "TORCHELASTIC_USE_AGENT_STORE": "True"}.items():
        monkeypatch.setenv(name, value)
    assert pc.run(variables, 2) == ["0 0 2 2 0 127.0.0.1", "1 1 2 2 0 127.0.0.1"]
    monkeypatch.delenv("WORLD_SIZE")
    assert torchrun.host_variables(0, "here", 2)["MASTER_PORT"] == "1"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_caller(tmp_path, number):
    program = "pc.run(lambda comm: (comm.barrier(), print('in'), time.sleep(100)), 2)"
    with started([sys.executable, script(tmp_path, program)]) as caller:
        assert caller.stdout.readline() == "in\n"
        caller.send_signal(number)
        assert caller.wait(20) == -number


def test_an_exception_in_one_thread_releases_all():
    def thread(comm):
        if comm.rank == 3:
            time.sleep(0.05)
            raise KeyError("the cause")
        comm.allreduce(1)

    def rank(comm):
        with pytest.raises(KeyError if comm.rank else pc.PeerError, match="the cause"):
            comm.run_threads(thread, 2)
        with pytest.raises(pc.MismatchError, match="threads"):
            comm.run_threads(print, 1 + comm.rank)
        return comm.run_threads(lambda sub, word: (sub.rank, sub.size, word), 2, args=("a",))

    assert pc.run(rank, 2) == [[(0, 4, "a"), (1, 4, "a")], [(2, 4, "a"), (3, 4, "a")]]


def test_one_thread_talks_for_its_process():
    def thread(comm):
        comm.allreduce({str(i): 1.0 for i in range(99)})
        comm.allreduce([0] * 99, "concat")
        return comm.stats().bytes_sent > 0

    results = pc.run(lambda comm: comm.run_threads(thread, 3), 2, transport="tcp")
    assert results == [[True, False, False]] * 2
