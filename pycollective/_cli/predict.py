"""Print a saved model's prediction for each row of a data file."""

import argparse
from pathlib import Path
from typing import Any

import pycollective as pc
from pycollective._cli import output, train

BATCH_ROWS = 1 << 16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a file from train --output")
    train.configure_data(parser)
    parser.add_argument(
        "--probability",
        action="store_true",
        help="print the second class's probability; with more classes, each one's, in sorted order",
    )


def main(args: argparse.Namespace) -> int:
    train.require_extra()
    comm = pc.init()
    return train.on_all_ranks(comm, "predict", lambda: _predict(comm, args))


def _lines(model: Any, X: Any, probability: bool) -> str:
    from pycollective._cli.train_report import plain_labels

    if probability:
        table = model.predict_proba(X)
        rows = table[:, 1:] if table.shape[1] == 2 else table
        return "".join("\t".join(map(repr, row)) + "\n" for row in rows.tolist())
    # One line for each row, even if a class's name has several.
    return "".join(" ".join(str(x).splitlines()) + "\n" for x in plain_labels(model.predict(X)))


def _predict(comm: pc.Communicator, args: argparse.Namespace) -> None:
    from pycollective._cli.train_job import read_for
    from pycollective.train._base.consistency import all_or_raise
    from pycollective.train._reading.shard import ReadOptions
    from pycollective.train._storage import model_file

    model, columns, label, bare = all_or_raise(comm, lambda: model_file.load(args.model))
    if args.probability and not hasattr(model, "predict_proba"):
        raise ValueError(f"{args.model} holds a model that gives no probabilities.")
    label = label if args.label is None else args.label
    options = ReadOptions(
        args.format, label, columns, labelled=False, text_labels=True, header=args.header
    )
    options = options._replace(has_label=args.label is not None, bare=bare)
    X = read_for(model, args.data, comm, options).X
    batches = (X[start : start + BATCH_ROWS] for start in range(0, X.shape[0], BATCH_ROWS))
    texts = comm.gather(
        all_or_raise(comm, lambda: [_lines(model, b, args.probability) for b in batches])
    )
    all_or_raise(comm, lambda: output.write(text for theirs in texts or () for text in theirs))
