"""Monitors the ranks of a job, on all its hosts, and decides when the job ends."""

import contextlib
import itertools
import secrets
import signal
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from pycollective._bootstrap import network, supervisor_link
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.rendezvous import listen_at
from pycollective._bootstrap.token import default_token
from pycollective._errors import Blame, root_cause
from pycollective._launch import torchrun
from pycollective._launch.host import Command, Event, EventLoop, Host, LocalHost
from pycollective._launch.output import LineRelay

REMEMBERED_PER_RANK = 4  # how many replaced processes we keep a record of
DISMISSAL_SECONDS = 1  # for a newcomer that was admitted at the last moment to report that


class Growth(NamedTuple):
    """The options of `pycollective run` for a job that grows."""

    respawn: int = 0
    listen: str = ""
    join: str = ""


@dataclass(eq=False)
class Rank:
    """One process. Its replacement has the same number, and another name."""

    number: int
    name: str
    relays: dict[str, LineRelay]
    waiting: bool = False  # it is a newcomer that the job has yet to admit
    unread: bytes = b""
    reports: set[str] = field(default_factory=set)
    shrinking: bool = False
    cut_off: set[str] = field(default_factory=set)  # the ranks whose heartbeats it has missed
    notified_of: set[str] = field(default_factory=set)  # the ranks whose exit it has been sent
    silent: bool = False  # another rank has cut it off
    status: int | None = None
    ended: float = 0
    killed: bool = False  # by the supervisor, because another rank failed
    evicted: bool = False  # the supervisor has killed it, because the others had cut it off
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
        if self.evicted:
            return "stopped answering"
        if self.status is not None and self.status < 0:
            return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}"


class Supervisor:
    """Runs a job's ranks. Leaving its `with` block kills every rank, and their children."""

    def __init__(self, size: int, prefix: bool = False, growth: Growth | None = None) -> None:
        streams, failed = ("stdout", "stderr"), self._output_failed
        self.growth, self._name = growth or Growth(), secrets.token_hex(8)
        joins = bool(self.growth.join)
        self.ranks = [
            Rank(
                n,
                f"{self._name}.{n}",
                {name: LineRelay(name, f"[{n}] " * prefix, failed) for name in streams},
                waiting=joins,
            )
            for n in range(size)
        ]
        self._by_name = {rank.name: rank for rank in self.ranks}
        self._replaced = deque[Rank]()  # the latest, of whose ends a shrink() may need to hear
        self._replacements = 0
        self._last_open = time.monotonic()  # when the job could last take a newcomer
        self._founded = joins
        self._has_had_member = self._finished = False
        self._others = int(joins)  # the members that this launcher did not start
        self._ports = ""  # the members' latest report of where they take newcomers
        is_open = self.growth.listen or self.growth.join
        self.env = {
            "PYCOLLECTIVE_SIZE": str(size),
            "PYCOLLECTIVE_TOKEN": default_token() if is_open else secrets.token_hex(32),
            supervisor_link.NAME: self._name,
            supervisor_link.NEWCOMER: "1" if joins else "" if is_open else "0",
        }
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
        with contextlib.ExitStack() as stack:
            listener, given = None, self.growth.join or self.growth.listen
            if not self.growth.join:
                place = Address.parse(given) if given else Address(network.LOOPBACK, (0,))
                listener = stack.enter_context(listen_at(place))
                given = given or f"{network.LOOPBACK}:{listener.getsockname()[1]}"
            address = {"PYCOLLECTIVE_ADDRESS": given}
            host = self.add_local_host()
            env = self.env | address | torchrun.host_variables(0, network.LOOPBACK, host.store_port)
            host.start(range(len(self.ranks)), command, env, listener, stdin)

    def handle(self, event: Event) -> None:
        rank = self.ranks[event.rank]
        if event.kind in rank.relays:
            rank.relays[event.kind].feed(event.data)
        elif event.kind == "report":
            *lines, rank.unread = (rank.unread + event.data).split(b"\n")
            for report, *words in (line.decode().split() for line in lines):
                self._record(rank, report, words)
        elif rank.status is None:
            rank.status, rank.ended = (
                255 if event.kind == "lost" else int(event.data),
                time.monotonic(),
            )
            if event.kind == "lost":
                rank.cause = f"was lost with the connection to {event.data.decode()}"

    def _record(self, rank: Rank, report: str, words: list[str]) -> None:
        rank.reports.add(report)
        named = [self._by_name[word] for word in words if word in self._by_name]
        if report == supervisor_link.SILENT:
            for other in named:
                rank.cut_off.add(other.name)
                other.silent = True
        elif report in (supervisor_link.SHRINKING, supervisor_link.SHRUNK):
            rank.shrinking = report == supervisor_link.SHRINKING
            for other in named:
                other.excluded = True
        elif report == supervisor_link.MEMBER:
            for other in self._replaced if rank.waiting else ():
                other.excluded |= other.number == rank.number
            rank.waiting, self._others = False, int(words[0])
            self._founded = self._has_had_member = True
        elif report == supervisor_link.FINISHED:
            self._finished = True
        elif report == supervisor_link.PORTS and self._ports != (
            line := " ".join([report, *words])
        ):
            self._ports = line
            for other in self.ranks:
                if other.waiting and other.status is None:
                    self._tell(other, line)

    def _tell(self, rank: Rank, line: str) -> None:
        for host in self.hosts:
            host.send_line(rank.number, f"{line}\n")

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
            ended = [rank for rank in self._by_name.values() if rank.status is not None]
            unreachable = {name for rank in ended if not rank.excluded for name in rank.cut_off}
            only_cut_off_left = all(rank.name in unreachable for rank in self._members() or running)
            recovering = any(rank.shrinking for rank in running)
            # A job that can grow expects losses, however long its ranks take to notice one.
            expected = self._ports and not self._finished
            if not self._interrupted and (
                recovering or not (only_cut_off_left or (self._failures() and not expected))
            ):
                self._deadline = None
            elif self._deadline is None:
                self._deadline = now + supervisor_link.GRACE_SECONDS
            elif now > self._deadline:
                for rank in running:
                    rank.status, rank.ended = -signal.SIGKILL, now
                    rank.killed = rank.name not in unreachable
                    rank.cause = "" if rank.killed else "stopped answering"
            self._notify_of_exits([rank for rank in running if rank.shrinking], ended)
            self.loop.run(0.02)
            for host in self.hosts:
                host.check()
            self._replace_lost()
            self._dismiss_newcomers(now)
            for rank in self.ranks:
                for relay in rank.relays.values():
                    relay.flush()
        self.signal(signal.SIGKILL)
        if self._output_error:
            raise self._output_error
        for rank in self.ranks:
            rank.excluded |= self._missed_the_end(rank) and not rank.waiting
        return root_cause((rank.blame, rank.ended, rank) for rank in self._failures())

    def _notify_of_exits(self, shrinking: list[Rank], ended: list[Rank]) -> None:
        """Tells the ranks that are in shrink() which ranks have exited.

        A broken connection does not prove that to them. A rank that was cut off is not told of
        the exit of those that went on without it, or it might go on as a second job.
        """
        for rank, dead in itertools.product(shrinking, ended):
            seen = not dead.cause and rank.name not in dead.cut_off
            if seen and dead.name not in rank.notified_of:
                rank.notified_of.add(dead.name)
                self._tell(rank, f"{supervisor_link.ENDED} {dead.name}")

    def _running(self) -> list[Rank]:
        """That includes excluded ranks, unless they were cut off."""
        return [
            rank
            for rank in self.ranks
            if rank.status is None and not (rank.excluded and rank.silent)
        ]

    def _members(self) -> list[Rank]:
        return [rank for rank in self._running() if not rank.waiting]

    def _takes_newcomers(self) -> bool:
        """Might the job still admit a rank? Once it has had members, it never starts afresh."""
        if self._finished or self._interrupted:
            return False
        if not self._founded or self._members():
            return True
        done = any(
            rank.status == 0 and not rank.excluded and not rank.waiting for rank in self.ranks
        )
        return self._others > 0 and not done

    @property
    def has_lost_state(self) -> bool:
        """Has a job that could grow ended before its work was done?"""
        return bool(self._ports) and not self._finished and not self._others

    def _awaited(self) -> list[Rank]:
        """The running ranks to wait for. An interrupt gives newcomers time to exit too."""
        if self._takes_newcomers() or self._interrupted:
            return self._running()
        return self._members()

    def _replace_lost(self) -> None:
        """A rank that was cut off is killed first, which also frees any address that it holds."""
        for rank in self.ranks if self._takes_newcomers() else ():
            may_replace = self._replacements < self.growth.respawn
            if rank.status is None and rank.excluded and rank.silent:
                rank.evicted = may_replace or bool(self.growth.listen)
                self._kill([rank] if rank.evicted else [])
            elif not may_replace:
                continue
            elif self._is_lost(rank) and (hosts := [one for one in self.hosts if not one.ended]):
                own = (host for host in hosts if rank.number in host.ranks)
                self._replace(rank, next(own, min(hosts, key=lambda host: len(host.ranks))))

    def _dismiss_newcomers(self, now: float) -> None:
        if self._takes_newcomers() or self._interrupted:
            self._last_open = now
        elif now > self._last_open + DISMISSAL_SECONDS:
            self._kill([rank for rank in self._running() if rank.waiting])

    def _kill(self, ranks: list[Rank]) -> None:
        for host in self.hosts if ranks else ():
            host.signal(signal.SIGKILL, [rank.number for rank in ranks])

    def _is_lost(self, rank: Rank) -> bool:
        """Not if its replacement would fail in the same way, as with an error before the start."""
        if not rank.status or rank.killed or supervisor_link.REFUSED in rank.reports:
            return False
        return self._founded or rank.status < 0 or bool(rank.cause)

    def _replace(self, lost: Rank, host: Host) -> None:
        name = f"{self._name}.{len(self.ranks) + self._replacements}"
        self._replacements += 1
        count = f"{self._replacements} of {self.growth.respawn}"
        for relay in lost.relays.values():
            relay.flush(finished=True)
        with contextlib.suppress(OSError):
            text = f"pycollective: rank {lost.number} {lost.exit_reason}. Replacing it ({count})."
            print(text, file=sys.stderr, flush=True)
        lost.excluded |= not self._founded
        self._replaced.append(lost)
        if len(self._replaced) > REMEMBERED_PER_RANK * len(self.ranks):
            self._forget(next((one for one in self._replaced if one.waiting), self._replaced[0]))
        rank = Rank(lost.number, name, lost.relays, waiting=True)
        self.ranks[rank.number] = self._by_name[name] = rank
        newcomer = "1" if self._founded else self.env[supervisor_link.NEWCOMER]
        host.replace(rank.number, {supervisor_link.NAME: name, supervisor_link.NEWCOMER: newcomer})
        if self._ports:
            self._tell(rank, self._ports)

    def _forget(self, replaced: Rank) -> None:
        self._replaced.remove(replaced)
        del self._by_name[replaced.name]
        for rank in self._by_name.values():
            rank.notified_of.discard(replaced.name)
            rank.cut_off.discard(replaced.name)

    def _missed_the_end(self, rank: Rank) -> bool:
        """Was it lost before the members agreed that their work was done?"""
        return self._finished and bool(rank.status) and supervisor_link.FINISHED not in rank.reports

    def _failures(self) -> list[Rank]:
        """A newcomer that was never admitted counts only where no rank of ours was."""
        joining = any(supervisor_link.JOINING in rank.reports for rank in self.ranks)
        return [
            rank
            for rank in self._by_name.values()
            if rank.status is not None
            and not (rank.excluded or self._missed_the_end(rank))
            and not (rank.waiting and (self._has_had_member or self._finished))
            and (rank.status or (joining and supervisor_link.JOINING not in rank.reports))
        ]
