"""Starts a job on several hosts: assigns ranks to hosts, and tells them rank 0's address."""

import os
import re
import secrets
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from pycollective._bootstrap import cores, network
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.port import is_unspecified
from pycollective._bootstrap.token import derived_token
from pycollective._launch import status_relay, torchrun
from pycollective._launch.remote import RemoteHost, open_listener
from pycollective._launch.supervisor import Supervisor
from pycollective._version import VERSION

_HOST = re.compile(
    r"((?:[\w.][\w.-]*@)?(?:\w[\w.-]*|\[[\w:.%]+\]))(?:(?::|\s+slots=)([1-9][0-9]*))?"
)


class ClusterError(Exception):
    pass


class Placement(NamedTuple):
    host: str
    ranks: range


def place(entries: Sequence[str], size: int | None) -> list[Placement]:
    """Assigns consecutive ranks to each entry, which is a host or host:slots.

    Hosts with no slots given share the other ranks evenly.
    """
    slots: dict[str, int] = {}
    for entry in entries:
        if not (match := _HOST.fullmatch(entry.strip())):
            raise ClusterError(f"{entry!r} is not a host. Use name, user@name, or name:slots.")
        host = re.sub(r"[][]", "", match[1])
        slots[host] = slots.get(host, 0) + int(match[2] or 0)
    if not slots:
        raise ClusterError("no host is named.")
    flexible = [host for host, count in slots.items() if not count]
    size = size or sum(slots.values()) + len(flexible)
    spare = max(size - sum(slots.values()), 0)
    if spare and not flexible:
        raise ClusterError(f"-n {size} is more than the hosts' {size - spare} slots.")
    for i, host in enumerate(flexible):
        slots[host] = spare // len(flexible) + (i < spare % len(flexible))
    places, start = [], 0
    for host, count in slots.items():
        places.append(Placement(host, range(start, min(start + count, size))))
        start += count
    return [one for one in places if one.ranks]


def is_here(host: str) -> bool:
    return host in ("localhost", socket.gethostname())


def _forwarded() -> dict[str, str]:
    """The environment variables that always go to other hosts."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("PYCOLLECTIVE_", "PYTHON")) or name in cores.THREAD_VARIABLES
    }


def start(
    supervisor: Supervisor,
    places: list[Placement],
    arguments: Sequence[str],
    ssh: Sequence[str],
    env: dict[str, str],
) -> None:
    def command(rank: int) -> tuple[Sequence[str], Sequence[int]]:
        return arguments, ()

    env = _forwarded() | env | supervisor.env
    if all(is_here(one.host) for one in places):
        supervisor.env = env
        return supervisor.start_here(command, stdin=True)
    remote, growth, label = {}, supervisor.growth, None
    if not ssh:
        label = "" if growth.listen or growth.join else secrets.token_hex(16)
        env["PYCOLLECTIVE_TOKEN"] = derived_token(label)
    for host, ranks in (one for one in places if not is_here(one.host)):
        listen = growth.listen if 0 in ranks and not growth.join else None
        remote[host] = RemoteHost(host, ranks, ssh, supervisor.loop, supervisor.handle, listen)
        supervisor.hosts.append(remote[host])
    handshakes = {host: _await_handshake(supervisor, remote[host]) for host in remote}

    first = places[0].host
    here = is_here(first)
    listener = open_listener(growth.listen) if here and not growth.join else None
    port = listener.getsockname()[1] if listener else None if here else handshakes[first]["port"]
    local = {host: supervisor.add_local_host() for host, _ in places if host not in remote}
    store_port = local[first].store_port if here else handshakes[first]["store_port"]
    given = growth.join or growth.listen
    if given and not growth.join and is_unspecified(Address.parse(given).host):
        given = ""
    for number, (host, ranks) in enumerate(places):
        # An address that ssh has just used is better than a name, which may be only an alias.
        via = first if first in remote else host if host in remote else next(iter(remote))
        ends = handshakes[via]["ends"]
        address = network.plain(ends[0 if here else 1]) if ends else first.rpartition("@")[2]
        own = env | {"PYCOLLECTIVE_ADDRESS": given or str(Address(address, (port or 0,)))}
        own |= torchrun.host_variables(number, address, store_port)
        if host in remote:
            remote[host].start(arguments, own, label)
        else:
            local[host].start(ranks, command, own, listener, stdin=True)
    if listener:
        listener.close()
    status_relay.serve(supervisor.loop, list(remote.values()))


def _await_handshake(supervisor: Supervisor, host: RemoteHost) -> dict[str, Any]:
    while host.handshake is None and not host.ended:
        supervisor.loop.run(1)
    if host.handshake is None:
        raise ClusterError(
            f"could not start on {host.name}. It needs this Python with pycollective at the same "
            "path and, outside a Slurm allocation, ssh with no password."
        )
    if host.handshake["version"] != VERSION:
        raise ClusterError(
            f"{host.name} has pycollective {host.handshake['version']}, not {VERSION}."
        )
    return host.handshake
