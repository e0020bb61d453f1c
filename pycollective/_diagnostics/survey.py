"""The client of a survey (csrc/control/survey.h), which asks one rank about its whole job."""

import contextlib
import json
import os
import socket
import struct
import sys
import time
from typing import Any, NamedTuple

from pycollective._core import survey_protocol

_CHALLENGE_BYTES, _GREETING, _QUESTION = survey_protocol()
_FRAME = struct.Struct("IIQ")  # its type, the size of its payload, and a monitor
_HEADER = struct.Struct("ii")  # the rank that asked, and the one that answers


class Answers(NamedTuple):
    processes: list[tuple[str, int]]  # each rank's host and pid
    progress: dict[int, Any]  # by rank, from its control thread
    places: dict[int, Any]  # by rank, where its threads are; missing if it holds the GIL


def peer_user(connection: socket.socket) -> int:
    """The user at the other end of a Unix socket."""
    if sys.platform == "linux":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    else:  # LOCAL_PEERCRED, whose second field is the user too
        credentials = connection.getsockopt(0, 1, 76)
    return int(struct.unpack_from("iI", credentials)[1])


def dial(name: bytes, seconds: float) -> socket.socket:
    """Connects to a local listener. Raises PermissionError if it is another user's."""
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(seconds)
        connection.connect(name)
        if peer_user(connection) != os.geteuid():
            raise PermissionError("the job belongs to another user")
        stack.pop_all()
    return connection


class Client:
    """A connection to a rank of this host. Raises OSError if that rank does not answer."""

    def __init__(self, name: bytes, seconds: float) -> None:
        self._connection, self._unread = dial(name, seconds), bytearray()
        try:
            self._connection.sendall(_GREETING)
            deadline = time.monotonic() + seconds
            self._read(_CHALLENGE_BYTES, deadline)
            self.roster: dict[str, Any] = json.loads(self._read_frame(deadline))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def _read(self, size: int, deadline: float) -> bytearray:
        while len(self._unread) < size:
            self._connection.settimeout(max(deadline - time.monotonic(), 1e-3))
            if not (data := self._connection.recv(1 << 16)):
                raise ConnectionResetError("the rank has not joined its job, or has left it")
            self._unread += data
        data_read, self._unread[:size] = self._unread[:size], b""
        return data_read

    def _read_frame(self, deadline: float) -> bytearray:
        return self._read(_FRAME.unpack(self._read(_FRAME.size, deadline))[1], deadline)

    def ask(self, seconds: float) -> Answers:
        """Waits up to `seconds` for each rank, and half as long for one that holds the GIL."""
        answers, start = Answers(self.roster["processes"], {}, {}), time.monotonic()
        size = len(answers.processes)
        self._connection.sendall(_QUESTION)
        with contextlib.suppress(OSError):  # whoever has not answered by then is unreachable
            while len(answers.places) < size or len(answers.progress) < size:
                patience = seconds / 2 if len(answers.progress) == size else seconds
                payload = self._read_frame(start + patience)
                rank, answer = _HEADER.unpack_from(payload)[1], json.loads(payload[_HEADER.size :])
                if "places" in answer:
                    answers.places[rank] = {int(key): one for key, one in answer["places"].items()}
                else:
                    answers.progress[rank] = answer
        return answers
