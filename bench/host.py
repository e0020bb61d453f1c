"""Times the collectives on one host against MPICH, Open MPI, Intel MPI and Gloo.

    python bench/host.py

Each of those peers is timed beside pycollective on the peer's own ranks, so a ratio never spans two
runs. The best peer for a collective and size is the one against which our ratio is lowest. The
script rewrites docs/performance.md's tables, and exits with status 1 if a target is missed.
"""

import statistics

import peers
from report import DOCS, Targets, figure, publish, table

from pycollective._bootstrap import cores
from pycollective._cli.bench_cases import COLLECTIVES
from pycollective._cli.bench_report import size_text

SIZES = [8, 1 << 10, 32 << 10, 1 << 20, 16 << 20, 128 << 20]
ALLTOALL_SIZES = [8, 32 << 10, 1 << 20, 16 << 20]
INITIALS = {"MPICH": "M", "Open MPI": "O", "Intel MPI": "I", "Gloo": "G"}
CROWDED, LOOPBACK, ON_MPI = "4 ranks on 2 cores", "TCP on loopback", 'transport="mpi"'
CROWDED_ALLTOALL = f"alltoall, {CROWDED}"
NAMES = {"shared": "`comm.empty` arrays", "fresh": "new result, no `out=`"}


def ratio(row):
    return row["seconds"]["peer"] / row["seconds"]["ours"]


def measure():
    """Yields a row of timings for each peer and cell, labelled with its line of the table."""
    two_cores = ",".join(map(str, cores.affinity()[:2]))
    for peer in peers.available():
        runs = [(None, peers.race(peer, 2, "shm", [*COLLECTIVES, "shared", "fresh"], SIZES))]
        runs += [(CROWDED, peers.race(peer, 4, "shm", ["allreduce"], SIZES, BENCH_CORES=two_cores))]
        if peer in ("Open MPI", "Gloo"):
            runs += [(LOOPBACK, peers.race(peer, 2, "tcp", ["allreduce"], SIZES))]
        if peer != "Gloo":
            runs += [(ON_MPI, peers.race(peer, 2, "mpi", ["allreduce"], SIZES))]
            runs += [(None, peers.race(peer, 2, "shm", ["float", "dict", "ints"], [8]))]
            runs += [(None, peers.race(peer, 2, "shm", ["pair"], [8000]))]
            runs += [(None, peers.race(peer, 2, "shm", ["alltoall"], ALLTOALL_SIZES))]
            crowded = peers.race(peer, 4, "shm", ["alltoall"], [16 << 20], BENCH_CORES=two_cores)
            runs += [(CROWDED_ALLTOALL, crowded)]
        yield from (row | {"label": label or row["kind"]} for label, rows in runs for row in rows)


def against_best(rows, label):
    """Returns, for each size in one line of the table, the row of the best peer."""
    rows = [row for row in rows if row["label"] == label]
    sizes = sorted({row["bytes"] for row in rows})
    return {n: min((row for row in rows if row["bytes"] == n), key=ratio) for n in sizes}


def judge(rows):
    targets = Targets()
    limits = {name: [0.95] * 6 for name in COLLECTIVES} | {
        "allreduce": [3, *[1.5] * 5],
        "allgather": [*[0.95] * 5, 1],
        "shared": [0, 0, 0, 2.5, 2.5, 2.5],
        "fresh": [1] * 6,
        CROWDED: [2, 2, 2, 1, 1, 1],
        LOOPBACK: [1] * 6,
        ON_MPI: [0.67, 0, 0, 0.9, 0.9, 0.9],
        "float": [5],
        "pair": [2],
        "dict": [1],
        "ints": [1],
        "alltoall": [1] * 4,
        CROWDED_ALLTOALL: [1],
    }
    means = dict.fromkeys(COLLECTIVES, 1.5) | {"allreduce": 2, "alltoall": 1.3}
    for label, row_limits in limits.items():
        cells, name = against_best(rows, label), NAMES.get(label, label)
        for (size, row), limit in zip(cells.items(), row_limits, strict=True):
            if limit:
                targets.at_least(f"{name}, {size_text(size)}, {row['peer']}", ratio(row), limit)
        if label in means:
            mean = statistics.geometric_mean(map(ratio, cells.values()))
            targets.at_least(f"{name}, geometric mean", mean, means[label])
    return targets


def cell(row):
    times = f"{ratio(row):.{1 if ratio(row) >= 2 else 2}f}×"
    times = f"**{times}**" if ratio(row) < 1 else times
    return f"{figure(row['seconds']['ours'] * 1e6)} ({times} {INITIALS[row['peer']]})"


def tables(rows):
    def lines(labels):
        for label in labels:
            cells = against_best(rows, label).values()
            mean = statistics.geometric_mean(map(ratio, cells))
            yield [NAMES.get(label, label), *map(cell, cells), f"{mean:.1f}×"]

    sizes = [*map(size_text, SIZES), "geometric mean"]
    yield table(["2 ranks", *sizes], lines(COLLECTIVES))
    yield table(["allreduce", *sizes], lines([*NAMES, CROWDED, LOOPBACK, ON_MPI]))
    yield table(["2 ranks", *map(size_text, ALLTOALL_SIZES), sizes[-1]], lines(["alltoall"]))
    single = {
        CROWDED_ALLTOALL: f"alltoall of 16 MiB, {CROWDED}",
        "float": "`comm.allreduce(1.5)`",
        "pair": "allreduce of `(loss, grad)` with 1,000 elements",
        "dict": "broadcast of a dict of 4 settings",
        "ints": "allgather of a list of 1,000 ints",
    }
    cells = [[name, cell(*against_best(rows, label).values())] for label, name in single.items()]
    yield table(["call", "µs"], cells)
    versions = {row["peer"]: row["version"] for row in rows}
    yield "; ".join(f"{INITIALS[name]}: {name}, {one}" for name, one in versions.items()) + "."


def plot(rows):
    from matplotlib.figure import Figure  # the scripts that import this one do not need it

    picture = Figure(figsize=(11, 5.5), layout="constrained")
    panels = picture.subplots(2, 4, sharex=True, sharey=True).ravel()
    for axes, label in zip(panels, [*COLLECTIVES, CROWDED], strict=True):
        for peer in peers.available():
            line = [ratio(row) for row in rows if (row["label"], row["peer"]) == (label, peer)]
            axes.plot(SIZES, line, "o-", markersize=4, label=peer)
        axes.axhline(1, color="black", linewidth=1)
        title = label if label in COLLECTIVES else f"allreduce, {label}"
        axes.set(title=title, xscale="log", yscale="log", ylim=(0.5, 100))
        axes.set_xticks(SIZES, map(size_text, SIZES), rotation=45)
        axes.set_yticks(ticks := [1, 2, 5, 10, 30, 100], [f"{tick}×" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    picture.supylabel("pycollective's speed over the peer's")
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    picture.savefig(DOCS / "host.png", dpi=80)


if __name__ == "__main__":
    rows = list(measure())
    targets = judge(rows)
    publish("performance.md", "host", "\n\n".join(tables(rows)))
    plot(rows)
    targets.finish()
