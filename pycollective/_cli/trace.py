"""Sum up a trace: the lines that cost most, and the rank that the others wait for."""

import argparse
import json
from pathlib import Path
from typing import Any

from pycollective._cli import output
from pycollective._cli.arguments import UsageError
from pycollective._diagnostics.summary import TraceError, read_events, summarize

MOST_ROWS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="from run --trace FILE, or PYCOLLECTIVE_TRACE")
    parser.add_argument("--json", action="store_true", help="print JSON, with all the rows")


def _figures(row: dict[str, Any]) -> list[str]:
    times = (f"{row[name]:.3f}" for name in ("seconds", "seconds_waiting"))
    return [f"{row['count']:,}", f"{row['bytes']:,}", *times]


def _describe(summary: dict[str, Any]) -> list[str]:
    calls, slowest = summary["calls"], summary["slowest_rank"]
    if not calls:
        return ["The job made no calls."]
    names = ["calls", "bytes", "seconds", "waiting"]
    rows = [[row["where"] or "?", row["call"], *_figures(row)] for row in calls[:MOST_ROWS]]
    lines = output.table([["line", "call", *names], *rows], "<<>>>>")
    ranks = sorted(summary["ranks"], key=lambda row: -row["seconds_awaited"])
    rows = [[str(row["rank"]), *_figures(row), f"{row['seconds_awaited']:.3f}"] for row in ranks]
    lines += ["", *output.table([["rank", *names, "waited for"], *rows[:MOST_ROWS]], ">>>>>>"), ""]
    if max(len(calls), len(ranks)) > MOST_ROWS:
        lines.append(f"Each table has its first {MOST_ROWS} rows at most. --json gives them all.")
    if slowest is None:
        return [*lines, "No rank waited for another."]
    seconds = ranks[0]["seconds_awaited"]
    return [*lines, f"The others waited longest for rank {slowest}: {seconds:.3f} s in all."]


def main(args: argparse.Namespace) -> int:
    try:
        summary = summarize(read_events(args.file))
    except TraceError as error:
        raise UsageError(f"{args.file} is not a trace of a job: {error}.") from None
    output.line(json.dumps(summary) if args.json else "\n".join(_describe(summary)))
    return 0
