"""A table's cells before their types are decided, and what all ranks can ask about them together.

Every decision rests on counts over all ranks, so it is the same at any rank count.
"""

import collections
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._reading.layout import Layout

MOST_WORDS = 10_000  # of a column whose letter case is unified
LABEL = -1  # stands for `y` among the positions of X's columns
TEXT = pa.dictionary(pa.int32(), pa.string())
FEW_VALUES = 500  # up to here `re` is quicker, since Arrow compiles a pattern at every call
Mask = NDArray[np.bool_]


class RawTable(NamedTuple):
    """One rank's rows. A column that has only plain numbers on all ranks is already converted."""

    layout: Layout
    plain: list[int]
    numbers: Floats  # the `plain` columns of all rows
    text: dict[int, list[Any]]  # each other column, as Arrow arrays of type TEXT
    place: Callable[[int], str]  # names the file and the line of one of these rows
    mark: str = "."  # the decimal mark of the `plain` columns
    semicolons: bool = False  # whether they are the delimiter


class Cell(NamedTuple):
    rank: int
    row: int
    text: str

    def __str__(self) -> str:
        return repr(self.text[:60] + "..." * (len(self.text) > 60))


class BadCell(Exception):
    """Raised on all ranks alike. The message follows the cell's place, and `other`'s follows it."""

    def __init__(self, cell: Cell, message: str, other: Cell | None = None) -> None:
        self.cell, self.message, self.other = cell, message, other

    def explain(self, comm: pc.Communicator, table: RawTable) -> ValueError:
        """Collective."""

        def place(cell: Cell) -> Any:
            own = table.place(cell.row) if comm.rank == cell.rank else None
            return comm.allgather(own)[cell.rank]

        ending = f" ({place(self.other)})." if self.other else ""
        return ValueError(f"{place(self.cell)}: {self.message}{ending}")


def matches(values: Any, pattern: str) -> Mask:
    if len(values) <= FEW_VALUES:
        return np.fromiter(map(re.compile(pattern).fullmatch, values.to_pylist()), bool)
    return np.asarray(compute.match_substring_regex(values, f"^(?:{pattern})$"), bool)


def is_in(values: Any, words: Collection[str]) -> Mask:
    return np.asarray(compute.is_in(values, pa.array(list(words), values.type)), bool)


class TextColumn:
    """One rank's cells of a column, as distinct `values` and a code for each row.

    A mask has an element for each of `values`.
    """

    def __init__(self, comm: pc.Communicator, name: Any, chunks: list[Any]) -> None:
        array = pa.chunked_array(chunks, TEXT).combine_chunks()
        self.comm, self.name = comm, name
        self.values = compute.utf8_trim_whitespace(array.dictionary)
        self.codes: NDArray[np.int32] = np.asarray(array.indices)
        self._counts = np.bincount(self.codes, minlength=len(self.values))
        self._lower = compute.ascii_lower(self.values)

    def matches(self, pattern: str) -> Mask:
        return matches(self.values, pattern)

    def is_any_of(self, words: Collection[str]) -> Mask:
        """Compares with lower-case words, in any case."""
        return is_in(self._lower, words)

    def count(self, *masks: Mask) -> list[int]:
        """Returns how many rows of all ranks each mask covers. Collective."""
        own = np.array([self._counts[mask].sum() for mask in masks], np.int64)
        return list(self.comm.allreduce(own).tolist())

    def distinct(self, mask: Mask, most: int) -> int:
        """Counts the different values that the mask covers on all ranks, up to `most`."""
        own = compute.unique(self.values.filter(mask))[:most].to_pylist()
        return min(len({value for theirs in self.comm.allgather(own) for value in theirs}), most)

    def unify_case(self) -> None:
        """Respells OSLO and oslo as the commonest of their spellings on all ranks. Collective.

        It leaves codes alone, whose letter case may be all that tells them apart: values with a
        digit or of under three characters, and all those of a column with very many.
        """
        words = self.matches("[^0-9]{3,}")
        if self.distinct(words, MOST_WORDS + 1) > MOST_WORDS:
            return
        own: collections.Counter[str] = collections.Counter()
        texts = self.values.filter(words).to_pylist()
        for word, count in zip(texts, self._counts[words].tolist(), strict=True):
            own[word] += count
        counts = self.comm.allreduce(dict(own))
        usual = {word.casefold(): word for word in sorted(counts, key=lambda w: (counts[w], w))}
        if len(usual) < len(counts):
            respelled = pa.array([usual[word.casefold()] for word in texts], self.values.type)
            self.values = compute.replace_with_mask(self.values, pa.array(words), respelled)

    def first(self, mask: Mask) -> Cell:
        """Returns the first cell of all ranks that the mask covers. Collective."""
        rows = np.flatnonzero(mask[self.codes])[:1].tolist()
        own = [(row, self.values[self.codes[row]].as_py()) for row in rows]
        everyone = enumerate(self.comm.allgather(own))
        return next(Cell(rank, *cell) for rank, theirs in everyone for cell in theirs)

    def refuse(self, mask: Mask, why: str) -> None:
        """Raises BadCell for the first cell that the mask covers, if any rank has one."""
        if self.count(mask)[0]:
            cell = self.first(mask)
            raise BadCell(cell, f"{cell} in column {self.name!r} {why}")
