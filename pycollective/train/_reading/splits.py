"""Divides the files into byte ranges, like Hadoop's input splits, and parses each row once.

A row belongs to the rank in whose range it starts. A rank guesses that its first row follows the
first line end in its range. That is wrong only inside a quoted cell, so the ranks then check that
each began where the one before it ended, and any that did not parse again.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pycollective as pc
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._reading._parsers import Parser
from pycollective.train._reading.parts import Part

P = TypeVar("P", bound=Parser)
END = 1 << 62


@dataclass
class Split:
    """A range of bytes of one file."""

    part: int
    start: int
    stop: int
    aligned: bool  # whether `start` is known to be a row's
    end: int | None = None  # of its last row, once it is parsed


class BadLine(Exception):
    """A parse error. Its arguments are the part, the lines before it in the split, and why."""


def _assign_splits(parts: list[Part], skips: Sequence[int], rank: int, size: int) -> list[Split]:
    total = sum(part.size for part in parts)
    low, high = total * rank // size, total * (rank + 1) // size
    splits, offset = [], 0
    for number, (part, skip) in enumerate(zip(parts, skips, strict=True)):
        start, stop = max(low - offset, skip), min(high - offset, part.size)
        if part.compressed:
            if low <= offset + (part.size - 1) // 2 < high:
                splits.append(Split(number, skip, END, True))
        elif start < stop:
            splits.append(Split(number, start, stop, start == skip))
        offset += part.size
    return splits


def _row_after(part: Part, offset: int) -> int:
    """Returns the first start of a line at or after `offset`."""
    at, text = offset - 1, b""
    for block in part.blocks(at):
        at, text = at + max(len(text) - 1, 0), text[-1:] + block
        if found := re.search(rb"\n|\r(?=[^\n])", text):
            return at + found.end()
    return part.size


def _parse(parser: Parser, part: Part, split: Split) -> None:
    if not split.aligned:
        split.start, split.aligned = _row_after(part, split.start), True
    at, pending, parser.line = split.start, b"", 0
    blocks = part.blocks(at)
    while at < split.stop:
        block = next(blocks, b"")
        pending += block
        # A last \r may be half of a \r\n.
        cut = max(pending.rfind(b"\n"), pending.rfind(b"\r", 0, -1)) + 1
        try:
            used = parser.feed(pending[:cut] if block else pending + b"\n", split.stop - at)
        except ValueError as error:
            raise BadLine(split.part, parser.line, str(error)) from None
        used = min(used, len(pending))
        at, pending = at + used, pending[used:]
        if not block and pending and at < split.stop:
            raise BadLine(split.part, parser.line, "a quote is opened and never closed")
        if not block:
            break
    split.end = at


class SplitReader:
    """Parses this rank's splits. `skips` has the bytes of each part that precede its rows."""

    def __init__(self, comm: pc.Communicator, parts: list[Part], skips: Sequence[int] = ()) -> None:
        self._comm, self._parts = comm, parts
        self._splits = _assign_splits(parts, skips or [0] * len(parts), comm.rank, comm.size)

    def place(self, part: int, lines: int) -> str:
        """Names the file and the line that is `lines` into this rank's split of a part."""
        start = next(split.start for split in self._splits if split.part == part)
        return f"{self._parts[part].name}, line {self._parts[part].line_number(start) + lines}"

    def parse(self, make: Callable[[], P], begin: Callable[[P, int], None] | None = None) -> P:
        """Returns a parser from `make` that has read this rank's rows. Collective.

        begin(parser, part) is called before each split.
        """
        comm, splits = self._comm, self._splits

        def attempt() -> tuple[P, str | None]:
            parser = make()
            for split in splits:
                split.end = None
            try:
                for split in splits:
                    if begin:
                        begin(parser, split.part)
                    _parse(parser, self._parts[split.part], split)
            except BadLine as bad:
                return parser, f"{self.place(*bad.args[:2])}: {bad.args[2]}."
            except ValueError as error:
                return parser, str(error)
            return parser, None

        parser, failure = all_or_raise(comm, attempt)
        while True:
            ends = [(p.part, p.start, p.end) for p in splits[:1] + splits[-1:]]
            corrections: dict[int, int] = {}
            last = None
            for rank, (theirs, error) in enumerate(comm.allgather((ends, failure))):
                if not theirs:
                    continue
                if last and last[0] == theirs[0][0] and last[2] not in (None, theirs[0][1]):
                    corrections[rank] = last[2]
                if error and not corrections:
                    raise ValueError(error)
                last = theirs[-1]
            if not corrections:
                return parser
            if comm.rank in corrections:
                splits[0].start = corrections[comm.rank]
                parser, failure = all_or_raise(comm, attempt)
            else:
                all_or_raise(comm, lambda: None)
