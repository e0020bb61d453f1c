"""Dealing bytes out to the ranks, so that every row is parsed exactly once.

A row belongs to the rank in whose range it starts. A rank guesses that its first row follows the
first line end in its range. That is wrong only inside a quoted cell, so the ranks then check that
each began where the one before it ended, and any that did not parse again.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pycollective as pc
from pycollective.train._base.agreement import together
from pycollective.train._reading._parsers import Parser
from pycollective.train._reading.parts import Part

P = TypeVar("P", bound=Parser)
END = 1 << 62


@dataclass
class Piece:
    part: int
    start: int
    stop: int
    aligned: bool  # whether `start` is known to be a row's
    end: int | None = None  # of its last row, once it is parsed


class BadLine(Exception):
    """Its arguments are the part, the lines before it in the piece, and the cause."""


def _deal(parts: list[Part], skips: Sequence[int], rank: int, size: int) -> list[Piece]:
    total = sum(part.size for part in parts)
    low, high = total * rank // size, total * (rank + 1) // size
    pieces, offset = [], 0
    for number, (part, skip) in enumerate(zip(parts, skips, strict=True)):
        start, stop = max(low - offset, skip), min(high - offset, part.size)
        if part.compressed:
            if low <= offset + (part.size - 1) // 2 < high:
                pieces.append(Piece(number, skip, END, True))
        elif start < stop:
            pieces.append(Piece(number, start, stop, start == skip))
        offset += part.size
    return pieces


def _row_after(part: Part, offset: int) -> int:
    """The first start of a line at or after `offset`."""
    at, text = offset - 1, b""
    for block in part.blocks(at):
        at, text = at + max(len(text) - 1, 0), text[-1:] + block
        if found := re.search(rb"\n|\r(?=[^\n])", text):
            return at + found.end()
    return part.size


def _parse(parser: Parser, part: Part, piece: Piece) -> None:
    if not piece.aligned:
        piece.start, piece.aligned = _row_after(part, piece.start), True
    at, pending, parser.line = piece.start, b"", 0
    blocks = part.blocks(at)
    while at < piece.stop:
        block = next(blocks, b"")
        pending += block
        # A last \r may be half of a \r\n.
        cut = max(pending.rfind(b"\n"), pending.rfind(b"\r", 0, -1)) + 1
        try:
            used = parser.feed(pending[:cut] if block else pending + b"\n", piece.stop - at)
        except ValueError as error:
            raise BadLine(piece.part, parser.line, str(error)) from None
        used = min(used, len(pending))
        at, pending = at + used, pending[used:]
        if not block and pending and at < piece.stop:
            raise BadLine(piece.part, parser.line, "a quote is opened and never closed")
        if not block:
            break
    piece.end = at


class Share:
    """This rank's pieces. `skips` has the bytes of each part that precede its rows."""

    def __init__(self, comm: pc.Communicator, parts: list[Part], skips: Sequence[int] = ()) -> None:
        self._comm, self._parts = comm, parts
        self._pieces = _deal(parts, skips or [0] * len(parts), comm.rank, comm.size)

    def place(self, part: int, lines: int) -> str:
        """Names the line that is so many lines into this rank's piece of a part."""
        start = next(piece.start for piece in self._pieces if piece.part == part)
        return f"{self._parts[part].path}, line {self._parts[part].line_number(start) + lines}"

    def parse(self, make: Callable[[], P], begin: Callable[[P, int], None] | None = None) -> P:
        """Collective. begin(parser, part) is called before each piece."""
        comm, pieces = self._comm, self._pieces

        def attempt() -> tuple[P, str | None]:
            parser = make()
            for piece in pieces:
                piece.end = None
            try:
                for piece in pieces:
                    if begin:
                        begin(parser, piece.part)
                    _parse(parser, self._parts[piece.part], piece)
            except BadLine as bad:
                return parser, f"{self.place(*bad.args[:2])}: {bad.args[2]}."
            except ValueError as error:
                return parser, str(error)
            return parser, None

        parser, failure = together(comm, attempt)
        while True:
            ends = [(p.part, p.start, p.end) for p in pieces[:1] + pieces[-1:]]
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
                pieces[0].start = corrections[comm.rank]
                parser, failure = together(comm, attempt)
            else:
                together(comm, lambda: None)
