"""longdouble in a job of x86-64 and arm64 ranks. make test-arm64 runs one under emulation."""

from pathlib import Path

from tests.processes import launcher, run

JOB = Path(__file__).with_name("longdouble_job.py")


def test_it_is_refused_wherever_it_is_if_the_ranks_formats_differ():
    assert run([*launcher("run", 2), JOB, "--pretend"]).stdout.count("all were refused") == 2
