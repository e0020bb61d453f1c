"""Founds a job at the address of its rank 0, unless the job turns out to be running already."""

import contextlib
import errno
import math
import socket
import time
from collections.abc import Callable

from pycollective._bootstrap import links, supervisor_link
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.newcomer import Newcomer
from pycollective._bootstrap.port import POLL_SECONDS, Port
from pycollective._bootstrap.relays import RelayedRendezvous
from pycollective._bootstrap.settings import Settings
from pycollective._comm import growth, process_exit
from pycollective._comm.assembly import assemble
from pycollective._comm.group import Group
from pycollective._core import Endpoint
from pycollective._core.polling import ticks
from pycollective._errors import CollectiveError, MismatchError, PeerError

# That a rank 0 which may have been started again waits to be dialled by the job's survivors.
LISTEN_SECONDS = 1


def found(
    address: Address,
    size: int,
    rank: int,
    key: bytes,
    settings: Settings,
    listener: socket.socket | None,
    launched: bool = False,
    watch: Callable[[Endpoint], None] = lambda endpoint: None,
    already_listening: bool = False,
) -> Group:
    """`watch` is called while waiting, and may raise to abandon the join."""
    process_exit.install()
    endpoint = Endpoint(key, rank, size, settings.silence_timeout, settings.encrypt)

    def wait() -> None:
        links.turn_away(endpoint, links.NEWCOMER)  # they dial again, until a port is open
        watch(endpoint)

    with RelayedRendezvous(
        endpoint, address, settings.join_timeout, wait, already_listening
    ) as bootstrap:
        try:
            bootstrap.open(listener)
            links.turn_away(endpoint, links.NEWCOMER)
        except BaseException:
            endpoint.release()
            raise
        group = assemble(endpoint, bootstrap, settings, launched=launched)
    place = address._replace(ports=(0,))
    if group.job.addresses and rank:
        place = Address(group.job.addresses[0], (0,))
    group.take_port(Port(key, settings, place, address, founds_home=rank == 0))
    return group


class _AlreadyRunning(Exception):
    pass


def found_or_join(
    address: Address,
    size: int,
    rank: int,
    key: bytes,
    settings: Settings,
    listener: socket.socket | None,
) -> Group:
    """For a process that cannot tell whether it is the first to have been started as `rank`."""
    newcomer = Newcomer(address, key, settings, launched=True)
    listens, listens_until = rank == 0 and not supervisor_link.is_founder(), math.inf

    def watch(endpoint: Endpoint) -> None:
        nonlocal listens_until  # counted from the first call, when rank 0's port has opened
        listens_until = min(listens_until, time.monotonic() + LISTEN_SECONDS * listens)
        for _ in ticks(listens_until):
            for link in links.accepted(endpoint, links.MEMBER):
                with contextlib.closing(link), contextlib.suppress(OSError):
                    newcomer.members = link.receive(1)["members"]
                    raise _AlreadyRunning("the job is running already")

    doubtful, was_in_use = listener is None and not supervisor_link.is_founder(), False
    while not (doubtful and newcomer.finds_job()):
        listens_until = math.inf
        try:
            return found(address, size, rank, key, settings, listener, True, watch)
        except _AlreadyRunning:
            break
        except CollectiveError as error:
            in_use = getattr(error.__cause__, "errno", None) == errno.EADDRINUSE
            twice = isinstance(error, MismatchError) and len(error.ranks) == 1  # one was replaced
            maybe_ours = in_use and (newcomer.met_silence or not was_in_use)
            passing = isinstance(error, PeerError) or twice or maybe_ours
            if not passing or time.monotonic() > newcomer.deadline:
                raise
            doubtful, was_in_use = True, in_use
            time.sleep(POLL_SECONDS / 2)
    return growth.join(newcomer)
