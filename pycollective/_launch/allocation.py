"""The nodes of the Slurm allocation that `pycollective run` is in, and how srun reaches them."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pycollective._bootstrap import launchers, slurm

# srun would apply these to our step. SSH_CONNECTION is of the user's login, not of the job's hosts.
_UNSET = (
    "SLURM_CPU_BIND",
    "SLURM_CPUS_PER_TASK",
    "SLURM_DISTRIBUTION",
    "SLURM_GPUS_PER_TASK",
    "SLURM_HOSTFILE",
    "SLURM_LABELIO",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_TRES_PER_TASK",
    "SLURM_UNBUFFEREDIO",
    "SRUN_CPUS_PER_TASK",
    "SSH_CONNECTION",
)


class Node(NamedTuple):
    name: str
    tasks: int
    cpus: int
    component: int | None  # of a heterogeneous job


def _nodes() -> Iterator[Node]:
    env = os.environ
    mixed = "SLURM_JOB_NODELIST_HET_GROUP_0" in env
    for component in range(int(env.get("SLURM_HET_SIZE", 1))) if mixed else [None]:
        suffix = f"_HET_GROUP_{component}" if mixed else ""
        names = slurm.expand_hosts(env.get(f"SLURM_JOB_NODELIST{suffix}", ""))
        cpus = slurm.expand_counts(env.get(f"SLURM_JOB_CPUS_PER_NODE{suffix}", ""))
        tasks = slurm.expand_counts(env.get(f"SLURM_TASKS_PER_NODE{suffix}", ""))
        if len(tasks) != len(names):  # they are those of an interactive step on fewer nodes
            tasks = cpus
        if len(cpus) == len(names):
            yield from (Node(*row, component) for row in zip(names, tasks, cpus, strict=True))


def hosts(size: int | None) -> list[str]:
    """Returns entries "node:ranks", which share `size` ranks as Slurm has shared the tasks.

    There are none outside an allocation, or without srun, as in a container. Nor are there in a
    task of srun or of another launcher, which has been given its place.
    """
    if not (nodes := list(_nodes())) or not shutil.which("srun"):
        return []
    if launchers.foreign() or "PYCOLLECTIVE_RANK" in os.environ:
        return []
    total = sum(node.tasks for node in nodes)
    size = size or (total if total > 1 else nodes[0].cpus)
    # A node's k-th rank is due at k / tasks, so every node gets one before any gets a second.
    rounds = -(-size // total)
    turns = ((k / one.tasks, i) for i, one in enumerate(nodes) for k in range(rounds * one.tasks))
    counts = Counter(i for _, i in sorted(turns)[:size])
    return [f"{nodes[i].name}:{count}" for i, count in sorted(counts.items())]


def step(name: str, command: Sequence[str]) -> list[str]:
    """Returns the srun that runs a command once on a node, with all that the job has there."""
    component = next(node.component for node in _nodes() if node.name == name)
    return [
        *("env", *(word for variable in _UNSET for word in ("-u", variable))),
        *("srun", "--quiet", "--nodes=1", "--ntasks=1", f"--nodelist={name}", "--mpi=none"),
        *("--overlap", "--whole", "--cpu-bind=none", "--export=ALL"),
        *([] if component is None else [f"--het-group={component}"]),
        *command,
    ]
