"""Splits one record of a text table into cells, allowing for what Arrow's reader does not.

That is blanks around quotes, columns aligned by blanks, and rows of any length. It also refuses
text after a closing quote, by which Arrow would let one stray quote swallow many rows.
"""

import functools
import re

from pycollective.train._reading.names import decode

BLANKS, WIDE_BLANKS = " ", "  "  # as delimiters: any run of blanks, and a run of two or more
LINE = re.compile(rb"([^\r\n]*)(?:\r\n?|\n)")
WIDE_GAP = re.compile(rb"[ \t]{2,}|\t")


@functools.cache
def _cell_pattern(delimiter: str) -> re.Pattern[bytes]:
    """Its groups are the cell, and then the line end or the delimiter if one follows."""
    pad = " " if delimiter == "\t" else "[ \t]"
    bare, gap = {
        BLANKS: ("[^ \t\r\n]*", "[ \t]+"),
        WIDE_BLANKS: ("[^ \t\r\n]*(?: [^ \t\r\n]+)*", "[ \t]+"),
    }.get(delimiter, (f"[^{delimiter}\r\n]*", f"{pad}*[{delimiter}]"))
    cell = f'"[^"]*(?:""[^"]*)*"(?!")|(?!"|{pad}){bare}'
    return re.compile(f"{pad}*({cell})(?:{pad}*(\r\n?|\n)|({gap}))?".encode())


def split_line(line: bytes, delimiter: str) -> list[bytes]:
    """Splits a line without regard to quotes."""
    if delimiter == WIDE_BLANKS:
        return WIDE_GAP.split(line.strip())
    return line.split(None if delimiter == BLANKS else delimiter.encode())


def split_record(text: bytes, at: int, delimiter: str) -> tuple[list[bytes], int] | None:
    """Returns the cells at `at` with their quotes, and their end; or None if `text` ends first."""
    line = LINE.match(text, at)
    if line and b'"' not in line[1]:
        return split_line(line[1], delimiter), line.end()
    cells, match = [], _cell_pattern(delimiter).match
    while found := match(text, at):
        cells.append(found[1])
        at = found.end()
        if found[2]:
            return cells, at
        if not found[3]:
            raise ValueError(f"text follows the quotes around {unquoted(found[1])[:60]!r}")
    return None


def unquoted(cell: bytes) -> str:
    if cell.startswith(b'"') and cell.endswith(b'"'):
        cell = cell[1:-1].replace(b'""', b'"')
    return decode(cell).strip()
