import json
import signal
import sys

import pytest

from tests.processes import CLI, launcher, run, script, started


def test_run_passes_arguments_as_they_are_and_whole_lines(tmp_path):
    program = """
        comm = pc.init()
        for word in [*sys.argv[1:], sys.stdin.read()]:
            print(word, end="|")
            comm.barrier()
        print()
    """
    done = run(
        [*CLI, "run", "-n", 2, "--prefix", script(tmp_path, program), "-n", "a b", "$HOME;"],
        input="typed",
    )
    assert sorted(done.stdout.splitlines()) == ["[0] -n|a b|$HOME;|typed|", "[1] -n|a b|$HOME;||"]


def test_run_reports_the_first_failure_and_not_a_secondary_one(tmp_path):
    program = """
        comm = pc.init()
        if comm.rank == 2:
            comm.close()
            time.sleep(1)
            sys.exit(3)
        comm.barrier()
    """
    done = run([*launcher("run", 3), script(tmp_path, program)], check=False)
    assert done.returncode == 3 and done.stderr.endswith(
        "pycollective: rank 2 exited with status 3.\n"
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_run_forwards_signals_and_leaves_nothing(tmp_path, number):
    program = "pc.init().barrier(); print('in'); time.sleep(100)"
    with started([*launcher("run", 2), script(tmp_path, program)]) as job:
        assert job.stdout.readline() == "in\n"
        job.send_signal(number)
        assert job.wait(20) in (128 + number, -number)


@pytest.mark.parametrize(
    "words", [["python"], [sys.executable, "-u"], ["env", "A=1", sys.executable], ["./wrapper"]]
)
def test_run_takes_a_command_as_mpirun_does(tmp_path, words):
    (tmp_path / "wrapper").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (tmp_path / "wrapper").chmod(0o755)
    path = script(tmp_path, "print(pc.init().allreduce(1), sys.argv[1])")
    assert run([*launcher("run", 2), *words, path, "a b"], cwd=tmp_path).stdout == "2 a b\n" * 2


@pytest.mark.parametrize("by_command", [True, False])
def test_a_job_ends_when_nobody_reads_its_output(tmp_path, by_command):
    chatter = "def chatter(comm):\n    while True: print(comm.allreduce(1))\n"
    path = script(
        tmp_path, chatter + ("chatter(pc.init())" if by_command else "pc.run(chatter, 2)")
    )
    with started([*launcher("run" if by_command else "python", 2), path]) as job:
        assert job.stdout.readline() == "2\n"
        job.stdout.close()
        errors = job.stderr.read()
        assert job.wait(20) == 128 + signal.SIGPIPE if by_command else "BrokenPipeError" in errors


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("run -n 0 x.py", "1 or more"),
        ("run -n 2", "name a script"),
        ("run -n 2 nosuch.py", "no file or program 'nosuch.py'"),
        ("bench alreduce", "not a collective"),
        ("bench --sizes 8,big", "'big' is not a size"),
        ("bench --sizes 99999G", "more than this host's"),
        ("bench gather --algorithm ring", "gather has no algorithm"),
        ("bench --plot nowhere/a.png", "no folder"),
    ],
)
def test_bad_usage(words, text):
    done = run([*CLI, *words.split()], check=False)
    assert done.returncode == 2 and text in done.stderr and "Traceback" not in done.stderr


def test_bench_beside_mpi4py(tmp_path):
    plot = tmp_path / "plot.png"
    report = json.loads(
        run([*CLI, "bench", "--sizes", "48K", "--vs-mpi", "--json", "--plot", plot]).stdout
    )
    assert (report["ranks"], report["transport"], len(report["results"])) == (2, "shm", 7)
    for row in report["results"]:
        assert row["bytes"] == 48 << 10 and row["wrong"] == row["mpi_wrong"] == 0
        assert row["algbw_GBps"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_bench_as_a_table():
    lines = run(
        [*CLI, "bench", "scatter", "-n", 3, "--sizes", "24,3K", "--transport", "tcp"]
    ).stdout.splitlines()
    assert lines[1] == "scatter: 3 ranks, tcp, float64" and "bus GB/s" in lines[2]
    assert [line.split()[:2] + line.split()[-1:] for line in lines[3:]] == [
        ["24", "B", "0"],
        ["3", "KiB", "0"],
    ]


def test_info():
    output = run([*CLI, "info"], {"PYCOLLECTIVE_TOKEN": "secret"}).stdout
    assert "SIMD level" in output and "MPICH" in output and output.count("works") == 3
    assert "secret" not in output and "No problems" in output
    done = run([*CLI, "info"], {"PYCOLLECTIVE_TRANSPORT": "udp"}, check=False)
    assert done.returncode == 1 and "Problem: PYCOLLECTIVE_TRANSPORT" in done.stdout
