"""Reads Parquet files, whose row groups are divided among the ranks."""

import bisect
import contextlib
import urllib.parse
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute
import pyarrow.parquet

import pycollective as pc
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._reading.cells import LABEL, RawTable, matches
from pycollective.train._reading.columns import NUMBER, Kind
from pycollective.train._reading.layout import Layout, layouts
from pycollective.train._reading.parts import Part
from pycollective.train._reading.shard import ReadOptions, Shard
from pycollective.train._reading.table import given_kinds, typed

CATEGORY, DATE = Kind("category"), Kind("date")
TEXT = Kind("text")  # to be inferred, as in a CSV file
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetPart:
    """A Parquet file, and the columns in its folders' names, as in year=2024/part-0.parquet."""

    def __init__(self, part: Part) -> None:
        if not part.is_parquet:
            raise ValueError(f"{part.name} is not a Parquet file, but other parts are.")
        self.name, self._path = part.name, part.path
        with self._open() as file:
            self._schema, metadata = file.schema_arrow, file.metadata
        self.groups = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        folders = (
            name.partition("=") for name in part.path.parts[:-1] if name not in part.root.parts
        )
        self._partitions = {
            key: None if value == NULL_PARTITION else urllib.parse.unquote(value)
            for key, equals, value in folders
            if equals and key not in self._schema.names
        }
        self._names = [*self._schema.names, *self._partitions]
        self.header = ["" if name.startswith("__index_level_") else name for name in self._names]
        described = (self._schema.pandas_metadata or {}).get("columns", [])
        self._categorical = {
            one["name"] for one in described if one["pandas_type"] == "categorical"
        }

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(self._path) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{self.name} is damaged or cut short: {error}") from None

    def kind(self, field: int) -> Kind | None:
        """Returns what the schema says of a column, or None if it has only missing values."""
        name, types = self._names[field], pa.types
        if name in self._partitions:
            return TEXT
        stored = self._schema.types[field]
        if types.is_dictionary(stored) or name in self._categorical or types.is_time(stored):
            return CATEGORY
        if types.is_null(stored):
            return None
        if types.is_timestamp(stored) or types.is_date(stored):
            return DATE
        if types.is_primitive(stored) or types.is_decimal(stored):
            return NUMBER
        if stored in (pa.string(), pa.large_string(), pa.string_view(), pa.binary()):
            return TEXT
        raise ValueError(
            f"{self.name}: column {name!r} holds {stored}, but a cell must be a number, a date or "
            "text. Leave it out with drop= (--drop on the command line)."
        )

    def read(self, group: int, fields: list[int]) -> list[Any]:
        names = [self._names[field] for field in fields]
        with self._open() as file:
            stored = [name for name in dict.fromkeys(names) if name not in self._partitions]
            table = file.read_row_group(group, stored, use_threads=False)
        return [
            pa.repeat(pa.scalar(self._partitions[name], pa.string()), self.groups[group])
            if name in self._partitions
            else table[name].combine_chunks()
            for name in names
        ]


def _numbers(array: Any) -> Any:
    if pa.types.is_duration(array.type):
        return array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
    if pa.types.is_decimal(array.type):  # the direct cast is not correctly rounded
        array = array.cast(pa.string())
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _text(array: Any) -> Any:
    """Spells the values as a CSV file would have them."""
    if pa.types.is_timestamp(array.type):
        array = array.cast(pa.timestamp("us"), safe=False)
    elif pa.types.is_boolean(array.type):
        array = compute.if_else(array, "True", "False")
    elif pa.types.is_float32(array.type):
        array = array.cast(pa.float64())
    return array.cast(pa.string()).fill_null("").dictionary_encode()


def _kinds(files: list[ParquetPart], plans: list[Layout]) -> list[Kind]:
    """Returns the kind of each column. It is TEXT where the files disagree."""
    kinds = []
    for i in range(len(plans[0].columns)):
        found = {file.kind(plan.features[i]) for file, plan in zip(files, plans, strict=True)}
        kinds.append(TEXT if len(found - {None}) > 1 else next(filter(None, found), NUMBER))
    return kinds


def _own_groups(comm: pc.Communicator, files: list[ParquetPart]) -> Iterator[tuple[int, int, int]]:
    """Yields the file, number and first row of each row group whose middle is in this share."""
    share, before = comm.shard(sum(sum(file.groups) for file in files)), 0
    for number, file in enumerate(files):
        first = 0
        for group, rows in enumerate(file.groups):
            if rows and share.start <= before + first + rows // 2 < share.stop:
                yield number, group, first
            first += rows
        before += first


def _read(
    comm: pc.Communicator, files: list[ParquetPart], plans: list[Layout], text: list[int]
) -> RawTable:
    layout, groups = plans[0], list(_own_groups(comm, files))
    plain = sorted(set(range(len(layout.columns))).difference(text))
    text = [*text, *[LABEL] * (layout.label is not None)]
    starts = np.cumsum([0, *(files[number].groups[group] for number, group, _ in groups)]).tolist()

    def place(row: int) -> str:
        i = bisect.bisect_right(starts, row) - 1
        return f"{files[groups[i][0]].name}, row {groups[i][2] + row - starts[i] + 1}"

    numbers = np.empty((starts[-1], len(plain)))
    table = RawTable(layout, plain, numbers, {i: [] for i in text}, place, mark="")
    for (number, group, _), start in zip(groups, starts, strict=False):
        file, plan = files[number], plans[number]
        fields = [*plan.features, *([] if plan.label is None else [plan.label])]
        arrays = file.read(group, fields)
        block = np.empty((file.groups[group], len(plain)), order="F")
        for j, i in enumerate(plain):
            block[:, j] = _numbers(arrays[i])
        for row, j in np.argwhere(np.isinf(block))[:1].tolist():
            cell = f"{block[row, j]} in column {layout.columns[plain[j]]!r}"
            raise ValueError(f"{place(start + row)}: {cell} is not a finite number.")
        numbers[start : start + len(block)] = block
        for i in text:
            try:
                table.text[i].append(_text(arrays[i]))
            except pa.ArrowException as error:
                name = plan.titles[fields[i]]
                raise ValueError(f"{file.name}: column {name!r} is not text: {error}") from None
    return table


def read_parquet(comm: pc.Communicator, parts: list[Part], options: ReadOptions) -> Shard:
    files = all_or_raise(comm, lambda: list(map(ParquetPart, parts)))
    plans = layouts([(file.name, file.header, len(file.header)) for file in files], options)
    stored = _kinds(files, plans)
    given = {i: kind for i, kind in enumerate(stored) if kind != TEXT}
    given |= given_kinds(plans[0].columns, plans[0].categorical, options)
    text = [i for i, kind in enumerate(stored) if kind != NUMBER or given[i].type != "number"]

    def attempt() -> Any:
        try:
            return _read(comm, files, plans, text)
        except ValueError as error:
            return str(error)

    table = all_or_raise(comm, attempt)
    for failure in filter(None, comm.allgather(table if isinstance(table, str) else None)):
        raise ValueError(failure)  # the file's first, in the same words on all ranks
    for i in sorted({*text} - {*given}):  # text such as 02134 was stored as text on purpose
        codes = any(matches(chunk.dictionary, "0[0-9]+").any() for chunk in table.text[i])
        if comm.allreduce(codes, "or"):
            given[i] = CATEGORY
    return typed(comm, table, given, options)
