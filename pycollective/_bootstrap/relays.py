"""A rendezvous that sends the peer info down a tree, so no rank sends it over FANOUT times.

Rank 0 still collects it, and sends it directly to any rank that cannot reach its parent.
"""

import contextlib
import socket
import time
from typing import Any

from pycollective._bootstrap import network
from pycollective._bootstrap.rendezvous import Rendezvous
from pycollective._core import FOR_JOIN

FANOUT = 32
DIAL_SECONDS = 5


def _parent(rank: int) -> int:
    return (rank - 1) // FANOUT


class RelayedRendezvous(Rendezvous):
    def open(self, listener: socket.socket | None) -> None:
        super().open(listener)
        if self._endpoint.size > FANOUT + 1:
            (self._link if self._endpoint.rank else self._plan)()

    def _plan(self) -> None:
        ranks = range(1, self._endpoint.size)
        addresses = {rank: self._receive(rank)["address"] for rank in ranks}
        self._renew_deadline()
        for rank in ranks:
            address = addresses.get(_parent(rank))
            afar = not network.is_loopback(self._connections[rank].getsockname()[0])
            useless = address and afar and network.is_loopback(address[0])
            self._send({"parent": None if useless else address}, [rank])
        children: dict[int, list[int]] = {}
        for rank in ranks:
            sender = _parent(rank) if self._receive(rank)["linked"] else 0
            children.setdefault(sender, []).append(rank)
        for rank in ranks:
            self._send({"children": children.get(rank, [])}, [rank])
        self._children = children[0]

    def _link(self) -> None:
        endpoint, address = self._endpoint, None
        with contextlib.ExitStack() as stack:
            if endpoint.rank <= _parent(endpoint.size - 1):
                with contextlib.suppress(OSError):
                    host = network.plain(self._connections[0].getsockname()[0])
                    listener = network.listen(host)
                    port = listener.getsockname()[1]
                    stack.callback(endpoint.unlisten, endpoint.listen(listener))
                    address = [host, port]
            self._send({"address": address}, [0])
            offered = self._receive(0)["parent"]
            self._renew_deadline()
            self._send({"linked": bool(offered) and self._reach_parent(offered)}, [0])
            self._children = self._receive(0)["children"]
            for _ in self._ticks(self._deadline):
                while taken := endpoint.take(-1, FOR_JOIN, 0, dialed=False):
                    self._connections[taken[0]] = taken[1]
                if not (
                    missing := [rank for rank in self._children if rank not in self._connections]
                ):
                    return
            raise self._timed_out(missing)

    def _reach_parent(self, address: list[Any]) -> bool:
        parent = _parent(self._endpoint.rank)
        deadline = min(self._deadline, time.monotonic() + DIAL_SECONDS)
        with contextlib.suppress(OSError):
            if connection := self._try(parent, (address[0], address[1]), deadline):
                self._connections[parent], self._parent_rank = connection, parent
        return self._parent_rank == parent
