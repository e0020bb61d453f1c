"""Reads Slurm's variables: its lists of nodes, and what kind of step this process is in."""

import itertools
import os
import re
import signal
import sys
from pathlib import Path


def expand_hosts(hostlist: str) -> list[str]:
    """Lists the hosts of a host list, such as "rack[1-2]node[03,07-09],login"."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:\[[^]]*]|[^,])+", hostlist):
        parts = re.split(r"\[([^]]*)]", pattern)  # text and ranges, by turns
        choices = [_expand_ranges(part) if i % 2 else [part] for i, part in enumerate(parts)]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _expand_ranges(ranges: str) -> list[str]:
    numbers: list[str] = []
    for one in ranges.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", one)):
            raise ValueError(f"[{ranges}] in Slurm's list of nodes is not a range such as [1-4,7].")
        first, last = match[1], match[2] or match[1]
        numbers += (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
    return numbers


def expand_counts(counts: str) -> list[int]:
    """Lists a count for each node, from a text such as "4(x2),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def step_nodes() -> str:
    """Returns the host list of this step's nodes."""
    names = "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"
    return next(filter(None, map(os.environ.get, names)), "")


def likely_node_of_rank_0() -> str:
    """Guesses, since a task is told only which ranks run on its own node."""
    env, nodes = os.environ, expand_hosts(step_nodes())
    if "0" in env.get("SLURM_GTIDS", "").split(",") and env.get("SLURMD_NODENAME") in nodes:
        return env["SLURMD_NODENAME"]
    lists = [env.get(f"SLURM_JOB_NODELIST_{kind}_GROUP_0", "") for kind in ("HET", "PACK")]
    first_component = set(expand_hosts(",".join(lists)))
    return next((node for node in nodes if node in first_component), nodes[0])


def in_step() -> bool:
    """Did srun start this process or an ancestor? A batch script has SLURM_PROCID too."""
    return "SLURM_PROCID" in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ


def is_interactive() -> bool:
    """Was this process started at the prompt of `srun --pty`, whose other tasks have ended?

    SLURM_PTY_PORT also reaches real ranks, in two ways. The tasks of an srun that is typed at that
    prompt inherit it, but have no terminal. And `srun --pty python train.py` has a terminal, but
    no interactive shell, which ignores SIGTTOU and puts commands in process groups of their own.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    try:
        task = Path(f"/proc/{os.environ['SLURM_TASK_PID']}/stat").read_bytes()
    except (KeyError, OSError):
        return True
    fields = task.rpartition(b")")[2].split()
    group, terminal, ignored_signals = (int(fields[i]) for i in (2, 4, 30))
    controls_jobs = group != os.getpgrp() or ignored_signals >> (signal.SIGTTOU - 1) & 1
    return bool(terminal and (controls_jobs or hasattr(sys, "ps1")))
