"""Repeats ytk-mp4j's published experiment, at 1 Gbit between network namespaces.

    python bench/network.py    # as root, with iproute2

It rewrites docs/network.md's tables. The exit status is 1 if a target is missed.
"""

import peers
import shaped
from matplotlib.figure import Figure
from report import DOCS, Targets, figure, publish, table

from pycollective._schedules import selection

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


def collectives(machines, targets):
    """Returns the milliseconds for each number of hosts and each library."""
    results, errors = {}, []
    for hosts, published in YTK_MP4J.items():
        rows = shaped.race(machines[:hosts], "Gloo", COLLECTIVES)
        ours, gloo = ([row["seconds"][who] * 1e3 for row in rows] for who in ("ours", "peer"))
        floors = [shaped.floor(name, hosts) * 1e3 for name in COLLECTIVES]
        for name, time, floor in zip(COLLECTIVES, ours, floors, strict=True):
            limit = 1.15 if hosts == 8 else 1.10
            targets.at_most(f"{name} on {hosts} hosts, over the floor", time / floor, limit)
            model = selection.cheapest(selection.Link().prices, name, hosts, shaped.WHOLE_BYTES)[1]
            errors.append(model * 1e3 / time)
        results[hosts] = {
            "pycollective": ours,
            "wire floor": floors,
            "Gloo": gloo,
            "ytk-mp4j": published,
        }
    lines = [
        [f"{hosts}: {who}", *map(figure, times)]
        for hosts, result in results.items()
        for who, times in result.items()
    ]
    publish("network.md", "collectives", table(["hosts", *COLLECTIVES], lines))
    span = f"from {min(errors):.2f} to {max(errors):.2f}"
    text = f"For the 28 cells measured above, the model's time over the measured one is {span}."
    publish("network.md", "fit", text)
    return results


def alltoall(machines, targets):
    sizes, lines = {"16 MiB": 16 << 20, "80 MB": shaped.WHOLE_BYTES}, []
    rows = shaped.race(machines[:4], "Gloo", ["alltoall"], sizes.values(), rounds=5)
    for label, row in zip(sizes, rows, strict=True):
        ours, gloo, floor = *row["seconds"].values(), shaped.floor("alltoall", 4, row["bytes"])
        targets.at_most(f"alltoall of {label} on 4 hosts, over the floor", ours / floor, 1.15)
        lines.append([label, *(figure(seconds * 1e3) for seconds in (ours, floor, gloo))])
    publish(
        "network.md",
        "alltoall",
        table(["a rank's array", "pycollective", "wire floor", "Gloo"], lines),
    )


def plot(results):
    picture = Figure(figsize=(11, 3), layout="constrained")
    panels = picture.subplots(1, len(COLLECTIVES), sharey=True)
    for index, (axes, name) in enumerate(zip(panels, COLLECTIVES, strict=True)):
        for who, style in (
            ("pycollective", "o-"),
            ("Gloo", "o-"),
            ("ytk-mp4j", "o-"),
            ("wire floor", "k--"),
        ):
            times = [result[who][index] for result in results.values()]
            axes.plot(list(results), times, style, markersize=4, label=who)
        axes.set(title=name, xticks=list(results), xlabel="hosts")
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="ms", ylim=0)
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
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
    peers.install("Gloo")
    targets = Targets()
    with shaped.network(max(YTK_MP4J)) as machines:
        plot(collectives(machines, targets))
        alltoall(machines, targets)
        features(machines, targets)
    targets.finish()
