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


def table(rows: list[list[str]], alignments: str) -> list[str]:
    """Lays rows out in columns, each aligned by its "<" or ">". Control characters are escaped."""
    rows = [[cell if cell.isprintable() else ascii(cell)[1:-1] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]
