"""Joins a job: the ranks learn which of them share a host, and where to reach each other."""

import logging
import os
import secrets
import socket
from typing import Any, NamedTuple

import numpy as np

from pycollective._bootstrap import cores, encryption, network, round_trip, yama
from pycollective._bootstrap.bootstrap import Alone, Bootstrap
from pycollective._bootstrap.settings import Settings
from pycollective._core import Endpoint, Trace, interfaces
from pycollective._errors import MismatchError
from pycollective._schedules.selection import Link
from pycollective._transports import mpi
from pycollective._version import VERSION

SPINS = 400  # polls before a wait first yields its core: about 10 µs
LONGDOUBLE_BITS = np.finfo(np.longdouble).nmant  # which tell its formats apart

_log = logging.getLogger("pycollective")


class Job(NamedTuple):
    """What one rank knows of its job, which all its communicators share."""

    endpoint: Endpoint
    settings: Settings
    identity: int
    hosts: list[int]  # by rank, the lowest rank on its host
    spins: int
    beat: float  # seconds between heartbeats
    addresses: list[str]  # this host's, if there are others
    lost: set[int]  # the ranks that a shrink() here has gone on without
    mpi_allows_threads: bool  # on every rank. Otherwise messages, which need a thread, go by TCP
    processes: list[tuple[str, int]]  # by rank, its host's name and its pid
    listener: bytes  # the name of this rank's Unix socket, if it has one
    trace_path: str  # as rank 0 has it
    link: Link  # with rank 0's settings
    same_longdouble: bool  # every rank's processor stores it in the same format
    trace: Trace | None = None
    threads: int = 1  # consecutive ranks that are one process
    supervised: bool = False  # its ranks are those of one of our launchers
    names: tuple[str, ...] = ()  # by rank, what its launcher calls it, if that is one of ours


def _agree(infos: list[dict[str, Any]], field: str, label: str) -> None:
    for rank, info in enumerate(infos):
        if info[field] != infos[0][field]:
            raise MismatchError(
                f"Rank 0 has {label}{infos[0][field]!r}, but rank {rank} has "
                f"{label}{info[field]!r}. Every rank needs the same.",
                [0, rank],
            )


def join(endpoint: Endpoint, bootstrap: Bootstrap, settings: Settings, threads: int = 1) -> Job:
    """Exchanges peer info and opens the listeners. The ranks need a barrier before any dials."""
    name = b""
    if not isinstance(bootstrap, Alone):  # a launcher's job of one listens too, for surveys
        listener, name = network.listen_locally()
        endpoint.listen(listener)
    info = {
        "version": VERSION,
        "transport": settings.transport,
        "encrypt": settings.encrypt,
        "link": [settings.gigabits, settings.latency],
        "name": name,
        "longdouble": LONGDOUBLE_BITS,
        "nonce": secrets.randbits(64),
        "silence": settings.silence_timeout,
        "cores": cores.affinity(),
        "mpi_allows_threads": mpi.is_thread_safe(),
        "interface": network.chosen_interface(),
        "process": [socket.gethostname(), os.getpid()],
        "trace": b"" if endpoint.rank else os.fsencode(settings.trace),
    }
    infos = bootstrap.exchange(info)
    _agree(infos, "version", "pycollective ")
    _agree(infos, "transport", "transport=")
    _agree(infos, "encrypt", "encrypt=")
    identity = infos[0]["nonce"]
    beat = min(1, min(other["silence"] for other in infos) / 4)
    endpoint.start(identity, beat)

    reachable = (rank for rank in range(endpoint.rank) if network.is_local(infos[rank]["name"]))
    hosts = bootstrap.exchange(next(reachable, endpoint.rank))
    local = [rank for rank, host in enumerate(hosts) if host == hosts[endpoint.rank]]
    if settings.transport == "shm" and len(local) < endpoint.size:
        raise ValueError(
            f"transport='shm' needs all ranks on one host, but they are on {len(set(hosts))}. Use "
            "'auto', which takes shared memory within each host."
        )
    if settings.transport in ("auto", "shm"):
        yama.admit(endpoint.rank, [infos[rank]["process"][1] for rank in local])

    addresses: list[str] = []
    link = Link(*infos[0]["link"])
    if len(local) < endpoint.size or (
        settings.transport not in ("auto", "shm") and endpoint.size > 1
    ):
        interface = infos[endpoint.rank]["interface"]
        addresses, first = _open_network(endpoint, bootstrap, hosts, interface)
        if len(local) < endpoint.size:
            seconds = round_trip.measure(first) if 0 < endpoint.rank == local[0] else 0
            link = link._replace(round_trip=max(bootstrap.exchange(seconds)))
    for rank in local:
        if rank != endpoint.rank:
            endpoint.locate(rank, infos[rank]["name"])

    # Launchers often bind each rank to one core, so it is the host's ranks together that count.
    usable = min(len({core for rank in local for core in infos[rank]["cores"]}), cores.quota())
    spins = SPINS if len(local) <= usable else 0
    if not spins:
        text = "rank %d: waits will not spin, as this host has %d ranks on %d cores"
        _log.info(text, endpoint.rank, len(local), usable)
    processes = [(str(other["process"][0]), int(other["process"][1])) for other in infos]
    return Job(
        endpoint,
        settings,
        identity,
        hosts,
        spins,
        beat,
        addresses,
        lost=set(),
        mpi_allows_threads=all(other["mpi_allows_threads"] for other in infos),
        processes=processes,
        listener=name,
        trace_path=os.fsdecode(infos[0]["trace"]),
        link=link,
        same_longdouble=all(other["longdouble"] == LONGDOUBLE_BITS for other in infos),
        threads=threads,
    )


def _open_network(
    endpoint: Endpoint, bootstrap: Bootstrap, hosts: list[int], interface: str | None
) -> tuple[list[str], tuple[str, int]]:
    """Returns this host's addresses, and where rank 0 listens."""
    one_host = len(set(hosts)) == 1
    offered = [] if one_host else bootstrap.addresses()
    if interface and not one_host:
        offered = [interface]
    listener = network.listen(network.LOOPBACK if one_host else interface)
    port = listener.getsockname()[1]
    endpoint.listen(listener)
    problem = encryption.openssl_problem() if endpoint.encrypt and not one_host else ""
    ports, offers, problems = zip(*bootstrap.exchange([port, offered, problem]), strict=True)
    for rank, problem in enumerate(problems):
        if problem:
            raise encryption.no_openssl(f"Rank {rank}'s host", [rank], problem)
    if one_host:
        chosen = [network.LOOPBACK] * endpoint.size
    else:
        chosen = network.choose_addresses(offers, hosts, endpoint.rank)
    own = chosen[endpoint.rank]
    device = next((name for name, host, _ in interfaces() if host == own), "unknown")
    why = ", as PYCOLLECTIVE_INTERFACE says" if interface and not one_host else ""
    _log.info("rank %d: interface %s, at %s port %d%s", endpoint.rank, device, own, port, why)
    for rank, address in enumerate(zip(chosen, ports, strict=True)):
        endpoint.locate(rank, address)
        endpoint.locate(rank, address, data=True)
    return offered, (chosen[0], ports[0])
