"""Tells the user's code from that of libraries, so that a report or a trace can name its line."""

import functools
import json
import os
import sysconfig
from enum import IntEnum
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Distance(IntEnum):
    """How far a file is from the user. A stack is named after its nearest frame."""

    USER = 0
    INSTALLED = 1  # another package, which may be the user's own
    TRAINER = 2
    PLUMBING = 3  # never named


class Line(NamedTuple):
    distance: int
    file: str
    number: int
    escaped: bytes  # `short`, as it goes in a trace

    @property
    def short(self) -> str:
        """Such as "train.py:48"."""
        folder, name = os.path.split(self.file)
        package = f"{os.path.basename(folder)}/" if folder and name.startswith("__") else ""
        return f"{package}{name}:{self.number}"

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"


# Where a call that runs in the background was submitted: by the id of the thread that runs it, and
# by the identity of its communicator.
origins: dict[int, Line | None] = {}


@functools.cache  # which keeps it for the thread that writes the trace
def escape(text: str) -> bytes:
    """The end of a text, short enough for an event of a trace, as the inside of a JSON string."""
    return json.dumps(text[-80:])[1:-1].encode()


@functools.lru_cache(1024)
def _distance(file: str) -> Distance:
    def is_in(*folder: str) -> bool:
        return file.startswith(os.path.join(*folder, ""))

    if is_in(_PACKAGE):
        return Distance.TRAINER if is_in(_PACKAGE, "train") else Distance.PLUMBING
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return Distance.INSTALLED
    python = is_in(os.path.dirname(os.__file__)) or is_in(sysconfig.get_path("scripts"))
    return Distance.PLUMBING if python or file.startswith("<frozen ") else Distance.USER


def line_at(file: str, number: int) -> Line:
    line = Line(_distance(file), file, number, b"")
    return line._replace(escaped=escape(line.short))
