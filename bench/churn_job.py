"""Starts, harms and watches the processes of an elastic job, and checks each step that it takes."""

import contextlib
import dataclasses
import json
import os
import secrets
import select
import signal
import sys
import tempfile
import time
import zlib
from pathlib import Path

import churn_rank
import forking

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import hosts

SILENCE = 1.5
LIMIT = 30  # seconds, after which whatever was to happen counts as hung


class Failure(Exception):
    """The job has hung, gone wrong, or lost a rank that nobody harmed."""


def require(condition, problem):
    if not condition:
        raise Failure(problem)


class Ledger:
    """Checks the steps that ranks have committed against those of one process."""

    def __init__(self):
        self._w = churn_rank.initial()["w"]
        self._digests, self._parents = [zlib.crc32(self._w)], {}

    def check(self, step, digest):
        while len(self._digests) <= step:
            churn_rank.advance(self._w, len(self._digests) - 1, churn_rank.DATA, lambda x: x)
            self._digests.append(zlib.crc32(self._w))
        require(digest == self._digests[step], f"step {step} differs from the serial result")

    def record(self, step, digest, parent):
        """A commit that has returned on one rank shows that all had the step before. So two
        histories of that one mean that it was lost and repeated, or that the job has split."""
        self.check(step, digest)
        same = self._parents.setdefault(step, parent) == parent
        require(same, f"step {step - 1} was committed twice, by different members")


@dataclasses.dataclass(eq=False)
class Command:
    """What we started: a rank, as a scheduler would, or a launcher."""

    name: str
    process: object
    host: int
    slot: int | None  # the PYCOLLECTIVE_RANK that it was given
    ranks: list = dataclasses.field(default_factory=list)
    began: float = dataclasses.field(default_factory=time.monotonic)


@dataclasses.dataclass(eq=False)
class Rank:
    pid: int
    command: Command
    arrived: float  # when it called elastic
    address: str = ""
    step: int = 0  # the last that it committed
    starts: int = 0
    harmed: bool = False
    finished: bool = False


class Job(contextlib.ExitStack):
    """An elastic job of `size` founders, on this host or on several network namespaces."""

    def __init__(self, size, host_count=1, fresh=False, listener=None):
        super().__init__()
        self.size, self.commands, self.ranks = size, [], {}
        self.members, self.step, self.stepped = [], 0, time.monotonic()  # as of the latest step
        self._fresh, self._listener = fresh, listener
        self._ledger, self._unread, self._count = Ledger(), b"", 0
        self._token = secrets.token_hex(16)
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        os.mkfifo(self._folder / "events")
        self._events = os.open(self._folder / "events", os.O_RDWR | os.O_NONBLOCK)
        self.callback(os.close, self._events)
        self.hosts = self.enter_context(hosts.network(host_count)) if host_count > 1 else []
        # Jobs run side by side, so each has its own address. No outgoing socket takes this port.
        pid = os.getpid()
        own = f"127.{1 + (pid >> 16)}.{pid >> 8 & 255}.{pid & 255}"
        self.address = f"{self.hosts[0].address if self.hosts else own}:{10000 + pid % 9000}"
        self.callback(self._end_all)

    def __exit__(self, kind, error, trace):
        if isinstance(error, Failure):
            logs = sorted(self._folder.glob("*.log"), key=os.path.getmtime)[-8:]
            said = (f"\n--- {log.stem}\n{log.read_text()[-1500:]}" for log in logs)
            error.args = (f"{error}, at step {self.step} of {self.members}{''.join(said)}",)
        return super().__exit__(kind, error, trace)

    def _end_all(self):
        for command in self.commands:
            command.process.kill()
            command.process.wait()

    def _start(self, launcher, host, slot, env):
        self._count += 1
        name = f"{self._count}-{'launcher' if launcher else f'rank{slot}'}"
        words = [*launcher, churn_rank.__file__, self._folder, name]
        env = {"TOKEN": self._token, "SILENCE_TIMEOUT": SILENCE, **env}
        env = {f"PYCOLLECTIVE_{key}": str(value) for key, value in env.items()}
        namespace = self.hosts[host].name if self.hosts else None
        process = forking.start(words, self._folder / f"{name}.log", env, namespace, self._fresh)
        self.commands.append(command := Command(name, process, host, slot))
        return command

    def host_of(self, slot):
        return slot % max(len(self.hosts), 1)

    def schedule(self, slot):
        """Starts a rank as a scheduler does, with the same variables every time."""
        env = {"ADDRESS": self.address, "SIZE": self.size, "RANK": slot}
        return self._start((), self.host_of(slot), slot, env)

    def launch(self, *options, host=0, **env):
        """Starts `pycollective run`."""
        return self._start((*forking.LAUNCHER, *options), host, None, env)

    def signal(self, ranks, number, harm=True):
        for rank in ranks:
            rank.harmed |= harm
            with contextlib.suppress(ProcessLookupError):
                if rank.command.process.poll() is None:  # or its pid may be another's by now
                    os.kill(rank.pid, number)

    def kill(self, *ranks):
        self.signal(ranks, signal.SIGKILL)

    def plug(self, host, connected):
        """Connects a host to the switch, or silently parts it from the others."""
        switch = hosts.Host(self.hosts[host].name.partition("-")[0], "")
        switch.ip(f"link set port{host} {'master switch' if connected else 'nomaster'}")

    @property
    def healthy(self):
        return [self.ranks[pid] for pid in self.members if not self.ranks[pid].harmed]

    def is_whole(self, size):
        """Whether the latest step was taken by `size` ranks, none of them harmed since."""
        return len(self.healthy) == len(self.members) == size

    def watch(self, seconds):
        """Takes in what the ranks tell for that long."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._read(left)

    def until(self, condition, what):
        end = time.monotonic() + LIMIT
        while not condition():
            require(time.monotonic() < end, f"it hung, waiting for {what}")
            self._read(0.01)

    def _read(self, timeout):
        if select.select([self._events], [], [], timeout)[0]:
            *lines, self._unread = (self._unread + os.read(self._events, 1 << 16)).split(b"\n")
            for line in lines:
                self._take(json.loads(line))

    def _take(self, event):
        kind, pid = event["kind"], event["pid"]
        if kind == "hello":
            command = next(one for one in self.commands if one.name == event["name"])
            self.ranks[pid] = Rank(pid, command, event["time"])
            command.ranks.append(self.ranks[pid])
        rank = self.ranks[pid]
        if kind == "start":
            least = max(rank.step, self.step - 1 if not rank.harmed else 0)
            require(event["step"] >= least, f"{pid} went back to step {event['step']}")
            rank.address, rank.starts = event["address"], rank.starts + 1
        elif kind == "step":
            self._ledger.record(event["step"], event["digest"], event["parent"])
            require(event["step"] > rank.step, f"{pid} repeated step {event['step']}")
            rank.step = event["step"]
            if rank.step > self.step:
                self.members, self.step, self.stepped = event["members"], rank.step, event["time"]
        elif kind == "result":
            self._ledger.check(event["step"], event["digest"])
            rank.finished = True
        if self._listener:
            self._listener(rank, event)

    def status(self, command):
        self.until(lambda: command.process.poll() is not None, f"the end of {command.name}")
        self._read(0)
        return command.process.returncode

    def forget(self, command):
        """Drops a command that has ended."""
        self.commands.remove(command)
        (self._folder / f"{command.name}.log").unlink()

    def finish(self):
        """Lets the job end, and checks that the members and their launchers end well."""
        members = self.healthy
        (self._folder / "finish").touch()
        for command in {rank.command for rank in members}:
            status = self.status(command)
            require(status == 0, f"{command.name} ended with status {status}")
        self.until(lambda: all(rank.finished for rank in members), "the members' results")
        for command in self.commands:
            self.status(command)
