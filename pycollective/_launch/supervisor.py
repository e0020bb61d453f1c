"""Monitors the ranks of a job, on all its hosts, and decides when the job ends."""

import itertools
import secrets
import signal
import time
from dataclasses import dataclass, field

from pycollective._bootstrap import network, supervisor_link
from pycollective._errors import Blame, root_cause
from pycollective._launch import torchrun
from pycollective._launch.host import Command, Event, EventLoop, Host, LocalHost
from pycollective._launch.output import LineRelay


@dataclass
class Rank:
    number: int
    relays: dict[str, LineRelay]
    unread: bytes = b""
    reports: set[str] = field(default_factory=set)
    shrinking: bool = False
    cut_off: set[int] = field(default_factory=set)  # the ranks whose heartbeats it has missed
    notified_of: set[int] = field(default_factory=set)  # the ranks whose exit it has been sent
    status: int | None = None
    ended: float = 0
    killed: bool = False  # by the supervisor, because another rank failed
    cause: str = ""  # why it ended, if its exit status does not say
    excluded: bool = False  # the others have called shrink(), and go on without it

    @property
    def blame(self) -> Blame:
        if self.killed:
            return Blame.KILLED
        return Blame.SECONDARY if supervisor_link.SECONDARY in self.reports else Blame.RAISED

    @property
    def exit_reason(self) -> str:
        if self.cause:
            return self.cause
        if self.status == 0:
            return "exited without joining the job, while other ranks waited for it"
        if self.status is not None and self.status < 0:
            return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}"


class Supervisor:
    """Runs a job's ranks. Leaving its `with` block kills every rank, and their children."""

    def __init__(self, size: int, prefix: bool = False) -> None:
        streams, failed = ("stdout", "stderr"), self._output_failed
        self.ranks = [
            Rank(n, {name: LineRelay(name, f"[{n}] " * prefix, failed) for name in streams})
            for n in range(size)
        ]
        self.env = {"PYCOLLECTIVE_SIZE": str(size), "PYCOLLECTIVE_TOKEN": secrets.token_hex(32)}
        self.loop = EventLoop()
        self.hosts: list[Host] = []
        self._deadline: float | None = None
        self._interrupted = False
        self._output_error: OSError | None = None

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        for host in self.hosts:
            host.close()
        self.loop.drain()
        self.loop.close()
        for rank in self.ranks:
            for relay in rank.relays.values():
                relay.flush(finished=True)

    def add_local_host(self) -> LocalHost:
        self.hosts.append(host := LocalHost(self.loop, self.handle))
        return host

    def start_here(self, command: Command, stdin: bool = False) -> None:
        with network.listen(network.LOOPBACK) as listener:
            address = {"PYCOLLECTIVE_ADDRESS": f"{network.LOOPBACK}:{listener.getsockname()[1]}"}
            host = self.add_local_host()
            env = self.env | address | torchrun.host_variables(0, network.LOOPBACK, host.store_port)
            host.start(range(len(self.ranks)), command, env, listener, stdin)

    def handle(self, event: Event) -> None:
        rank = self.ranks[event.rank]
        if event.kind in rank.relays:
            rank.relays[event.kind].feed(event.data)
        elif event.kind == "report":
            *lines, rank.unread = (rank.unread + event.data).split(b"\n")
            for report, *numbers in (line.decode().split() for line in lines):
                self._record(rank, report, [int(number) for number in numbers])
        elif rank.status is None:
            rank.status, rank.ended = (
                255 if event.kind == "lost" else int(event.data),
                time.monotonic(),
            )
            if event.kind == "lost":
                rank.cause = f"was lost with the connection to {event.data.decode()}"

    def _record(self, rank: Rank, report: str, numbers: list[int]) -> None:
        rank.reports.add(report)
        if report == supervisor_link.SILENT:
            rank.cut_off.update(numbers)
        elif report in (supervisor_link.SHRINKING, supervisor_link.SHRUNK):
            rank.shrinking = report == supervisor_link.SHRINKING
            for number in numbers:
                self.ranks[number].excluded = True

    def signal(self, number: int) -> None:
        for host in self.hosts:
            host.signal(number)

    def interrupt(self) -> None:
        """Makes the job end after the grace period, even if the ranks ignore signals."""
        self._interrupted = True

    def _output_failed(self, error: OSError) -> None:
        """Ends the job when its output cannot be written: a full disk, or a closed pipe."""
        if self._output_error is None:
            self._output_error = error
            self.interrupt()
            self.signal(signal.SIGTERM)

    def wait(self) -> Rank | None:
        """Waits for the job to end, and returns the rank that failed first, or None.

        If the job ended because its output could not be written, this raises that OSError.
        """
        while running := self._awaited():
            now = time.monotonic()
            ended = [rank for rank in self.ranks if rank.status is not None]
            unreachable = {n for rank in ended if not rank.excluded for n in rank.cut_off}
            only_cut_off_left = all(rank.number in unreachable for rank in running)
            recovering = any(rank.shrinking for rank in running)
            if not self._interrupted and (
                recovering or not (only_cut_off_left or self._failures())
            ):
                self._deadline = None
            elif self._deadline is None:
                self._deadline = now + supervisor_link.GRACE_SECONDS
            elif now > self._deadline:
                for rank in running:
                    rank.status, rank.ended = -signal.SIGKILL, now
                    rank.killed = rank.number not in unreachable
                    rank.cause = "" if rank.killed else "stopped answering"
            self._notify_of_exits([rank for rank in running if rank.shrinking], ended)
            self.loop.run(0.02)
            for host in self.hosts:
                host.check()
            for rank in self.ranks:
                for relay in rank.relays.values():
                    relay.flush()
        self.signal(signal.SIGKILL)
        if self._output_error:
            raise self._output_error
        return root_cause((rank.blame, rank.ended, rank) for rank in self._failures())

    def _notify_of_exits(self, shrinking: list[Rank], ended: list[Rank]) -> None:
        """Tells the ranks that are in shrink() which ranks have exited.

        A broken connection does not prove that to them. A rank that was cut off is not told of
        the exit of those that went on without it, or it might go on as a second job.
        """
        for rank, dead in itertools.product(shrinking, ended):
            seen = not dead.cause and rank.number not in dead.cut_off
            if seen and dead.number not in rank.notified_of:
                rank.notified_of.add(dead.number)
                for host in self.hosts:
                    host.send_line(rank.number, f"{dead.number}\n")

    def _awaited(self) -> list[Rank]:
        """The running ranks to wait for. That includes excluded ones, unless they were cut off."""
        silent = {number for rank in self.ranks for number in rank.cut_off}
        running = [rank for rank in self.ranks if rank.status is None]
        return [rank for rank in running if not (rank.excluded and rank.number in silent)]

    def _failures(self) -> list[Rank]:
        joining = any(supervisor_link.JOINING in rank.reports for rank in self.ranks)
        return [
            rank
            for rank in self.ranks
            if rank.status is not None
            and not rank.excluded
            and (rank.status or (joining and supervisor_link.JOINING not in rank.reports))
        ]
