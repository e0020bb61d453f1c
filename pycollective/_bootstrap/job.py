"""Joining: the ranks learn who shares a host, and where to reach each other."""

import secrets
from typing import Any, NamedTuple

from pycollective._bootstrap import cores, network
from pycollective._bootstrap.bootstrap import Meeting
from pycollective._bootstrap.settings import Settings
from pycollective._core import Node
from pycollective._errors import MismatchError
from pycollective._version import VERSION

SPINS = 400  # polls before a wait first yields its core: about 10 µs


class Job(NamedTuple):
    node: Node
    settings: Settings
    identity: int
    hosts: list[int]  # by rank, the lowest rank on its host
    spins: int
    beat: float  # seconds between heartbeats
    addresses: list[str]  # this host's, if there are others
    lost: set[int]  # the ranks that a shrink() here has gone on without
    threads: int = 1  # consecutive ranks that are one process
    supervised: bool = False  # its ranks are those of one of our launchers


def _agree(cards: list[dict[str, Any]], field: str, label: str) -> None:
    for rank, card in enumerate(cards):
        if card[field] != cards[0][field]:
            raise MismatchError(
                f"Rank 0 has {label}{cards[0][field]!r}, but rank {rank} has "
                f"{label}{card[field]!r}. Every rank needs the same.",
                [0, rank],
            )


def join(node: Node, meeting: Meeting, settings: Settings, threads: int = 1) -> Job:
    """After it the ranks must meet once more before any dials another."""
    name = b""
    if node.size > 1:
        listener, name = network.listen_locally()
        node.listen(listener)
    card = {
        "version": VERSION,
        "transport": settings.transport,
        "name": name,
        "nonce": secrets.randbits(64),
        "silence": settings.silence_timeout,
        "cores": cores.affinity(),
        "interface": network.chosen_interface(),
    }
    cards = meeting.exchange(card)
    _agree(cards, "version", "pycollective ")
    _agree(cards, "transport", "transport=")
    identity = cards[0]["nonce"]
    beat = min(1, min(other["silence"] for other in cards) / 4)
    node.start(identity, beat)

    reachable = (rank for rank in range(node.rank) if network.is_local(cards[rank]["name"]))
    hosts = meeting.exchange(next(reachable, node.rank))
    local = [rank for rank, host in enumerate(hosts) if host == hosts[node.rank]]
    if settings.transport == "shm" and len(local) < node.size:
        raise ValueError(
            f"transport='shm' needs all ranks on one host, but they are on {len(set(hosts))}. Use "
            "'auto', which takes shared memory within each host."
        )

    addresses: list[str] = []
    if len(local) < node.size or (settings.transport not in ("auto", "shm") and node.size > 1):
        addresses = _open_network(node, meeting, hosts, cards[node.rank]["interface"])
    for rank in local:
        if rank != node.rank:
            node.locate(rank, cards[rank]["name"])

    # Launchers often bind each rank to one core, so it is the host's ranks together that count.
    usable = min(len({core for rank in local for core in cards[rank]["cores"]}), cores.quota())
    spins = SPINS if len(local) <= usable else 0
    return Job(node, settings, identity, hosts, spins, beat, addresses, set(), threads)


def _open_network(
    node: Node, meeting: Meeting, hosts: list[int], interface: str | None
) -> list[str]:
    one_host = len(set(hosts)) == 1
    offered = [] if one_host else meeting.addresses()
    if interface and not one_host:
        offered = [interface]
    listener = network.listen(network.LOOPBACK if one_host else interface)
    port = listener.getsockname()[1]
    node.listen(listener)
    ports, offers = zip(*meeting.exchange([port, offered]), strict=True)
    if one_host:
        chosen = [network.LOOPBACK] * node.size
    else:
        chosen = network.choose_addresses(offers, hosts, node.rank)
    for rank, address in enumerate(zip(chosen, ports, strict=True)):
        node.locate(rank, address)
        node.locate(rank, address, data=True)
    return offered
