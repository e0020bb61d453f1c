"""What a rank inherits from our own launchers, and what it and they tell each other."""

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
    """The socket, unless a process between the launcher and this one has closed it."""
    text = os.environ.pop(variable, "")
    with contextlib.suppress(OSError, ValueError):
        fd = int(text.partition(":")[0])
        if describe(fd) == text:
            os.set_inheritable(fd, False)
            return socket.socket(fileno=fd)
    return None


def report(event: str, *ranks: int) -> None:
    if line := inherited(REPORTS):
        with contextlib.suppress(OSError):
            line.sendall(" ".join([event, *map(str, ranks)]).encode() + b"\n")


def ended_ranks() -> set[int]:
    """The ranks whose end the launcher has seen. It tells a rank that is SHRINKING, a line each."""
    with _receiving, contextlib.suppress(OSError):
        if line := inherited(REPORTS):
            _received.extend(line.recv(1 << 16, socket.MSG_DONTWAIT))
    return set(map(int, bytes(_received).split(b"\n")[:-1]))
