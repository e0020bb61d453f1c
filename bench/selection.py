"""Times the default algorithm against each forced one, and fits the cost model's prices.

    python bench/selection.py host       # shared memory, loopback and MPI
    python bench/selection.py network    # as root, with iproute2

It rewrites docs/algorithms.md's tables, and prints a row for selection.PRICES beside the shipped
one. The status is 1 if the default is more than 15% slower than the best in any cell.
"""

import statistics
import sys
import timeit

import numpy as np
import peers
import shaped
from host import SIZES
from report import Targets, figure, publish, table
from scipy.optimize import nnls

from pycollective._cli.bench_cases import COLLECTIVES
from pycollective._cli.bench_report import size_text
from pycollective._schedules import selection
from pycollective._schedules.schedule import SLICE_BYTES
from pycollective._schedules.selection import PRICES, TABLE, Prices

FORCED = [f"forced.{name}" for name in COLLECTIVES]


def on_host():
    """Yields (kind of transport, number of ranks, rows of timings) for each run on this host."""
    yield "shm", 2, peers.race(None, 2, "shm", FORCED, SIZES)
    yield "shm", 4, peers.race(None, 4, "shm", FORCED[:1], SIZES)
    for transport in ("tcp", "mpi"):
        yield transport, 2, peers.race(None, 2, transport, FORCED[:1], SIZES, BENCH_ROUNDS="11")


def on_network():
    with shaped.network(8) as machines:
        for hosts in (2, 4, 6, 8):
            rows = shaped.race(machines[:hosts], None, FORCED, [16 << 20], 3)
            if hosts == 2:
                rows += shaped.race(machines[:2], None, FORCED[:1], SIZES[:4], 5)
            yield "network", hosts, rows


def forced_times(rows):
    for row in rows:
        for name, seconds in row["seconds"].items():
            if name in TABLE:
                yield TABLE[name][row["kind"].removeprefix("forced.")], row["bytes"], seconds


def fit(transport, runs):
    """Returns the cost model's prices that best explain the measured times.

    gamma is the time of an add in cache. alpha and beta give the least relative error on 2 ranks,
    where each has a core. congestion is the factor that is left unexplained on more ranks.
    """
    x = np.ones(SLICE_BYTES // 8)
    gamma = min(timeit.repeat(lambda: np.add(x, 1, out=x), number=100)) / 100 / SLICE_BYTES
    units = Prices(1, 0, 0), Prices(0, 1, 0), Prices(0, 0, gamma)
    terms = np.array(
        [
            [unit.of(algorithm, ranks, size) / seconds for unit in units]
            for ranks, rows in runs
            for algorithm, size, seconds in forced_times(rows)
            if ranks == 2
            and not (transport == "network" and 1024 < size <= 1 << 20)  # a burst distorts these
        ]
    )
    prices = Prices(*nnls(terms[:, :2], 1 - terms[:, 2])[0], gamma)
    excess = [
        seconds / prices.of(algorithm, ranks, size)
        for ranks, rows in runs
        for algorithm, size, seconds in forced_times(rows)
        if ranks == 8 and algorithm is TABLE["recursive_halving"]["allreduce"]
    ]
    return prices._replace(congestion=max([1, *excess]))


def predictions():
    ranks = [16, 64, 256, 1024, 4096]
    lines = []
    for collective in ("allreduce", "broadcast"):
        for size in (8, 1 << 20, 128 << 20):
            best = [
                selection.cheapest(selection.Link().prices, collective, count, size)
                for count in ranks
            ]
            cells = [
                f"{figure(seconds * 1e3)} {name.removeprefix('recursive_')}"
                for name, seconds in best
            ]
            lines.append([f"{collective}, {size_text(size)}", *cells])
    return table(["predicted ms, by hosts", *(f"{count:,}" for count in ranks)], lines)


def main(where):
    targets, lines, by_transport = Targets(), [], {}
    for transport, ranks, rows in {"host": on_host, "network": on_network}[where]():
        by_transport.setdefault(transport, []).append((ranks, rows))
        ratios = []
        for row in rows:
            default = row["seconds"]["ours"]
            best = min(row["seconds"].keys() - {"ours"}, key=row["seconds"].get)
            ratios.append(default / row["seconds"][best])
            what = (
                f"{row['kind'].removeprefix('forced.')}, {size_text(row['bytes'])}, {ranks} ranks"
            )
            targets.at_most(f"{what}, {transport}, over {best}", ratios[-1], 1.15)
        spread = (f"{f(ratios):.2f}" for f in (statistics.median, max))
        lines.append([f"{transport}, {ranks} ranks", len(rows), *spread])
    text = table(["default's time over the best forced", "cells", "median", "worst"], lines)
    publish("algorithms.md", where, text)
    for transport, runs in by_transport.items():
        measured = ", ".join(f"{price:.2g}" for price in fit(transport, runs))
        print(f'"{transport}": Prices({measured}); shipped: {tuple(PRICES[transport])}')
    if where == "network":
        publish("network.md", "predictions", predictions())
    targets.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
