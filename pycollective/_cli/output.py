"""Writes results to standard output, which may be a closed pipe or a file on a full disk."""

import os
import sys
from collections.abc import Iterable

from pycollective._errors import writing


def write(texts: Iterable[str]) -> None:
    try:
        with writing("standard output"):
            sys.stdout.writelines(texts)
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # exit would flush again
        if not isinstance(error, BrokenPipeError):  # as in `| head`
            raise


def line(text: str) -> None:
    write([text, "\n"])
