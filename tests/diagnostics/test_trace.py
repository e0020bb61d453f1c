"""Traces, their summary, and the log of a job's start."""

import contextlib
import json
import logging
import shutil
import subprocess
import sys
from collections import Counter

import pytest

import pycollective as pc
from pycollective import _cli
from tests import hosts
from tests.processes import CLI, free_address, launcher, run, script, started


def calls_in(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def summary_of(path, capsys, *options):
    assert _cli.main(["trace", str(path), *options]) == 0
    return capsys.readouterr().out


def where(path, text):
    lines = path.read_text().splitlines()
    return f"{path.name}:{1 + next(i for i, line in enumerate(lines) if text in line)}"


def assert_on_one_clock(calls):
    """No rank leaves a barrier before all have come."""
    barriers = {}
    for event in calls:
        if event["name"] == "barrier":
            barriers.setdefault((event["args"]["comm"], event["args"]["call"]), []).append(event)
    assert barriers
    for events in barriers.values():
        assert max(e["ts"] for e in events) < min(e["ts"] + e["dur"] for e in events) + 20_000


@pytest.mark.parametrize("name", ["run", pytest.param("mpirun", marks=pytest.mark.heavy)])
def test_every_call_is_in_the_trace(tmp_path, capsys, name):
    program = """
        import concurrent.futures, math, subprocess
        comm = pc.init()
        after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        pair = comm.split(comm.rank > 0, key=-comm.rank)
        x = np.ones(1000)
        comm.allreduce(x, algorithm="ring")
        comm.allreduce("a", "concat")
        comm.broadcast(x if comm.rank == 0 else None)
        comm.alltoall([1, 2, 3])
        future = comm.submit(comm.scan, x)
        comm.submit(comm.allgather, x).result()
        comm.send(x, after)
        comm.probe(timeout=math.inf)
        comm.recv_any()
        comm.sendrecv(x, after, before, tag=1)
        requests = [comm.irecv(before, tag=2), comm.isend(x, after, tag=2)]
        concurrent.futures.wait(requests)
        try:
            comm.reduce(x, root=7)
        except ValueError:
            pass
        if comm.rank == 0:
            subprocess.run([sys.executable, "-c", "import pycollective as p; p.init().gather(1)"])
        comm.barrier()

        # Rank 0 waits for rank 1, but rank 2 is the cause.
        time.sleep(0.5 * (comm.rank == 2))
        if comm.rank == 1:
            pair.irecv(0, tag=3).result()
            comm.send(1, 0)
        elif comm.rank == 2:
            pair.send(1, 1, tag=3)
        else:
            comm.recv(1)
        comm.run_threads(lambda team: team.reduce_scatter(x), 2)
    """
    path, trace = script(tmp_path, program), tmp_path / "trace.json"
    trace.write_text("that of an earlier job")
    if name == "run":
        run([*launcher("run", 3), "--trace", trace.name, path], cwd=tmp_path)
    else:
        run([*launcher(name, 3), path], {"PYCOLLECTIVE_TRACE": str(trace)})
    calls = calls_in(trace)
    assert_on_one_clock(calls)
    for rank in range(3):
        own = {(e["name"], e["args"]["where"]): e["args"] for e in calls if e["pid"] == rank}
        assert own["allreduce", where(path, '"ring"')]["algorithm"] == "ring"
        assert own["allreduce", where(path, '"concat"')]["algorithm"] in pc.algorithms("allreduce")
        assert own["reduce", where(path, "root=7")]["error"] == "ValueError"
        assert own["recv_any", where(path, "recv_any")]["peer"] == (rank - 1) % 3
        for method in ("broadcast", "scan", "allgather", "send", "recv_any", "irecv", "isend"):
            assert own[method, where(path, f"comm.{method}")]["bytes"] == 8000, method
    counts = Counter(event["name"] for event in calls)
    assert counts["reduce_scatter"] == counts["allreduce"] == 6 and not counts["gather"]
    assert {counts[one] for one in ("split", "alltoall", "probe", "sendrecv", "scan")} == {3}

    summary = json.loads(summary_of(trace, capsys, "--json"))
    rows = {row["where"]: row for row in summary["calls"]}
    assert len(rows) == len(summary["calls"]) and rows[where(path, '"ring"')]["bytes"] == 24_000
    for line in ("comm.recv(1)", "pair.irecv"):
        assert (
            rows[where(path, line)]["seconds"] >= rows[where(path, line)]["seconds_waiting"] > 0.3
        )
    awaited = [row["seconds_awaited"] for row in summary["ranks"]]
    assert awaited[2] > 0.7 and summary["slowest_rank"] == awaited.index(max(awaited))


def test_a_job_that_fails_leaves_its_trace(tmp_path, capsys):
    program = """
        comm = pc.init()
        for _ in range(3000):
            comm.allreduce(1)
        if comm.rank == 0:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()
    """
    trace = tmp_path / "trace.json"
    command = [*launcher("run", 2), "--trace", trace, script(tmp_path, program)]
    assert run(command, check=False).returncode
    calls = calls_in(trace)
    assert Counter(event["pid"] for event in calls) == {0: 3000, 1: 3001}
    assert calls[-1]["args"]["error"] == "PeerError"
    assert "waited longest for rank 0" in (expected := summary_of(trace, capsys))

    whole = trace.read_text()
    for text, encoding in [
        (whole.replace("\n", "\r\n"), "utf-8-sig"),
        (json.dumps(json.loads(whole)["traceEvents"], indent=1), "utf-16"),
        (whole.removesuffix("\n]}\n") + ',\n{"ph":"X","na', "ascii"),  # killed as it wrote
    ]:
        trace.write_bytes(text.encode(encoding))
        assert summary_of(trace, capsys) == expected


@pytest.mark.heavy
@pytest.mark.footprint
def test_a_long_trace_has_bounded_memory_and_a_full_disk_only_ends_it(tmp_path):
    program = """
        import psutil, resource
        comm = pc.init()
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000_000, 30_000_000))
        before = psutil.Process().memory_info().rss
        for _ in range(1_000_000):
            comm.barrier()
        assert psutil.Process().memory_info().rss - before < 16 << 20
    """
    trace = tmp_path / "trace.json"
    done = run([sys.executable, script(tmp_path, program)], {"PYCOLLECTIVE_TRACE": str(trace)})
    assert "the trace ends here" in done.stderr
    numbers = [event["args"]["call"] for event in calls_in(trace)]
    assert len(numbers) > 100_000 and numbers == list(range(1, len(numbers) + 1))


@pytest.mark.heavy
def test_hosts_with_clocks_and_disks_of_their_own(tmp_path, capsys):
    program = """
        comm = pc.connect("10.77.0.1:29400", 3, int(sys.argv[1]), "t")
        others = comm.split(comm.rank > 0)
        time.sleep(0.5 * (comm.rank == 2))
        comm.barrier()
        if comm.rank:  # after rank 0 has reached its end
            time.sleep(0.2)
            for _ in range(1000):
                others.barrier()
    """
    path, folder = script(tmp_path, program), tmp_path / "disk"
    folder.mkdir()
    apart = ["unshare", "--mount", "--time", "--monotonic=5000", "--fork", "sh", "-c"]
    apart += ['mount -t tmpfs none "$0" && exec "$@"', folder]
    env = {"PYCOLLECTIVE_TRACE": str(folder / "trace.json")}
    with hosts.network(2) as (a, b), contextlib.ExitStack() as stack:
        if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
            pytest.skip("it needs time namespaces")
        ranks = [
            stack.enter_context(started([*prefix, sys.executable, path, rank], env))
            for rank, prefix in enumerate([a.prefix, *[[*b.prefix, *apart]] * 2])
        ]
        assert [rank.communicate(timeout=60) for rank in ranks] == [("", "")] * 3
    calls = calls_in(folder / "trace.json")
    assert Counter(event["pid"] for event in calls) == {0: 2, 1: 1002, 2: 1002}
    assert_on_one_clock(calls)
    assert json.loads(summary_of(folder / "trace.json", capsys, "--json"))["slowest_rank"] == 2


def test_a_file_that_cannot_be_written(tmp_path, monkeypatch):
    precious = tmp_path / "train.py"
    precious.write_text("x = 1")
    for path, cause in [
        (tmp_path / "none" / "trace.json", "No such file"),
        (tmp_path, "not a regular file"),
        (precious, "a script"),
    ]:
        monkeypatch.setenv("PYCOLLECTIVE_TRACE", str(path))
        with pytest.raises(OSError, match=f"PYCOLLECTIVE_TRACE: cannot write .*{cause}"):
            pc.connect(free_address(), 1, 0, "t")
    assert "needs a file" in run([*CLI, "run", "--trace", precious, "a"], check=False).stderr
    assert precious.read_text() == "x = 1"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("rank,seconds\n", "not JSON"),
        ('{"a": 1}', "no list"),
        ("[1]", "another program"),
        ('[{"ph": "X", "name": "f", "args": {}}]', "another program"),
        ('{"traceEvents":[\n{"ph":\n]}\n', "line 2"),
    ],
)
def test_a_file_that_is_no_trace(tmp_path, capsys, text, cause):
    (tmp_path / "file").write_text(text)
    assert _cli.main(["trace", str(tmp_path / "file")]) == 2
    assert cause in capsys.readouterr().err


def test_the_choices_at_start_are_logged(tmp_path, caplog):
    program = """
        import logging
        logging.basicConfig(level=logging.INFO)
        pc.init(transport="tcp")
    """
    log = run([*launcher("run", 2), script(tmp_path, program)]).stderr
    for choice in ("the launcher is pycollective", "interface lo", "the transport is tcp"):
        assert f"INFO:pycollective:rank 1: {choice}" in log
    with caplog.at_level(logging.WARNING):
        pc.connect(free_address(), 1, 0, "t").close()
    assert not caplog.records
