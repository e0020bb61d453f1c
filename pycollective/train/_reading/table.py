"""Gives a table's cells their types, and joins them as an array or a DataFrame."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import text_array
from pycollective.train._reading import kinds, spellings
from pycollective.train._reading.cells import LABEL, BadCell, RawTable, TextColumn
from pycollective.train._reading.columns import NUMBER, Kind, TableColumns
from pycollective.train._reading.numbers import Numbers
from pycollective.train._reading.shard import ReadOptions, Shard


class OtherMark(Exception):
    """Some columns have another decimal mark than the plain ones were converted with."""


def given_kinds(
    columns: TableColumns, categorical: set[int], options: ReadOptions
) -> dict[int, Kind]:
    """Returns the kinds that the training data or `categorical` prescribe, by column."""
    if isinstance(options.columns, TableColumns):
        return {i: columns.kinds.get(name, NUMBER) for i, name in enumerate(columns)}
    return dict.fromkeys(categorical, Kind("category"))


def _text_labels(column: TextColumn) -> NDArray[Any]:
    words = column.values.to_pylist()
    longest = column.comm.allreduce(max(map(len, words), default=0), "max")
    return text_array([*words, " " * longest])[column.codes]  # of one dtype on all ranks


class _Converter:
    """Converts the text columns. It goes on after an error, to report the first of the file."""

    def __init__(self, comm: pc.Communicator, table: RawTable, options: ReadOptions) -> None:
        self._comm, self._table, self._options = comm, table, options
        self._errors: list[BadCell] = []
        self._numbers: dict[int, Numbers] = {}  # these wait for the decimal marks of all columns
        self.values: dict[int, Any] = {}
        self.kinds: dict[int, Kind] = {}

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except BadCell as error:
            self._errors.append(error)

    def _label(self, column: TextColumn) -> None:
        options, empty = self._options, column.is_any_of([""])
        if options.labelled and column.count(empty)[0]:
            raise BadCell(column.first(empty), "the label is empty.")
        if options.labelled and not options.text_labels:
            numbers = Numbers(column)
            if not kinds.labels_are_text(numbers):
                self._numbers[LABEL], self.kinds[LABEL] = numbers, NUMBER
                return
            column.unify_case()
        self.values[LABEL] = _text_labels(column)

    def _feature(self, i: int, column: TextColumn, kind: Kind | None) -> None:
        options = self._options
        numbers = Numbers(column)
        kind = kind or kinds.infer(numbers, options.date_format)
        if kind.type == "category":
            if not isinstance(options.columns, TableColumns):
                kind = kinds.category_kind(column)
            known = self._table.layout.columns.categories.get(column.name)
            self.values[i] = kinds.categories(column, kind, known)
        elif kind.type == "date":
            from pycollective.train._reading import dates

            filled = ~column.is_any_of(spellings.MISSING)
            self.values[i], found = dates.convert(
                column, filled, options.date_format or kind.spelling
            )
            kind = Kind("date", found)
        elif kinds.are_booleans(numbers):
            true, false = column.is_any_of(["true"]), column.is_any_of(["false"])
            self.values[i] = np.where(true | false, true, np.nan)[column.codes]
        else:
            self._numbers[i] = numbers
        self.kinds[i] = kind

    def _decimal_marks(self) -> set[str]:
        table = self._table
        marks = {mark for numbers in self._numbers.values() for mark in numbers.marks}
        if not table.mark or not table.plain:
            return marks
        if marks - {table.mark}:
            raise OtherMark
        doubts = any(numbers.doubted and not numbers.marks for numbers in self._numbers.values())
        fractions = doubts and bool((table.numbers % 1 > 0).any())
        return marks | ({table.mark} if self._comm.allreduce(fractions, "or") else set())

    def run(self, given: dict[int, Kind]) -> None:
        table = self._table
        for i in sorted(table.text):
            layout = table.layout
            name = layout.titles[layout.label or 0] if i == LABEL else layout.columns[i]
            column = TextColumn(self._comm, name, table.text.pop(i))
            with self._noting_errors():
                if i == LABEL:
                    self._label(column)
                else:
                    self._feature(i, column, given.get(i))
        marks = self._decimal_marks()
        for i, numbers in self._numbers.items():
            with self._noting_errors():
                known = self.kinds[i].spelling
                self.values[i], mark = numbers.convert(marks, table.semicolons, known)
                self.kinds[i] = Kind("number", mark)
        if self._errors:
            raise min(self._errors, key=lambda error: error.cell[:2]).explain(self._comm, table)


def typed(
    comm: pc.Communicator, table: RawTable, given: dict[int, Kind], options: ReadOptions
) -> Shard:
    """Converts the cells. `given` has the kinds that are not to be inferred. Collective."""
    converter = _Converter(comm, table, options)
    converter.run(given)
    values, names = converter.values, table.layout.columns
    y = values.pop(LABEL, None)
    found = {i: kind for i, kind in converter.kinds.items() if i != LABEL and kind != NUMBER}
    X: Any = table.numbers
    if any(kind.type != "number" for kind in found.values()):
        import pandas as pd

        values.update(zip(table.plain, table.numbers.T, strict=True))
        X = pd.DataFrame({name: values[i] for i, name in enumerate(names)})
    elif values:
        X = np.empty((len(X), len(names)))
        X[:, table.plain] = table.numbers
        for i, numbers in values.items():
            X[:, i] = numbers
    categories = {names[i]: values[i].categories for i in found if found[i].type == "category"}
    columns = TableColumns(names, {names[i]: found[i] for i in found}, names.among, categories)
    return Shard(X, np.full(len(X), np.nan) if y is None else y, np.ones(len(X)), columns)
