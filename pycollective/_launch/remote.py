"""Runs ranks on another host, through an agent that ssh starts there.

The launcher and the agent exchange lines of JSON. The command, its arguments and the token travel
that way too, so no shell parses them and no process list shows them. The agent forwards its ranks'
events, and kills the ranks when its input ends.

In a Slurm allocation srun starts the agent. It encrypts nothing, so it is given only a label from
which the agent derives the token.
"""

import base64
import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from pycollective._bootstrap import network
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.rendezvous import listen_at
from pycollective._bootstrap.token import derived_token
from pycollective._diagnostics import finding
from pycollective._errors import CollectiveError
from pycollective._launch import allocation
from pycollective._launch.host import Event, EventHandler, EventLoop, LocalHost
from pycollective._version import VERSION

MARK = b"pycollective:"  # starts each of the agent's lines, since a login script may print too
SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=10")


def _lines(on_line: Callable[[bytes], None], ended: Callable[[], None]) -> Callable[[bytes], None]:
    """Returns a callback for the event loop, which splits a stream into lines."""
    pending = bytearray()

    def feed(data: bytes) -> None:
        *lines, pending[:] = (pending + data).split(b"\n")
        for line in lines:
            on_line(bytes(line))
        if not data:
            ended()

    return feed


class RemoteHost:
    def __init__(
        self,
        name: str,
        ranks: Sequence[int],
        ssh: Sequence[str],
        loop: EventLoop,
        on_event: EventHandler,
        listen: str | None,
    ) -> None:
        """An empty `ssh` says that the host is a node of our Slurm allocation.

        `listen` is the address to open there for rank 0, which may be empty for any port.
        """
        self.name, self.ranks, self._on_event = name, list(ranks), on_event
        self.handshake: dict[str, Any] | None = None
        self.ended = False
        self._surveys: list[Callable[[Any], None]] = []
        agent = [sys.executable, "-m", __name__, *([] if listen is None else [f"at={listen}"])]
        options = [part for option in SSH_OPTIONS for part in ("-o", option)]
        self._ssh = subprocess.Popen(
            [*ssh, "-T", *options, name, shlex.join(agent)]
            if ssh
            else allocation.step(name, agent),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        loop.add(self._ssh.stdout, _lines(self._receive, self._end))
        loop.add(self._ssh.stderr, lambda data: on_event(Event(ranks[0], "stderr", data)))

    def _receive(self, line: bytes) -> None:
        _, mark, text = line.partition(MARK)
        if mark and self.handshake is None:
            self.handshake = json.loads(text)
        elif mark:
            rank, kind, data = json.loads(text)
            if kind == "survey":
                return self._surveys.pop(0)(data)
            self._on_event(Event(rank, kind, base64.b64decode(data)))

    def _end(self) -> None:
        self.ended = True
        for rank in self.ranks:
            self._on_event(Event(rank, "lost", self.name.encode()))

    def _send(self, message: object) -> None:
        assert self._ssh.stdin is not None
        data = json.dumps(message).encode() + b"\n"
        with contextlib.suppress(OSError, ValueError):
            while data:  # unbuffered, since a signal handler may get here too
                data = data[os.write(self._ssh.stdin.fileno(), data) :]

    def start(self, arguments: Sequence[str], env: dict[str, str], label: str | None) -> None:
        """With a `label`, the token in `env` is not sent."""
        if label is not None:
            env = {name: value for name, value in env.items() if name != "PYCOLLECTIVE_TOKEN"}
        job = {"arguments": arguments, "env": env, "label": label, "cwd": os.getcwd()}
        self._send({"ranks": self.ranks, **job})

    def replace(self, rank: int, env: dict[str, str]) -> None:
        self.ranks += [] if rank in self.ranks else [rank]
        self._send({"replace": rank, "env": env})

    def signal(self, number: int, ranks: Sequence[int] | None = None) -> None:
        self._send({"signal": number, "ranks": ranks})

    def send_line(self, rank: int, line: str) -> None:
        if rank in self.ranks:
            self._send({"tell": line, "rank": rank})

    def survey(self, on_answers: Callable[[Any], None]) -> None:
        """Has the agent ask what every rank of the job is doing. It answers None if it cannot."""
        self._surveys.append(on_answers)
        self._send({"survey": True})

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


def open_listener(address: str) -> socket.socket:
    """Opens rank 0's port: at an address, or if that is empty at any port of every interface."""
    return listen_at(Address.parse(address)) if address else network.listen(None)


def agent(listen: str | None) -> None:
    """The main function on the other host."""
    loop = EventLoop()
    host = LocalHost(loop, lambda e: _write([e.rank, e.kind, base64.b64encode(e.data).decode()]))
    try:
        listener = None if listen is None else open_listener(listen)
    except CollectiveError as error:
        sys.exit(f"pycollective: {error}")
    port = listener.getsockname()[1] if listener else None
    # The launcher's address and this host's, as the ssh connection has them.
    ends = os.environ.get("SSH_CONNECTION", "").split()[0:3:2]
    _write({"version": VERSION, "port": port, "store_port": host.store_port, "ends": ends})

    def execute(line: bytes) -> None:
        request = json.loads(line)
        if "signal" in request:
            return host.signal(request["signal"], request["ranks"])
        if "survey" in request:
            try:
                return _write([None, "survey", finding.survey(os.getpid())])
            except (finding.NoJobError, OSError):
                return _write([None, "survey", None])
        if "replace" in request:
            return host.replace(request["replace"], request["env"])
        if "tell" in request:
            return host.send_line(request["rank"], request["tell"])
        if not os.path.isdir(request["cwd"]):
            sys.exit(f"pycollective: this host has no folder {request['cwd']}")
        os.chdir(request["cwd"])
        if request["label"] is not None:
            request["env"]["PYCOLLECTIVE_TOKEN"] = derived_token(request["label"])
        host.start(
            request["ranks"], lambda rank: (request["arguments"], ()), request["env"], listener
        )
        if listener:
            listener.close()

    loop.add(sys.stdin.buffer, _lines(execute, sys.exit))
    with contextlib.closing(host), contextlib.suppress(BrokenPipeError):
        while True:
            loop.run(0.02)
            host.check()


if __name__ == "__main__":
    agent(sys.argv[1].removeprefix("at=") if len(sys.argv) > 1 else None)
