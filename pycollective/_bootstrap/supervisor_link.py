"""A rank's socket to our own launcher, and the events that they tell each other on it.

An event is a line of words. Processes go by the names that their launchers have given them, since
their ranks change as a job shrinks and grows.
"""

import contextlib
import functools
import os
import socket
import threading
from collections.abc import Collection

LISTENER = "_PYCOLLECTIVE_LISTENER"  # rank 0's, bound beforehand so that no other job can take it
REPORTS = "_PYCOLLECTIVE_REPORTS"
NAME = "_PYCOLLECTIVE_NAME"  # the launcher's own random name, a dot, and a number
# 1 for a process that is to join a running job, and 0 for a founder. It is empty under --listen,
# where ranks of other launchers may have outlived an earlier one of ours.
NEWCOMER = "_PYCOLLECTIVE_NEWCOMER"

GRACE_SECONDS = 5  # for the other ranks to exit, or to call shrink(), after one has failed

# From a rank.
JOINING = "joining"
MEMBER = "member"  # of a job that has this many ranks which our launcher did not start
SECONDARY = "secondary"  # this rank is failing only because another did
SILENT = "silent"  # these ranks were cut off
SHRINKING = "shrinking"
SHRUNK = "shrunk"  # the job goes on without these ranks
FINISHED = "finished"  # the members agree that the job's work is done
REFUSED = "refused"  # this newcomer cannot join, and nor could another in its place
# From the launcher, which tells only ranks that are SHRINKING.
ENDED = "ended"
# From a member to the launcher, and from there to its newcomers.
PORTS = "ports"  # the members take newcomers at these addresses

_unread = bytearray()
_ended: set[str] = set()
_ports: list[str] = []
_receiving = threading.Lock()


def describe(fd: int) -> str:
    return f"{fd}:{os.fstat(fd).st_ino}"


@functools.cache
def inherited(variable: str) -> socket.socket | None:
    """Returns a socket that the launcher passed down, unless a process in between closed it."""
    text = os.environ.pop(variable, "")
    with contextlib.suppress(OSError, ValueError):
        fd = int(text.partition(":")[0])
        if describe(fd) == text:
            os.set_inheritable(fd, False)
            return socket.socket(fileno=fd)
    return None


def own_name() -> str:
    return os.environ.get(NAME, "")


def is_newcomer() -> bool:
    """Did our launcher start this process as a replacement, or with --join?"""
    return os.environ.get(NEWCOMER) == "1"


def is_founder() -> bool:
    """Does our launcher know that this process's job has yet to begin?"""
    return os.environ.get(NEWCOMER) == "0" and inherited(REPORTS) is not None


def report(event: str, *words: str) -> None:
    if connection := inherited(REPORTS):
        with contextlib.suppress(OSError):
            connection.sendall(" ".join([event, *words]).encode() + b"\n")


def report_members(names: Collection[str]) -> None:
    """Says that this process is one of them, and forgets what it was told of any others."""
    launcher = own_name().partition(".")[0]
    report(MEMBER, str(sum(name.partition(".")[0] != launcher for name in names)))
    with _receiving:
        _ended.intersection_update(names)


def _listen() -> None:
    with _receiving, contextlib.suppress(OSError):
        while (link := inherited(REPORTS)) and (data := link.recv(1 << 16, socket.MSG_DONTWAIT)):
            *lines, _unread[:] = (_unread + data).split(b"\n")
            for event, *words in (line.decode().split() for line in lines):
                if event == ENDED:
                    _ended.update(words)
                elif event == PORTS:
                    _ports[:] = words


def ended() -> set[str]:
    """Returns the names of the ranks that the launcher has seen end."""
    _listen()
    return _ended.copy()


def ports() -> list[str]:
    _listen()
    return _ports.copy()
