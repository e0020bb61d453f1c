"""Infers a table's delimiter, header and first row from its first lines, like csv.Sniffer."""

import collections
import re
from typing import NamedTuple

from pycollective.train._reading import spellings
from pycollective.train._reading._parsers import CellSplitter
from pycollective.train._reading.names import decode
from pycollective.train._reading.parts import Part
from pycollective.train._reading.shard import ReadOptions

DELIMITERS = "\t;|,"  # in order of preference: "0,5;1,5" has as many numbers either way
BLANKS, WIDE_BLANKS = " ", "  "  # as delimiters: any run of blanks, and a run of two or more
LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)")
LABEL_NAMES = ("label", "target", "class", "y")
NUMBER = re.compile(spellings.NUMBER)
VALUE = re.compile(f"{spellings.NUMBER}|{spellings.DATE}|{spellings.AMOUNT}|(?i:true|false)")
SAY_WHICH = "Say which, with header=True or False (--header or --no-header)."
EXAMINED = 200  # cells of a record, to choose the delimiter


class TableDialect(NamedTuple):
    """How a table is written."""

    delimiter: str
    header: list[str] | None
    width: int
    skip: int  # the bytes before the rows
    sample: list[list[str]]  # the first rows
    backslashes: bool  # whether they escape quotes, as in the tables that R writes


class _Record(NamedTuple):
    """The cells of one CSV record, and its range of bytes."""

    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def _is_value(cell: str) -> bool:
    """Whether the cell is a number, a date or the like, which a name seldom is."""
    return VALUE.fullmatch(cell) is not None


def _is_word(cell: str) -> bool:
    return not _is_value(cell) and cell.lower() not in spellings.MISSING


def _records(text: bytes, delimiter: str) -> list[_Record]:
    """Parses up to 50 records that are not blank."""
    records: list[_Record] = []
    start, splitter = 0, CellSplitter()
    splitter.use(delimiter, delimiter.startswith(BLANKS))
    while len(records) < 50 and (line := LINE.match(text, start)):
        try:
            found = splitter.record(text, start)
        except ValueError:  # if this is a row, the parser will report it
            found = None
        raw, end = found or (line[0].split(delimiter.encode()), line.end())
        if any(cells := [decode(cell).strip() for cell in raw]):
            records.append(_Record(cells, start, end))
        start = end
    return records


def _evidence(records: list[_Record]) -> tuple[bool, int, int]:
    """Scores a delimiter: whether it splits most records alike, the numbers, the records split."""
    split = [record.cells for record in records if len(record.cells) > 1]
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cells in split for cell in cells[:EXAMINED])
    lengths = collections.Counter(map(len, split))
    return 2 * max(lengths.values(), default=0) >= len(records) > 0, numbers, len(split)


def _delimited(text: bytes, names: set[str]) -> tuple[str, list[_Record]]:
    """Chooses the delimiter. `names` are those that the header is expected to have."""

    def named(records: list[_Record]) -> int:
        return max((len(names & {*map(str.casefold, r.cells)}) for r in records[:10]), default=0)

    def alike(records: list[_Record]) -> int:
        return max(collections.Counter(len(r.cells) for r in records).values(), default=0)

    readings = {one: _records(text, one) for one in DELIMITERS if one.encode() in text}
    scores = {one: _evidence(records) for one, records in readings.items()}
    best = max(scores, key=scores.__getitem__, default=";")
    regular, numbers, split = scores.get(best, (False, 0, 0))
    if not split:  # one column, in which a comma can only be a decimal one
        best, readings[";"] = ";", _records(text, ";")
    records = readings[best]
    if regular and split == len(records) and (named(records) or best != ","):
        return best, records
    aligned = {one: _records(text, one) for one in (BLANKS, WIDE_BLANKS)}
    aligned = {one: found for one, found in aligned.items() if _evidence(found)[0]}
    if aligned:
        blanks = max(aligned, key=lambda one: (named(aligned[one]), alike(aligned[one])))
        theirs, ours = named(aligned[blanks]), named(records)
        even = alike(aligned[blanks]) >= len(aligned[blanks]) - 1
        more = not regular or (even and _evidence(aligned[blanks])[1] > numbers)
        if theirs > ours or (not ours and more):
            return blanks, aligned[blanks]
    return best, records


def _width(records: list[_Record]) -> int:
    """Returns the commonest number of cells, not counting those of trailing delimiters."""
    counts = collections.Counter(len(record.cells) for record in records)
    width = max(counts, key=lambda length: (counts[length], length))
    while width > 1 and not any(any(record.cells[width - 1 : width]) for record in records):
        width -= 1
    return width


def _is_row(record: _Record, later: list[_Record], width: int, has_header: bool) -> bool:
    """Whether the record is data: it has values where the later records do, or their words.

    `has_header` says that an earlier record could be the header.
    """
    values = words = 0
    for i, cell in enumerate(record.cells[:width]):
        below = [other.cells[i] for other in later[-10:] if i < len(other.cells)]
        if _is_word(cell):
            words += sum(map(_is_value, below)) >= max(sum(map(_is_word, below)), 1)
        elif _is_value(cell):  # a date or an amount may be the name of a column of numbers
            name = not NUMBER.fullmatch(cell) and bool(below) and all(map(NUMBER.fullmatch, below))
            values, words = values + (not name), words + name
    if not words and not any(map(_is_word, record.cells)):
        return True
    if values > words or NUMBER.fullmatch(record.cells[0]):
        return True
    if len(record.cells) < width or 2 * record.filled <= width:
        return False
    if has_header:
        return bool(values or not words)
    return not words and any(_recurs(record, i, later) for i, c in enumerate(record.cells) if c)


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


def _has_names(record: _Record, later: list[_Record], width: int, names: set[str]) -> bool:
    """Whether the record has any of the names that the header is expected to have."""
    cells = [cell.casefold() for cell in record.cells]
    named = {c for i, c in enumerate(cells) if c in names and not _recurs(record, i, later)}
    if named != {"y"}:
        return bool(named)
    # "Y" is also a common class, so it counts only if the rows below have neither Y nor N.
    if any(cell.casefold() in ("y", "n") for other in later[-10:] for cell in other.cells):
        return False
    like_a_row = _is_row(record, later, width, False)
    return not (like_a_row and any(any(map(_is_word, other.cells)) for other in later))


def _has_row_names(rows: list[list[str]]) -> bool:
    """Whether the rows start with names, as R and pandas write them: unique, and no decimals."""
    firsts = [row[0] for row in rows]
    decimals = any(re.fullmatch(r"-?[0-9]*[.,][0-9]+", cell) for cell in firsts)
    return len(set(firsts)) == len(firsts) and not decimals


def sniff(part: Part, options: ReadOptions) -> TableDialect | None:
    """Returns the dialect of a file, or None if it is blank."""
    text = b"".join(part.head()) + b"\n"
    expected = [
        *LABEL_NAMES,
        options.label,
        options.identifier,
        *options.drop,
        *options.categorical,
    ]
    expected += options.columns if isinstance(options.columns, list) else []
    names = {str(name).strip().casefold() for name in expected if name and _is_word(str(name))}
    delimiter, records = (
        ("\t", _records(text, "\t")) if options.format == "tsv" else _delimited(text, names)
    )
    if not records:
        return None
    width = _width([record for record in records if record.cells[0][:1] != "#"] or records)

    def dialect(header: _Record | None, first: int) -> TableDialect:
        rows = [record.cells for record in records[first:]]
        blanks = delimiter.startswith(BLANKS)
        if header is None:
            return TableDialect(delimiter, None, width, records[first].start, rows, blanks)
        short = len(records[first - 1].cells) < len(header.cells)
        if short and not _has_row_names(rows):
            raise ValueError(
                f"{part.name}: the header has {width - 1} names, but the rows have {width} "
                "fields, of which the first is no row name. Name every column."
            )
        names = header.cells
        return TableDialect(delimiter, names, len(names), header.end, rows, blanks or short)

    if options.header is False:
        return dialect(None, 0)
    header: tuple[_Record, int] | None = None
    for i, record in enumerate(records):
        later = records[i + 1 :]
        cells = [re.sub(r"^#\s+", "", record.cells[0]), *record.cells[1:]]
        if cells[0] == "#" and delimiter == BLANKS and len(cells) > width:  # NumPy's savetxt
            del cells[0]
        as_header = record._replace(cells=cells)
        if len(cells) == width - 1 and all(cells):  # R leaves out the title of the row names
            short = record._replace(cells=["", *cells])
            if width > 2 or _has_names(short, later, width, names):
                as_header = short
        cells = as_header.cells
        wide = 2 * as_header.filled > width or (width == 2 and cells[0] == "")
        is_row = _is_row(record, later, width, header is not None)
        named = _has_names(as_header, later, width, names)
        if wide and len(cells) >= width and (options.header or named or _counts_up(record, later)):
            return dialect(as_header, i + 1)
        if is_row:
            if header is None and _may_be_numbered_header(record, later):
                shown = delimiter.join(cells[:4])
                raise ValueError(f"{part.name}: {shown!r} may begin a header or a row. {SAY_WHICH}")
            break
        if wide:
            header = as_header, i + 1
    return dialect(*header) if header else dialect(None, i)
