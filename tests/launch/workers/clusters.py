"""Real Spark, Ray and Dask clusters of two hosts, with two slots on each.

The hosts are network namespaces with no route out. Besides, each engine is given its address and
has its telemetry off, so that it does not look for an outside address or a cloud's metadata.
"""

import contextlib
import importlib.util
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests import hosts
from tests.processes import ROOT

# `ray start` refuses to add a node while Ray is kept from looking for its address.
RAY_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

own, head, folder = sys.argv[1:]
role = {"gcs_server_port": 6379} if own == head else {"gcs_address": head + ":6379"}
settings = RayParams(
    node_ip_address=own, num_cpus=2, resources={own: 2}, object_store_memory=10**8,
    include_dashboard=False, temp_dir=folder, **role,
)
node = Node(settings, head=own == head)
open(own, "w").close()
signal.pause()
"""


class Cluster:
    def __init__(self, machines, folder):
        self.machines, self.folder = machines, folder
        self.head = machines[0].address
        self.env = {"HOME": str(folder), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        self.env["RES_OPTIONS"] = "attempts:0"  # no name server is asked
        self.processes = []

    def start(self, host, *command, **env):
        with open(self.folder / f"{len(self.processes)}.log", "w") as log:
            process = subprocess.Popen(
                [*host.prefix, *map(str, command)],
                env={**os.environ, **self.env, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
            )
        self.processes.append(process)

    def logs(self):
        return "\n".join(path.read_text()[-1000:] for path in sorted(self.folder.glob("*.log")))

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            alive = all(process.poll() is None for process in self.processes)
            assert alive and time.monotonic() < deadline, self.logs()
            time.sleep(0.2)

    def stop(self):
        """Whatever is on these hosts was started here."""
        for _ in range(100):
            listings = [["ip", "netns", "pids", host.name] for host in self.machines]
            pids = [pid for one in listings for pid in subprocess.check_output(one).split()]
            if not pids:
                break
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.05)
        for process in self.processes:
            process.wait()


def _spark(cluster):
    if not shutil.which("java") and "JAVA_HOME" not in os.environ:
        pytest.skip("Spark needs Java")
    home, folder = Path(importlib.util.find_spec("pyspark").origin).parent, cluster.folder
    names = "".join(f"{host.address} {host.address}\n" for host in cluster.machines)
    (folder / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n{names}")
    (folder / "spark-defaults.conf").write_text(
        "spark.ui.enabled false\nspark.ui.showConsoleProgress false\nspark.executor.memory 600m\n"
        "spark.sql.shuffle.partitions 4\n"
    )
    cluster.env |= {
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData "
        f"-Djdk.net.hosts.file={folder}/hosts -Djava.io.tmpdir={folder}",
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_HOME": str(home),
        "SPARK_CONF_DIR": str(folder),
        "SPARK_LOCAL_IP": cluster.head,
        "SPARK_SCALA_VERSION": "2.13",
        "ENGINE_ADDRESS": f"spark://{cluster.head}:7077",
    }
    program, package = home / "bin" / "spark-class", "org.apache.spark.deploy"
    cluster.start(cluster.machines[0], program, f"{package}.master.Master", "-h", cluster.head)
    listing = [*cluster.machines[0].prefix, "ss", "-Hltn", "sport = 7077"]
    cluster.wait_until(lambda: subprocess.check_output(listing))
    for host in cluster.machines:
        options = ["-c", 2, "-m", "1g", "-d", folder / host.name, cluster.env["ENGINE_ADDRESS"]]
        cluster.start(
            host, program, f"{package}.worker.Worker", *options, SPARK_LOCAL_IP=host.address
        )


def _ray(cluster):
    # Without this file Ray asks metadata addresses which cloud it is on, even with no telemetry.
    (cluster.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cluster.env |= {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # where it has no address, it takes loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(cluster.folder),
        "RAY_ADDRESS": f"{cluster.head}:6379",
        "RAY_memory_monitor_refresh_ms": "0",
    }
    for host in cluster.machines:
        folder = cluster.folder / "ray"
        cluster.start(host, sys.executable, "-c", RAY_NODE, host.address, cluster.head, folder)
        cluster.wait_until((cluster.folder / host.address).exists)


def _dask(cluster):
    address = f"tcp://{cluster.head}:8786"
    cluster.env |= {
        "DASK_SCHEDULER_ADDRESS": address,
        "DASK_TEMPORARY_DIRECTORY": str(cluster.folder),
    }
    dask, options = [sys.executable, "-m", "dask"], ["--no-dashboard", "--host"]
    cluster.start(cluster.machines[0], *dask, "scheduler", *options, cluster.head)
    for host in cluster.machines:
        sizes = ["--nworkers", 2, "--nthreads", 1, "--memory-limit", 0]
        cluster.start(host, *dask, "worker", address, *sizes, *options, host.address)


@contextlib.contextmanager
def cluster_of(engine):
    package = {"spark": "pyspark", "ray": "ray", "dask": "distributed"}[engine]
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed: pip install '.[{engine}]'")
    # Ray's sockets need a shorter path than pytest's folders have.
    with hosts.network(2) as machines, tempfile.TemporaryDirectory(prefix="pc") as folder:
        cluster = Cluster(machines, Path(folder))
        try:
            {"spark": _spark, "ray": _ray, "dask": _dask}[engine](cluster)
            yield cluster
        finally:
            cluster.stop()
