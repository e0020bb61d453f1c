"""grow: the members and the newcomers that wait at their ports join a new job together.

1. Each member calls the roll at its own port, and so becomes the *sponsor* of those who answer.
2. All assemble the new group. Sponsors relay their newcomers' peer info over the old one, which
   stays sound whatever becomes of a newcomer. If this fails, the members go on as they were.
3. The members commit to the new group, all or none even across a partition: see `recovery.commit`.
4. All pass a barrier on it. A newcomer never uses the group unless it has, and so cannot go on in
   one that the members have given up.
"""

import contextlib
import logging
import math
import sys
import time
from typing import Any

from pycollective._bootstrap import network, supervisor_link
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.links import Link
from pycollective._bootstrap.newcomer import Invitation, Newcomer, Sponsored, pick_addresses
from pycollective._bootstrap.port import Port
from pycollective._collectives.calls import Call
from pycollective._comm import lifecycle, recovery
from pycollective._comm.assembly import assemble
from pycollective._comm.group import Group
from pycollective._core import Endpoint
from pycollective._errors import CollectiveError, CollectiveTimeout, PeerError

ROLL_CALL_SECONDS = 1  # that the members wait for a newcomer which has stopped answering
STEP_SECONDS = 2  # the same, in each later step
SECONDS_PER_RANK = 0.02  # added to that, as larger jobs take longer to connect
LONGEST_PAUSE = 30  # of a newcomer whose admission keeps failing, since each try holds the job up

HAS_NEWCOMERS, IS_HOME = 1, 2

_log = logging.getLogger("pycollective")


def open_port(group: Group) -> Port:
    if group.port is not None and not group.engine.closed:
        group.port.open()
        return group.port
    if group.engine.closed:
        group.engine.check()
    if group.shrunk:
        raise CollectiveError("This communicator has been shrunk already. Use the one that gave.")
    if group.ancestors or group.job.threads > 1:
        raise CollectiveError(
            "Only the communicator of a whole job takes newcomers, not one from split or "
            "run_threads."
        )
    raise CollectiveError(
        "A job that MPI started cannot grow. Start it with pycollective run or pc.connect, and "
        "not with mpirun."
    )


def _allgather(group: Group, value: Any) -> list[Any]:
    values: list[Any] = group.engine.move(Call("allgather").codes(), value, None, None)
    return values


def announce(group: Group) -> Port:
    """Opens the port, and once for each group tells the members of each other's. Collective."""
    port = open_port(group)
    if not group.announced:
        port.members = _allgather(group, port.address)
        group.announced = True
        if group.job.supervised:
            supervisor_link.report(supervisor_link.PORTS, *port.members)
    return port


def grow(old: Group) -> Group:
    port = old.port if old.port and old.announced and not old.engine.closed else announce(old)
    flags = old.engine.poll_for_growth(
        HAS_NEWCOMERS * port.has_newcomers() | IS_HOME * port.is_home
    )
    old.polls += 1
    old.home_in_doubt = not flags & IS_HOME
    if not flags & HAS_NEWCOMERS:
        return old
    try:
        with contextlib.closing(_Sponsor(old, port)) as sponsor:
            new = sponsor.assemble()
        if new is None:
            return old
        recovery.commit(old, new)
    except BaseException as error:
        old.engine.fail(error)
        raise
    new.take_port(port, old)
    try:
        new.context.run(Call("barrier").codes(), None, new.engine.synchronize)
    except CollectiveError as error:  # others may have passed it, so the next call says so
        lifecycle.close([old], error)
    else:
        with contextlib.suppress(PeerError):
            lifecycle.close([old], exiting=True)  # a receive that nothing matches must not wait
    return new


class _BrokenOff(Exception):
    """Every member raises it in the same exchange."""


class _Sponsor:
    """The bootstrap of a member."""

    def __init__(self, old: Group, port: Port) -> None:
        self._old, self._port, self._links = old, port, port.take_newcomers()
        settings = port.settings
        self._seconds = min(
            STEP_SECONDS + SECONDS_PER_RANK * old.engine.size,
            settings.silence_timeout,
            settings.timeout / 2,
        )

    def close(self) -> None:
        for link in self._links:
            link.close()

    def assemble(self) -> Group | None:
        """Returns the new group, connected on every rank; or None on every member."""
        old, port, engine = self._old, self._port, self._old.engine
        self._send({"roll call": True})
        for link, reply in zip(self._links[:], self._receive(ROLL_CALL_SECONDS), strict=True):
            if reply is None:
                self._links.remove(link)
                link.close()
        counts = _allgather(old, len(self._links))
        if (size := engine.size + sum(counts)) == engine.size:
            return None
        for rank, link in enumerate(self._links, engine.size + sum(counts[: engine.rank])):
            joined = port.joined + size - engine.size
            invitation = Invitation(rank, size, joined, engine.rank, self._seconds, port.home)
            with contextlib.suppress(OSError):
                link.send({"invitation": invitation}, self._seconds)
        try:
            endpoint = Endpoint(
                port.key, engine.rank, size, port.settings.silence_timeout, port.settings.encrypt
            )
            return assemble(
                endpoint, self, port.settings, None, old.job.supervised, None, self._seconds
            )
        except Exception as error:
            engine.check()
            if not isinstance(error, _BrokenOff):
                _allgather(old, None)  # the others meet this in their next exchange
            _log.info("rank %d: an admission was broken off: %r", engine.rank, error)
            return None

    def exchange(self, info: Any) -> list[Any]:
        replies = self._receive()
        infos = [info, *(reply["info"] for reply in replies if reply)]
        rows = _allgather(self._old, infos if all(replies) else None)
        if not all(rows):
            raise _BrokenOff("a newcomer was lost, or a rank could not connect")
        infos = [row[0] for row in rows] + [one for row in rows for one in row[1:]]
        self._send({"infos": infos})
        return infos

    def addresses(self) -> list[str]:
        ends = [link.own_host for link in self._links]
        own = self._old.job.addresses or [end for end in ends if not network.is_loopback(end)][:1]
        return pick_addresses(self.exchange(own), self._old.engine.rank, self._old.engine.rank)

    def _send(self, message: dict[str, Any]) -> None:
        for link in self._links:
            with contextlib.suppress(OSError):  # the next receive finds that out
                link.send(message, self._seconds)

    def _receive(self, seconds: float = math.inf) -> list[dict[str, Any] | None]:
        """Returns a message from each of our newcomers, or None for one that is lost."""
        deadline = time.monotonic() + min(seconds, self._seconds)
        return [self._receive_from(link, deadline) for link in self._links]

    def _receive_from(self, link: Link, deadline: float) -> dict[str, Any] | None:
        while True:
            try:
                return link.receive(0.02)
            except OSError as error:
                self._old.engine.check()
                if not isinstance(error, TimeoutError) or time.monotonic() > deadline:
                    return None


def join(newcomer: Newcomer) -> Group:
    """Returns once a job has admitted this process. If an admission fails, it waits for another."""
    pause = 0.0
    try:
        while True:
            bootstrap = newcomer.await_invitation()
            began = time.monotonic()
            try:
                return _be_admitted(newcomer, bootstrap)
            except (PeerError, CollectiveTimeout, ConnectionError, TimeoutError) as error:
                newcomer.problem = f"its last admission failed: {error}"
            newcomer.close()
            time.sleep(max(min(pause, newcomer.deadline - time.monotonic()), 0))
            pause = min(pause + time.monotonic() - began, LONGEST_PAUSE)
    except CollectiveError:
        if newcomer.launched and newcomer.finished:  # which is no failure, and needs no restart
            supervisor_link.report(supervisor_link.FINISHED)
            sys.exit()
        if newcomer.launched:
            supervisor_link.report(supervisor_link.REFUSED)
        raise
    finally:
        newcomer.close()


def _be_admitted(newcomer: Newcomer, bootstrap: Sponsored) -> Group:
    key, settings, launched = newcomer.key, newcomer.settings, newcomer.launched
    rank, size, joined, _, seconds, home = bootstrap.invitation
    endpoint = Endpoint(key, rank, size, settings.silence_timeout, settings.encrypt)
    traced_as = joined - size + rank  # a number that no other process of the job has had
    group = assemble(endpoint, bootstrap, settings, None, launched, traced_as, seconds)
    try:
        group.context.run(Call("barrier").codes(), None, group.engine.synchronize)
    except BaseException as error:
        lifecycle.close([group], error)
        raise
    host = next(iter(group.job.addresses), bootstrap.link.own_host)
    port = Port(key, settings, Address(host, (0,)), home)
    port.was_admitted, port.joined = True, joined - size
    group.take_port(port)
    return group
