"""What each rank of `pycollective train` does: read, fit, save and measure."""

import argparse
import time
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_clusterer

import pycollective as pc
from pycollective import train
from pycollective._cli import output, train_columns, train_labels, train_report
from pycollective._cli.train_models import MODELS
from pycollective.train._base.arguments import is_text
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.estimator import Monitor
from pycollective.train._reading import read
from pycollective.train._reading.shard import ReadOptions, Shard
from pycollective.train._storage import archive, model_file


def read_for(model: Any, paths: list[str], comm: pc.Communicator, options: ReadOptions) -> Shard:
    """Reads data for a model. A missing value that it cannot take is named by row and column."""
    data = read(paths[0] if len(paths) == 1 else paths, comm, options)
    if not len(data.columns):
        raise ValueError(f"{paths[0]} has no features.")
    if isinstance(data.X, np.ndarray) and not model.__sklearn_tags__().input_tags.allow_nan:
        gaps = np.argwhere(np.isnan(data.X))
        before = 0
        for rows, first in comm.allgather((len(data.X), gaps[:1].tolist())):
            for row, column in first:
                raise ValueError(
                    f"{' '.join(paths)}: data row {before + row + 1} has no value in column "
                    f"{data.columns[column]!r}, and this model needs one in every cell."
                )
            before += rows
    return data


def _measure(comm: pc.Communicator, model: Any, test: Shard) -> dict[str, Any]:
    X, y, weight = test.X, test.y, test.weight
    score = model.score(X, y, weight)
    report: dict[str, Any] = {"test_rows": comm.allreduce(len(y))}
    if is_clusterer(model):
        return {**report, "inertia": -score}
    if not is_classifier(model):
        error, total = comm.allreduce((weight @ (model.predict(X) - y) ** 2, weight.sum()))
        return {**report, "r2": score, "rmse": float(np.sqrt(error / total))}
    known = np.isin(y, model.classes_)
    report.update(accuracy=score, test_rows_of_unknown_class=comm.allreduce(int((~known).sum())))
    if len(model.classes_) == 2:
        positive, weight = y == model.classes_[1], weight * known
        both = all(comm.allreduce((weight[positive].sum(), weight[~positive].sum())))
        scores = model.decision_function(X)
        report["auc"] = (
            train.roc_auc(positive, scores, comm, sample_weight=weight) if both else None
        )
    return report


def run(comm: pc.Communicator, args: argparse.Namespace) -> None:
    began, is_root = time.monotonic(), comm.rank == 0
    model = getattr(train, MODELS[args.model].estimator)(**args.parameters, comm=comm)
    model._check_parameters()
    targets = [path for path in (args.output, args.checkpoint, args.plot) if path and is_root]
    all_or_raise(comm, lambda: list(map(archive.check_writable, targets)))

    columns = args.columns and [name.strip() for name in args.columns.split(",")]
    options = ReadOptions(args.format, args.label, columns, header=args.header)
    if is_clusterer(model):
        options = all_or_raise(comm, lambda: train_columns.unlabelled(args.data, options))
    data = read_for(model, args.data, comm, options)
    options = options._replace(columns=data.columns, text_labels=is_text(data.y))
    test = read_for(model, args.test, comm, options) if args.test else None
    if options.labelled:
        train_labels.check(comm, model, data, test, args)
    report: dict[str, Any] = {"model": args.model, "ranks": comm.size}
    report.update(rows=comm.allreduce(len(data.y)), features=len(data.columns))

    resumes = args.checkpoint and args.checkpoint.exists()
    with train_report.Progress(report, model.max_iter, args.terminal_width, is_root) as progress:
        outcome = model._fit(data.X, data.y, data.weight, Monitor(progress.show, args.checkpoint))
        if not progress.curve and resumes:  # the checkpoint's run had finished
            progress.resumed(outcome.iterations)
    report.update(outcome._asdict())
    if is_classifier(model):
        report["classes"] = train_report.plain_labels(model.classes_)

    def write() -> None:
        if args.output and is_root:
            saved = model_file.Saved(model, data.columns, args.label, options.bare)
            model_file.save(args.output, saved)
        if args.plot and is_root:
            curve = progress.curve or [(outcome.iterations, outcome.objective)]
            train_report.plot(report, curve, args.plot)

    all_or_raise(comm, write)
    if test:
        report.update(_measure(comm, model, test))
    report["seconds"] = round(time.monotonic() - began, 3)
    results = train_report.as_json(report) if args.json else train_report.summary(report, args)
    all_or_raise(comm, lambda: output.write([results, "\n"] if is_root else []))
