"""Converts a column of text to numbers, and settles which mark is the decimal one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from pycollective.train._base.arguments import Floats
from pycollective.train._reading import spellings
from pycollective.train._reading.cells import BadCell, Mask, TextColumn
from pycollective.train._reading.spellings import GROUPING, OTHER_MARK, SIGN

MARK_NAMES = {".": "point", ",": "comma"}
SMALL = 10  # among numbers that are all below this, a lone 1,234 may well be a mistyped 1.234


class Numbers:
    """The cells of a column that are numbers. Making one is collective."""

    def __init__(self, column: TextColumn) -> None:
        self.column = column
        fits = {mark: column.matches(spellings.number(mark)) for mark in OTHER_MARK}
        self.mask: Mask = fits["."] | fits[","]
        self._proofs = {mark: fits[mark] & ~fits[other] for mark, other in OTHER_MARK.items()}
        self._either = fits["."] & fits[","]
        self.count, points, commas = column.count(self.mask, *self._proofs.values())
        counts = column.count(*map(self._doubtful, OTHER_MARK))
        self.doubted = [mark for mark, count in zip(OTHER_MARK, counts, strict=True) if count]
        self.marks = {"."} if points else set()  # those that some cell proves to be decimal
        self.marks |= {","} if commas else set()

    def _having(self, mark: str, mask: Mask) -> Mask:
        found: Mask = mask & np.asarray(compute.match_substring(self.column.values, mark), bool)
        return found

    def _doubtful(self, mark: str) -> Mask:
        """The cells such as 1,234, in which this mark could be of either kind."""
        return self._having(mark, self._either)

    def _are_thousands(self, mark: str, file_marks: set[str]) -> bool:
        """Whether a column such as 987 and 1,230 has whole numbers.

        If it had decimals, it would have either 987,000 or 1,23.
        """
        column = self.column
        shapes = "[0-9]{1,3}", "[0-9]{4,}", f"[0-9]+[{mark}][0-9][0-9]0"
        short, long, round_ = column.count(*(column.matches(SIGN + shape) for shape in shapes))
        return bool(short and not long and (round_ or file_marks == {OTHER_MARK[mark]}))

    def _decimal_mark(self, file_marks: set[str], semicolons: bool, known: str) -> str:
        column = self.column
        if len(self.marks) > 1:
            raise self._mixed(self._proofs[","], self._proofs["."])
        if self.marks:
            return next(iter(self.marks))
        doubtful = {mark: self._doubtful(mark) for mark in OTHER_MARK}
        seen = self.doubted
        if not seen or (known and file_marks <= {known}):
            return known or "."
        if len(seen) > 1:
            raise self._mixed(doubtful[","], doubtful["."])
        mark = seen[0]
        if mark == "." and semicolons and not file_marks and self._are_thousands(mark, file_marks):
            return ","
        if OTHER_MARK[mark] not in file_marks and (mark in (".", *file_marks) or semicolons):
            return mark
        if not self._are_thousands(mark, file_marks):
            why = f"may have a decimal {MARK_NAMES[mark]} or a separator of thousands."
            column.refuse(doubtful[mark], f"{why} Save it without separators, and with a point.")
        return OTHER_MARK[mark]

    def _mixed(self, commas: Mask, points: Mask) -> BadCell:
        comma, point = self.column.first(commas), self.column.first(points)
        message = f"{comma} has a comma, but column {self.column.name!r} also has {point}"
        return BadCell(comma, f"{message} with a decimal point", point)

    def convert(self, file_marks: set[str], semicolons: bool, known: str) -> tuple[Floats, str]:
        """Returns each row's number or NaN, and the decimal mark if thousands are separated.

        `file_marks` are the decimal marks of the whole table, and `known` the training data's.
        """
        column, mark = self.column, self._decimal_mark(file_marks, semicolons, known)
        other, text = OTHER_MARK[mark], column.values.filter(self.mask)
        text = compute.replace_substring_regex(text, f"[{other}{GROUPING}]", "")
        text = compute.replace_substring(compute.replace_substring(text, "−", "-"), ",", ".")
        values = np.full(len(self.mask), np.nan)
        values[self.mask] = text.cast(pa.float64())
        column.refuse(np.isinf(values), "is not a finite number.")
        doubtful = self._doubtful(other)
        separated = self._having(other, self.mask)
        doubts, large, separators = column.count(
            doubtful, ~doubtful & (abs(values) >= SMALL), separated
        )
        if doubts and self.marks and not large and not known:
            pair = doubtful, self._proofs[mark]
            raise self._mixed(*(pair if mark == "." else pair[::-1]))
        return values[column.codes], mark if separators else ""
