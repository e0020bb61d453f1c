"""The ranks on this host: starting them, hearing from them, and leaving none of them behind."""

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

PARENT_DEATH_SIGNAL = str(Path(__file__).with_name("parent_death_signal.py"))


class Event(NamedTuple):
    rank: int
    kind: str  # "stdout", "stderr", "report"; "status" when it ends; "lost" if its host is
    data: bytes


Listener = Callable[[Event], None]
Command = Callable[[int], tuple[Sequence[str], Sequence[int]]]  # its words; descriptors to pass


class Host(Protocol):
    def signal(self, number: int, ranks: Sequence[int] | None = None) -> None: ...
    def tell(self, rank: int, line: str) -> None:
        """Writes to the rank's supervisor_link, if it runs here."""

    def check(self) -> None:
        """Reports the ranks that have ended."""

    def close(self) -> None: ...


class Pump:
    """Reads from many pipes and sockets, and hands each one's bytes to its function."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def add(self, source: IO[bytes] | socket.socket | None, take: Callable[[bytes], None]) -> None:
        """`take` gets no bytes at the end. The source is closed then, or with the pump."""
        assert source is not None
        self._selector.register(source, selectors.EVENT_READ, (source, take))

    def run(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        for key, _ in ready:
            source, take = key.data
            try:
                data = os.read(key.fd, 1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                self._selector.unregister(source)
                source.close()
            take(data)
        return bool(ready)

    def drain(self) -> None:
        for _ in range(100):  # a child that has escaped us could write for ever
            if not self.run(0):
                return

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.data[0].close()
        self._selector.close()


class LocalHost:
    def __init__(self, pump: Pump, listen: Listener) -> None:
        self._pump, self._listen = pump, listen
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._links: dict[int, socket.socket] = {}
        self.running: set[int] = set()

    def start(
        self,
        ranks: Sequence[int],
        command: Command,
        env: dict[str, str],
        listener: socket.socket | None,
        stdin: bool = False,
    ) -> None:
        """`listener` is rank 0's. With `stdin`, rank 0 reads ours."""
        env = {"PYTHONUNBUFFERED": "1", **os.environ, **env}
        if not any(env.get(name) for name in cores.THREAD_VARIABLES):
            threads = max(cores.usable() // len(ranks), 1)
            env.update(dict.fromkeys(cores.THREAD_VARIABLES, str(threads)))
        for rank in ranks:
            arguments, fds = command(rank)
            ours, theirs = socket.socketpair()
            self._links[rank] = ours
            self._pump.add(ours, self._forward(rank, "report"))
            sockets = {supervisor_link.REPORTS: theirs.fileno()}
            if rank == 0 and listener:
                sockets[supervisor_link.LISTENER] = listener.fileno()
            links = {name: supervisor_link.describe(fd) for name, fd in sockets.items()}
            with theirs:
                process = self._processes[rank] = subprocess.Popen(
                    [sys.executable, "-I", "-S", PARENT_DEATH_SIGNAL, str(os.getpid()), *arguments],
                    env={**env, **links, "PYCOLLECTIVE_RANK": str(rank)},
                    stdin=None if stdin and rank == 0 else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[*fds, *sockets.values()],
                    start_new_session=True,  # so that each signal reaches it once, through us
                )
            self.running.add(rank)
            self._pump.add(process.stdout, self._forward(rank, "stdout"))
            self._pump.add(process.stderr, self._forward(rank, "stderr"))

    def _forward(self, rank: int, kind: str) -> Callable[[bytes], None]:
        return lambda data: self._listen(Event(rank, kind, data))

    def signal(self, number: int, ranks: Sequence[int] | None = None) -> None:
        """A rank is not reaped until the end, so its process group's id cannot have been reused."""
        for rank, process in self._processes.items():
            if ranks is None or rank in ranks:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, number)

    def tell(self, rank: int, line: str) -> None:
        if rank in self._links:
            with contextlib.suppress(OSError):
                self._links[rank].send(line.encode(), socket.MSG_DONTWAIT)

    def check(self) -> None:
        for rank in sorted(self.running):
            if (status := _status(self._processes[rank])) is not None:
                self.running.remove(rank)
                self._pump.drain()
                self._listen(Event(rank, "status", str(status).encode()))

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        for process in self._processes.values():
            process.wait()
        self._processes.clear()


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
