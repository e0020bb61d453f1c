"""Reads tables of text, such as CSV and TSV, with Arrow's reader.

Arrow converts the columns that have only plain numbers, and leaves the others as text. The first
rows give a guess at which those are. If any rank finds another, the ranks read again.
"""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute
import pyarrow.csv

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._reading import spellings
from pycollective.train._reading.cells import LABEL, TEXT, RawTable, is_in, matches
from pycollective.train._reading.columns import NUMBER
from pycollective.train._reading.dialect import TableDialect, sniff
from pycollective.train._reading.layout import Layout, layouts
from pycollective.train._reading.names import decode
from pycollective.train._reading.parts import BLOCK, Part
from pycollective.train._reading.records import BLANKS, LINE, WIDE_BLANKS, split_record, unquoted
from pycollective.train._reading.shard import ReadOptions, Shard
from pycollective.train._reading.splits import SplitReader
from pycollective.train._reading.table import OtherMark, given_kinds, typed

BYTES_FOR_A_COLUMN = 1 << 13  # in a block, since Arrow takes 20 µs for each column of each block
LARGEST_BLOCK = 1 << 25
NULLS = {
    "".join(letters)
    for word in spellings.MISSING
    for letters in itertools.product(*zip(word, word.upper(), strict=True))
}
File = tuple[TableDialect, Layout]


def _as_utf8(text: bytes) -> bytes:
    try:
        if not text.isascii():
            text.decode()
    except UnicodeDecodeError:
        return "".join(map(decode, text.splitlines(keepends=True))).encode()
    return text


def _strict(text: bytes, delimiter: str) -> bytes | None:
    """Returns the text for Arrow, if each line is a record that it would split as we do."""
    if delimiter == WIDE_BLANKS or b"\0" in text:
        return None
    if b'"' in text:
        if delimiter == BLANKS:
            cell = r'(?:"(?:[^"\r\n]|"")*"|[^"\s]+)'
        else:
            cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{delimiter}\r\n]*)'
        lines = rf"^(?:{cell}(?:[{delimiter}]{cell})*(?:\r\n?|\n))*$"
        return text if compute.match_substring_regex(text, lines).as_py() else None
    if delimiter == BLANKS:
        text = text.replace(b"\t", b" ").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        while b"  " in text:
            text = text.replace(b"  ", b" ")
        return text.replace(b"\n ", b"\n").replace(b" \n", b"\n").lstrip(b" ")
    return text


class _Parser:
    """Feeds blocks to Arrow. A block that is not strict CSV is first rewritten, row by row."""

    def __init__(self, files: dict[int, File], text: set[int], mark: str) -> None:
        self._files, self._mark, self.line = files, mark, 0
        self.text = set(text)  # the columns that are not plain numbers, which may grow
        self.blocks: list[Floats] = []
        self.chunks: dict[int, list[Any]] = collections.defaultdict(list)
        self._starts, self._lines = [0], list[tuple[int, Sequence[int]]]()

    def begin(self, part: int) -> None:
        self._part = part
        dialect, self._layout = self._files[part]
        self._delimiter, titles = dialect.delimiter, self._layout.titles
        self._least = max((i for i, title in enumerate(titles) if title != ""), default=0) + 1
        lengths = collections.Counter(map(len, dialect.sample))
        self._width = max(self._least, *[length for length, _ in lengths.most_common(1)], 0)
        self._unnamed = [i for i in range(1, self._width) if i >= self._least or titles[i] == ""]

    def line_of(self, row: int) -> tuple[int, int]:
        """Returns a row's part, and the lines before it in this rank's split."""
        block = bisect.bisect_right(self._starts, row) - 1
        part, lines = self._lines[block]
        return part, int(lines[row - self._starts[block]])

    def feed(self, block: bytes, limit: int) -> int:
        last = LINE.match(block, limit - 1) if limit < len(block) else None
        used = last.end() if last else len(block)
        if used and (text := _strict(block[:used], self._delimiter)):
            numbers, cells = self._read(text, self._delimiter)
            if numbers is not None and self._is_regular(numbers, cells):
                self._store(numbers, cells, range(self.line, self.line + len(numbers)))
                self.line += len(numbers)
                return used
        records, lines, used = self._records(block, limit)
        if records:
            delimiter = "\t" if self._delimiter in (BLANKS, WIDE_BLANKS) else self._delimiter
            text = b"".join(delimiter.encode().join(cells) + b"\n" for cells in records)
            numbers, cells = self._read(text, delimiter)
            if numbers is None:
                raise ValueError(f"the lines before it cannot be read: {cells}")
            self._store(numbers, cells, lines)
        return used

    def _records(self, block: bytes, limit: int) -> tuple[list[list[bytes]], Any, int]:
        """Returns the rows that are not blank, at one width; their lines; and the bytes used."""
        records, lines, at = [], [], 0
        while at < min(limit, len(block)) and (found := split_record(block, at, self._delimiter)):
            cells, text = found[0], block[at : found[1]]
            if self._delimiter == BLANKS and len(cells) > self._least:  # such as New York
                wide = split_record(text, 0, WIDE_BLANKS)
                cells = wide[0] if wide and len(wide[0]) == self._least else cells
            if b"\0" in text:
                raise ValueError("it holds a NUL byte")
            if any(map(unquoted, cells)):
                records.append(self._checked(cells))
                lines.append(self.line)
            self.line, at = self.line + len(text.splitlines()), found[1]
        return records, np.array(lines), at

    def _checked(self, cells: list[bytes]) -> list[bytes]:
        while len(cells) > self._least and not unquoted(cells[-1]):
            cells.pop()
        if (count := len(cells)) != self._least:
            fields = f"{count} field{'s' * (count != 1)}"
            raise ValueError(f"it has {fields}, but the table has {self._least}")
        cells += [b""] * (self._width - count)
        for i in self._unnamed:
            if unquoted(cells[i]):
                raise ValueError(f"field {i + 1} holds a value, but its column has no name")
        return cells

    def _arrow(self, text: bytes, delimiter: str, types: dict[int, Any]) -> Any:
        """Reads these fields, as one batch."""
        names = {str(i): kind for i, kind in types.items()} or {"0": TEXT}
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(text) + 1,
                column_names=list(map(str, range(self._width))),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=names,
                include_columns=list(names),
                null_values=list(NULLS),
                decimal_point=self._mark,
            ),
        )
        return table.combine_chunks().to_batches()[0]

    def _read(self, text: bytes, delimiter: str) -> tuple[Floats | None, Any]:
        """Returns the plain columns, and the others by field; or else None, and Arrow's error."""
        text, layout = _as_utf8(text), self._layout
        plain = {i: field for i, field in enumerate(layout.features) if i not in self.text}
        fields = [*(layout.features[i] for i in self.text), layout.label, *self._unnamed]
        others = {field: TEXT for field in fields if field is not None}
        try:
            types = dict.fromkeys(plain.values(), pa.float64())
            batch = self._arrow(text, delimiter, types | others)
            numbers = np.empty((len(batch), 0))
            if plain:
                numbers = batch.select(range(len(plain))).to_tensor(null_to_nan=True).to_numpy()
            if not (odd := np.isinf(numbers)).any():
                return numbers, {field: batch.column(str(field)) for field in others}
            odd = odd.any(axis=0)
        except pa.ArrowInvalid as error:
            if "conversion error" not in str(error):
                return None, error
            batch = self._arrow(text, delimiter, dict.fromkeys(plain.values(), pa.string()))
            cells = pa.chunked_array(batch.columns)
            good = matches(cells, spellings.plain_number(self._mark)) | is_in(cells, NULLS)
            odd = ~good.reshape(len(plain), -1).all(axis=1)
        self.text.update(itertools.compress(plain, odd) if odd.any() else plain)
        return self._read(text, delimiter)

    def _is_regular(self, numbers: Floats, cells: dict[int, Any]) -> bool:
        """Whether no row may be blank, and the columns without a name are empty."""
        if not all(is_in(cells[field].dictionary, [""]).all() for field in self._unnamed):
            return False
        rows = np.flatnonzero(np.isnan(numbers[:, :1]).all(axis=1))
        rows = rows[np.isnan(numbers[rows]).all(axis=1)]
        for array in cells.values():
            if len(rows):
                blank = is_in(compute.utf8_trim_whitespace(array.dictionary), [""])
                rows = rows[blank[np.asarray(array.indices)[rows]]]
        return not len(rows)

    def _store(self, numbers: Floats, cells: dict[int, Any], lines: Sequence[int]) -> None:
        self.blocks.append(numbers)
        for i in self.text:
            self.chunks[i].append(cells[self._layout.features[i]])
        if self._layout.label is not None:
            self.chunks[LABEL].append(cells[self._layout.label])
        self._starts.append(self._starts[-1] + len(numbers))
        self._lines.append((self._part, lines))


def _describe(parts: list[Part], options: ReadOptions) -> list[tuple[Part, File]]:
    """Returns the parts that are not blank, with the dialect and the layout of each."""
    found: list[tuple[Part, TableDialect]] = []
    for part in parts:
        if dialect := sniff(part, options):
            if found and not dialect.header:  # it goes on from the part before
                dialect = found[0][1]._replace(skip=0)
            found.append((part, dialect))
    if not found:
        raise ValueError(f"{parts[0].name} has no rows.")
    plans = layouts([(part.name, one.header, one.width) for part, one in found], options)
    return [(part, (dialect, plan)) for (part, dialect), plan in zip(found, plans, strict=True)]


def _guess(file: File, text: set[int], date_format: str | None) -> tuple[set[int], str]:
    """Returns the other columns whose first cells are not plain numbers, and the decimal mark."""
    dialect, layout = file
    fields = list(itertools.zip_longest(*dialect.sample, fillvalue=""))
    samples = {
        i: {*fields[field]} - NULLS
        for i, field in enumerate(layout.features)
        if i not in text and field < len(fields)
    }
    point, comma = (re.compile(spellings.number(mark)).fullmatch for mark in ".,")
    commas = (cells for cells in samples.values() if "," in "".join(cells))
    mark = "," if any(all(map(comma, c)) and not all(map(point, c)) for c in commas) else "."
    plain = re.compile(spellings.plain_number(mark)).fullmatch
    different = list(set().union(*samples.values()))
    odd = set(itertools.filterfalse(plain, different))
    if date_format:  # such as %Y%m%d, whose dates look like numbers
        from pycollective.train._reading.dates import formatted

        odd.update(itertools.compress(different, ~np.isnat(formatted(different, date_format))))
    return {i for i, cells in samples.items() if cells & odd}, mark


def read_delimited(comm: pc.Communicator, parts: list[Part], options: ReadOptions) -> Shard:
    described = all_or_raise(comm, lambda: _describe(parts, options))
    files = dict(enumerate(file for _, file in described))
    layout = files[0][1]
    given = given_kinds(layout.columns, layout.categorical, options)
    text = {i for i, kind in given.items() if kind != NUMBER}
    text |= {f.features.index(f.label) for _, f in files.values() if f.label in f.features}
    guessed, mark = _guess(files[0], text, options.date_format)
    text |= guessed
    reader = SplitReader(comm, [part for part, _ in described], [d.skip for d, _ in files.values()])
    size = min(max(BLOCK, BYTES_FOR_A_COLUMN * len(layout.titles)), LARGEST_BLOCK)
    semicolons = any(dialect.delimiter == ";" for dialect, _ in files.values())
    while True:
        parser = reader.parse(functools.partial(_Parser, files, text, mark), _Parser.begin, size)
        found = set().union(*comm.allgather(list(parser.text)))
        if found == text:
            plain = [i for i in range(len(layout.columns)) if i not in text]
            chunks = {
                i: parser.chunks.pop(i, []) for i in [*text, *[LABEL] * (layout.label is not None)]
            }

            def place(row: int, parser: _Parser = parser) -> str:
                return reader.place(*parser.line_of(row))

            table = RawTable(layout, plain, parser.blocks, chunks, place, mark, semicolons)
            try:
                return typed(comm, table, given, options)
            except OtherMark:
                found = set(range(len(layout.columns)))
        parser.blocks.clear()
        text |= found
