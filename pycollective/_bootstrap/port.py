"""The port at which a rank takes newcomers, and keeps them waiting until the job grows.

Every member has one, and tells those who wait there of all the others, so the loss of a rank
strands nobody. One member also listens at the job's *home*: the address at which its first rank 0
did. If that member is lost, another on its host takes the address over. Each other member keeps a
beacon on it, so that a process which starts there as rank 0 learns that the job is running already.
"""

import contextlib
import ipaddress
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from pycollective._bootstrap import links, network
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.links import Beacon, Link
from pycollective._bootstrap.rendezvous import listen_at
from pycollective._bootstrap.settings import Settings
from pycollective._bootstrap.token import default_token, key_of
from pycollective._core import FOR_JOIN, Endpoint, interfaces
from pycollective._errors import CollectiveError
from pycollective._version import VERSION

POLL_SECONDS = 0.1
GREETING_SECONDS = 0.5  # between the greetings that tell a waiting newcomer that we are alive
SWEEP_SECONDS = 60  # between closings of the beacons' connections, as some hosts may have vanished
SEND_SECONDS = 0.01  # a greeting blocks only if the newcomer has not read the earlier ones

_RUNNING = (
    "The job at {} is running already. To join it, use pc.elastic, pc.join or pycollective run "
    "--join."
)


def terms(settings: Settings) -> dict[str, str]:
    """What a newcomer must have in common with the members, by the words that introduce it."""
    return {"pycollective ": VERSION, "transport=": settings.transport}


def is_unspecified(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_unspecified
    return False


def _is_here(host: str) -> bool:
    own = (address for _, address, _ in interfaces())
    return network.is_loopback(host) or is_unspecified(host) or host in own


class Port:
    """It costs nothing until it is opened. It passes from each communicator to the next."""

    def __init__(
        self,
        key: bytes | None,
        settings: Settings,
        place: Address,
        home: Address | None,
        founds_home: bool = False,
    ) -> None:
        """It opens at `place`; or with `founds_home` at `home`, if that is still free.

        Without a key it takes the default token's, when it opens.
        """
        self.key, self.settings, self.home = key or b"", settings, home
        self._place, self._founds_home = place, founds_home
        self.address = ""  # until it is opened
        self.members: list[str] = []  # the addresses of all their ports
        self.is_home = False
        self.joined = 0  # how many ranks have ever been members
        self.was_admitted = False  # this rank came as a newcomer
        self.home_in_doubt: Callable[[], bool] = lambda: False
        self._lock = threading.RLock()
        self._waiting: list[Link] = []
        self._refused: list[Link] = []
        self._swept = time.monotonic()
        self._endpoint: Endpoint | None = None
        self._beacon: Beacon | None = None

    def open(self) -> None:
        if self._endpoint is not None:
            return
        self.key = self.key or key_of(default_token())
        self._endpoint = Endpoint(
            self.key, 0, 1, self.settings.silence_timeout, self.settings.encrypt
        )
        try:
            port = (self._founds_home and self._take_home()) or self._listen(listen_at(self._place))
        except BaseException:
            self._endpoint.release()
            self._endpoint = None
            raise
        host = self._place.host
        self.address = str(Address(socket.gethostname() if is_unspecified(host) else host, (port,)))
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._serve, args=(self._closing,), name="pycollective port", daemon=True
        )
        if self.home and not self.is_home:
            self._beacon = Beacon(self.key, self.settings, self.home, self.address)
        self._thread.start()

    def _listen(self, listener: socket.socket) -> int:
        assert self._endpoint is not None
        port: int = listener.getsockname()[1]
        self._endpoint.listen(listener)
        return port

    def _take_home(self) -> int | None:
        assert self.home is not None and self._endpoint is not None
        try:
            listener = listen_at(self.home)
        except CollectiveError:  # somebody listens there
            return None
        self.is_home = True
        return self._listen(listener)

    def has_newcomers(self) -> bool:
        """Greets any that have just come."""
        assert self._endpoint is not None
        while taken := self._endpoint.take(-1, FOR_JOIN, links.NEWCOMER, dialed=False):
            with self._lock:
                self._waiting += self._greet([Link(taken[1])])
        return bool(self._waiting)

    def take_newcomers(self) -> list[Link]:
        with self._lock:
            taken, self._waiting = self._waiting, []
        return taken

    def _greet(self, waiting: list[Link]) -> list[Link]:
        """Returns those that are still there."""
        greeting = {"members": self.members, "terms": terms(self.settings)}
        return [link for link in waiting if _tell(link, greeting)]

    def _serve(self, closing: threading.Event) -> None:
        greeted = time.monotonic()
        while not closing.wait(POLL_SECONDS):
            seeking = self.home and not self.is_home and self.home_in_doubt()
            targets = links.targets([self.home]) if self.home and seeking else []
            with self._lock, contextlib.suppress(OSError):  # such as a lack of descriptors
                if closing.is_set():
                    return
                if time.monotonic() > greeted + GREETING_SECONDS:
                    self._waiting, greeted = self._greet(self._waiting), time.monotonic()
                self.has_newcomers()
                self._refuse_others()
                if targets and _is_here(targets[0][0]) and self._take_home():
                    self._stop_beacon()

    def _refuse_others(self) -> None:
        """A founder's connection is kept for a moment, since closing it might discard our reply."""
        assert self._endpoint is not None
        if time.monotonic() > self._swept + SWEEP_SECONDS:
            links.turn_away(self._endpoint, links.MEMBER)
            self._swept = time.monotonic()
        for link in self._refused:
            link.close()
        self._refused = list(links.accepted(self._endpoint, links.FOUNDER))
        for link in self._refused:
            _tell(link, {"error": ["PeerError", _RUNNING.format(self.home), []]})

    def _stop_beacon(self) -> None:
        if self._beacon is not None:
            self._beacon.close()
            self._beacon = None

    def close(self, finished: bool = False) -> None:
        """`finished` tells those who wait that the job's work is done."""
        if self._endpoint is None:
            return
        with self._lock:
            self._closing.set()
            if finished:
                self.has_newcomers()
            for link in self._waiting if finished else ():
                _tell(link, {"finished": True})
            for link in (*self._waiting, *self._refused):
                link.close()
            self._stop_beacon()
            self._endpoint.release()
            self._endpoint, self._waiting, self._refused, self.is_home = None, [], [], False
        self._thread.join(1)  # longer only if it is resolving a name


def _tell(link: Link, message: dict[str, Any]) -> bool:
    """Closes the link if that fails."""
    try:
        link.send(message, SEND_SECONDS)
    except OSError:
        link.close()
        return False
    return True
