"""Times allreduce between two hosts against MPICH, Open MPI and Gloo, on fast links.

    python bench/beside_mpi.py    # as root, with iproute2

The MPIs start their ranks on the namespaces through their own hook for a remote shell. Those ranks
also join a job of ours, over our own sockets and unencrypted, as the peers' are. The method is that
of host.py. The script rewrites a table of docs/network.md, and exits with 1 if a target is missed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import cells
import peers
import shaped
from host import SIZES, against_best, cell, ratio
from report import Targets, publish, table

import pycollective as pc
from pycollective._cli.bench_report import size_text
from pycollective._core import interfaces

LINKS = {"unshaped": None, "10 Gbit": "rate 10gbit burst 2m"}
CELLS = [f"allreduce:{size}" for size in SIZES]

# Runs a command on the namespace with that address, under a host name of its own.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host={stem}-$((${{1##*.}} - 1))
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""


def mpirun(peer, machines, ranks, shell):
    hosts = ",".join(f"{host.address}:{ranks}" for host in machines)
    yields = str(int(2 * ranks > os.cpu_count()))
    if peer == "MPICH":
        options = f"-launcher ssh -launcher-exec {shell} -iface eth0 -hosts {hosts}"
        options += " -genv UCX_TLS tcp,self -genv UCX_NET_DEVICES eth0"  # or it shares memory
        options += f" -genv MPIR_CVAR_ENABLE_HEAVY_YIELD {yields}"
    else:
        options = f"--allow-run-as-root --prtemca plm_ssh_agent {shell} --host {hosts}"
        options += " --bind-to none --mca pml ob1 --mca btl self,sm,tcp"
        options += f" --mca btl_tcp_if_include eth0 --mca mpi_yield_when_idle {yields}"
    programs = peers.install(peer)
    return [programs / "mpirun", *options.split(), "-np", str(2 * ranks), programs / "python"]


def race(peer, machines, ranks):
    if peer == "Gloo":
        placement = [host for host in machines for _ in range(ranks)]
        return shaped.run(placement, [__file__, peer], PYCOLLECTIVE_ENCRYPT="0", BENCH_ROUNDS="3")
    with tempfile.TemporaryDirectory() as folder:
        shell = Path(folder) / "shell"
        shell.write_text(REMOTE_SHELL.format(stem=machines[0].name.partition("-")[0]))
        shell.chmod(0o755)
        first = [shell, machines[0].address]
        command = [*first, *mpirun(peer, machines, ranks, shell), __file__, "MPI", first[1]]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "BENCH_ROUNDS": "3"}
        output = subprocess.check_output(command, env=env, text=True)
    return [json.loads(line) for line in output.splitlines()]


def take_half_of_the_cores():
    """Those of this rank's host, whose address ends in its number."""
    address = next(host for name, host, _ in interfaces() if name == "eth0" and "." in host)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[int(address[-1]) - 1 :: 2])


def time_cells(peer, address=None):
    """Runs on each rank."""
    take_half_of_the_cores()
    if address:
        from mpi4py import MPI

        place = {"rank": MPI.COMM_WORLD.rank, "size": MPI.COMM_WORLD.size}
        comm = pc.connect(f"{address}:29400", **place, token="bench", encrypt=False)
    else:
        comm = pc.init()
    assert comm.transport.endswith("tcp") and comm.local_size == comm.size // 2
    cells.race(comm, peer, CELLS)


def main():
    targets, lines = Targets(), []
    for link, shaper in LINKS.items():
        with shaped.network(2, shaper) if shaper else shaped.hosts.network(2) as machines:
            for ranks in (1, 2):
                label = f"{link}, {ranks} a host"
                rows = [
                    row | {"peer": peer, "label": label}
                    for peer in ("MPICH", "Open MPI", "Gloo")
                    for row in race(peer, machines, ranks)
                ]
                best = against_best(rows, label)
                wire = SIZES[-1] * 8 / 10e9 if shaper else 0
                assert best[SIZES[-1]]["seconds"]["peer"] > 0.9 * wire, "a peer avoids the link"
                for size, row in best.items():
                    targets.at_least(f"{label}, {size_text(size)}, {row['peer']}", ratio(row), 1)
                mean = statistics.geometric_mean(map(ratio, best.values()))
                targets.at_least(f"{label}, geometric mean", mean, 1.3)
                lines.append([label, *map(cell, best.values()), f"{mean:.1f}×"])
    header = ["allreduce on 2 hosts", *map(size_text, SIZES), "geometric mean"]
    publish("network.md", "beside-mpi", table(header, lines))
    targets.finish()


if __name__ == "__main__":
    time_cells(*sys.argv[1:]) if sys.argv[1:] else main()
