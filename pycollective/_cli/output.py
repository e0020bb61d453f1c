"""Writes results to standard output, which may be a closed pipe or a file on a full disk."""

import csv
import io
import os
import re
import sys
from collections.abc import Iterable

from pycollective._errors import writing

# What a spreadsheet would evaluate. A plain number, or a sign by itself, is harmless.
FORMULA = re.compile(r"\s*(?:[=@＝＠]|[-+－＋](?!(?:[0-9]*[.]?[0-9]+(?:[eE][-+]?[0-9]+)?)?\Z))")


def write(texts: Iterable[str]) -> None:
    try:
        with writing("standard output"):
            sys.stdout.writelines(texts)
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # exit would flush again
        if not isinstance(error, BrokenPipeError):  # as in `| head`
            raise


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """Returns the rows as CSV. An apostrophe keeps a spreadsheet from taking text for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        cells = (re.sub("\r\n?", "\n", str(cell)) for cell in row)
        writer.writerow(f"'{cell}" if FORMULA.match(cell) else cell for cell in cells)
    return text.getvalue()


def line(text: str) -> None:
    write([text, "\n"])


def table(rows: list[list[str]], alignments: str) -> list[str]:
    """Lays rows out in columns, each aligned by its "<" or ">". Control characters are escaped."""
    rows = [[cell if cell.isprintable() else ascii(cell)[1:-1] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]
