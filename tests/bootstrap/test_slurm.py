"""What Slurm's variables say, and the choice of MPI. test_on_slurm.py runs the real Slurm."""

import contextlib
import os
import sys

import pytest

from pycollective._bootstrap import launchers, pmi, slurm
from pycollective._launch import allocation
from tests import hosts
from tests.processes import launcher, run, script, started

REPORT = """
    comm = pc.init()
    os.write(1, f"{comm.allreduce(1)} {comm.transport} {'mpi4py.MPI' in sys.modules}\\n".encode())
"""
STEP = {
    "SLURM_PROCID": "0",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_JOB_ID": str(os.getpid()),
    "PYCOLLECTIVE_TOKEN": "t",
}
PMIX = {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0"}


@pytest.fixture
def setenv(monkeypatch):
    return lambda env: [monkeypatch.setenv(name, value) for name, value in env.items()]


@pytest.mark.parametrize(
    ("hostlist", "names"),
    [
        ("", ""),
        ("a,b.example", "a b.example"),
        ("n[08-10,3],x", "n08 n09 n10 n3 x"),
        ("n[9-10]-ib", "n9-ib n10-ib"),
        ("r[2,4]n[1-2]", "r2n1 r2n2 r4n1 r4n2"),
    ],
)
def test_host_lists(hostlist, names):
    assert slurm.expand_hosts(hostlist) == names.split()


def test_a_bad_host_list():
    with pytest.raises(ValueError, match=r"\[a-c\] in Slurm's list of nodes"):
        slurm.expand_hosts("n[a-c]")


@pytest.mark.parametrize(
    ("env", "order"),
    [
        ({}, "n1 n2 n1 n3 n1 n2"),
        ({"SLURM_GTIDS": "10,2", "SLURMD_NODENAME": "n3"}, "n1 n2 n1 n3 n1 n2"),
        ({"SLURM_GTIDS": "0,2", "SLURMD_NODENAME": "n3"}, "n3 n1 n3 n2 n3 n1"),
        ({"SLURM_JOB_NODELIST_HET_GROUP_0": "n[2,7]"}, "n2 n1 n2 n3 n2 n1"),
    ],
)
def test_every_node_is_tried_for_rank_0_and_the_likeliest_most(setenv, env, order):
    setenv(STEP | {"SLURM_STEP_NUM_NODES": "3", "SLURM_STEP_NODELIST": "n[1-3]"} | env)
    guesses = launchers.detect().address.guesses()
    assert [next(guesses) for _ in range(6)] == order.split()


def test_rank_0_on_the_last_listed_node(tmp_path):
    env = STEP | {"SLURM_STEP_NUM_NODES": "3", "SLURM_STEP_NODELIST": "10.77.0.[1-3]"}
    command = [sys.executable, script(tmp_path, REPORT)]
    with hosts.network(3) as (a, _, c), contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(started([*host.prefix, *command], env | {"SLURM_PROCID": rank}))
            for rank, host in zip("01", (c, a), strict=True)
        ]
        assert [rank.communicate(timeout=60) for rank in ranks] == [("2 tcp False\n", "")] * 2


@pytest.mark.parametrize("offer", [{}, PMIX, {"PMI_RANK": "0", "PMI_SIZE": "8", "PMI_JOBID": "1"}])
def test_the_shell_of_srun_pty_is_one_process(setenv, offer):
    setenv(STEP | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "40000"} | offer)
    assert launchers.detect() is None


def test_mpi_runs_alone_in_that_shell_too(tmp_path):
    env = STEP | PMIX | {"SLURM_PTY_PORT": "40000", "PYCOLLECTIVE_TRANSPORT": "mpi"}
    assert run([sys.executable, script(tmp_path, REPORT)], env).stdout == "1 mpi True\n"


def test_srun_with_a_pmix_that_mpi_lacks(tmp_path):
    command = [sys.executable, script(tmp_path, REPORT)]
    with started(command, STEP | PMIX | {"SLURM_PROCID": "1", "PMIX_RANK": "1"}) as other:
        assert run(command, STEP | PMIX).stdout == "2 shm False\n"
        assert other.communicate(timeout=60) == ("2 shm False\n", "")
    asked = run(command, STEP | PMIX | {"PYCOLLECTIVE_TRANSPORT": "mpi"}, check=False)
    assert "srun offers PMIx, which mpi4py's MPICH lacks" in asked.stderr
    assert "--mpi=pmi2" in asked.stderr and asked.returncode == 1


@pytest.mark.parametrize("runner", [[], ["-m", "pycollective.mpi"]])
def test_another_mpis_mpirun_is_named_and_nothing_aborts(tmp_path, runner):
    env = PMIX | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    done = run([sys.executable, *runner, script(tmp_path, REPORT)], env, check=False)
    assert "with PMIx, which mpi4py's MPICH lacks. They are of different MPIs" in done.stderr
    assert done.returncode == 1 and "Abort" not in done.stderr


def test_mpichs_mpirun_in_a_step_that_offers_pmix(tmp_path):
    done = run([*launcher("mpirun", 2), script(tmp_path, REPORT)], STEP | PMIX)
    assert done.stdout == "2 shm True\n" * 2


@pytest.mark.parametrize(
    ("version", "links_pmix", "speaks"),
    [
        ("Open MPI v4.1.4, package: Debian", False, {"PMIx": True}),
        ("MPICH Version: 4.2.0\nMPICH configure: --with-pm=hydra", False, {"PMI": 1, "PMIx": 0}),
        ("MPICH Version: 4.2.0", True, {"PMIx": True}),
        ("MPICH Version: 4.2.0\nMPICH configure: --with-pmix=/opt", False, {}),
        ("Intel(R) MPI Library 2021.11", False, {}),
    ],
)
def test_what_an_mpi_speaks(version, links_pmix, speaks):
    assert pmi.describe(version, links_pmix).speaks == speaks


def nodes(names, tasks, cpus, suffix=""):
    values = {"JOB_NODELIST": names, "TASKS_PER_NODE": tasks, "JOB_CPUS_PER_NODE": cpus}
    return {f"SLURM_{name}{suffix}": value for name, value in values.items()}


MIXED = {"SLURM_HET_SIZE": "2"} | nodes("b", "1", "4", "_HET_GROUP_0")
MIXED |= nodes("a", "2", "2", "_HET_GROUP_1")


@pytest.mark.parametrize(
    ("env", "size", "entries"),
    [
        ({}, 2, ""),
        (nodes("n[1-3]", "2(x2),1", "8(x3)"), None, "n1:2 n2:2 n3:1"),
        (nodes("n[1-3]", "2(x2),1", "8(x3)"), 2, "n1:1 n2:1"),
        (nodes("n[1-2]", "3,1", "3,1"), 8, "n1:6 n2:2"),
        (nodes("n1", "1", "8"), None, "n1:8"),
        (MIXED, None, "b:1 a:2"),
        (nodes("n[1-2]", "1(x2)", "4(x2)") | STEP, None, ""),
        (nodes("n[1-2]", "1", "4,2") | STEP | {"SLURM_PTY_PORT": "1"}, None, "n1:4 n2:2"),
        (nodes("n[1-2]", "1(x2)", "4(x2)") | {"PATH": ""}, None, ""),
    ],
)
def test_placing_ranks_in_an_allocation(setenv, tmp_path, env, size, entries):
    (tmp_path / "srun").touch(0o755)
    setenv({"PATH": str(tmp_path)} | env)
    assert allocation.hosts(size) == entries.split()
