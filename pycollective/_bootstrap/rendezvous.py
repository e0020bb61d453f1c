"""Bootstraps a job without MPI: rank 0 collects every rank's peer info, and sends it to all."""

import contextlib
import errno
import itertools
import math
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgpack

from pycollective import _errors
from pycollective._bootstrap import encryption, network
from pycollective._bootstrap.launchers import Address
from pycollective._core import (
    ENCRYPT_DIFFERS,
    FOR_JOIN,
    NO_OPENSSL_HERE,
    NO_OPENSSL_THERE,
    Connection,
    Endpoint,
)
from pycollective._core.polling import ticks
from pycollective._errors import CollectiveError, CollectiveTimeout, MismatchError, PeerError

MESSAGE_LIMIT = 1 << 26
GRACE_SECONDS = 2  # for rank 0's account of a timeout to arrive
LATECOMER_SECONDS = 5  # for the other ranks to come and be told, once one could not be admitted
_ERRORS = {
    kind.__name__: kind for kind in (CollectiveError, CollectiveTimeout, MismatchError, PeerError)
}
_DIAL_ERRORS = {
    errno.EACCES: "refused this rank's token. Every rank needs the same one, and each job its own "
    "address",
    errno.EPROTO: "is not a pycollective job",
    errno.EPROTONOSUPPORT: "runs another version of pycollective",
}


def listen_at(address: Address) -> socket.socket:
    """Opens rank 0's port."""
    try:
        host, (*earlier, last) = address.interface(), address.ports
        for port in earlier:
            with contextlib.suppress(OSError):
                return network.listen(host, port)
        return network.listen(host, last)
    except OSError as error:
        hint = {
            errno.EADDRINUSE: "The port is in use, by another job or another rank 0.",
            errno.EADDRNOTAVAIL: "The address must be one of rank 0's own host.",
        }.get(error.errno or 0, str(error))
        raise CollectiveError(f"Rank 0 cannot listen on {address}. {hint}", [0]) from error


def refusal(error: OSError, address: object, encrypt: bool = True) -> CollectiveError | None:
    """The exception for a dial that is not worth repeating. `encrypt` is the dialer's setting."""
    if error.errno == ENCRYPT_DIFFERS:
        return encryption.disagreement("This rank", f"the job at {address}", [0], encrypt)
    if error.errno == NO_OPENSSL_HERE:
        return encryption.no_openssl("This host", [], encryption.openssl_problem())
    if error.errno == NO_OPENSSL_THERE:
        return encryption.no_openssl(f"The host at {address}", [0])
    if error.errno == errno.EBADMSG:
        return PeerError(f"The connection to {address} is broken: {error.strerror}.", [0])
    if reason := _DIAL_ERRORS.get(error.errno or 0):
        return CollectiveError(f"The process at {address} {reason}.", [0])
    return None


class Rendezvous:
    def __init__(
        self,
        endpoint: Endpoint,
        address: Address,
        join_timeout: float,
        watch: Callable[[], None] = lambda: None,
        already_listening: bool = False,
    ) -> None:
        """`watch` is called while waiting, and raises to give up. `already_listening` says that
        rank 0 listened before any other rank had its address, so that a refusal is final."""
        self._watch, self._already_listening = watch, already_listening
        self._endpoint, self._address, self._join_timeout = endpoint, address, join_timeout
        self._deadline = time.monotonic() + join_timeout
        self._connections: dict[int, Connection] = {}
        self._duplicates: list[Connection] = []
        self._parent_rank = 0  # the rank that sends this one everybody's peer info
        self._children: Iterable[int] = () if endpoint.rank else range(1, endpoint.size)

    def __enter__(self) -> "Rendezvous":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        rank = self._endpoint.rank
        if error is not None and type(error).__name__ not in _ERRORS:
            cause = f"{type(error).__name__}: {error}"
            error = PeerError(f"rank {rank} failed while joining: {cause}", [rank])
        if isinstance(error, CollectiveError):
            told = [other for other in self._connections if other > rank]
            self._send({"error": [type(error).__name__, str(error), error.ranks]}, told)
        for connection in [*self._connections.values(), *self._duplicates]:
            connection.close()

    def open(self, listener: socket.socket | None) -> None:
        """Returns once this rank is connected. Rank 0 may have been handed its listener."""
        if self._endpoint.rank == 0:
            unused = listener is not None and listener.fileno() >= 0
            self._admit_all(listener if listener and unused else listen_at(self._address))
        else:
            self._connections[0] = self._dial()
            patience = self._deadline - time.monotonic()
            self._send({"size": self._endpoint.size, "patience": patience}, [0])

    def exchange(self, info: Any) -> list[Any]:
        if self._endpoint.rank:
            self._send({"info": info}, [0])
            infos: list[Any] = self._receive(self._parent_rank)["infos"]
        else:
            infos = [info, *(self._receive(rank)["info"] for rank in range(1, self._endpoint.size))]
        if self._children:
            self._send({"infos": infos}, self._children)
        self._renew_deadline()
        return infos

    def _renew_deadline(self) -> None:
        self._deadline = time.monotonic() + self._join_timeout

    def addresses(self) -> list[str]:
        """Returns our end of the connection to rank 0, which is known to work. A rank that came in
        by loopback takes rank 0's address."""
        ends = [
            network.plain(connection.getsockname()[0]) for connection in self._connections.values()
        ]
        own = [end for end in ends if not network.is_loopback(end)][:1]
        first: list[str] = self.exchange(own)[0]
        return own or first or network.own_addresses()  # all came through a proxy on this host

    def _ticks(self, deadline: float = math.inf) -> Iterator[None]:
        for _ in ticks(deadline):
            self._watch()
            yield

    def _admit_all(self, listener: socket.socket) -> None:
        endpoint = self._endpoint
        listening = endpoint.listen(listener)
        try:
            for _ in self._ticks():
                while taken := endpoint.take(-1, FOR_JOIN, 0, dialed=False):
                    self._admit(*taken)
                missing = [
                    rank for rank in range(1, endpoint.size) if rank not in self._connections
                ]
                if not missing:
                    return
                if refused := [rank for rank in missing if endpoint.refusal(rank)]:
                    self._deadline = min(self._deadline, time.monotonic() + LATECOMER_SECONDS)
                if refused == missing or time.monotonic() > self._deadline:
                    raise self._refused(refused[0]) if refused else self._timed_out(missing)
        finally:
            endpoint.unlisten(listening)

    def _refused(self, rank: int) -> CollectiveError:
        code, encrypt = self._endpoint.refusal(rank), self._endpoint.encrypt
        if code == ENCRYPT_DIFFERS:
            return encryption.disagreement("Rank 0", f"rank {rank}", [0, rank], encrypt)
        if code == NO_OPENSSL_HERE:
            return encryption.no_openssl("Rank 0's host", [0], encryption.openssl_problem())
        return encryption.no_openssl(f"Rank {rank}'s host", [rank])

    def _admit(self, rank: int, connection: Connection) -> None:
        if rank in self._connections:
            self._duplicates.append(connection)
            raise MismatchError(f"Two processes joined {self._address} as rank {rank}.", [rank])
        self._connections[rank] = connection
        greeting = self._receive(rank)
        self._deadline = min(self._deadline, time.monotonic() + greeting["patience"])
        if greeting["size"] != self._endpoint.size:
            raise MismatchError(
                f"Rank 0 joined with size={self._endpoint.size}, but rank {rank} with "
                f"size={greeting['size']}.",
                [0, rank],
            )

    def _dial(self) -> Connection:
        problem, ports = "no answer", self._address.ports
        for _, name in zip(self._ticks(self._deadline), self._address.guesses(), strict=False):
            try:
                hosts = network.resolve(name)  # a scheduler may register the name late
            except socket.gaierror as error:
                problem = f"{name} does not resolve: {error.strerror}"
                time.sleep(min(1, self._join_timeout / 4))
                continue
            refusals = 0
            for address in itertools.product(hosts, ports):
                patience = math.inf if len(hosts) * len(ports) == 1 else 5
                try:
                    if connection := self._try(
                        0, address, min(self._deadline, time.monotonic() + patience)
                    ):
                        return connection
                except OSError as error:
                    refusals += error.errno == errno.ECONNREFUSED
                    reason = _DIAL_ERRORS.get(error.errno or 0)
                    final = refusal(error, self._address, self._endpoint.encrypt)
                    if final and not (reason and len(ports) > 1):  # which may be another job's
                        raise final from None
                    if reason or not problem.startswith("a process"):
                        problem = f"a process there {reason}" if reason else str(error.strerror)
            if self._already_listening and refusals == len(hosts) * len(ports):
                raise PeerError(
                    f"rank 0 is not listening at {self._address}. It has failed, or its job has "
                    "begun or ended, and a task that is run again cannot rejoin.",
                    [0],
                )
        raise self._timed_out([0], f" ({problem})")

    def _try(self, rank: int, address: tuple[str, int], deadline: float) -> Connection | None:
        """Dials once. A dial that times out here may still succeed, and be used by a later call."""
        self._endpoint.locate(rank, address)
        self._endpoint.dial(rank, FOR_JOIN, 0)
        for _ in self._ticks(deadline):
            if taken := self._endpoint.take(rank, FOR_JOIN, 0, dialed=True):
                return taken[1]
        return None

    def _timed_out(self, ranks: list[int], detail: str = "") -> CollectiveTimeout:
        return CollectiveTimeout(
            f"{_errors.name_ranks(ranks)} had not joined at {self._address}{detail} when "
            "join_timeout ran out.",
            ranks,
        )

    def _send(self, message: dict[str, Any], ranks: Iterable[int]) -> None:
        """Sends to `ranks`, and to any duplicate ranks, which exist only when this is an error."""
        data = msgpack.packb(message)
        data = len(data).to_bytes(4, "little") + data
        for connection in [*(self._connections[rank] for rank in ranks), *self._duplicates]:
            with contextlib.suppress(OSError):  # the next receive says what happened to that rank
                connection.settimeout(30)
                connection.sendall(data)

    def _read(self, rank: int, size: int) -> bytes:
        connection, data = self._connections[rank], bytearray()
        while len(data) < size:
            connection.settimeout(max(self._deadline - time.monotonic(), 0) + GRACE_SECONDS)
            try:
                part = connection.recv(min(size - len(data), 1 << 20))
            except TimeoutError:
                raise self._timed_out([rank]) from None
            except OSError as error:
                if error.errno == errno.EBADMSG:
                    text = f"rank {rank} was lost while the job was joining: {error.strerror}."
                    raise PeerError(text, [rank]) from None
                part = b""
            if not part:
                raise PeerError(f"rank {rank} failed or exited while the job was joining.", [rank])
            data += part
        return bytes(data)

    def _receive(self, rank: int) -> dict[str, Any]:
        size = int.from_bytes(self._read(rank, 4), "little")
        if size > MESSAGE_LIMIT:
            raise PeerError(f"rank {rank} sent {size} bytes while joining.", [rank])
        message: dict[str, Any] = msgpack.unpackb(self._read(rank, size))
        if "error" in message:
            kind, text, ranks = message["error"]
            raise _ERRORS[kind](text, ranks)
        return message
