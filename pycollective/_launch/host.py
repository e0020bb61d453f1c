"""Starts the ranks of this host, reads their output and reports, and kills them at the end."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from pycollective._bootstrap import cores, supervisor_link
from pycollective._launch import torchrun

PARENT_DEATH_SIGNAL = str(Path(__file__).with_name("parent_death_signal.py"))


class Event(NamedTuple):
    rank: int
    # "stdout", "stderr" or "report" for what it wrote; "status" when it exits; "lost" when the
    # connection to its host breaks.
    kind: str
    data: bytes


EventHandler = Callable[[Event], None]
# From a rank to its command line, and the file descriptors that it inherits.
Command = Callable[[int], tuple[Sequence[str], Sequence[int]]]


class Host(Protocol):
    ranks: list[int]  # those that run there, or last did
    ended: bool  # our connection to it has broken

    def replace(self, rank: int, env: dict[str, str]) -> None:
        """Starts another process for a rank that has ended, with these further variables."""

    def signal(self, number: int, ranks: Sequence[int] | None = None) -> None: ...
    def send_line(self, rank: int, line: str) -> None:
        """Writes to the rank's socket to the supervisor, if the rank runs on this host."""

    def check(self) -> None:
        """Reports the ranks that have ended."""

    def close(self) -> None: ...


class EventLoop:
    """Waits on many pipes and sockets, and passes the bytes of each to its callback."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._listeners: set[socket.socket] = set()

    def add(
        self, source: IO[bytes] | socket.socket | None, callback: Callable[[bytes], None]
    ) -> None:
        """At the end of the stream, the source is closed and `callback` gets empty bytes."""
        assert source is not None
        self._selector.register(source, selectors.EVENT_READ, (source, callback))

    def add_listener(
        self, listener: socket.socket, callback: Callable[[socket.socket], None]
    ) -> None:
        """Passes each new connection to `callback`."""
        listener.setblocking(False)
        self._listeners.add(listener)
        self._selector.register(listener, selectors.EVENT_READ, (listener, callback))

    def run(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        for key, _ in ready:
            source, callback = key.data
            if source in self._listeners:
                with contextlib.suppress(OSError):
                    callback(source.accept()[0])
                continue
            try:
                data = os.read(key.fd, 1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                self._selector.unregister(source)
                source.close()
            callback(data)
        return bool(ready)

    def drain(self) -> None:
        for _ in range(100):  # bounded, since a child that we could not kill may write for ever
            if not self.run(0):
                return

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.data[0].close()
        self._selector.close()


class LocalHost:
    def __init__(self, loop: EventLoop, on_event: EventHandler) -> None:
        self._loop, self._on_event = loop, on_event
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._links: dict[int, socket.socket] = {}
        self.ranks: list[int] = []
        self.ended = False
        self.running: set[int] = set()
        self._reservation = torchrun.reserve_port()
        self.store_port: int = self._reservation.getsockname()[1]

    def start(
        self,
        ranks: Sequence[int],
        command: Command,
        env: dict[str, str],
        listener: socket.socket | None,
        stdin: bool = False,
    ) -> None:
        """Starts a process for each rank.

        Rank 0 inherits `listener`, and with `stdin` also this process's standard input.
        """
        env = {"PYTHONUNBUFFERED": "1", **os.environ, **env}
        if not any(env.get(name) for name in cores.THREAD_VARIABLES):
            threads = max(cores.usable() // len(ranks), 1)
            env.update(dict.fromkeys(cores.THREAD_VARIABLES, str(threads)))
        self.ranks, self._command, self._env = list(ranks), command, env
        for rank in ranks:
            name = {supervisor_link.NAME: f"{env[supervisor_link.NAME]}.{rank}"}
            self._spawn(rank, env | name, listener if rank == 0 else None, stdin and rank == 0)

    def replace(self, rank: int, env: dict[str, str]) -> None:
        self.signal(signal.SIGKILL, [rank])  # what it may have left behind
        if rank in self._processes:
            self._processes.pop(rank).wait()
        else:
            self.ranks.append(rank)
        self._spawn(rank, self._env | env, None, False)

    def _spawn(
        self, rank: int, env: dict[str, str], listener: socket.socket | None, stdin: bool
    ) -> None:
        arguments, fds = self._command(rank)
        ours, theirs = socket.socketpair()
        self._links[rank] = ours
        self._loop.add(ours, self._forward(rank, "report"))
        sockets = {supervisor_link.REPORTS: theirs.fileno()}
        if listener:
            sockets[supervisor_link.LISTENER] = listener.fileno()
        links = {name: supervisor_link.describe(fd) for name, fd in sockets.items()}
        own = torchrun.rank_environment(env, rank, self.ranks)
        with theirs:
            process = self._processes[rank] = subprocess.Popen(
                [sys.executable, "-I", "-S", PARENT_DEATH_SIGNAL, str(os.getpid()), *arguments],
                env={**own, **links, "PYCOLLECTIVE_RANK": str(rank)},
                stdin=None if stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[*fds, *sockets.values()],
                start_new_session=True,  # so that it gets each signal once, from the launcher
            )
        self.running.add(rank)
        self._loop.add(process.stdout, self._forward(rank, "stdout"))
        self._loop.add(process.stderr, self._forward(rank, "stderr"))

    def _forward(self, rank: int, kind: str) -> Callable[[bytes], None]:
        return lambda data: self._on_event(Event(rank, kind, data))

    def signal(self, number: int, ranks: Sequence[int] | None = None) -> None:
        """Signals each rank's process group.

        Ranks are not reaped until `replace` or `close`, so a group's id cannot have been reused.
        """
        for rank, process in self._processes.items():
            if ranks is None or rank in ranks:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, number)

    def send_line(self, rank: int, line: str) -> None:
        if rank in self._links:
            with contextlib.suppress(OSError):
                self._links[rank].send(line.encode(), socket.MSG_DONTWAIT)

    def check(self) -> None:
        for rank in sorted(self.running):
            if (status := _status(self._processes[rank])) is not None:
                self.running.remove(rank)
                self._loop.drain()
                self._on_event(Event(rank, "status", str(status).encode()))

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        for process in self._processes.values():
            process.wait()
        self._processes.clear()
        self._reservation.close()


def _status(process: subprocess.Popen[bytes]) -> int | None:
    if not hasattr(os, "waitid"):
        return process.poll()
    try:
        result = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # the program ignores SIGCHLD, so statuses are thrown away
        return 0
    if result is None:
        return None
    return result.si_status if result.si_code == os.CLD_EXITED else -result.si_status
