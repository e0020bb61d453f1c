"""Show what each rank of a running job is doing, and which ranks it waits for."""

import argparse
import json
from typing import Any

from pycollective._cli import output
from pycollective._cli.arguments import UsageError, positive
from pycollective._diagnostics import finding, report
from pycollective._diagnostics.waits import Rank, deadlocks, ranks_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid",
        nargs="?",
        type=positive,
        metavar="PID",
        help="of a rank on this host, or of the launcher (default: your only job here)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _as_json(ranks: list[Rank]) -> dict[str, Any]:
    rows = [
        {
            "rank": one.rank,
            "host": one.host,
            "pid": one.pid,
            "state": one.state,
            "call": one.blocking[0].call if one.blocking else None,
            "seconds": one.blocking[0].seconds if one.blocking else None,
            "waiting_for": sorted({rank for wait in one.blocking for rank in wait.awaited}),
            "where": one.line and one.line.short,
        }
        for one in ranks
    ]
    cycles = [[wait.rank for wait in cycle] for cycle in deadlocks(ranks)]
    return {"ranks": rows, "deadlocks": cycles} if cycles else {"ranks": rows}


def _as_text(ranks: list[Rank]) -> list[str]:
    rows = [["rank", "host", "pid", "state", "where", "call"]]
    for one in ranks:
        start = [str(one.rank), one.host, str(one.pid), one.state]
        if not one.blocking:
            where = one.line.short if one.line else "(holds the GIL)" * one.holds_gil
            rows.append([*start, where, ""])
        for wait in [*one.blocking, *(wait for wait in one.waits if wait not in one.blocking)]:
            if wait not in one.blocking[:1]:
                start = ["", "", "", "background"]
            call = f"{wait.seconds:.1f} s in {report.describe_call(wait)}"
            rows.append([*start, wait.line.short if wait.line else "", call])
    awaited = {rank for one in ranks for wait in one.waits for rank in wait.awaited}
    notes = [report.describe_culprit(ranks[r]) for r in sorted(awaited) if not ranks[r].blocking]
    notes += [line for cycle in deadlocks(ranks) for line in report.describe_deadlock(cycle)]
    return [*output.table(rows, "><><<<"), *([""] if notes else []), *notes]


def main(args: argparse.Namespace) -> int:
    try:
        ranks = ranks_of(finding.survey(args.pid))
    except finding.NoJobError as error:
        raise UsageError(error) from None
    output.line(json.dumps(_as_json(ranks)) if args.json else "\n".join(_as_text(ranks)))
    return 0
