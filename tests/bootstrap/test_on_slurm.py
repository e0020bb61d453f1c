"""Jobs on a real Slurm, with a login node and two nodes."""

import os
import pty
import select
import shlex
import shutil
import subprocess
import sys
import time

import pytest

from tests import slurm_cluster
from tests.accelerate.mpis import install_open_mpi
from tests.processes import CLI, MPIRUN, script

pytestmark = pytest.mark.heavy

REPORT = """
    comm = pc.init(join_timeout=60)
    assert comm.allreduce(np.ones(100_000))[-1] == comm.size
    hosts = comm.allgather(os.uname().nodename)
    if comm.rank == 0:
        print(*hosts, comm.transport, *sys.argv[1:])
"""


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster.cluster() as cluster:
        yield cluster


@pytest.fixture
def job(tmp_path):
    return [sys.executable, str(script(tmp_path, REPORT))]


def need_plugin(slurm, name):
    if name not in slurm.run(["srun", "--mpi=list"]).stdout.split():
        pytest.skip(f"this Slurm has no --mpi={name}")


@pytest.mark.parametrize(
    ("plugin", "transport"),
    [("none", "tcp"), ("pmi2", "mpi"), ("pmix", "tcp"), ("cray_shasta", "tcp")],
)
def test_srun_with_each_plugin(slurm, job, plugin, transport):
    need_plugin(slurm, plugin)
    done = slurm.run(["srun", "-N2", "-n3", f"--mpi={plugin}", *job])
    assert done.stdout == f"node1 node1 node2 shm+{transport}\n"


@pytest.mark.parametrize(
    "options",
    ["-n3 -m arbitrary -w node2,node1,node1 {job}", "-w node2 {job} : -n2 -w node1 {job}"],
)
def test_rank_0_on_the_second_node(slurm, job, options):
    done = slurm.run(["srun", *shlex.split(options.format(job=shlex.join(job)))])
    assert done.stdout == "node2 node1 node1 shm+tcp\n"


def test_the_step_is_what_ranks_name_to_yama(slurm, tmp_path):
    program = """
        from pycollective._bootstrap import yama
        pid = yama.launcher_of(pc.init().allgather(os.getpid()))
        print(open(f"/proc/{pid}/comm").read(), end="")
    """
    done = slurm.run(["srun", "-N1", "-n2", sys.executable, script(tmp_path, program)])
    assert done.stdout == "slurmstepd\n" * 2


def test_a_batch_script(slurm, job, tmp_path):
    python, run = shlex.join(job), shlex.join([*CLI, "run"])
    lines = [python, f"srun {python}", f"{MPIRUN} {python}", f"{run} {python}"]
    lines.append(f"srun -N1 -n1 -w node2 {run} -n 2 {python}")  # a task stays on its node
    options = ["-N2", "--ntasks-per-node=1", "-c2", "-o", tmp_path / "out", "-e", tmp_path / "err"]
    done = tmp_path / "done"  # sbatch --wait sleeps for seconds between its checks
    slurm.run(["sbatch", *options], input="\n".join(["#!/bin/sh", *lines, f"touch {done}"]))
    deadline = time.monotonic() + 120
    while not done.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (tmp_path / "out").read_text().splitlines() == [
        "node1 shm",
        "node1 node2 tcp",
        "node1 node2 mpi",
        "node1 node2 tcp",
        "node2 node2 shm",
    ], (tmp_path / "err").read_text()


def test_mpirun_where_pmix_is_the_default(slurm, job):
    need_plugin(slurm, "pmix")
    done = slurm.run(["salloc", "-N2", MPIRUN, *job], {"SLURM_MPI_TYPE": "pmix"})
    assert done.stdout == "node1 node2 mpi\n"


def test_open_mpi(slurm, job, tmp_path):
    """It speaks PMIx alone, and its mpirun does not suit the MPICH of our environment."""
    need_plugin(slurm, "pmix")
    open_mpi = install_open_mpi(tmp_path / "open-mpi")
    mpirun, theirs = [open_mpi.mpirun[0], "--allow-run-as-root"], [open_mpi.python, job[1]]
    for start, transport in [
        (["srun", "-N2", "--mpi=pmix"], "mpi"),
        (["srun", "-N2", "--mpi=pmi2"], "tcp"),
        (["salloc", "-N2", *mpirun], "mpi"),
    ]:
        assert slurm.run([*start, *theirs]).stdout == f"node1 node2 {transport}\n"
    for command in ([*mpirun, *job], [MPIRUN, *theirs]):
        done = slurm.run(["salloc", "-N2", *command], check=False)
        assert done.returncode and "They are of different MPIs" in done.stderr


def test_run_from_the_login_node(slurm, job):
    word = "$(touch x); 'a  b\"" * 200
    env = {"SSH_CONNECTION": "10.77.0.8 1 10.77.0.9 22", "SLURM_LABELIO": "1"}
    done = slurm.run(["salloc", "-N2", *CLI, "run", "-n", 3, *job, word], env)
    assert done.stdout == f"node1 node1 node2 shm+tcp {word}\n"


def test_srun_never_carries_the_token(slurm, tmp_path):
    srun = tmp_path / "srun"
    srun.write_text(f"""#!/bin/bash
        env >> {tmp_path}/carried; echo "$@" >> {tmp_path}/carried
        exec {shutil.which("srun")} "$@" < <(tee -a {tmp_path}/carried)""")
    srun.chmod(0o755)
    path = script(tmp_path, "print(pc.init().allgather(os.environ['PYCOLLECTIVE_TOKEN'])[0])")
    watched = ["env", f"PATH={tmp_path}:{os.environ['PATH']}"]
    (token,) = set(slurm.run(["salloc", "-N2", *watched, *CLI, "run", path]).stdout.split())
    carried = (tmp_path / "carried").read_text()
    assert path.name in carried and token not in carried


def test_run_in_a_heterogeneous_allocation_with_a_failure(slurm, tmp_path):
    path = script(tmp_path, REPORT + "    sys.exit(7 * comm.rank)")
    command = ["salloc", "-w", "node2", ":", "-w", "node1", *CLI, "run", path]
    done = slurm.run(command, check=False)
    assert (done.returncode, done.stdout) == (7, "node2 node1 tcp\n")
    assert "rank 1 exited with status 7" in done.stderr


def at_a_terminal(slurm, command, typed=""):
    """Runs a command with a terminal, and returns what that shows."""
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.STDOUT}
    shown, deadline = "", time.monotonic() + 150
    with open(ours, "r+b", 0) as terminal, open(theirs), slurm.started(command, **streams) as srun:
        while (ready := select.select([terminal], [], [], 0.1)[0]) or srun.poll() is None:
            assert time.monotonic() < deadline, shown
            shown += terminal.read(1 << 16).decode() if ready else ""
            if typed and shown.endswith(("# ", "$ ")):
                terminal.write(typed.encode())
                typed = ""
        assert srun.returncode == 0, shown
    return shown


def test_an_interactive_shell(slurm, job, tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("x,y\n" + "".join(f"{i},{2 * i}\n" for i in range(20)))
    commands = [
        ["srun", "--overlap", *job, "nested"],
        [*CLI, "run", "-n", "2", *job, "launched"],
        [*CLI, "info"],
        [*CLI, "train", "-n", "2", "--json", "--label", "y", "--model", "ridge", str(data)],
    ]
    alone = f"echo $({shlex.join(job)} alone)"  # this runs in the shell's own process group
    typed = " && ".join([alone, *map(shlex.join, commands)]) + "; exit\n"
    shown = at_a_terminal(slurm, ["srun", "-N2", "-n3", "--pty", "bash", "--norc"], typed)
    assert "node1 shm alone" in shown and "node1 node1 node2 shm+tcp nested" in shown
    assert "node1 node2 tcp launched" in shown and '"ranks": 2' in shown
    assert "large copies" in shown and "No problems found" in shown


def test_a_job_with_a_terminal_is_still_one_job(slurm, job):
    assert "node1 node2 tcp" in at_a_terminal(slurm, ["srun", "-N2", "--pty", *job])
