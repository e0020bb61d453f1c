"""From the control plane's record of a fault to an exception that says what happened."""

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from pycollective._collectives.calls import Call, describe_op
from pycollective._core.codes import COLLECTIVES, COMPRESSIONS, DTYPES, OPS, ROOTED, Word
from pycollective._errors import (
    CollectiveError,
    CollectiveTimeout,
    MismatchError,
    OutMismatchError,
    PeerError,
    name_ranks,
)
from pycollective._schedules import selection

Record = tuple[bytes, bool, bool]  # the signature, whether it was cut short, whether a refusal
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DISAGREEMENTS = (f"{MismatchError.__name__}: ", f"{OutMismatchError.__name__}: ")


class _Signature(NamedTuple):
    call: Call
    value: str

    def __str__(self) -> str:
        call, parts = self.call, [self.value] if self.value else []
        parts += [describe_op(call.op)] if call.op else []
        parts += [f"root={call.root}"] if call.collective in ROOTED else []
        parts += [f"algorithm={call.algorithm!r}"] if call.algorithm else []
        parts += [f"compress={call.compress!r}"] if call.compress else []
        return f"{call.collective}({', '.join(parts)})"


def _integers(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            yield value
            value = shift = 0


def _text(words: Iterator[int]) -> str:
    return "".join([chr(next(words)) for _ in range(next(words))])


def _describe_value(words: Iterator[int]) -> str:
    try:
        word = next(words)
        if word == Word.TUPLE:
            count = next(words)
            items = [_describe_value(words) for _ in range(min(count, 256))]
            return f"({', '.join(items[: items.index('...') + 1] if '...' in items else items)})"
        if word == Word.COUNTS:
            counts = [next(words) for _ in range(next(words))]
            return f"{_describe_value(words)} with counts={counts}"
        if word in (Word.ARRAY, Word.ROWS, Word.SPARSE):
            code = next(words)
            dtype = DTYPES[code] if code < len(DTYPES) else _text(words)
            shape = [str(next(words)) for _ in range(next(words))]
            array = f"{dtype}[{', '.join(shape if word == Word.ARRAY else [':', *shape])}]"
            return f"a Sparse of {array}" if word == Word.SPARSE else array
        return _text(words) if word == Word.NAMED else "a value" if word else "a number"
    except StopIteration:
        return "..."


def _read(record: Record) -> _Signature | None:
    data, _, refused = record
    if refused:
        return None
    try:
        options, root, *words = _integers(data)
        call = Call(
            COLLECTIVES[options & 15],
            OPS[options >> 4 & 15],
            root,
            selection.NAMES[options >> 10],
            COMPRESSIONS[options >> 8 & 3],
        )
        return _Signature(call, _describe_value(iter(words)) if words else "")
    except (ValueError, IndexError, OverflowError):  # it is no longer on record, or garbled
        return None


def _title(number: int, signature: _Signature | None) -> str:
    return f"{signature.call.collective} call {number}" if signature else f"call {number}"


def _mismatch(number: int, ranks: list[int], records: list[Record]) -> CollectiveError:
    sides = sorted(zip(ranks, records, strict=True))
    (rank_a, a), (rank_b, b) = [(rank, _read(record)) for rank, record in sides]
    for rank, (data, cut, refused) in sides:
        if refused:
            cause = data.decode(errors="ignore") + "..." * cut
            kind = MismatchError if cause.startswith(_DISAGREEMENTS) else PeerError
            return kind(f"{_title(number, a or b)}: rank {rank} raised {cause}", [rank])
    if a and b and a.call == b.call and a.value != b.value:
        what = "dtype and shape" if "[" in a.value and "[" in b.value else "kind of value"
        return MismatchError(
            f"{_title(number, a)}: rank {rank_a} passed {a.value}, but rank {rank_b} passed "
            f"{b.value}. Every rank must pass the same {what}.",
            ranks,
        )
    if a and b and a != b:
        return MismatchError(
            f"call {number}: rank {rank_a} called {a}, but rank {rank_b} called {b}. Every rank "
            "must make the same calls in the same order.",
            ranks,
        )
    known = "".join(
        f" Rank {rank} called {one}." for rank, one in ((rank_a, a), (rank_b, b)) if one
    )
    return MismatchError(
        f"call {number}: {name_ranks([rank_a, rank_b])} disagree on this call or an earlier one, "
        f"in a part that is not on record.{known}",
        ranks,
    )


def users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else "exit"


def report_wait(
    rank: int,
    peer: int,
    number: int,
    record: Record,
    calls: list[tuple[int, int]],
    seconds: float,
    origin: str | None,
) -> None:
    """`calls` has how many each rank has entered and completed. Of the ranks that wait in one
    collective, the lowest speaks for all. `origin` is where the call was submitted, if it was."""
    calls[rank] = number, number - 1
    waiting = [other for other, (entered, done) in enumerate(calls) if done < number == entered]
    late = [other for other, (entered, _) in enumerate(calls) if entered < number] or [peer]
    if number and rank != waiting[0]:
        return
    call = f"{_read(record) or 'a refused call'}, call {number}," if number else "recv"
    who = waiting if number else [rank]
    where = f"submitted it at {origin}" if origin else f"is at {users_line()}"
    sys.stderr.write(
        f"pycollective: after {seconds:g} s, {name_ranks(who)} {'is' if len(who) == 1 else 'are'} "
        f"still waiting in {call} for {name_ranks(late)}. Rank {rank} {where}.\n"
    )


def explain(
    kind: str, number: int, reporter: int, ranks: list[int], records: list[Record], text: str
) -> CollectiveError:
    """`number` is that of the call in which `reporter` found the fault, or 0 for none."""
    if kind == "mismatch":
        return _mismatch(number, ranks, records)
    if kind == "forked":
        return CollectiveError(
            "This communicator belongs to the parent process, and cannot be used after a fork."
        )
    where = f"{_title(number, _read(records[0]))}: " if number else ""
    who = name_ranks(ranks)
    if kind == "timeout":
        what = "had not arrived" if number else "had sent nothing for recv"
        return CollectiveTimeout(
            f"{where}{who} {what} when rank {reporter}'s timeout ran out.", ranks
        )
    if kind == "failed" and number and text.startswith(_DISAGREEMENTS):
        return MismatchError(f"{where}{who} found that {text.partition(': ')[2]}", ranks)
    needed = "making this call" if number else f"sending what rank {reporter} waits for in recv"
    causes = {
        "died": "died: it was killed, or it crashed. Its own output may say why.",
        "disconnected": f"was lost: its connection with rank {reporter} is broken"
        f"{f' ({text})' if text else ''}. It was killed or crashed, or the network parted them.",
        "silent": f"was cut off: rank {reporter} heard no heartbeat from it for silence_timeout. "
        "Its process is stopped, or its host or network is down.",
        "left": f"closed its communicator or exited without {needed}.",
        "descriptors": "has run out of file descriptors. Raise the limit with ulimit -n.",
        "failed": f"failed: {text}",
    }
    return PeerError(f"{where}{who} {causes[kind]}", ranks)
