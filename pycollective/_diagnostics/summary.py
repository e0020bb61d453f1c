"""Reads a trace, and finds the lines that cost most and the rank that the others wait for."""

import bisect
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

HEAD = b'{"traceEvents":[\n'
SHORTEST_FOLLOWED_US = 100  # a shorter wait is not followed beyond the rank that was late
MOST_FOLLOWED = 64  # of that rank's own waits, the latest


class TraceError(ValueError):
    pass


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """Reads a trace as we write it a line at a time, and one that was saved again as a whole."""
    with path.open("rb") as file:
        if (first := file.readline(len(HEAD))) != HEAD:
            try:
                whole = json.loads(first + file.read())
            except (ValueError, RecursionError) as error:
                raise TraceError(f"it is not JSON ({error})" if first else "it is empty") from None
            events = whole.get("traceEvents") if isinstance(whole, dict) else whole
            if not isinstance(events, list):
                raise TraceError("it has no list of traceEvents")
            yield from events
            return
        for number, line in enumerate(file, 2):
            if (text := line.strip().removesuffix(b",")) in (b"", b"]}"):
                continue
            try:
                yield json.loads(text)
            except (ValueError, RecursionError):
                if line.endswith(b"\n"):  # else the job was killed as it wrote its last event
                    raise TraceError(f"line {number} is not an event") from None


@dataclass
class _Totals:
    names: Counter[str] = field(default_factory=Counter)
    bytes: int = 0
    microseconds: float = 0
    waited: float = 0

    def add(self, event: dict[str, Any], waited: float) -> None:
        self.names[event["name"]] += 1
        self.bytes += event["args"]["bytes"]
        self.microseconds += event["dur"]
        self.waited += waited

    def row(self) -> dict[str, Any]:
        return {
            "count": self.names.total(),
            "bytes": self.bytes,
            "seconds": round(self.microseconds / 1e6, 9),
            "seconds_waiting": round(self.waited / 1e6, 9),
        }


class _Call(NamedTuple):
    """A call in which a rank waited. Times are in µs."""

    rank: int
    thread: int
    previous: float  # when its last call on this communicator ended
    start: float
    end: float
    waited: float
    communicator: int
    number: int | None  # of a collective
    peer: int | None  # of a message
    failed: bool


class _Delay(NamedTuple):
    """A rank waited for `culprit` from `start` to `end`. The two were last in step at `since`."""

    start: float
    end: float
    since: float
    culprit: int


class _Delays:
    """Finds how long each rank has kept the others waiting."""

    def __init__(self) -> None:
        self.members: dict[int, dict[int, int]] = defaultdict(dict)  # by communicator and rank
        self._arrivals: dict[tuple[int, int], list[tuple[float, int]]] = defaultdict(list)
        self._calls: list[_Call] = []
        self._ends: dict[tuple[int, int], float] = {}  # by rank and communicator
        self._collectives: dict[int, list[tuple[float, int]]] = defaultdict(list)  # by rank
        self._main_thread: dict[int, int] = {}

    def add(self, event: dict[str, Any], waited: float) -> None:
        args, rank, thread, start = event["args"], event["pid"], event["tid"], event["ts"]
        comm, end = args["comm"], start + event["dur"]
        self._main_thread[rank] = min(self._main_thread.get(rank, thread), thread)
        previous, self._ends[rank, comm] = min(self._ends.get((rank, comm), 0), start), end
        if "call" in args:
            self._arrivals[comm, args["call"]].append((start, rank))
            self._collectives[rank].append((end, comm))
        if waited:
            what = comm, args.get("call"), args.get("peer"), "error" in args
            self._calls.append(_Call(rank, thread, previous, start, end, waited, *what))

    def _in_step(self, call: _Call, culprit: int) -> float:
        """When the rank last finished a call that the culprit had a part in."""
        ends = self._collectives[call.rank]
        last = bisect.bisect(ends, (call.start,))
        for end, communicator in reversed(ends[max(last - MOST_FOLLOWED, 0) : last]):
            if end < call.previous or culprit in self.members[communicator].values():
                return max(end, call.previous)
        return call.previous

    def _delay(self, call: _Call) -> _Delay | None:
        """A collective waits for the last rank that arrives before it ends, or that never does."""
        members, start, end = self.members[call.communicator], call.start, call.start + call.waited
        if call.number is None:
            culprit = None if call.peer is None else members.get(call.peer)
        else:
            arrivals = self._arrivals[call.communicator, call.number]
            if call.failed and (absent := {*members.values()} - {rank for _, rank in arrivals}):
                culprit = min(absent)
            else:
                end, culprit = max(arrival for arrival in arrivals if arrival[0] <= call.end)
                start = max(start, end - call.waited)
        if culprit is None or end <= start:
            return None
        return _Delay(start, end, self._in_step(call, culprit), culprit)

    def caused(self) -> dict[int, float]:
        """A rank passes on as much of the blame as it has waited itself, since it was in step."""
        pending: list[tuple[tuple[int, ...], float, _Delay]] = []  # the ranks held up, and the µs
        by_rank: dict[int, list[_Delay]] = defaultdict(list)
        for ends in self._collectives.values():
            ends.sort()
        for call in self._calls:
            if (delay := self._delay(call)) and delay.culprit != call.rank:
                pending.append(((call.rank,), delay.end - delay.start, delay))
                if call.thread == self._main_thread[call.rank]:
                    by_rank[call.rank].append(delay)
        for own in by_rank.values():
            own.sort()
        caused: dict[int, float] = defaultdict(float)
        while pending:
            chain, left, (_, end, since, culprit) = pending.pop()
            own = by_rank[culprit]
            last = bisect.bisect(own, end, key=lambda delay: delay.start)
            for earlier in reversed(own[max(last - MOST_FOLLOWED, 0) : last]):
                if left < SHORTEST_FOLLOWED_US or earlier.end <= since:
                    break
                if earlier.culprit not in chain:
                    part = min(left, min(earlier.end, end) - max(earlier.start, since))
                    pending.append(((*chain, culprit), part, earlier))
                    left -= part
            caused[culprit] += left
        return caused


def summarize(events: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """What `pycollective trace --json` prints. A line's figures are summed over the ranks."""
    lines: dict[str, _Totals] = defaultdict(_Totals)
    ranks: dict[int, _Totals] = defaultdict(_Totals)
    delays = _Delays()
    try:
        for event in events:
            if event["ph"] == "X":
                waited = event["args"]["waited_us"]
                for totals in (lines[event["args"]["where"]], ranks[event["pid"]], delays):
                    totals.add(event, waited)
            elif event["name"] == "communicator":
                delays.members[event["args"]["comm"]][event["args"]["rank"]] = event["pid"]
                ranks[event["pid"]]
        caused = delays.caused()
        order = sorted(ranks)
    except (KeyError, TypeError) as error:
        lack = f"lacks {error}" if isinstance(error, KeyError) else "has another form"
        raise TraceError(f"an event {lack}, so another program wrote it") from None
    slowest = max(caused, key=caused.__getitem__, default=None)
    costliest = sorted(lines.items(), key=lambda item: -item[1].microseconds)
    return {
        "calls": [
            {"where": where or None, "call": ", ".join(sorted(totals.names)), **totals.row()}
            for where, totals in costliest
        ],
        "ranks": [
            {"rank": rank, **ranks[rank].row(), "seconds_awaited": round(caused[rank] / 1e6, 9)}
            for rank in order
        ],
        "slowest_rank": slowest,
    }
