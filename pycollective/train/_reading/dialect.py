"""Infers a table's delimiter, header and first row from its first lines, like csv.Sniffer."""

import collections
import csv
import re
from typing import NamedTuple

from pycollective.train._reading._parsers import MISSING
from pycollective.train._reading.names import decode
from pycollective.train._reading.parts import Part

DELIMITERS = "\t;|,"  # in order of preference: "0,5;1,5" has as many numbers either way
LABEL_NAMES = ("label", "target", "class", "y")
NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")


class TableDialect(NamedTuple):
    """How a table is written."""

    delimiter: str
    header: list[str] | None
    width: int
    skip: int  # the bytes before the rows


class _Record(NamedTuple):
    """The cells of one CSV record, and its range of bytes."""

    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def _is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def _is_word(cell: str) -> bool:
    return not _is_number(cell) and cell.lower().encode() not in MISSING


def _records(lines: list[bytes], delimiter: str) -> list[_Record]:
    """Parses up to 50 records that are not blank."""
    reader = csv.reader(map(decode, lines), delimiter=delimiter, skipinitialspace=True)
    records: list[_Record] = []
    start = taken = 0
    while taken < len(lines) and len(records) < 50:
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:  # a huge cell, or a NUL: the parser will report it
            cells = []
        end = start + sum(map(len, lines[taken : reader.line_num]))
        if any(cells):
            records.append(_Record(cells, start, end))
        start, taken = end, reader.line_num
    return records


def _evidence(records: list[_Record]) -> tuple[int, int]:
    """Scores a delimiter, by the numbers that it yields and then by the records that it splits."""
    split = [record.cells for record in records if len(record.cells) > 1]
    return sum(_is_number(cell) for cells in split for cell in cells), len(split)


def _width(records: list[_Record]) -> int:
    """Returns the commonest number of cells, not counting those of trailing delimiters."""
    counts = collections.Counter(len(record.cells) for record in records)
    width = max(counts, key=lambda length: (counts[length], length))
    while width > 1 and not any(any(record.cells[width - 1 : width]) for record in records):
        width -= 1
    return width


def _is_row(record: _Record, later: list[_Record], width: int) -> bool:
    """Whether the record is data: it has numbers where the later records do."""
    numbers = words = 0
    for i, cell in enumerate(record.cells[:width]):
        below = [other.cells[i] for other in later[-10:] if i < len(other.cells)]
        if 2 * sum(map(_is_word, below)) <= len(below):
            numbers, words = numbers + _is_number(cell), words + _is_word(cell)
        else:
            numbers += _is_number(cell)
    if not words and not any(map(_is_word, record.cells)):
        return True
    return numbers > words or _is_number(record.cells[0])


def _counts_up(record: _Record, later: list[_Record]) -> bool:
    """Whether the record is pandas's default header 0, 1, 2, ..., above rows of decimals."""
    cells = record.cells[record.cells[0] == "" :]
    decimals = all(any("." in cell for cell in other.cells) for other in later)
    return len(cells) > 2 and cells == [*map(str, range(len(cells)))] and bool(later) and decimals


def _may_be_numbered_header(record: _Record, later: list[_Record]) -> bool:
    """Whether it is like "species,400,410": a unique word, and rising integers over decimals."""
    words = [i for i, cell in enumerate(record.cells) if _is_word(cell)]
    rest = [cell for cell in record.cells if not _is_word(cell)]
    if len(words) != 1 or len(rest) < 2 or not all(map(str.isdecimal, rest)) or not later:
        return False
    if not all(any(map(_is_word, other.cells)) for other in later):
        return False
    numbers = list(map(int, rest))
    decimals = all(any("." in cell for cell in other.cells) for other in later)
    return decimals and numbers == sorted(set(numbers)) and not _recurs(record, words[0], later)


def _recurs(record: _Record, column: int, later: list[_Record]) -> bool:
    """Whether a later record has the same cell in that column. Exact repeats do not count."""
    same = (other for other in later if other.cells[column : column + 1] == [record.cells[column]])
    return any(other.cells != record.cells for other in same)


def sniff(
    part: Part, label: str | int | None, delimiter: str | None, has_header: bool | None = None
) -> TableDialect | None:
    """Returns the dialect of a file, or None if it is blank."""
    lines = part.head()
    readings = {one: _records(lines, one) for one in delimiter or DELIMITERS}
    delimiter = max(readings, key=lambda one: _evidence(readings[one]))
    if not _evidence(readings[delimiter])[1] and ";" in readings:
        delimiter = ";"  # one column, in which a comma can only be a decimal one
    records = readings[delimiter]
    if not records:
        return None
    width = _width([record for record in records if record.cells[0][:1] != "#"] or records)
    names = {*LABEL_NAMES, *([label.strip().casefold()] if isinstance(label, str) else [])}

    if has_header is False:
        return TableDialect(delimiter, None, width, records[0].start)
    header = None
    for i, record in enumerate(records):
        later = records[i + 1 :]
        cells = [re.sub(r"^#\s+", "", record.cells[0]), *record.cells[1:]]
        wide = 2 * record.filled > width or (width == 2 and cells[0] == "")
        named = {c.casefold() for k, c in enumerate(cells) if not _recurs(record, k, later)} & names
        # "Y" is also a common class, so it counts only if the rows below have neither Y nor N.
        if named == {"y"} and any(c.casefold() in ("y", "n") for r in later[-10:] for c in r.cells):
            named = set()
        if named == {"y"} and sum(map(_is_word, cells)) == 1 and _is_row(record, later, width):
            named = named if not any(any(map(_is_word, r.cells)) for r in later) else set()
        if wide and len(cells) >= width and (has_header or named or _counts_up(record, later)):
            return TableDialect(delimiter, cells, len(cells), record.end)
        if _is_row(record, later, width):
            if header is None and _may_be_numbered_header(record, later):
                raise ValueError(
                    f"{part.path}: {delimiter.join(cells[:4])!r} may begin a header or a row. Say "
                    "which, with header=True or False (--header or --no-header)."
                )
            break
        if wide:
            header = TableDialect(delimiter, cells, len(cells), record.end)
    return header or TableDialect(delimiter, None, width, record.start)
