"""A real Slurm on one machine: a controller and two nodes, each a host of `hosts.network`."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from tests import hosts
from tests.processes import run, started

NAMES = "login", "node1", "node2"
PATH = f"{os.environ['PATH']}:/usr/sbin"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/login.pid
SlurmdPidFile={folder}/%n.pid
TmpFS={folder}/%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,bf_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
MessageTimeout=60
KillWait=1
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster(NamedTuple):
    folder: Path
    machines: list[hosts.Host]

    @property
    def env(self):
        return {
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "HOME": str(self.folder),
            "PATH": PATH,
            "UCX_TLS": "tcp,self",  # it would take the nodes for one host, by their boot id
        }

    def on(self, name):
        """Runs a command on that host, with its host name and the names of the others."""
        setup = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        prefix = self.machines[NAMES.index(name)].prefix
        return [*prefix, "unshare", "--uts", "sh", "-c", setup, name, self.folder / "hosts"]

    def started(self, command, env=None, **options):
        return started([*self.on("login"), *command], self.env | (env or {}), **options)

    def run(self, command, env=None, **options):
        """Runs a command on the login node."""
        return run([*self.on("login"), *command], self.env | (env or {}), **options)

    def wait_until_idle(self):
        deadline = time.monotonic() + 60
        while self.run(["sinfo", "-hNo", "%t"], check=False).stdout.split() != ["idle"] * 2:
            assert time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.1)


def _end_namespace(unshare):
    """Kills the namespace's first process. Then unshare exits, once all the others have gone."""
    for process in psutil.Process(unshare.pid).children() or [unshare]:
        process.kill()


@contextlib.contextmanager
def cluster():
    if not all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "srun")):
        pytest.skip("it needs Slurm and MUNGE")
    with contextlib.ExitStack() as stack:
        machines = stack.enter_context(hosts.network(len(NAMES)))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for sockets
        slurm, log = Cluster(folder, machines), stack.enter_context((folder / "log").open("a"))
        names = [f"{one.address} {name}\n" for one, name in zip(machines, NAMES, strict=True)]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        # Nothing uses this plugin. The default one would ask systemd for a control group.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)

        def serve(name, *command):
            """Every process that the daemon starts ends with its PID namespace."""
            apart = ["unshare", "--pid", "--kill-child", "--mount-proc"]
            options = {"env": os.environ | slurm.env, "stdout": log, "stderr": log}
            words = [*slurm.on(name), *apart, "sh", "-c", '"$@" & wait', "init", *command]
            daemon = stack.enter_context(subprocess.Popen(words, **options))
            stack.callback(_end_namespace, daemon)

        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        serve("login", "munged", "-Ff", *(f"--{k}={folder / name}" for k, name in files.items()))
        deadline = time.monotonic() + 30
        while not (folder / "munge").exists():
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.02)
        serve("login", "slurmctld", "-D")
        for name in NAMES[1:]:
            (folder / name).mkdir()
            serve(name, "slurmd", "-D")
        slurm.wait_until_idle()
        yield slurm
