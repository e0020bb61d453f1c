"""Reads tables of text, such as CSV and TSV.

The parser converts the columns that have only plain numbers, and leaves the others as text. The
first rows give a guess at which those are. If any rank finds another, the ranks read again.
"""

import itertools
import re
from typing import Any

import numpy as np
import pyarrow as pa

import pycollective as pc
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._reading import spellings
from pycollective.train._reading._parsers import ROLES, TableParser, TextCells
from pycollective.train._reading.cells import LABEL, RawTable
from pycollective.train._reading.columns import NUMBER
from pycollective.train._reading.dialect import TableDialect, sniff
from pycollective.train._reading.layout import Layout, layouts
from pycollective.train._reading.names import Names, decode
from pycollective.train._reading.parts import Part
from pycollective.train._reading.shard import ReadOptions, Shard
from pycollective.train._reading.splits import SplitReader
from pycollective.train._reading.table import OtherMark, given_kinds, typed

MISSING_IN_ANY_CASE = {
    "".join(letters)
    for word in spellings.MISSING
    for letters in itertools.product(*zip(word, word.upper(), strict=True))
}
File = tuple[TableDialect, Layout]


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
        i: {*fields[field]} - MISSING_IN_ANY_CASE
        for i, field in enumerate(layout.features)
        if i not in text and field < len(fields)
    }
    point, comma = (re.compile(spellings.number(mark)).fullmatch for mark in ".,")

    def only(fits: Any, other: Any, columns: Any) -> bool:
        return any(all(map(fits, cells)) and not all(map(other, cells)) for cells in columns)

    commas = only(comma, point, (cells for cells in samples.values() if "," in "".join(cells)))
    # Between semicolons a point may separate thousands, until some column shows otherwise.
    commas |= dialect.delimiter == ";" and not only(point, comma, samples.values())
    mark = "," if commas else "."
    plain = re.compile(spellings.plain_number(mark)).fullmatch
    different = list(set().union(*samples.values()))
    odd = set(itertools.filterfalse(plain, different))
    if date_format:  # such as %Y%m%d, whose dates look like numbers
        from pycollective.train._reading.dates import formatted

        odd.update(itertools.compress(different, ~np.isnat(formatted(different, date_format))))
    return {i for i, cells in samples.items() if cells & odd}, mark


def _roles(layout: Layout, plain: list[int], text: list[int]) -> list[int]:
    # An unnamed first column is the row names that pandas and R write.
    unnamed = (title == "" and i not in (0, layout.label) for i, title in enumerate(layout.titles))
    roles = [ROLES["unnamed" if one else "skip"] for one in unnamed]
    for place, i in enumerate(plain):
        roles[layout.features[i]] = place
    for place, i in enumerate(text):
        roles[layout.features[i]] = ROLES["text"] - place
    return roles


def _as_arrow(cells: TextCells) -> Any:
    packed, codes = cells.take()
    values = pa.array(map(decode, packed.split(b"\0")[:-1]), pa.string())
    return pa.DictionaryArray.from_arrays(codes, values, safe=False)


def _parse(
    comm: pc.Communicator, reader: SplitReader, files: list[File], text: list[int], mark: str
) -> RawTable | set[int]:
    """Returns the cells, or else the further columns that must be read as text. Collective."""
    layout, missing = files[0][1], Names.of(MISSING_IN_ANY_CASE).packed
    plain = sorted(set(range(len(layout.columns))).difference(text))

    def begin(parser: TableParser, part: int) -> None:
        dialect, own = files[part]
        parser.begin(
            part, dialect.delimiter, dialect.backslashes, _roles(own, plain, text), own.label
        )

    parser = reader.parse(lambda: TableParser(len(plain), len(text), mark, missing), begin)
    if odd := {plain[i] for theirs in comm.allgather(list(parser.odd)) for i in theirs}:
        return odd
    (numbers, lines), parts = parser.take(), parser.parts
    cells = {i: [_as_arrow(one)] for i, one in zip(text, parser.texts, strict=True)}
    if layout.label is not None:
        cells[LABEL] = [_as_arrow(parser.labels)]

    def place(row: int) -> str:
        part = next(part for first, part in reversed(parts) if first <= row)
        return reader.place(part, int(lines[row]))

    semicolons = any(dialect.delimiter == ";" for dialect, _ in files)
    return RawTable(layout, plain, numbers, cells, place, mark, semicolons)


def read_delimited(comm: pc.Communicator, parts: list[Part], options: ReadOptions) -> Shard:
    described = all_or_raise(comm, lambda: _describe(parts, options))
    files = [file for _, file in described]
    reader = SplitReader(comm, [part for part, _ in described], [one.skip for one, _ in files])
    layout = files[0][1]
    given = given_kinds(layout.columns, layout.categorical, options)
    text = {i for i, kind in given.items() if kind != NUMBER}
    guessed, mark = _guess(files[0], text, options.date_format)
    text |= guessed
    while isinstance(table := _parse(comm, reader, files, sorted(text), mark), set):
        text |= table
    try:
        return typed(comm, table, given, options)
    except OtherMark:
        table = _parse(comm, reader, files, list(range(len(layout.columns))), mark)
    assert isinstance(table, RawTable)
    return typed(comm, table, given, options)
