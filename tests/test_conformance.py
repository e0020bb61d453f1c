"""Runs tests/conformance inside real jobs: on every transport, at every rank count."""

import contextlib
import re
import sys

import pytest

from tests import hosts
from tests.processes import CLI, MPIRUN, ROOT, run, started

PYTEST = ["-m", "pytest", "tests/conformance", "-xq", "--color=no", "-p", "no:cacheprovider"]


def assert_passed(output, ranks):
    counts = re.findall(r"(\d+) passed", output)
    assert len(counts) == ranks and min(map(int, counts)) > 40, output


def run_suite(transport, size, **env):
    env = {"PYCOLLECTIVE_TRANSPORT": transport, "CONFORMANCE_TRANSPORT": transport, **env}
    if transport == "mpi":
        command = [MPIRUN, "-np", size, sys.executable, *PYTEST, "--with-mpi"]
    else:
        command = [*CLI, "run", "-n", size, *PYTEST]
    assert_passed(run(command, {"OMP_NUM_THREADS": "1", **env}, cwd=ROOT, timeout=170).stdout, size)


LIGHT = {"shm": (1, 2, 3, 4), "tcp": (1, 2, 3), "mpi": (1, 2, 3)}


@pytest.mark.parametrize(
    ("transport", "size"),
    [
        pytest.param(transport, size, marks=() if size in light else pytest.mark.heavy)
        for transport, light in LIGHT.items()
        for size in (1, 2, 3, 4, 5, 7, 8)
    ],
)
def test_processes(transport, size):
    run_suite(transport, size)


@pytest.mark.parametrize(
    ("transport", "size", "threads", "seen"),
    [
        ("shm", 1, 3, "shm"),
        pytest.param("shm", 2, 2, "shm", marks=pytest.mark.heavy),
        pytest.param("tcp", 2, 3, "shm+tcp", marks=pytest.mark.heavy),
        ("mpi", 2, 2, "shm+mpi"),
    ],
)
def test_threads(transport, size, threads, seen):
    run_suite(transport, size, CONFORMANCE_THREADS=str(threads), CONFORMANCE_TRANSPORT=seen)


@pytest.mark.parametrize(
    "placement",
    [[0, 0, 1, 1], pytest.param([0, 1, 0, 2, 1], marks=pytest.mark.heavy)],
    ids=["runs", "scattered"],
)
def test_hosts(placement):
    with hosts.network(max(placement) + 1) as machines, contextlib.ExitStack() as stack:
        env = {
            "PYCOLLECTIVE_ADDRESS": f"{machines[0].address}:29400",
            "PYCOLLECTIVE_SIZE": str(len(placement)),
            "PYCOLLECTIVE_TOKEN": "conformance",
            "CONFORMANCE_TRANSPORT": "shm+tcp",
        }
        ranks = [
            stack.enter_context(
                started(
                    [*machines[host].prefix, sys.executable, *PYTEST],
                    {**env, "PYCOLLECTIVE_RANK": str(rank)},
                    cwd=ROOT,
                )
            )
            for rank, host in enumerate(placement)
        ]
        output = "".join("".join(rank.communicate(timeout=170)) for rank in ranks)
        assert [rank.returncode for rank in ranks] == [0] * len(ranks), output
        assert_passed(output, len(ranks))
