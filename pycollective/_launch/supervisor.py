"""Watches over the ranks of a job, wherever they run, and decides when and how it ends."""

import itertools
import secrets
import signal
import time
from dataclasses import dataclass, field

from pycollective._bootstrap import network, supervisor_link
from pycollective._errors import Blame, root_cause
from pycollective._launch.host import Command, Event, Host, LocalHost, Pump
from pycollective._launch.output import LineRelay


@dataclass
class Rank:
    number: int
    relays: dict[str, LineRelay]
    unread: bytes = b""
    reports: set[str] = field(default_factory=set)
    shrinking: bool = False
    gave_up_on: set[int] = field(default_factory=set)
    told_of: set[int] = field(default_factory=set)  # the ranks whose end we have told it of
    status: int | None = None
    ended: float = 0
    killed: bool = False  # by us, for another's failure
    cause: str = ""  # where its status does not tell
    written_off: bool = False  # the others have shrunk the job, and go on without it

    @property
    def blame(self) -> Blame:
        if self.killed:
            return Blame.KILLED
        return Blame.SECONDARY if supervisor_link.SECONDARY in self.reports else Blame.RAISED

    @property
    def fate(self) -> str:
        if self.cause:
            return self.cause
        if self.status == 0:
            return "exited without joining the job, while other ranks waited for it"
        if self.status is not None and self.status < 0:
            return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}"


class Supervisor:
    """A context manager: on leaving it, no rank and no child of a rank is left."""

    def __init__(self, size: int, prefix: bool = False) -> None:
        streams, failed = ("stdout", "stderr"), self._output_failed
        self.ranks = [
            Rank(n, {name: LineRelay(name, f"[{n}] " * prefix, failed) for name in streams})
            for n in range(size)
        ]
        self.env = {"PYCOLLECTIVE_SIZE": str(size), "PYCOLLECTIVE_TOKEN": secrets.token_hex(32)}
        self.pump = Pump()
        self.hosts: list[Host] = []
        self._deadline: float | None = None
        self._interrupted = False
        self._output_error: OSError | None = None

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        for host in self.hosts:
            host.close()
        self.pump.drain()
        self.pump.close()
        for rank in self.ranks:
            for relay in rank.relays.values():
                relay.flush(finished=True)

    def add_local_host(self) -> LocalHost:
        self.hosts.append(host := LocalHost(self.pump, self.hear))
        return host

    def start_here(self, command: Command, stdin: bool = False) -> None:
        with network.listen(network.LOOPBACK) as listener:
            address = {"PYCOLLECTIVE_ADDRESS": f"{network.LOOPBACK}:{listener.getsockname()[1]}"}
            ranks = range(len(self.ranks))
            self.add_local_host().start(ranks, command, self.env | address, listener, stdin)

    def hear(self, event: Event) -> None:
        rank = self.ranks[event.rank]
        if event.kind in rank.relays:
            rank.relays[event.kind].feed(event.data)
        elif event.kind == "report":
            *lines, rank.unread = (rank.unread + event.data).split(b"\n")
            for word, *numbers in (line.decode().split() for line in lines):
                self._note(rank, word, [int(number) for number in numbers])
        elif rank.status is None:
            rank.status, rank.ended = (
                255 if event.kind == "lost" else int(event.data),
                time.monotonic(),
            )
            if event.kind == "lost":
                rank.cause = f"was lost with the connection to {event.data.decode()}"

    def _note(self, rank: Rank, word: str, numbers: list[int]) -> None:
        rank.reports.add(word)
        if word == supervisor_link.SILENT:
            rank.gave_up_on.update(numbers)
        elif word in (supervisor_link.SHRINKING, supervisor_link.SHRUNK):
            rank.shrinking = word == supervisor_link.SHRINKING
            for number in numbers:
                self.ranks[number].written_off = True

    def signal(self, number: int) -> None:
        for host in self.hosts:
            host.signal(number)

    def interrupt(self) -> None:
        """The job must end, whether or not the ranks heed a signal."""
        self._interrupted = True

    def _output_failed(self, error: OSError) -> None:
        """The job's output goes to a full disk, or to a pipe that has been closed, as by head."""
        if self._output_error is None:
            self._output_error = error
            self.interrupt()
            self.signal(signal.SIGTERM)

    def wait(self) -> Rank | None:
        """Returns when the job has ended: the rank that failed first, or None. If it ended because
        its output could not be written, this raises that OSError, as print would."""
        while running := self._awaited():
            now = time.monotonic()
            ended = [rank for rank in self.ranks if rank.status is not None]
            given_up = {n for rank in ended if not rank.written_off for n in rank.gave_up_on}
            deserted = all(rank.number in given_up for rank in running)
            recovering = any(rank.shrinking for rank in running)
            if not self._interrupted and (recovering or not (deserted or self._failures())):
                self._deadline = None
            elif self._deadline is None:
                self._deadline = now + supervisor_link.GRACE_SECONDS
            elif now > self._deadline:
                for rank in running:
                    rank.status, rank.ended = -signal.SIGKILL, now
                    rank.killed = rank.number not in given_up
                    rank.cause = "" if rank.killed else "stopped answering"
            self._bear_witness([rank for rank in running if rank.shrinking], ended)
            self.pump.run(0.02)
            for host in self.hosts:
                host.check()
            for rank in self.ranks:
                for relay in rank.relays.values():
                    relay.flush()
        self.signal(signal.SIGKILL)
        if self._output_error:
            raise self._output_error
        return root_cause((rank.blame, rank.ended, rank) for rank in self._failures())

    def _bear_witness(self, shrinking: list[Rank], ended: list[Rank]) -> None:
        """Tells ranks of the deaths that we have seen, which a broken connection cannot prove to
        them. One that was cut off must not hear of the deaths of those who went on without it."""
        for rank, dead in itertools.product(shrinking, ended):
            seen = not dead.cause and rank.number not in dead.gave_up_on
            if seen and dead.number not in rank.told_of:
                rank.told_of.add(dead.number)
                for host in self.hosts:
                    host.tell(rank.number, f"{dead.number}\n")

    def _awaited(self) -> list[Rank]:
        """A rank that the others have shrunk away may still be at work, unless it was cut off."""
        silent = {number for rank in self.ranks for number in rank.gave_up_on}
        running = [rank for rank in self.ranks if rank.status is None]
        return [rank for rank in running if not (rank.written_off and rank.number in silent)]

    def _failures(self) -> list[Rank]:
        joining = any(supervisor_link.JOINING in rank.reports for rank in self.ranks)
        return [
            rank
            for rank in self.ranks
            if rank.status is not None
            and not rank.written_off
            and (rank.status or (joining and supervisor_link.JOINING not in rank.reports))
        ]
