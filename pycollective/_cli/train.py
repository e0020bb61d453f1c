"""Train a model on a data file."""

import argparse
import importlib.util
import os
import sys
import time
from pathlib import Path

import pycollective as pc
from pycollective._bootstrap import cores, launchers, settings, supervisor_link
from pycollective._cli import failures, output, run, train_models
from pycollective._cli.arguments import UsageError, names, positive

MOST_DEFAULT_RANKS = 8


def configure_data(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="a file, a folder of parts or a glob")
    add(
        "--format",
        choices=["libsvm", "csv", "tsv", "parquet", "ytk"],
        help="default: told from the content",
    )
    add("--header", action=argparse.BooleanOptionalAction, help="default: told from the content")
    add("--label", metavar="COLUMN", help="a table's label column: a name, or a position from 0")
    add("--date-format", metavar="F", help="for ambiguous dates, as in %%d/%%m/%%Y")


def configure(parser: argparse.ArgumentParser) -> None:
    configure_data(parser)
    add = parser.add_argument
    add("--columns", metavar="A,B,...", type=names, help="the features (default: all but ids)")
    add("--drop", metavar="A,B,...", type=names, help="columns to leave out")
    add("--categorical", metavar="A,B,...", type=names, help="columns to take for categories")
    add("--hash-bits", metavar="B", type=positive, help="hash named features into 2**B columns")
    add("--min-count", metavar="N", type=positive, default=1, help="the fewest rows of a feature")
    add("--model", choices=train_models.MODELS, help="default: logistic, if the labels are classes")
    add("-n", type=positive, help="the number of ranks (default: the usable cores, up to 8)")
    add("--test", metavar="DATA", nargs="+", help="data to measure the model on")
    add("--validation", metavar="DATA", nargs="+", help="data that decides when the trees stop")
    add("--output", metavar="MODEL", type=Path, help="where to save the model")
    add("--checkpoint", metavar="FILE", type=Path, help="save progress here, and resume from it")
    add("--plot", metavar="FILE", type=Path, help="draw the loss curve, as PNG, SVG or PDF")
    add("--json", action="store_true", help="print the results as one JSON object")
    add("--terminal-width", type=int, help=argparse.SUPPRESS)  # ranks see only a pipe
    train_models.configure(parser)


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("scipy", "sklearn", "pandas", "pyarrow"))):
        raise UsageError("this needs more packages: pip install scikit-learn pandas pyarrow")


def _check(args: argparse.Namespace) -> None:
    require_extra()
    args.model_given, args.model = bool(args.model), args.model or "logistic"
    args.parameters = train_models.parameters(args)
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {args.plot} must end in .png, .svg or .pdf.")
    taken = {
        Path(path).resolve() for path in (*args.data, *(args.test or ()), *(args.validation or ()))
    }
    for option in ("output", "checkpoint", "plot"):
        if path := getattr(args, option):
            if path.resolve() in taken:
                raise UsageError(f"--{option} {path} would overwrite another file of this command.")
            taken.add(path.resolve())


def _heal(args: argparse.Namespace) -> int:
    from pycollective._cli.train_healing import Healing

    if supervisor_link.is_newcomer():  # so that the members need not wait for scikit-learn
        importlib.import_module("pycollective._cli.train_job")
    try:
        status, results = Healing(args).run()
    except pc.CollectiveError as error:
        print(f"pycollective train: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    output.write([results])  # only now, when no loss can make the ranks come by here again
    return status


def main(args: argparse.Namespace) -> int:
    _check(args)
    if args.terminal_width is None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        args.terminal_width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    launch, size = launchers.detect(), args.n or min(cores.usable(), MOST_DEFAULT_RANKS)
    if launch is None and size > 1:
        width = f"--terminal-width={args.terminal_width or 0}"
        return run.launch(size, ["-m", "pycollective", "train", width, *args.words[1:]])
    heals = launch and not launch.has_mpi and settings.resolve().transport != "mpi"
    ranks = launch.size if launch and heals else pc.init().size
    if launch and ranks and args.n not in (None, ranks):
        raise UsageError(
            f"-n {args.n} contradicts the {ranks} ranks that {launch.launcher} started."
        )
    if heals:
        return _heal(args)
    comm = pc.init()
    from pycollective._cli import train_job  # scikit-learn takes a second to import
    from pycollective.train._base.consistency import all_or_raise

    def job() -> None:
        results = train_job.run(comm, args, time.monotonic(), [])
        all_or_raise(comm, lambda: output.write([results]))

    return failures.on_all_ranks(comm, "train", job)
