"""Times the collectives against MPICH, Open MPI and Intel MPI on 2, 4, 8 and 16 ranks.

    python bench/cores.py [--seconds 420] [--ranks N ...]

By default it takes those counts for which every rank has a core. The method is that of host.py. It
prints its tables, writes them into docs/hardware.md, and exits with status 1 if a target is
missed. Each job gets an equal share of the time that is left, and a cell that it does not reach
counts as missed.
"""

import argparse
import statistics
import subprocess
import sys
import time

import peers
from host import INITIALS, against_best, cell, ratio
from report import Targets, publish, table

from pycollective._bootstrap import cores
from pycollective._cli.bench_cases import COLLECTIVES
from pycollective._cli.bench_report import size_text

RANKS = [2, 4, 8, 16]
KINDS = [*COLLECTIVES, "alltoall"]
SIZES = [8, 32 << 10, 1 << 20, 16 << 20]


def installed_mpis():
    """A machine without a network may have been given only some."""
    for name in peers.available():
        if name != "Gloo":
            try:
                peers.install(name)
            except subprocess.CalledProcessError:
                print(f"{name} could not be installed, and is left out.", file=sys.stderr)
            else:
                yield name


def measure(counts, mpis, seconds):
    """Returns the rows of each count of ranks."""
    deadline, rows = time.monotonic() + seconds, {ranks: [] for ranks in counts}
    jobs = [(ranks, name) for ranks in counts for name in mpis]
    for done, (ranks, name) in enumerate(jobs):
        share = (deadline - time.monotonic()) / (len(jobs) - done)
        limits = dict.fromkeys(
            ["MPIEXEC_TIMEOUT", "I_MPI_JOB_TIMEOUT"], f"{max(share, 0) + 15:.0f}"
        )
        try:
            found = peers.race(name, ranks, "shm", KINDS, SIZES, BENCH_SECONDS=str(share), **limits)
        except subprocess.CalledProcessError:
            print(f"The job on {name} failed or hung, and is left out.", file=sys.stderr)
            continue
        rows[ranks] += [row | {"label": row["kind"]} for row in found]
    return rows


def judge_and_tabulate(targets, ranks, rows, mpis):
    lines = []
    for kind in KINDS:
        cells = against_best(rows, kind)
        line = [kind, *(cell(cells[size]) if size in cells else "" for size in SIZES), ""]
        if cells:
            mean = statistics.geometric_mean(map(ratio, cells.values()))
            targets.at_least(f"{ranks} ranks, {kind}, geometric mean", mean, 1)
            line[-1] = f"{mean:.1f}×"
        lines.append(line)
    targets.at_least(f"{ranks} ranks, cells timed", len(rows), len(KINDS) * len(SIZES) * len(mpis))
    return table([f"{ranks} ranks", *map(size_text, SIZES), "geometric mean"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=420, help="the time to spend measuring")
    parser.add_argument("--ranks", type=int, nargs="+", help="the counts of ranks")
    options = parser.parse_args()
    counts = options.ranks or [ranks for ranks in RANKS if ranks <= cores.usable()]
    if not counts:
        sys.exit("This needs at least two cores.")
    if not (mpis := list(installed_mpis())):
        sys.exit("No MPI could be installed.")

    rows, targets = measure(counts, mpis, options.seconds), Targets()
    parts = [judge_and_tabulate(targets, ranks, rows[ranks], mpis) for ranks in counts]
    versions = {row["peer"]: row["version"] for ranks in counts for row in rows[ranks]}
    legend = "; ".join(f"{INITIALS[name]}: {name}, {one}" for name, one in versions.items())
    parts.append(f"On {cores.usable()} cores. {legend}.")
    publish("hardware.md", "cores", "\n\n".join(parts))
    targets.finish()


if __name__ == "__main__":
    main()
