"""Works out from a survey's answers which rank waits for which, and finds the deadlocks."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from pycollective._core import frames, parse_signature
from pycollective._diagnostics import signatures
from pycollective._diagnostics.survey import Answers

# Ranks answer at different moments, so younger waits may seem to form a cycle that never existed.
SETTLED_SECONDS = 0.1

_ONE_WAY = ("broadcast", "scatter", "reduce", "scan")  # a rank may not need all the others


class Wait(NamedTuple):
    """One thread's wait. Ranks are those of the whole job."""

    rank: int
    thread: int
    call: str  # as the user would write it
    communicator: int
    members: list[int]  # of the communicator, unless that has all ranks
    number: int  # of a collective; else 0
    awaited: list[int]
    needs_all: bool  # else any one of them can end it
    blocked: bool  # by a call that they have yet to make, and not by the network
    seconds: float
    began: float  # by its host's wall clock
    report_after: float | None  # None if it has not reported and will not
    line: frames.Line | None
    submitted: bool


class Rank(NamedTuple):
    rank: int
    host: str
    pid: int
    state: str  # "running", "waiting" or "unreachable"
    line: frames.Line | None
    holds_gil: bool
    waits: list[Wait]  # of all its threads, oldest first
    blocking: list[Wait]  # those that keep it from running


def _line(place: dict[str, Any]) -> frames.Line | None:
    if not place.get("line"):
        return None
    distance, file, number = place["line"]
    return frames.Line(distance, file, number, b"")


def _message_call(wait: dict[str, Any]) -> str:
    names_a_rank = wait["name"].endswith(("recv", "send")) and wait["peer"] >= 0
    other = [f"{'dest' if 'sending' in wait else 'source'}={wait['peer']}"] * names_a_rank
    tag = [f"tag={wait['tag']}"] if "tag" in wait else []
    return f"{wait['name']}({', '.join(other + tag)})"


class _Communicator:
    """What the members that have answered say of one communicator."""

    def __init__(self) -> None:
        self.size = 0
        self.members: dict[int, int] = {}  # from their ranks in it
        self.entered: dict[int, int] = {}
        self.waits: list[tuple[int, dict[str, Any]]] = []

    def _peer(self, wait: dict[str, Any]) -> int | None:
        known = wait["job_peer"] if wait["job_peer"] >= 0 else None
        return self.members.get(wait["peer"], known)

    def _awaited_in_collective(self, rank: int, number: int, one_way: bool) -> list[int]:
        """Those that have not come, and the one at which the ranks in this call are held up."""
        inside = {one: self._peer(wait) for one, wait in self.waits if wait["number"] == number}
        late = {one for one, entered in self.entered.items() if entered < number}
        last: int | None = rank
        while last in inside:
            if (following := inside.pop(last)) == rank:
                return sorted(late)
            last = following
        if last is None or any(one == last and w["number"] == number for one, w in self.waits):
            return sorted(late)
        return [last] if one_way else sorted(late | {last})

    def resolve(self, identity: int, answers: Answers) -> Iterator[Wait]:
        whole = self.size >= len(answers.processes)
        members = [] if whole else sorted(self.members.values())
        shared: dict[int, list[int]] = {}  # by call, where all ranks wait for the same ones
        for rank, wait in self.waits:
            number, peer = wait["number"], self._peer(wait)
            awaited, call = [] if peer is None else [peer], _message_call(wait)
            blocked = bool(awaited)
            if number:
                signature = signatures.read(parse_signature(bytes.fromhex(wait["signature"])))
                one_way = signature is not None and signature.call.collective in _ONE_WAY
                if one_way or number not in shared:
                    shared[number] = self._awaited_in_collective(rank, number, one_way)
                call, blocked = str(signature or "a refused call"), bool(shared[number])
                awaited = shared[number] or awaited
            elif wait["peer"] < 0:
                awaited = sorted(set(self.members.values()) - {rank})
                blocked = len(self.members) == self.size > 1
            places = answers.places.get(rank, {})
            place = places.get(wait["thread"], {})
            if number and not place.get("line"):  # it is the native worker's
                place = places.get(identity, {})
            line, silent = _line(place), "report_after" not in wait or rank not in answers.places
            yield Wait(
                rank=rank,
                thread=wait["thread"],
                call=call,
                communicator=identity,
                members=members,
                number=number,
                awaited=awaited,
                needs_all=wait["peer"] >= 0,
                blocked=blocked and wait["age"] / 1e6 >= SETTLED_SECONDS,
                seconds=(wait["age"] + wait["earlier"]) / 1e6,
                began=wait["began"] / 1e6,
                report_after=None if silent else wait["report_after"] / 1e6,
                line=line,
                submitted=place.get("submitted", False),
            )


def _is_idle_server(wait: Wait, main: int) -> bool:
    """Is it a thread of our own that waits for any request, as the parameter server's does?"""
    ours = wait.line is None or wait.line.distance >= frames.Distance.TRAINER
    return ours and not wait.needs_all and wait.thread != main


def _rank(rank: int, answers: Answers, waits: list[Wait]) -> Rank:
    host, pid = answers.processes[rank]
    if rank not in answers.progress:
        return Rank(rank, host, pid, "unreachable", None, False, [], [])
    main, places = answers.progress[rank]["thread"], answers.places.get(rank, {})
    waits = sorted((w for w in waits if not _is_idle_server(w, main)), key=lambda w: w.began)
    blocking, place = [wait for wait in waits if wait.thread == main], places.get(main, {})
    if not blocking and rank in answers.places and place.get("parked", True):
        waiting = {wait.thread for wait in waits}
        working = [
            one
            for thread, one in places.items()
            if one.get("working") and one["line"] and thread not in waiting
        ]
        if working:
            place = working[0]
        else:  # the thread that serves requests has no line, but the one that waits for them has
            blocking = waits = [w if w.line else w._replace(line=_line(place)) for w in waits]
    state, line = ("waiting", blocking[0].line) if blocking else ("running", None)
    holds_gil = rank not in answers.places
    return Rank(rank, host, pid, state, line or _line(place), holds_gil, waits, blocking)


def ranks_of(answers: Answers) -> list[Rank]:
    communicators: dict[int, _Communicator] = defaultdict(_Communicator)
    for rank, progress in answers.progress.items():
        for monitor in progress["monitors"]:
            one = communicators[monitor["id"]]
            one.size, one.members[monitor["rank"]] = monitor["size"], rank
            one.entered[rank] = monitor["entered"]
            one.waits += [(rank, wait) for wait in monitor["waits"]]
    waits: list[list[Wait]] = [[] for _ in answers.processes]
    for identity, communicator in communicators.items():
        for wait in communicator.resolve(identity, answers):
            waits[wait.rank].append(wait)
    return [_rank(rank, answers, own) for rank, own in enumerate(waits)]


def deadlocks(ranks: list[Rank]) -> list[list[Wait]]:
    """Finds cycles in which each wait is for the next, and no rank outside can end it."""
    stuck = {one.rank for one in ranks if one.blocking}

    def is_stuck(wait: Wait) -> bool:
        if wait.needs_all:
            return wait.blocked and not stuck.isdisjoint(wait.awaited)
        return wait.blocked and stuck.issuperset(wait.awaited)

    while free := {rank for rank in stuck if not all(map(is_stuck, ranks[rank].blocking))}:
        stuck -= free
    cycles: list[list[Wait]] = []
    seen: set[int] = set()
    for rank in sorted(stuck):
        path: list[int] = []
        while rank not in seen:
            seen.add(rank)
            path.append(rank)
            rank = min(stuck.intersection(ranks[rank].blocking[0].awaited))
        if rank in path:
            cycles.append([ranks[one].blocking[0] for one in path[path.index(rank) :]])
    return cycles
