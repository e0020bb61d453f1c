"""The ranks on another host: ssh starts an agent there, which runs them and tells us all they do.

Each side writes lines of JSON. The command, its arguments and the token go that way too, so they
meet no shell and show in no process list. The agent kills its ranks when its input ends.
"""

import base64
import contextlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from pycollective._bootstrap import network
from pycollective._launch.host import Event, Listener, LocalHost, Pump
from pycollective._version import VERSION

MARK = b"pycollective:"  # a login script may write lines of its own
SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=10")


def _lines(take: Callable[[bytes], None], ended: Callable[[], None]) -> Callable[[bytes], None]:
    pending = bytearray()

    def feed(data: bytes) -> None:
        *lines, pending[:] = (pending + data).split(b"\n")
        for line in lines:
            take(bytes(line))
        if not data:
            ended()

    return feed


class RemoteHost:
    def __init__(
        self, name: str, ranks: Sequence[int], ssh: Sequence[str], pump: Pump, listen: Listener
    ) -> None:
        self.name, self._ranks, self._listen = name, ranks, listen
        self.greeting: dict[str, Any] | None = None
        self.ended = False
        agent = [sys.executable, "-m", __name__, *(["listen"] if 0 in ranks else [])]
        options = [word for option in SSH_OPTIONS for word in ("-o", option)]
        self._ssh = subprocess.Popen(
            [*ssh, "-T", *options, name, shlex.join(agent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        pump.add(self._ssh.stdout, _lines(self._hear, self._end))
        pump.add(self._ssh.stderr, lambda data: listen(Event(ranks[0], "stderr", data)))

    def _hear(self, line: bytes) -> None:
        _, mark, text = line.partition(MARK)
        if mark and self.greeting is None:
            self.greeting = json.loads(text)
        elif mark:
            rank, kind, data = json.loads(text)
            self._listen(Event(rank, kind, base64.b64decode(data)))

    def _end(self) -> None:
        self.ended = True
        for rank in self._ranks:
            self._listen(Event(rank, "lost", self.name.encode()))

    def _say(self, message: object) -> None:
        assert self._ssh.stdin is not None
        data = json.dumps(message).encode() + b"\n"
        with contextlib.suppress(OSError, ValueError):
            while data:  # unbuffered, since a signal handler may get here too
                data = data[os.write(self._ssh.stdin.fileno(), data) :]

    def start(self, arguments: Sequence[str], env: dict[str, str]) -> None:
        self._say(
            {"ranks": list(self._ranks), "arguments": arguments, "env": env, "cwd": os.getcwd()}
        )

    def signal(self, number: int, ranks: Sequence[int] | None = None) -> None:
        self._say({"signal": number, "ranks": ranks})

    def tell(self, rank: int, line: str) -> None:
        if rank in self._ranks:
            self._say({"tell": line, "rank": rank})

    def check(self) -> None:
        pass

    def close(self) -> None:
        assert self._ssh.stdin is not None
        self._ssh.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(1)
        self._ssh.kill()
        self._ssh.wait()


def _write(message: object) -> None:
    sys.stdout.buffer.write(MARK + json.dumps(message).encode() + b"\n")
    sys.stdout.buffer.flush()


def agent(listens: bool) -> None:
    pump = Pump()
    host = LocalHost(pump, lambda e: _write([e.rank, e.kind, base64.b64encode(e.data).decode()]))
    listener = network.listen(None) if listens else None
    port = listener.getsockname()[1] if listener else None
    # The launcher's address and this host's, as ssh found them.
    ends = os.environ.get("SSH_CONNECTION", "").split()[0:3:2]
    _write({"version": VERSION, "port": port, "ends": ends})

    def obey(line: bytes) -> None:
        order = json.loads(line)
        if "signal" in order:
            return host.signal(order["signal"], order["ranks"])
        if "tell" in order:
            return host.tell(order["rank"], order["tell"])
        if not os.path.isdir(order["cwd"]):
            sys.exit(f"pycollective: this host has no folder {order['cwd']}")
        os.chdir(order["cwd"])
        host.start(order["ranks"], lambda rank: (order["arguments"], ()), order["env"], listener)
        if listener:
            listener.close()

    pump.add(sys.stdin.buffer, _lines(obey, sys.exit))
    with contextlib.closing(host), contextlib.suppress(BrokenPipeError):
        while True:
            pump.run(0.02)
            host.check()


if __name__ == "__main__":
    agent(listens=len(sys.argv) > 1)
