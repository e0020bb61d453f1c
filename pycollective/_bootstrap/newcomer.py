"""A newcomer's side of growth: it finds a member's port, and waits there to be invited."""

import contextlib
import errno
import math
import time
from typing import Any, NamedTuple

from pycollective._bootstrap import links, network, port, supervisor_link
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.links import Dialer, Link
from pycollective._bootstrap.rendezvous import refusal
from pycollective._bootstrap.settings import Settings
from pycollective._core.polling import Notice, ticks
from pycollective._errors import CollectiveTimeout, MismatchError, PeerError

ANSWER_SECONDS = 3  # for a port's first greeting
REDIAL_SECONDS = 0.05
GONE_SECONDS = 2  # for which every member's port must refuse us before we take the job for ended


class Invitation(NamedTuple):
    rank: int
    size: int
    joined: int  # how many ranks will then have been members
    sponsor: int  # the member at whose port we have waited
    seconds: float  # that each step of the admission may take
    home: Address | None


def pick_addresses(offers: list[list[str]], rank: int, sponsor: int) -> list[str]:
    """A rank with none to offer is on its sponsor's host, or on the only one that the job had."""
    return offers[rank] or offers[sponsor] or next(filter(None, offers), [])


class Sponsored:
    """The bootstrap of a newcomer, whose sponsor passes its peer info on to the other ranks."""

    def __init__(self, link: Link, invitation: Invitation, patience: float) -> None:
        self.link, self.invitation, self._patience = link, invitation, patience

    def exchange(self, info: Any) -> list[Any]:
        try:
            self.link.send({"info": info}, self._patience)
            infos: list[Any] = self.link.receive(self._patience)["infos"]
        except OSError as error:
            raise PeerError(f"the members broke the admission off ({error}).") from None
        return infos

    def addresses(self) -> list[str]:
        own = [host for host in [self.link.own_host] if not network.is_loopback(host)]
        return pick_addresses(self.exchange(own), self.invitation.rank, self.invitation.sponsor)


class Newcomer:
    def __init__(self, address: Address, key: bytes, settings: Settings, launched: bool) -> None:
        self._address, self.key, self.settings, self.launched = address, key, settings, launched
        self.deadline = time.monotonic() + settings.join_timeout
        self.members: list[str] = []  # the addresses of their ports, as last heard
        self.problem = "no answer"
        self.finished = False  # a member has said that the job's work is done
        self.met_silence = False  # the last port proved the token, but was too busy to greet us
        self._link: Link | None = None
        self._notice = Notice(settings.report_after)

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None

    def finds_job(self) -> bool:
        """Dials once, and says whether a member has greeted us."""
        deadline = min(self.deadline, time.monotonic() + ANSWER_SECONDS)
        self._link, self.met_silence = self._dial(deadline, once=True), False
        return self._link is not None and self._hear(ANSWER_SECONDS) is not None

    def await_invitation(self) -> Sponsored:
        patience = max(self.settings.silence_timeout, ANSWER_SECONDS)
        while time.monotonic() < self.deadline:
            self._report_if_long()
            fresh = self._link is None
            self._link = self._link or self._dial(self.deadline)
            if (message := self._hear(ANSWER_SECONDS if fresh else patience)) is None:
                time.sleep(REDIAL_SECONDS)
            elif self._link and (offer := message.get("invitation")):
                *numbers, home = offer
                home = home and Address(home[0], tuple(home[1]), *home[2:])
                invitation = Invitation._make([*numbers, home])
                return Sponsored(self._link, invitation, patience + invitation.seconds)
        raise CollectiveTimeout(
            f"The job at {self._address} had not admitted this process when join_timeout ran out "
            f"({self.problem})."
        )

    def _report_if_long(self) -> None:
        self._notice.give(f"this process still waits to join {self._address} ({self.problem})")

    def _hear(self, seconds: float) -> dict[str, Any] | None:
        """Acts on the port's next message, and returns it; or None, if the link has failed."""
        if self._link is None:
            return None
        try:
            message = self._link.receive(min(seconds, max(self.deadline - time.monotonic(), 1e-3)))
            if "roll call" in message:
                self._link.send({"present": True}, seconds)
        except OSError as error:
            self.met_silence = isinstance(error, TimeoutError)
            self.close()
            return None
        if "finished" in message:
            self.finished = True
            raise PeerError(f"The job at {self._address} finished before it admitted this process.")
        if "terms" in message:
            self.members, self.problem = message["members"], "it has not called grow()"
            for label, own in port.terms(self.settings).items():
                if (theirs := message["terms"].get(label)) != own:
                    raise MismatchError(
                        f"The job at {self._address} has {label}{theirs!r}, but this process has "
                        f"{label}{own!r}. Every rank needs the same."
                    )
        return message

    def _known_members(self) -> list[Address]:
        told = supervisor_link.ports() if self.launched else []
        return [Address.parse(text) for text in {*self.members, *told}]

    def _dial(self, deadline: float, once: bool = False) -> Link | None:
        """Returns a link to the first port that answers."""
        due, refused_since, given, wanted = 0.0, dict[tuple[str, int], float](), [], []
        with contextlib.closing(Dialer(self.key, self.settings)) as dialer:
            for _ in ticks(deadline):
                if not once:
                    self._report_if_long()
                if (now := time.monotonic()) >= due:
                    given, members = links.targets([self._address]), self._known_members()
                    wanted = given + links.targets(members)
                    dialer.dial(wanted)
                    due = math.inf if once else now + (REDIAL_SECONDS if wanted else 1)
                    if not given:
                        self.problem = f"{self._address.host} does not resolve"
                for target, outcome in dialer.outcomes():
                    if isinstance(outcome, Link):
                        return outcome
                    if target in given:
                        self._note(outcome, final=not members and len(self._address.ports) == 1)
                    if outcome.errno == errno.ECONNREFUSED:
                        refused_since.setdefault(target, now)
                    else:
                        refused_since.pop(target, None)
                if once and dialer.is_idle:
                    break
                waits = (now - refused_since.get(target, now) for target in wanted)
                if members and min(waits, default=0) > GONE_SECONDS:
                    raise PeerError(
                        f"The job at {self._address} has ended: none of its ranks is left to admit "
                        "this process."
                    )
        return None

    def _note(self, error: OSError, final: bool) -> None:
        self.problem = str(error.strerror)
        if final and (refused := refusal(error, self._address, self.settings.encrypt)):
            raise refused
