"""Turns the control plane's record of a fault into an exception that says what happened."""

from pycollective._core.callbacks import FaultRecord, Refusal
from pycollective._core.codes import Cause, Fault
from pycollective._diagnostics.signatures import Record, Signature, read
from pycollective._errors import (
    CollectiveError,
    CollectiveTimeout,
    MismatchError,
    PeerError,
    name_ranks,
)


def _title(number: int, signature: Signature | None) -> str:
    return f"{signature.call.collective} call {number}" if signature else f"call {number}"


def _mismatch(number: int, ranks: list[int], records: list[Record]) -> CollectiveError:
    sides = sorted(zip(ranks, records, strict=True), key=lambda side: side[0])
    (rank_a, a), (rank_b, b) = [(rank, read(record)) for rank, record in sides]
    for rank, record in sides:
        if isinstance(record, Refusal):
            who = f"{_title(number, a or b)}: rank {rank}"
            if record.cause == Cause.MISMATCH:
                return MismatchError(f"{who} found that {record.text}", [rank])
            return PeerError(f"{who} raised {record.text}", [rank])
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


def explain(fault: FaultRecord) -> CollectiveError:
    """The exception that every rank raises for a fault."""
    kind, cause, text, number, reporter, ranks, records = fault
    if kind == Fault.MISMATCH:
        return _mismatch(number, ranks, records)
    if kind == Fault.FORKED:
        return CollectiveError(
            "This communicator belongs to the parent process, and cannot be used after a fork."
        )
    where = f"{_title(number, read(records[0]))}: " if number else ""
    who = name_ranks(ranks)
    if kind == Fault.TIMEOUT:
        what = "had not arrived" if number else text or "had sent nothing for recv"
        return CollectiveTimeout(
            f"{where}{who} {what} when rank {reporter}'s timeout ran out.", ranks
        )
    if cause == Cause.MISMATCH and number:
        return MismatchError(f"{where}{who} found that {text}", ranks)
    needed = "making this call" if number else f"sending what rank {reporter} waits for in recv"
    events = {
        Fault.DIED: "died: it was killed, or it crashed. Its own output may say why.",
        Fault.DISCONNECTED: f"was lost: its connection with rank {reporter} is broken"
        f"{f' ({text})' if text else ''}. It was killed or crashed, or the network parted them.",
        Fault.SILENT: f"was cut off: rank {reporter} heard no heartbeat from it for "
        "silence_timeout. Its process is stopped, or its host or network is down.",
        Fault.LEFT: f"closed its communicator or exited without {text or needed}.",
        Fault.NO_DESCRIPTORS: "has run out of file descriptors. Raise the limit with ulimit -n.",
        Fault.FAILED: f"failed: {'MismatchError: ' * (cause == Cause.MISMATCH)}{text}",
    }
    return PeerError(f"{where}{who} {events[kind]}", ranks)
