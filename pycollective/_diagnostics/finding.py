"""Finds the job that a process of this host belongs to, or has started, and surveys it."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycollective._bootstrap import network
from pycollective._diagnostics.survey import Answers, Client, dial
from pycollective._version import VERSION

GREETING_SECONDS = 1
SURVEY_SECONDS = 2
RELAY_SECONDS = 30
LAUNCHER = "launcher"  # the kind of listener at which ours asks the ranks of its other hosts


class NoJobError(Exception):
    pass


def _parent(pid: int) -> int:
    """A process's parent, or 0."""
    with contextlib.suppress(OSError, ValueError):
        if sys.platform == "linux":
            return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return int(subprocess.run(["ps", "-oppid=", f"-p{pid}"], capture_output=True).stdout)
    return 0


def _is_within(pid: int, ancestor: int | None) -> bool:
    while pid and ancestor not in (None, pid):
        pid = _parent(pid)
    return bool(pid)


class _Search(contextlib.ExitStack):
    """Connects to one rank of each job. It tries the ranks of a host in turn until one answers."""

    def __init__(self) -> None:
        super().__init__()
        self.jobs: dict[int, Client] = {}
        self.refused = self.silent = False

    def visit(self, listeners: list[tuple[int, bytes]]) -> Iterator[Client]:
        for _, name in listeners:
            try:
                client = Client(name, GREETING_SECONDS)
            except PermissionError:
                self.refused = True
            except OSError as error:
                self.silent |= isinstance(error, TimeoutError)
            else:
                if self.jobs.setdefault(client.roster["job"], client) is client:
                    yield self.enter_context(contextlib.closing(client))
                else:
                    client.close()


def _processes(client: Client) -> set[tuple[Any, ...]]:
    return set(map(tuple, client.roster["processes"]))


def _local_pids(client: Client) -> list[int]:
    processes = client.roster["processes"]
    return [pid for host, pid in processes if host == processes[client.roster["rank"]][0]]


def _choose(clients: list[Client], pid: int | None) -> Client:
    """The job with most ranks, if the others are parts of it, as torch's groups are."""
    largest = max(clients, key=lambda client: len(client.roster["processes"]))
    apart = [one for one in clients if not _processes(one) <= _processes(largest)]
    if apart and not all(pid in _local_pids(one) for one in clients):
        jobs = ", ".join(
            f"{one.roster['processes'][one.roster['rank']][1]} ({len(_processes(one))} processes)"
            for one in (largest, *apart)
        )
        raise NoJobError(f"there are several jobs. Name one by the PID of a rank: {jobs}.")
    if largest.roster["version"] != VERSION:
        raise NoJobError(f"the job has pycollective {largest.roster['version']}, not {VERSION}.")
    return largest


def _ask_launcher(name: bytes) -> Answers | None:
    with contextlib.suppress(OSError, ValueError), dial(name, RELAY_SECONDS) as connection:
        with connection.makefile("rb") as reply:
            if (answers := json.load(reply)) is None:
                return None
        processes, progress, places = answers
        return Answers(
            processes,
            {int(rank): one for rank, one in progress.items()},
            {int(r): {int(key): one for key, one in own.items()} for r, own in places.items()},
        )
    return None


def _explain(pid: int | None, search: _Search) -> str:
    if search.silent:
        return "the job's ranks on this host do not answer. They may be stopped."
    if pid is None:
        return "you have no job running on this host."
    if search.refused:
        return f"the job of process {pid} belongs to another user, and only its owner may see it."
    with contextlib.suppress(PermissionError):
        try:
            os.kill(pid, 0)
        except (ProcessLookupError, OverflowError):
            return f"there is no process {pid} on this host."
    return f"neither process {pid} nor one that it started on this host has joined a job."


def survey(pid: int | None) -> Answers:
    """Surveys the job of a rank or a launcher; or, with None, the user's only job on this host."""
    listeners = network.local_listeners()
    named = [one for one in listeners if one[0] == pid]
    with _Search() as search:
        within = named or [one for one in listeners if _is_within(one[0], pid)]
        if clients := list(search.visit(within)):
            return _choose(clients, pid).ask(SURVEY_SECONDS)
        if named and search.silent:  # the rank is stopped, so ask another: a sibling, if it has any
            parent = _parent(named[0][0])
            others = sorted(set(listeners) - set(named), key=lambda one: _parent(one[0]) != parent)
            for client in search.visit(others):
                if pid in _local_pids(client):
                    return client.ask(SURVEY_SECONDS)
        for owner, name in network.local_listeners(LAUNCHER):
            if _is_within(owner, pid) and (answers := _ask_launcher(name)):
                return answers
        raise NoJobError(_explain(pid, search))
