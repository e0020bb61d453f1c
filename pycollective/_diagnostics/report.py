"""Says on stderr, once for all the ranks concerned, that a wait has been long and who causes it."""

import contextlib
import sys
import threading
from collections import defaultdict

from pycollective._bootstrap.job import Job
from pycollective._core import users_line
from pycollective._diagnostics import answering
from pycollective._diagnostics.survey import Client
from pycollective._diagnostics.waits import SETTLED_SECONDS, Rank, Wait, deadlocks, ranks_of
from pycollective._errors import name_ranks

SURVEY_SECONDS = 1
MOST_LINES = 12  # of each kind


def describe_call(wait: Wait) -> str:
    """Such as "barrier(), call 3 of ranks 0 and 2, for rank 2"."""
    among = f" of {name_ranks(wait.members)}" if wait.members else ""
    if wait.number:
        which = f", call {wait.number}{among},"
    else:
        which = f", on the communicator{among}," if among else ""
    any_of = "" if wait.needs_all or len(wait.awaited) == 1 else "any of "
    whom = f"{any_of}{name_ranks(wait.awaited)}" if wait.awaited else "another rank"
    return f"{wait.call}{which} for {whom}"


def describe_culprit(rank: Rank) -> str:
    """Describes a rank at the end of a chain of waits."""
    who = f"Rank {rank.rank} (pid {rank.pid} on {rank.host})"
    if rank.state == "unreachable":
        return f"{who} does not answer: it is stopped, has exited, or is out of reach."
    doing = "is running code that holds the GIL" if rank.holds_gil else "is running"
    return f"{who} waits for nobody. It {doing}{f' at {rank.line}' if rank.line else ''}."


def describe_deadlock(cycle: list[Wait]) -> list[str]:
    lines = ["This looks like a deadlock, as each of these calls waits for the next:"]
    for wait in cycle:
        at = f", {'submitted ' * wait.submitted}at {wait.line}" if wait.line else ""
        lines.append(f"  rank {wait.rank} in {describe_call(wait)}{at}")
    return lines


def _describe_waits(waits: list[Wait], still: str = "") -> str:
    """Describes the ranks that wait in one call."""
    first, verb = min(waits, key=lambda wait: wait.rank), "is" if len(waits) == 1 else "are"
    who = name_ranks(sorted(wait.rank for wait in waits))
    text = f"{who} {verb} {still}waiting in {describe_call(first)}."
    if first.line:
        subject = f"Rank {first.rank}" if still or len(waits) > 1 else "It"
        text += f" {subject} {'submitted it' if first.submitted else 'is'} at {first.line}."
    return text


def _connected(ranks: list[Rank], own: Wait) -> list[Rank]:
    """The ranks that are linked to a wait by others: first those that it depends on, in order."""
    waiters: dict[int, set[int]] = defaultdict(set)
    for wait in (wait for rank in ranks for wait in rank.waits):
        for other in wait.awaited:
            waiters[other].add(wait.rank)
    order = list(dict.fromkeys([own.rank, *own.awaited]))
    seen = set(order)
    for both_ways in (False, True):
        for rank in order:  # which grows
            linked = {one for wait in ranks[rank].blocking for one in wait.awaited}
            order += sorted(new := (linked | waiters[rank] if both_ways else linked) - seen)
            seen |= new
    return [ranks[rank] for rank in order]


def _is_covered(wait: Wait, older: Wait) -> bool:
    """Does the report of an older wait tell of this one too? All ranks find the same."""
    if older.report_after is None or (older.began, older.rank) >= (wait.began, wait.rank):
        return False
    return wait.began - older.began < max(
        older.report_after - SETTLED_SECONDS, older.report_after / 2
    )


def _write_report(ranks: list[Rank], own: Wait) -> list[str]:
    concerned = _connected(ranks, own)
    waits = [own, *(wait for rank in concerned for wait in rank.waits if wait is not own)]
    if any(_is_covered(own, other) for other in waits):
        return []
    calls: dict[object, list[Wait]] = defaultdict(list)
    for wait in waits:
        calls[wait.communicator, wait.number or id(wait), tuple(wait.awaited)].append(wait)
    awaited = {rank for wait in waits for rank in wait.awaited}
    cycles = [cycle for cycle in deadlocks(ranks) if cycle[0].rank in awaited]
    in_cycles = {id(wait) for cycle in cycles for wait in cycle}
    first, *others = calls.values()
    others = [group for group in others if not in_cycles.issuperset(map(id, group))]
    lines = [_describe_waits(first, "still ")]
    lines += ["R" + _describe_waits(group)[1:] for group in others[:MOST_LINES]]
    culprits = [rank for rank in concerned if rank.rank in awaited and not rank.blocking]
    lines += map(describe_culprit, culprits[:MOST_LINES])
    lines += [line for cycle in cycles for line in describe_deadlock(cycle)]
    if max(len(others), len(culprits)) > MOST_LINES:
        lines.append(f"There are more. See them by: pycollective status {ranks[own.rank].pid}")
    return lines


def report_wait(job: Job) -> bool:
    """Reports this thread's wait, unless another's report covers it. Returns whether it did."""
    seconds, job = job.settings.report_after, answering.whole(job)
    rank, thread = job.endpoint.rank, threading.get_ident()
    try:
        with contextlib.closing(Client(job.listener, SURVEY_SECONDS)) as client:
            ranks = ranks_of(client.ask(SURVEY_SECONDS))
    except OSError:  # it has no listener, or no descriptor to spare
        line = users_line()
        lines = [f"rank {rank} is still waiting{f' at {line}' if line else ''}."]
    else:
        own = [wait for wait in ranks[rank].waits if wait.thread == thread]
        own.sort(key=lambda wait: wait.report_after is None)  # it may wait for several requests
        lines = _write_report(ranks, own[0]) if own else []
    if lines:
        sys.stderr.write(f"pycollective: after {seconds:g} s, " + "\n  ".join(lines) + "\n")
    return bool(lines)
