"""Repeats ytk-mp4j's published experiment, at 1 Gbit between network namespaces.

    python bench/network.py [collectives] [alltoall] [features] [stream] [--hosts 2 4]

It needs root and iproute2, and rewrites the named tables of docs/network.md, or all four. With
--hosts, `collectives` keeps the table's rows for other numbers of hosts. The exit status is 1 if a
target is missed.
"""

import argparse
import re

import peers
import shaped
from matplotlib.figure import Figure
from report import DOCS, Targets, figure, publish, table

from pycollective._core import openssl
from pycollective._schedules import selection

TABLES = ["collectives", "alltoall", "features", "stream"]
COLLECTIVES = [
    "gather",
    "scatter",
    "allgather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "allreduce",
]

# ytk-mp4j's milliseconds by number of hosts, as its authors published them for real 1 GbE hosts.
YTK_MP4J = {
    2: [397, 355, 445, 447, 850, 840, 955],
    4: [538, 534, 630, 618, 1149, 1237, 1230],
    6: [602, 762, 681, 731, 1533, 1561, 1529],
    8: [645, 648, 741, 749, 1449, 1431, 1641],
}


def published():
    """Returns the milliseconds in the page's table, for each number of hosts and each library."""
    results, page = {}, (DOCS / "network.md").read_text()
    for hosts, who, cells in re.findall(r"^\| (\d+): (.+?) \| (.+) \|$", page, re.M):
        times = [float(cell.replace(",", "")) for cell in cells.split("|")]
        results.setdefault(int(hosts), {})[who] = times
    return results


def with_both_settings(placement, kinds, sizes=(shaped.WHOLE_BYTES,), rounds=3):
    """Returns the milliseconds of each cell: encrypted, with encrypt=False, and Gloo's."""
    peers.install("Gloo")
    encrypted = shaped.race(placement, None, kinds, sizes, rounds, encrypt=True)
    plain = shaped.race(placement, "Gloo", kinds, sizes, rounds, encrypt=False)
    columns = (encrypted, "ours"), (plain, "ours"), (plain, "peer")
    return [[row["seconds"][who] * 1e3 for row in rows] for rows, who in columns]


def collectives(machines, targets, host_counts):
    results = published()
    for hosts in host_counts:
        encrypted, plain, gloo = with_both_settings(machines[:hosts], COLLECTIVES)
        floors = [shaped.floor(name, hosts) * 1e3 for name in COLLECTIVES]
        for name, ours, unencrypted, floor in zip(
            COLLECTIVES, encrypted, plain, floors, strict=True
        ):
            cell, limit = f"{name} on {hosts} hosts", 1.15 if hosts == 8 else 1.10
            targets.at_most(f"{cell}, encrypt=False, over the floor", unencrypted / floor, limit)
            if hosts <= shaped.MOST_ENCRYPTING_HOSTS:
                targets.at_most(f"{cell}, over the floor", ours / floor, limit)
                targets.at_most(f"{cell}, over encrypt=False", ours / unencrypted, 1.05)
        results[hosts] = {
            "pycollective": encrypted,
            "encrypt=False": plain,
            "wire floor": floors,
            "Gloo": gloo,
            "ytk-mp4j": YTK_MP4J[hosts],
        }
    lines = [
        [f"{hosts}: {who}", *map(figure, times)]
        for hosts, result in results.items()
        for who, times in result.items()
    ]
    publish("network.md", "collectives", table(["hosts", *COLLECTIVES], lines))
    errors = [
        selection.cheapest(selection.Link().prices, name, hosts, shaped.WHOLE_BYTES)[1] * 1e3 / time
        for hosts, result in results.items()
        for name, time in zip(COLLECTIVES, result["encrypt=False"], strict=True)
    ]
    span = f"from {min(errors):.2f} to {max(errors):.2f}"
    text = (
        f"For the 28 cells with `encrypt=False`, the model's time over the measured one is {span}."
    )
    publish("network.md", "fit", text)
    plot(results)


def alltoall(machines, targets):
    sizes, lines = {"16 MiB": 16 << 20, "80 MB": shaped.WHOLE_BYTES}, []
    columns = with_both_settings(machines[:4], ["alltoall"], sizes.values(), rounds=5)
    for (label, size), ours, plain, gloo in zip(sizes.items(), *columns, strict=True):
        cell, floor = f"alltoall of {label} on 4 hosts", shaped.floor("alltoall", 4, size) * 1e3
        targets.at_most(f"{cell}, over the floor", ours / floor, 1.15)
        targets.at_most(f"{cell}, over encrypt=False", ours / plain, 1.05)
        lines.append([label, *map(figure, (ours, plain, floor, gloo))])
    header = ["a rank's array", "pycollective", "encrypt=False", "wire floor", "Gloo"]
    publish("network.md", "alltoall", table(header, lines))


def stream():
    """A broadcast between two hosts is one stream in one direction."""
    lines = []
    with shaped.hosts.network(2) as machines:
        for label, encrypt in (("encrypted", True), ("encrypt=False", False)):
            rows = shaped.race(
                machines, None, ["broadcast", "allreduce"], rounds=7, encrypt=encrypt
            )
            rows += shaped.race(machines, None, ["allreduce"], [8], 7, encrypt)
            one_way, both_ways, short = (row["seconds"]["ours"] for row in rows)
            rates = [shaped.WHOLE_BYTES * 8 / seconds / 1e9 for seconds in (one_way, both_ways)]
            lines.append([label, *map(figure, (*rates, short * 1e6))])
    header = ["", "one stream, Gbit/s", "allreduce, Gbit/s each way", "allreduce of 8 B, µs"]
    library = " ".join(openssl().split()[:2])
    publish("network.md", "stream", f"{table(header, lines)}\n\nThe library was {library}.")


def plot(results):
    picture = Figure(figsize=(11, 3), layout="constrained")
    panels = picture.subplots(1, len(COLLECTIVES), sharey=True)
    for index, (axes, name) in enumerate(zip(panels, COLLECTIVES, strict=True)):
        for who, style in (
            ("pycollective", "o-"),
            ("encrypt=False", "x:"),
            ("Gloo", "o-"),
            ("ytk-mp4j", "o-"),
            ("wire floor", "k--"),
        ):
            counts = [hosts for hosts in results if who in results[hosts]]
            times = [results[hosts][who][index] for hosts in counts]
            axes.plot(counts, times, style, markersize=4, label=who)
        axes.set(title=name, xticks=list(results), xlabel="hosts")
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="ms", ylim=0)
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    picture.savefig(DOCS / "network.png", dpi=80)


def features(machines, targets):
    kinds = ["allreduce", "lz4-zeros", "lz4-random", "bfloat16", "int8", "overlap"]
    flat, zeros, noise, halves, eighths, overlap = (
        r["seconds"] for r in shaped.race(machines[:2], None, kinds)
    )
    [row] = shaped.race([host for host in machines[:2] for _ in range(2)], None, ["allreduce"])
    levels, shorter = row["seconds"]["ours"], min(overlap["allreduce"], overlap["computation"])
    targets.at_most("2 hosts of 2 ranks, over 2 of 1", levels / flat["ours"], 1.15)
    targets.at_least("speed with lz4, 95% zeros", zeros["plain"] / zeros["ours"], 3)
    targets.at_most("time with lz4, random data", noise["ours"] / noise["plain"], 1.10)
    targets.at_least("speed with bfloat16", halves["plain"] / halves["ours"], 1.8)
    targets.at_least("speed with int8", eighths["plain"] / eighths["ours"], 3.5)
    targets.at_most("computation and allreduce, over the shorter", overlap["ours"] / shorter, 1.2)
    beside = f"submitted, beside {overlap['computation'] * 1e3:.0f} ms of Python"
    lines = [
        [label, figure(ours * 1e3), figure(plain * 1e3), f"{ours / plain:.2f}"]
        for label, ours, plain in [
            ("2 ranks on each host", levels, flat["ours"]),
            ('`"lz4"`, 95% zeros', *zeros.values()),
            ('`"lz4"`, random bits', *noise.values()),
            ('`"bfloat16"`, of float32', *halves.values()),
            ('`"int8"`, of float32', *eighths.values()),
            (beside, overlap["ours"], overlap["allreduce"]),
        ]
    ]
    text = table(["allreduce of 80 MB on 2 hosts", "ms", "plain, ms", "ratio"], lines)
    publish("network.md", "features", text)


if __name__ == "__main__":
    parser, targets = argparse.ArgumentParser(usage=__doc__), Targets()
    parser.add_argument("tables", nargs="*", default=TABLES)
    parser.add_argument("--hosts", nargs="+", type=int, choices=YTK_MP4J, default=list(YTK_MP4J))
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table named {min(unknown)}")
    with shaped.network(max(YTK_MP4J)) as machines:
        if "collectives" in options.tables:
            collectives(machines, targets, options.hosts)
        for part in (alltoall, features):
            if part.__name__ in options.tables:
                part(machines, targets)
    if "stream" in options.tables:
        stream()
    targets.finish()
