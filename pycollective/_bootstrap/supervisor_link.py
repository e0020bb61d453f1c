"""A rank's socket to our own launcher, and the events that they tell each other on it."""

import contextlib
import functools
import os
import socket
import threading

LISTENER = "_PYCOLLECTIVE_LISTENER"  # rank 0's, bound beforehand so that no other job can take it
REPORTS = "_PYCOLLECTIVE_REPORTS"

GRACE_SECONDS = 5  # for the other ranks to exit, or to call shrink(), after one has failed

JOINING = "joining"
SECONDARY = "secondary"  # this rank is failing only because another did
SILENT = "silent"  # these ranks were cut off
SHRINKING = "shrinking"
SHRUNK = "shrunk"  # the job goes on without these ranks

_received = bytearray()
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


def report(event: str, *ranks: int) -> None:
    if connection := inherited(REPORTS):
        with contextlib.suppress(OSError):
            connection.sendall(" ".join([event, *map(str, ranks)]).encode() + b"\n")


def ended_ranks() -> set[int]:
    """Returns the ranks that the launcher has seen end. It tells only ranks that are SHRINKING."""
    with _receiving, contextlib.suppress(OSError):
        if connection := inherited(REPORTS):
            _received.extend(connection.recv(1 << 16, socket.MSG_DONTWAIT))
    return set(map(int, bytes(_received).split(b"\n")[:-1]))
