"""Connections between a running job and the processes that want to join it."""

import array
import contextlib
import itertools
import os
import random
import socket
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import msgpack

from pycollective._bootstrap import network
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.rendezvous import MESSAGE_LIMIT
from pycollective._bootstrap.settings import Settings
from pycollective._core import FOR_JOIN, Connection, Endpoint

# The scopes of a FOR_JOIN connection, which say who has dialled.
FOUNDER, NEWCOMER, MEMBER = range(3)

PARALLEL_DIALS = 32


def _framed(message: dict[str, Any]) -> bytes:
    data: bytes = msgpack.packb(message)
    return len(data).to_bytes(4, "little") + data


class Link:
    """Carries messages in the rendezvous's format. Its methods raise OSError if it is broken."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._unread = bytearray()

    @property
    def own_host(self) -> str:
        return network.plain(self._connection.getsockname()[0])

    def send(self, message: dict[str, Any], seconds: float) -> None:
        self._connection.settimeout(seconds)
        self._connection.sendall(_framed(message))

    def receive(self, seconds: float) -> dict[str, Any]:
        """After a TimeoutError, a later call goes on with the same message."""
        self._connection.settimeout(seconds)
        while len(self._unread) < (end := 4 + int.from_bytes(self._unread[:4], "little")):
            if end > MESSAGE_LIMIT or not (part := self._connection.recv(1 << 16)):
                raise ConnectionResetError("the connection has closed")
            self._unread += part
        message: dict[str, Any] = msgpack.unpackb(self._unread[4:end])
        del self._unread[:end]
        return message

    def close(self) -> None:
        self._connection.close()


def accepted(endpoint: Endpoint, scope: int) -> Iterator[Link]:
    """Takes the connections that have proved the token since the last call."""
    while taken := endpoint.take(-1, FOR_JOIN, scope, dialed=False):
        yield Link(taken[1])


def turn_away(endpoint: Endpoint, scope: int) -> None:
    for link in accepted(endpoint, scope):
        link.close()


def targets(addresses: Iterable[Address]) -> list[tuple[str, int]]:
    """Lists each numeric host and port, leaving out the names that do not resolve."""
    found: list[tuple[str, int]] = []
    for address in addresses:
        with contextlib.suppress(socket.gaierror):
            found += itertools.product(network.resolve(address.host), address.ports)
    return found


class Beacon:
    """Tells whoever listens at `home` of a member's port, even while that member holds the GIL."""

    def __init__(self, key: bytes, settings: Settings, home: Address, port: str) -> None:
        stop, self._stop = os.pipe()
        endpoint = Endpoint(key, 0, 4 * len(home.ports), settings.silence_timeout, settings.encrypt)
        host, ports = home.host.encode("idna"), array.array("H", home.ports).tobytes()

        def run() -> None:
            endpoint.beacon(host, ports, MEMBER, _framed({"members": [port]}), stop)
            endpoint.release()
            os.close(stop)

        self._thread = threading.Thread(target=run, name="pycollective beacon", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():  # which it is not in a forked child
            os.write(self._stop, b".")
        os.close(self._stop)
        self._thread.join(1)  # longer only if it is resolving a name


class Dialer:
    """Dials several addresses at once, so that one that never answers delays no other."""

    def __init__(self, key: bytes, settings: Settings) -> None:
        self._endpoint = Endpoint(
            key, 0, PARALLEL_DIALS, settings.silence_timeout, settings.encrypt
        )
        self._pending: dict[tuple[str, int], int] = {}  # to the rank that stands for each

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def dial(self, wanted: list[tuple[str, int]]) -> None:
        """Starts a dial to each target that has none yet, or to as many as there is room for."""
        fresh = list(set(wanted) - self._pending.keys())
        free = set(range(PARALLEL_DIALS)) - set(self._pending.values())
        for target, slot in zip(
            random.SystemRandom().sample(fresh, len(fresh)), free, strict=False
        ):
            self._endpoint.locate(slot, target)
            self._endpoint.dial(slot, FOR_JOIN, NEWCOMER)
            self._pending[target] = slot

    def outcomes(self) -> Iterator[tuple[tuple[str, int], Link | OSError]]:
        for target, slot in list(self._pending.items()):
            try:
                if not (taken := self._endpoint.take(slot, FOR_JOIN, NEWCOMER, dialed=True)):
                    continue
                outcome: Link | OSError = Link(taken[1])
            except OSError as error:
                outcome = error.with_traceback(None)
            del self._pending[target]
            yield target, outcome

    def close(self) -> None:
        self._endpoint.release()
