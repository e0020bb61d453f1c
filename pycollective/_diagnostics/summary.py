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


class _Span(NamedTuple):
    """A time in which a rank waited for another, in µs."""

    start: float
    end: float
    culprit: int


class _Delays:
    """Finds how long each rank has kept the others waiting."""

    def __init__(self) -> None:
        self.members: dict[int, dict[int, int]] = defaultdict(dict)  # by communicator and rank
        self._arrivals: dict[tuple[int, int], list[tuple[float, int]]] = defaultdict(list)
        self._waits: list[tuple[Any, ...]] = []
        self._main_thread: dict[int, int] = {}

    def add(self, event: dict[str, Any], waited: float) -> None:
        args, rank, thread, start = event["args"], event["pid"], event["tid"], event["ts"]
        self._main_thread[rank] = min(self._main_thread.get(rank, thread), thread)
        if "call" in args:
            self._arrivals[args["comm"], args["call"]].append((start, rank))
        if waited:
            other = args["comm"], args.get("call"), args.get("peer"), "error" in args
            self._waits.append((rank, thread, start, start + event["dur"], waited, *other))

    def _span(
        self, start: float, end: float, waited: float, comm: int, call: Any, peer: Any, failed: bool
    ) -> _Span | None:
        """A collective waits for the last rank that arrives before it ends, or that never does."""
        if call is None:
            culprit = self.members[comm].get(peer)
            return None if culprit is None else _Span(start, start + waited, culprit)
        arrivals = self._arrivals[comm, call]
        if failed and (absent := {*self.members[comm].values()} - {one for _, one in arrivals}):
            return _Span(start, start + waited, min(absent))
        arrived, culprit = max(arrival for arrival in arrivals if arrival[0] <= end)
        return _Span(max(start, arrived - waited), arrived, culprit) if arrived > start else None

    def caused(self) -> dict[int, float]:
        """A rank that was late because it waited itself passes the blame on."""
        pending: list[tuple[tuple[int, ...], _Span]] = []  # with the ranks that it holds up
        by_rank: dict[int, list[_Span]] = defaultdict(list)
        for rank, thread, *wait in self._waits:
            if (span := self._span(*wait)) and span.culprit != rank:
                pending.append(((rank,), span))
                if thread == self._main_thread[rank]:
                    by_rank[rank].append(span)
        for own in by_rank.values():
            own.sort()
        caused: dict[int, float] = defaultdict(float)
        while pending:
            chain, (start, end, culprit) = pending.pop()
            left, own = end - start, by_rank[culprit]
            if left >= SHORTEST_FOLLOWED_US:
                first = bisect.bisect(own, start, key=lambda span: span.end)
                for span in own[first : bisect.bisect(own, end, key=lambda span: span.start)]:
                    if span.culprit not in chain:
                        part = _Span(max(start, span.start), min(end, span.end), span.culprit)
                        pending.append(((*chain, culprit), part))
                        left -= part.end - part.start
            caused[culprit] += max(left, 0)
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
