"""What `pycollective train` shows: progress on standard error, and results on standard output."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pycollective._errors import writing

REDRAW_SECONDS = 0.1
LINE_SECONDS = 10
METRICS = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "log_loss": "log loss",
    "r2": "R²",
    "rmse": "RMSE",
    "inertia": "inertia",
}


def plain_labels(labels: NDArray[Any]) -> list[Any]:
    """Returns classes as a file would have them: 1 and not 1.0."""
    return [int(x) if isinstance(x, float) and x.is_integer() else x for x in labels.tolist()]


def _setting(report: dict[str, Any]) -> str:
    return (
        f"{report['model']}: {report['rows']:,} rows, {report['features']:,} features, "
        f"{report['ranks']} rank{'s' * (report['ranks'] > 1)}"
    )


class Progress:
    """Shows a bar on a terminal of `width` columns, or with no width a line now and then.

    `source` says where a fit that does not begin at the first iteration has resumed from.
    """

    def __init__(
        self,
        report: dict[str, Any],
        most: int | None,
        width: int | None,
        is_root: bool,
        source: str,
    ) -> None:
        self.last: tuple[int, float] | None = None  # the iteration, and its objective
        self._most, self._width, self._is_root, self._source = most, width, is_root, source
        self._began = self._shown = time.monotonic()
        self._write(_setting(report) + "\n")

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        if self._width and self.last:
            self._draw(None if kind else 1.0, "\n")

    def _write(self, text: str) -> None:
        if self._is_root:
            print(text, end="", file=sys.stderr, flush=True)

    def _status(self) -> str:
        iteration, objective = self.last or (0, 0.0)
        seconds = time.monotonic() - self._began
        return f"iteration {iteration:4}  objective {objective:.9g}  {seconds:.1f} s"

    def _draw(self, share: float | None, end: str) -> None:
        width, status = (self._width or 80) - 1, self._status()
        room = max(min(width - 50, 40), 5)
        if share is None:
            share = self.last[0] / self._most if self.last and self._most else 0
        full, empty = "█░" if "utf" in sys.stderr.encoding.lower() else "#-"
        bar = (full * round(room * min(share, 1))).ljust(room, empty)
        self._write(f"{bar} {status}"[:width].ljust(width) + end)

    def resumed(self, iteration: int) -> None:
        self._write(f"resumed from {self._source}, after iteration {iteration}\n")

    def show(self, iteration: int, objective: float) -> None:
        first, self.last = not self.last, (iteration, objective)
        if first and iteration > 1:
            self.resumed(iteration - 1)
        waited = time.monotonic() - self._shown
        if self._width and (first or waited > REDRAW_SECONDS):
            self._draw(None, "\r")  # the launcher passes output on at a line's end, and \r is one
        elif not self._width and (first or waited > LINE_SECONDS or _is_round(iteration)):
            self._write(self._status() + "\n")
        else:
            return
        self._shown = time.monotonic()


def _is_round(number: int) -> bool:
    return str(number).rstrip("0") in ("1", "2", "5")


def as_json(report: dict[str, Any]) -> str:
    return json.dumps(report, allow_nan=False)


def summary(report: dict[str, Any], args: argparse.Namespace) -> str:
    lines = [
        report["message"] + ("" if report["converged"] else " Raise --max-iter."),
        f"iterations {report['iterations']}",
        f"objective {report['objective']:.9g}",
    ]
    for key, name in METRICS.items():
        if key in report:
            why = "with one class" if key == "auc" else "with no known class"
            value = f"undefined, {why}" if report[key] is None else f"{report[key]:.4f}"
            lines.append(f"test {name} {value}")
    if unknown := report.get("test_rows_of_unknown_class"):
        lines.append(f"{unknown:,} test rows are of a class that the training data lacks")
    if args.output:
        lines.append(f"saved {args.output}")
    return "\n".join(lines)


def plot(report: dict[str, Any], curve: list[tuple[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    iterations, objectives = zip(*curve, strict=True)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(iterations, objectives, ".-" if len(curve) < 100 else "-")
    axes.set(title=_setting(report), xlabel="iteration", ylabel="objective")
    if max(objectives) > 10 * min(objectives) > 0:
        axes.set_yscale("log")
    axes.grid(alpha=0.3)
    with writing(path):
        figure.savefig(path)
