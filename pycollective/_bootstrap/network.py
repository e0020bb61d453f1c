"""Parses, lists and chooses network addresses, without sending a packet to find one."""

import atexit
import ipaddress
import os
import re
import secrets
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pycollective._core import interfaces
from pycollective._errors import CollectiveError

LOOPBACK = "127.0.0.1"


def parse_address(address: str) -> tuple[str, int]:
    if not isinstance(address, str):
        raise TypeError(
            f"address must be a str such as 'host:29400', not {type(address).__name__}."
        )
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(
            f"{address!r} is not an address. Use 'host:port', as in 'node1:29400' or '[::1]:29400'."
        )
    return host.removeprefix("[").removesuffix("]"), int(port)


def resolve(host: str) -> list[str]:
    """Returns a host's addresses, IPv4 first, so that all ranks try them in the same order."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in sorted(found, key=lambda e: e[0])))


def plain(host: str) -> str:
    """Strips the IPv6 prefix that a dual-stack socket puts on an IPv4 address."""
    return host.removeprefix("::ffff:") if "." in host else host


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(plain(host)).is_loopback


def listen(host: str | None, port: int = 0) -> socket.socket:
    """Opens a TCP listener. A host of None means every interface."""
    both = host is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in (host or "") else socket.AF_INET
    return socket.create_server(
        (host or "", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def listen_locally(kind: str = "rank") -> tuple[socket.socket, bytes]:
    """Opens a Unix listener, and returns it with its name. On Linux that leaves no file behind."""
    name = f"pycollective-{kind}-{os.getpid()}-{secrets.token_hex(10)}"
    path = f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    if not path.startswith("\0"):
        atexit.register(Path(path).unlink, missing_ok=True)
    listener.listen(socket.SOMAXCONN)
    return listener, os.fsencode(path)


def local_listeners(kind: str = "rank") -> list[tuple[int, bytes]]:
    """Lists the pid and the name of each listener on this host that `listen_locally` opened."""
    if sys.platform == "linux":
        prefix, listing = b"\0", Path("/proc/net/unix").read_bytes()
    else:
        prefix = os.fsencode(os.path.join(tempfile.gettempdir(), ""))
        listing = b"\n".join(os.listdir(prefix))
    found = re.findall(rb"(pycollective-%b-(\d+)-[0-9a-f]+)$" % kind.encode(), listing, re.M)
    return sorted({(int(pid), prefix + name) for name, pid in found})


def is_local(name: bytes) -> bool:
    """Can we reach that Unix socket, and so pass shared memory to its owner?"""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(name) == 0


def chosen_interface() -> str | None:
    """The address that PYCOLLECTIVE_INTERFACE gives, by an interface's name or as itself."""
    wanted = os.environ.get("PYCOLLECTIVE_INTERFACE")
    if not wanted:
        return None
    known = [(name, host) for name, host, _ in interfaces() if "%" not in host]
    for name, host in sorted(known, key=lambda entry: ":" in entry[1]):
        if wanted in (name, host):
            return host
    listing = ", ".join(f"{name} ({host})" for name, host in known)
    raise ValueError(f"PYCOLLECTIVE_INTERFACE={wanted!r} is not on this host, which has {listing}.")


def own_addresses() -> list[str]:
    """Lists this host's addresses that others might reach, as address/prefix, IPv4 first."""
    usable = [
        f"{host}/{prefix}"
        for _, host, prefix in interfaces()
        if "%" not in host and not is_loopback(host)
    ]
    return sorted(usable, key=lambda entry: ":" in entry)


def choose_addresses(offers: Sequence[Sequence[str]], hosts: Sequence[int], rank: int) -> list[str]:
    """Where to reach each rank, among the addresses that it offers.

    An address that several hosts have, such as Docker's bridge, leads to none of them. Of the rest,
    one on a network that this host is on comes first."""
    pairs = {(host, offer) for host, row in zip(hosts, offers, strict=True) for offer in row}
    owners = Counter(offer for _, offer in pairs)
    rows = [[ipaddress.ip_interface(one) for one in row if owners[one] == 1] for row in offers]
    chosen = []
    for peer, row in enumerate(rows):
        if not row:
            raise CollectiveError(
                f"Rank {peer}'s host has no address that other hosts can reach. Set "
                "PYCOLLECTIVE_INTERFACE to the interface to use.",
                [peer],
            )
        near = [one for one in row if any(one.ip in own.network for own in rows[rank])]
        chosen.append(str((near or row)[0].ip))
    return chosen
