"""A rank that runs as a task in a worker of Spark, Ray or Dask.

The worker outlives the job, and may hold other ranks, so nothing here touches the environment or
another job's communicators. Rank 0 opens a port and makes the token, and the engine passes both to
the other ranks.
"""

import contextlib
import ipaddress
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pycollective._bootstrap import network
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.settings import Settings
from pycollective._comm import lifecycle, start
from pycollective._core import Endpoint
from pycollective._errors import CollectiveError, PeerError
from pycollective._launch.task import Outcome


@dataclass(frozen=True)
class JoinInfo:
    address: str
    size: int
    token: str = field(repr=False)  # an engine may log a task's arguments


def _is_loopback(host: str) -> bool:
    try:
        return network.is_loopback(host)
    except ValueError:
        return host == "localhost"


class WorkerRank:
    """One attempt to run a rank. It is `exclusive` if its process runs no other task meanwhile."""

    def __init__(self, rank: int, settings: Settings, exclusive: bool = True) -> None:
        self.rank, self._settings, self._exclusive = rank, settings, exclusive
        self._listener: socket.socket | None = None
        self._endpoint: Endpoint | None = None
        self._cancellation: CollectiveError | None = None
        self.started = False

    def listen(self, hosts: Sequence[str]) -> JoinInfo:
        """Opens rank 0's port. `hosts` has each rank's host, as the engine names it."""
        if len(set(hosts)) == 1 or all(map(_is_loopback, hosts)):
            bound: str | None = network.LOOPBACK
        else:
            bound = network.chosen_interface()
        host = bound or hosts[0]
        if not bound and _is_loopback(host) and (own := network.own_addresses()):
            host = str(ipaddress.ip_interface(own[0]).ip)
        self._listener = network.listen(bound)
        address = Address(host, (self._listener.getsockname()[1],))
        return JoinInfo(str(address), len(hosts), secrets.token_hex(32))

    def work(
        self,
        get_join_info: Callable[[], JoinInfo],
        load: Callable[[], tuple[Callable[..., Any], Sequence[Any]]],
    ) -> Outcome:
        """Joins the job, and calls the function that `load` returns with its arguments.

        Loading comes after joining, so that the other ranks learn if it fails, and wait if it is
        slow.
        """
        self.started = True
        try:
            join_info = get_join_info()
            comm = start.join_listening(
                Address.parse(join_info.address),
                join_info.size,
                self.rank,
                join_info.token,
                self._settings,
                self._listener,
                self._raise_if_cancelled,
            )
            self._endpoint = comm._group.job.endpoint
            self._raise_if_cancelled()
            with start.hosting(comm, self._exclusive):
                fn, args = load()
                outcome = Outcome.returned(self.rank, fn(comm, *args))
            lifecycle.close(lifecycle.of_endpoint(self._endpoint))
            return outcome
        except BaseException as error:
            outcome = Outcome.raised(self.rank, error)
            if self._endpoint is not None:
                with contextlib.suppress(Exception):
                    lifecycle.close(lifecycle.of_endpoint(self._endpoint), error)
            return outcome
        finally:
            if self._listener is not None:
                self._listener.close()

    def cancel(self, reason: str) -> None:
        """Makes the rank raise in its current or next call. Another thread calls this."""
        self._cancellation = PeerError(f"rank {self.rank} was stopped: {reason}.", [self.rank])
        if self._endpoint is not None:
            for group in lifecycle.of_endpoint(self._endpoint):
                group.engine.fail(self._cancellation)
        elif self._listener is not None and not self.started:
            self._listener.close()

    def _raise_if_cancelled(self) -> None:
        if self._cancellation is not None:
            raise self._cancellation
