"""The benchmark's results as tables and as a plot."""

from pathlib import Path
from typing import Any

from pycollective._errors import writing

_COLUMNS = (
    ("time_us", "time µs", ",.2f"),
    ("algbw_GBps", "alg GB/s", ".3f"),
    ("busbw_GBps", "bus GB/s", ".3f"),
    ("wrong", "wrong", "d"),
    ("mpi_time_us", "mpi4py µs", ",.2f"),
    ("mpi_busbw_GBps", "bus GB/s", ".3f"),
    ("mpi_wrong", "wrong", "d"),
    ("speedup", "speed-up", ".2f"),
)


def size_text(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def _setting(report: dict[str, Any]) -> str:
    parts = [
        f"{report['ranks']} rank{'s' * (report['ranks'] > 1)}",
        report["transport"],
        report["dtype"],
    ]
    parts += [report["algorithm"]] if "algorithm" in report else []
    return ", ".join(parts + ([f"against mpi4py on {report['mpi']}"] if "mpi" in report else []))


def heading(name: str, report: dict[str, Any]) -> str:
    titles = ["size", *(title for _, title, _ in _COLUMNS[: None if "mpi" in report else 4])]
    return f"\n{name}: {_setting(report)}\n" + "".join(f"{title:>11}" for title in titles)


def line(row: dict[str, Any]) -> str:
    cells = [format(row[key], style) for key, _, style in _COLUMNS if key in row]
    return "".join(f" {cell:>10}" for cell in [size_text(row["bytes"]), *cells])


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row["collective"] for row in report["results"]))
    figure = Figure(figsize=(10, 0.5 + 3 * len(names)), layout="constrained")
    figure.suptitle(_setting(report))
    contenders = {"": "pycollective", **({"mpi_": "mpi4py"} if "mpi" in report else {})}
    for name, pair in zip(names, figure.subplots(len(names), 2, squeeze=False), strict=True):
        rows = sorted(
            (r for r in report["results"] if r["collective"] == name), key=lambda r: r["bytes"]
        )
        sizes = [row["bytes"] for row in rows]
        panels = (("time_us", "time (µs)", "log"), ("busbw_GBps", "bus bandwidth (GB/s)", "linear"))
        for axes, (key, label, scale) in zip(pair, panels, strict=True):
            for prefix, contender in contenders.items():
                axes.plot(sizes, [row[prefix + key] for row in rows], "o-", label=contender)
            axes.set(title=name, xscale="log", yscale=scale, ylabel=label)
            axes.set_xticks(sizes, map(size_text, sizes), rotation=30)
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        pair[0].legend()
    with writing(path):
        figure.savefig(path)
