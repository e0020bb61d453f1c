"""The report of a long wait, and `pycollective status`."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import sys
import time

import psutil
import pytest

import pycollective as pc
from pycollective import _cli, _core
from pycollective._diagnostics import survey, waits
from tests import hosts
from tests.processes import CLI, free_address, launcher, run, script, started

# A rank stays in `hold` until the test makes a file. A line is found by the comment at its end.
PRELUDE = """
    import concurrent.futures, ctypes, math, threading
    def hold(name):
        while not os.path.exists(f"{__file__}.{name}"): time.sleep(0.01)  # hold
"""
GRID = """
    row, column = comm.split(comm.rank // 2), comm.split(comm.rank % 2)
    os.write(1, f"{comm.rank} {os.getpid()}\\n".encode())
    if comm.rank == 3:
        hold("grid")
    row.allreduce(np.ones(3))  # row
    future = column.submit(column.allreduce, np.ones(5))  # column
    future.result()
"""
QUICK = {"PYCOLLECTIVE_REPORT_AFTER": "0.4"}


class Job:
    def __init__(self, path, pid, capsys, prefix=()):
        self.path, self.pid, self._capsys, self._prefix = path, pid, capsys, prefix

    def line(self, mark):
        lines = self.path.read_text().splitlines()
        return 1 + next(i for i, line in enumerate(lines) if line.endswith(f"# {mark}"))

    def where(self, mark):
        return f"{self.path.name}:{self.line(mark)}"

    def at(self, mark):
        return f"at {self.path}, line {self.line(mark)}"

    def release(self, name):
        self.path.with_name(f"{self.path.name}.{name}").touch()

    def text(self, *options):
        words = ["status", *map(str, filter(None, [self.pid])), *options]
        if self._prefix:
            return run([*self._prefix, *CLI, *words]).stdout
        assert _cli.main(words) == 0
        return self._capsys.readouterr().out

    def until(self, *expected, seconds=0.0):
        """Waits for each rank to be in a state, at a mark, and waiting for some ranks."""
        wanted = [(state, mark and self.where(mark), ranks) for state, mark, ranks in expected]
        deadline = time.monotonic() + 30
        while True:
            status = json.loads(self.text("--json"))
            found = [(one["state"], one["where"], one["waiting_for"]) for one in status["ranks"]]
            ages = [one["seconds"] for one in status["ranks"] if one["state"] == "waiting"]
            if found == wanted and min(ages, default=seconds) >= seconds:
                return status
            assert time.monotonic() < deadline, (found, wanted)
            time.sleep(0.05)

    def until_grid(self, last=("running", "hold", [])):
        chain = [("waiting", "column", [2]), ("waiting", "column", [3]), ("waiting", "row", [3])]
        return self.until(*chain, last)["ranks"]


def read_until(stream, text):
    """The lines up to one that has the text."""
    lines = [stream.readline()]
    while text not in lines[-1]:
        assert lines[-1], "".join(lines)
        lines.append(stream.readline())
    return "".join(lines)


def read_pids(streams):
    return [pid for _, pid in sorted(tuple(map(int, one.readline().split())) for one in streams)]


@pytest.mark.parametrize("name", ["run", pytest.param("mpirun", marks=pytest.mark.heavy)])
def test_a_chain_of_waits_ends_at_the_late_rank(tmp_path, capsys, name):
    program = """
    comm.barrier()
    if comm.rank == 1:  # it holds the GIL until the test opens the pipe
        ctypes.PyDLL(None).open(f"{__file__}.pipe".encode(), os.O_RDONLY)
    comm.barrier()  # gil
    """
    path = script(tmp_path, PRELUDE + "    comm = pc.init()" + GRID + program)
    os.mkfifo(f"{path}.pipe")
    with started([*launcher(name, 4), path], QUICK) as process:
        pids, job = read_pids([process.stdout] * 4), Job(path, process.pid, capsys)
        ranks = job.until_grid()
        host = socket.gethostname()
        assert [(r["rank"], r["host"], r["pid"]) for r in ranks] == [
            (rank, host, pid) for rank, pid in enumerate(pids)
        ]
        assert ranks[2]["call"] == "allreduce(float64[3], op='sum')" and ranks[2]["seconds"] > 0
        assert ranks[3]["call"] is ranks[3]["seconds"] is None
        culprit = f"Rank 3 (pid {pids[3]} on {host}) waits for nobody. It is running"
        assert f"{culprit} {job.at('hold')}." in job.text() and "deadlock" not in job.text()
        report = read_until(process.stderr, f"{culprit} {job.at('hold')}.")
        assert "of ranks 2 and 3, for rank 3." in report and "threading.py" not in report
        connections = (psutil.Process(pid).net_connections("tcp") for pid in pids)
        listening = [one for own in connections for one in own if one.status == "LISTEN"]
        assert name == "mpirun" or not listening

        job.release("grid")
        job.pid, others = pids[1], ("waiting", "gil", [1])
        job.until(others, ("running", None, []), others, others)
        report = read_until(process.stderr, "It is running code that holds the GIL.")
        assert f"Rank 1 (pid {pids[1]} on {host})" in report
        open(f"{path}.pipe", "w").close()
        assert process.wait(30) == 0


def test_messages_and_deadlocks(tmp_path, capsys):
    program = """
    comm = pc.init()
    a, b, other = comm.split(0), comm.split(0), 1 - comm.rank
    print(flush=True)

    def later(name, call):
        threading.Thread(target=lambda: (hold(name), call()), daemon=True).start()

    later("recv", lambda: comm.send(0, other, tag=7))
    comm.recv(other, tag=7)  # recv

    later("order", (b, a)[comm.rank].barrier)
    (a, b)[comm.rank].barrier()  # order

    later("requests", lambda: comm.send(0, other, tag=8))
    request = comm.irecv(other, tag=8)
    concurrent.futures.wait([request]) if comm.rank else request.result()  # requests

    later("any", lambda: comm.send(0, other, tag=9))
    comm.recv_any() if comm.rank else comm.probe(tag=9, timeout=math.inf)  # any

    future = a.submit(a.recv, other)  # submit
    hold("background") if comm.rank else future.result()
    a.send(0, other)
    """
    path = script(tmp_path, PRELUDE + program)
    with started([*launcher("run", 2), path], QUICK) as process:
        job = Job(path, process.pid, capsys)
        assert process.stdout.readline() and process.stdout.readline()
        for mark, calls in {
            "recv": ["recv(source=1, tag=7)", "recv(source=0, tag=7)"],
            "order": ["barrier()", "barrier()"],
            "requests": ["irecv(source=1, tag=8)", "irecv(source=0, tag=8)"],
            "any": ["probe(tag=9)", "recv_any()"],
        }.items():
            status = job.until(("waiting", mark, [1]), ("waiting", mark, [0]), seconds=0.2)
            assert [one["call"] for one in status["ranks"]] == calls
            assert status["deadlocks"] == [[0, 1]]
            report = read_until(process.stderr, f"  rank 1 in {calls[1]}")
            for text in (report, job.text()):
                assert "looks like a deadlock" in text and f"rank 0 in {calls[0]}" in text
                assert f"for rank 1, {job.at(mark)}" in text
            job.release(mark)
        status = job.until(("waiting", "submit", [1]), ("running", "hold", []), seconds=0.2)
        assert "deadlocks" not in status and "background" in job.text()
        job.release("background")
        assert process.wait(30) == 0


@pytest.mark.heavy
def test_ranks_on_several_hosts_with_one_stopped(tmp_path, capsys):
    join = '    comm = pc.connect("10.77.0.1:29400", 4, int(sys.argv[1]), "t")'
    path = script(tmp_path, PRELUDE + join + GRID)
    with hosts.network(2) as (a, b), contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(started([*host.prefix, sys.executable, path, rank]))
            for rank, host in enumerate([a, a, b, b])
        ]
        pids = read_pids(rank.stdout for rank in ranks)
        job = Job(path, None, capsys, a.prefix)
        assert [one["pid"] for one in job.until_grid()] == pids
        os.kill(pids[3], signal.SIGSTOP)
        job = Job(path, pids[3], capsys, b.prefix)
        assert job.until_grid(("unreachable", None, []))[3]["pid"] == pids[3]
        os.kill(pids[3], signal.SIGCONT)
        job.release("grid")
        assert [rank.wait(30) for rank in ranks] == [0] * 4


@pytest.mark.skipif(os.geteuid() != 0, reason="it must be able to become another user")
def test_only_the_owner_is_answered(capsys):
    def as_another_user(name):
        os.setuid(65534)
        assert _cli.main(["status", str(os.getppid())]) == 2
        assert "belongs to another user" in capsys.readouterr().err
        with socket.socket(socket.AF_UNIX) as client:  # the rank refuses too, whatever the client
            challenge, greeting, _ = _core.survey_protocol()
            client.settimeout(20)
            client.connect(name)
            client.sendall(greeting)
            assert len(client.makefile("rb").read()) == challenge

    with pc.connect(free_address(), 1, 0, "t") as comm:
        name = comm._group.job.listener
        child = multiprocessing.get_context("fork").Process(target=as_another_user, args=(name,))
        child.start()
        child.join(30)
        assert child.exitcode == 0
        with contextlib.closing(survey.Client(name, 20)) as client:
            assert client.ask(20).processes == [[socket.gethostname(), os.getpid()]]


def test_a_pid_that_has_no_job(capsys):
    with started(["sleep", "60"]) as process:
        assert _cli.main(["status", str(process.pid)]) == 2
        assert "has joined a job" in capsys.readouterr().err
        process.kill()
    assert _cli.main(["status", str(process.pid)]) == 2
    assert f"there is no process {process.pid}" in capsys.readouterr().err


def answers(*ranks):
    """A survey of one communicator. Each rank is the calls it has entered, and then its wait."""
    signature = bytes(8) + b"\2\0\0\0"
    progress = {}
    for rank, (entered, *wait) in enumerate(ranks):
        own = []
        if wait:
            name, peer = wait
            collective = name in _core.codes.COLLECTIVES
            code = bytes([_core.codes.COLLECTIVES.index(name), 0]) if collective else b""
            own.append(
                {"thread": 1, "name": name, "number": entered * collective, "peer": peer}
                | {"job_peer": peer, "age": 1e6, "earlier": 0, "began": 0, "report_after": 1e6}
                | {"signature": (signature + code).hex()}
            )
        monitor = {"id": 5, "rank": rank, "size": len(ranks), "entered": entered, "waits": own}
        progress[rank] = {"thread": 1, "monitors": [monitor]}
    return survey.Answers([("host", 1)] * len(ranks), progress, {})


@pytest.mark.parametrize(
    ("ranks", "awaited", "cycles"),
    [
        # A broadcast needs only its root, and an allreduce needs everybody.
        ([(0,), (1, "broadcast", 0), (0, "recv", 1)], [[], [0], [1]], []),
        ([(0,), (1, "allreduce", 0), (0, "recv", 1)], [[], [0, 2], [1]], [[1, 2]]),
        # A rank waits for the one that holds up its neighbour.
        ([(0,), (1, "broadcast", 0), (1, "broadcast", 1)], [[], [0], [0]], []),
        # All have come, so it is the network that is slow.
        ([(1, "allreduce", 1), (1, "allreduce", 0)], [[1], [0]], []),
        # A rank that runs may yet send.
        ([(0, "recv_any", -1), (0, "recv", 0), (0,)], [[1, 2], [0], []], []),
        ([(0, "recv_any", -1), (0, "recv", 2), (0, "recv", 1)], [[1, 2], [2], [1]], [[1, 2]]),
        ([(0, "recv", 1), (0, "recv", 2), (0, "recv", 0)], [[1], [2], [0]], [[0, 1, 2]]),
    ],
)
def test_which_waits_are_deadlocks(ranks, awaited, cycles):
    found = waits.ranks_of(answers(*ranks))
    assert [[r for wait in one.blocking for r in wait.awaited] for one in found] == awaited
    assert [[wait.rank for wait in cycle] for cycle in waits.deadlocks(found)] == cycles
