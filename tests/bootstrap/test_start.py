"""pc.init under each launcher, and pc.connect."""

import concurrent.futures
import contextlib
import os
import socket
import stat
import sys
import time

import psutil
import pytest

import pycollective as pc
from pycollective._bootstrap import launchers, network
from pycollective._core import Endpoint
from tests.processes import free_address, launcher, run, script, started

REPORT = """
    comm = pc.init()
    assert pc.init() is comm
    os.write(1, f"{comm.allreduce(1)} {comm.transport}\\n".encode())
"""


@pytest.mark.parametrize(
    ("name", "transport", "expected"),
    [
        ("python", "auto", "1 shm"),
        ("python", "mpi", "1 mpi"),
        ("run", "auto", "2 shm"),
        ("mpirun", "auto", "2 shm"),
        ("mpirun", "tcp", "2 tcp"),
    ],
)
def test_init(tmp_path, name, transport, expected):
    done = run(
        [*launcher(name, 2), script(tmp_path, REPORT)], {"PYCOLLECTIVE_TRANSPORT": transport}
    )
    assert done.stdout.splitlines() == [expected] * int(expected[0])


@pytest.mark.parametrize(
    ("env", "text"),
    [
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, "different MPIs"),
        ({"PALS_RANKID": "1"}, "different MPIs"),
        (
            {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
            | {"PMI_RANK": "2", "PMI_SIZE": "3"},
            "rank 0 of 2, but mpirun started it as rank 2 of 3",
        ),
        ({"PYCOLLECTIVE_RANK": "0"}, "PYCOLLECTIVE_ADDRESS and PYCOLLECTIVE_SIZE must be set"),
        ({"PYCOLLECTIVE_TRANSPORT": "udp"}, "PYCOLLECTIVE_TRANSPORT='udp' is unknown"),
        ({"PYCOLLECTIVE_TIMEOUT": "soon"}, "PYCOLLECTIVE_TIMEOUT='soon' must be a positive"),
        ({"PYCOLLECTIVE_INTERFACE": "nosuch0"}, "is not on this host"),
    ],
)
def test_it_never_runs_as_lone_ranks(tmp_path, env, text):
    done = run([sys.executable, script(tmp_path, REPORT)], env, check=False)
    assert done.returncode and text in done.stderr and not done.stdout


KUBEFLOW = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
OURS = {"PYCOLLECTIVE_RANK": "0", "PYCOLLECTIVE_SIZE": "1", "PYCOLLECTIVE_ADDRESS": "localhost:1"}


@pytest.mark.parametrize(
    "outer",
    [
        KUBEFLOW,
        {**KUBEFLOW, "RANK": "1", "WORLD_SIZE": "3", "TORCHELASTIC_RUN_ID": "none"},
        OURS,
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"},
    ],
    ids=["Kubeflow", "torchrun", "pycollective", "Open MPI"],
)
def test_mpirun_inside_another_launcher(tmp_path, outer):
    assert run([*launcher("mpirun", 3), script(tmp_path, REPORT)], outer).stdout == "3 shm\n" * 3


def test_our_launcher_inside_mpirun(tmp_path):
    command = [*launcher("mpirun", 2), *launcher("run", 1)[1:], script(tmp_path, REPORT)]
    assert run(command).stdout == "1 shm\n" * 2


def test_torchs_variables_as_a_programs_own_defaults(tmp_path):
    path = script(tmp_path, f"\n    os.environ.update({KUBEFLOW})" + REPORT)
    assert run([*launcher("mpirun", 2), path]).stdout == "2 shm\n" * 2


def test_a_slurm_batch_script_is_one_process(tmp_path):
    env = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
    assert run([sys.executable, script(tmp_path, REPORT)], env).stdout == "1 shm\n"


SCHEDULERS = {
    "srun": lambda rank, job: {
        "SLURM_PROCID": rank,
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_JOB_ID": job,
        "SLURM_STEP_ID": "0",
    },
    "torchrun": lambda rank, job: {
        "RANK": rank,
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": job,
    },
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_two_jobs_at_once_under_a_scheduler_with_their_first_port_taken(
    tmp_path, monkeypatch, name
):
    envs = [SCHEDULERS[name](rank, job) for rank in "10" for job in (str(os.getpid()), "7")]
    with monkeypatch.context() as patch:
        for variable, value in envs[0].items():
            patch.setenv(variable, value)
        port = launchers.detect().address.ports[0]
    with contextlib.ExitStack() as stack:
        other = Endpoint(b"another job's key".ljust(32), 0, 1, 30)
        stack.callback(other.release)
        other.listen(socket.create_server(("127.0.0.1", port)))
        command = [sys.executable, script(tmp_path, REPORT)]
        ranks = [
            stack.enter_context(started(command, {**env, "HOME": str(tmp_path)})) for env in envs
        ]
        assert [rank.communicate(timeout=60) for rank in ranks] == [("2 shm\n", "")] * 4


def test_init_again_after_close(tmp_path):
    done = run([*launcher("run", 2), script(tmp_path, "\n    pc.init().close()" + REPORT)])
    assert done.stdout == "2 shm\n" * 2


def connect_all(address, *calls, delay=0.0):
    """Each call's keywords go to pc.connect, on a thread. Returns results or exceptions."""

    def rank(options):
        time.sleep(delay * (options["rank"] == 0))
        with pc.connect(
            address, **{"size": len(calls), "token": "t", "join_timeout": 20, **options}
        ) as comm:
            return comm.allgather(comm.rank)

    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        return [
            future.exception() or future.result()
            for future in [pool.submit(rank, c) for c in calls]
        ]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_others_may_start_before_rank_0_and_the_address_can_be_reused(host):
    if host == "[::1]" and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    address = f"{host}:{free_address().partition(':')[2]}"
    for delay in (0.2, 0):
        assert (
            connect_all(address, *({"rank": r} for r in range(3)), delay=delay) == [[0, 1, 2]] * 3
        )


def test_the_join_timeout_names_who_never_came():
    calls = [{"rank": rank, "size": 4, "join_timeout": 0.5} for rank in (0, 2)]
    for error in connect_all(free_address(), *calls):
        assert isinstance(error, pc.CollectiveTimeout) and error.ranks == [1, 3]
    (error,) = connect_all(free_address(), calls[1])
    assert isinstance(error, pc.CollectiveTimeout) and error.ranks == [0]


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ([{"rank": 0}, {"rank": 1}, {"rank": 1}], "Two processes joined"),
        ([{"rank": 0}, {"rank": 2, "size": 3}], "size=2, but rank 2 with size=3"),
        ([{"rank": 0}, {"rank": 1, "transport": "tcp"}], "transport='auto', but rank 1"),
    ],
)
def test_ranks_that_do_not_fit_together(calls, text):
    for error in connect_all(free_address(), *calls):
        assert isinstance(error, pc.MismatchError) and text in str(error)


def test_a_wrong_token_neither_joins_nor_stops_the_job():
    calls = [{"rank": 0, "size": 2}, {"rank": 1, "size": 2, "token": "wrong"}]
    address = free_address()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        first = pool.submit(connect_all, address, calls[0])
        assert "refused this rank's token" in str(connect_all(address, calls[1])[0])
        assert connect_all(address, {"rank": 1, "size": 2}) == first.result() == [[0, 1]]


def test_another_version_of_the_library(tmp_path):
    program = """
        from pycollective._bootstrap import job
        job.VERSION += os.environ["PYCOLLECTIVE_RANK"]
        pc.init()
    """
    done = run([*launcher("run", 2), script(tmp_path, program)], check=False)
    assert done.stderr.count(f"rank 1 has pycollective '{pc.__version__}1'") == 2


def test_a_port_in_use():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(pc.CollectiveError, match="in use"),
    ):
        pc.connect(f"127.0.0.1:{taken.getsockname()[1]}", 2, 0, "t")


@pytest.mark.parametrize(
    "arguments", [("nohost", 2, 0), ("a:0", 2, 0), ("a:1", 2, 2), ("a:1", 0, 0), ("a:1", 2, 0, "")]
)
def test_bad_arguments(arguments, monkeypatch):
    monkeypatch.setenv("PYCOLLECTIVE_TOKEN", "t")
    with pytest.raises(ValueError, match=r"address|rank|size|token"):
        pc.connect(*arguments)


def test_the_token_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert (
        connect_all(free_address(), *({"rank": r, "token": None} for r in range(2))) == [[0, 1]] * 2
    )
    (path,) = (tmp_path / ".pycollective").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o644)
    with pytest.raises(PermissionError, match="chmod 600"):
        pc.connect(free_address(), 1, 0)


def test_a_job_on_one_host_listens_on_loopback_only():
    def addresses(comm):
        comm.barrier()
        return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    assert pc.run(addresses, 2, transport="tcp") == [{"127.0.0.1"}] * 2


def test_an_address_that_every_host_has_is_not_used():
    offers = [["172.17.0.1/16", "192.168.5.1/24", "10.0.0.1/24"], ["172.17.0.1/16", "10.0.0.2/24"]]
    assert network.choose_addresses(offers, [0, 1], 1) == ["10.0.0.1", "10.0.0.2"]
