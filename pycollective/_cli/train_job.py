"""What each rank of `pycollective train` does: read, fit, save and measure."""

import argparse
import time
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_clusterer
from sklearn.pipeline import Pipeline, make_pipeline

import pycollective as pc
from pycollective import train
from pycollective._cli import train_columns, train_labels, train_report
from pycollective._cli.train_models import MODELS
from pycollective.train._base.arguments import is_text
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.estimator import Monitor
from pycollective.train._reading import read
from pycollective.train._reading.shard import ReadOptions, Shard
from pycollective.train._storage import archive, model_file
from pycollective.train._storage.memory import Memory


def read_paths(paths: list[str], comm: pc.Communicator, options: ReadOptions) -> Shard:
    data = read(paths[0] if len(paths) == 1 else paths, comm, options)
    if not len(data.columns):
        raise ValueError(f"{paths[0]} has no features.")
    return data


def _takes_gaps(model: Any) -> bool:
    return isinstance(model, Pipeline) or model.__sklearn_tags__().input_tags.allow_nan


def read_for(model: Any, paths: list[str], comm: pc.Communicator, options: ReadOptions) -> Shard:
    """Reads data for a model. A missing value that it cannot take is named by row and column."""
    data = read_paths(paths, comm, options)
    if isinstance(data.X, np.ndarray) and not _takes_gaps(model):
        gaps = np.argwhere(np.isnan(data.X))
        before = 0
        for rows, first in comm.allgather((len(data.X), gaps[:1].tolist())):
            for row, column in first:
                raise ValueError(
                    f"{' '.join(paths)}: data row {before + row + 1} has no value in column "
                    f"{data.columns[column]!r}. This model needs one in every cell, as its "
                    "training data had."
                )
            before += rows
    return data


def _needs_encoding(comm: pc.Communicator, estimator: Any, X: Any) -> bool:
    """Whether a table has text, dates or gaps that the estimator cannot take. Collective."""
    own = hasattr(X, "columns") or (isinstance(X, np.ndarray) and bool(np.isnan(X).any()))
    return bool(comm.allreduce(own, "or")) and not _takes_gaps(estimator)


def _measure(comm: pc.Communicator, model: Any, X: Any, y: Any, weight: Any) -> dict[str, Any]:
    score = model.score(X, y, weight)
    report: dict[str, Any] = {"test_rows": comm.allreduce(len(y))}
    if is_clusterer(model):
        return {**report, "inertia": -score}
    if not is_classifier(model):
        error, total = comm.allreduce((weight @ (model.predict(X) - y) ** 2, weight.sum()))
        return {**report, "r2": score, "rmse": float(np.sqrt(error / total))}
    known = np.isin(y, model.classes_)
    report.update(accuracy=score, test_rows_of_unknown_class=comm.allreduce(int((~known).sum())))
    if hasattr(model, "predict_proba"):
        report["log_loss"] = None
        if comm.allreduce(float(weight[known].sum())):
            given = {"sample_weight": weight[known], "labels": model.classes_}
            table = model.predict_proba(X)[known]
            report["log_loss"] = train.log_loss(y[known], table, comm, **given)
    if len(model.classes_) == 2:
        positive, weight = y == model.classes_[1], weight * known
        both = all(comm.allreduce((weight[positive].sum(), weight[~positive].sum())))
        scores = model.decision_function(X)
        report["auc"] = (
            train.roc_auc(positive, scores, comm, sample_weight=weight) if both else None
        )
    return report


def run(
    comm: pc.Communicator,
    args: argparse.Namespace,
    began: float,
    curve: list[tuple[int, float]],
    memory: Memory | None = None,
) -> str:
    """Returns what this rank is to print. It adds each iteration's objective to `curve`."""
    is_root = comm.rank == 0
    shape = {
        "--model": args.model,
        "--test": bool(args.test),
        "--validation": bool(args.validation),
    }
    require_same(comm, "train", {**shape, "--columns": args.columns, **args.parameters})
    model = getattr(train, MODELS[args.model].estimator)(**args.parameters, comm=comm)
    model._check_parameters()
    targets = [path for path in (args.output, args.checkpoint, args.plot) if path and is_root]
    all_or_raise(comm, lambda: list(map(archive.check_writable, targets)))

    options = ReadOptions(args.format, args.label, args.columns or None, args.header)
    shared = ("drop", "categorical", "date_format", "hash_bits", "min_count")
    options = options._replace(**{name: getattr(args, name) for name in shared})
    if is_clusterer(model):
        options = all_or_raise(comm, lambda: train_columns.unlabelled(args.data, options))
    data = read_paths(args.data, comm, options)
    data, identifiers = train_columns.without_identifiers(comm, data, args)
    encoder = train.TableEncoder(comm=comm) if _needs_encoding(comm, model, data.X) else None
    whole = make_pipeline(encoder, model) if encoder else model

    options = options._replace(columns=data.columns, text_labels=is_text(data.y))
    given = {"test": args.test, "validation": args.validation}
    others = {name: read_for(whole, paths, comm, options) for name, paths in given.items() if paths}
    if options.labelled:
        train_labels.check(comm, model, data, others, args)
        others = {name: train_labels.spelled_alike(comm, one, data) for name, one in others.items()}
    report: dict[str, Any] = {"model": args.model, "ranks": comm.size}
    report.update(rows=comm.allreduce(len(data.y)), features=len(data.columns))
    report.update(left_out=identifiers, encoded=encoder is not None)

    X = encoder.fit_transform(data.X) if encoder else data.X
    held = others.get("validation")
    validation = (held.X, held.y, held.weight) if held else None
    resumes = args.checkpoint and args.checkpoint.exists()
    source = "memory" if memory and not memory.is_empty else "the checkpoint"
    progress = train_report.Progress(report, model.max_iter, args.terminal_width, is_root, source)

    def show(iteration: int, objective: float) -> None:
        curve.append((iteration, objective))
        progress.show(iteration, objective)

    with progress:
        monitor = Monitor(show, args.checkpoint, validation, memory)
        outcome = model._fit(X, data.y, data.weight, monitor)
        if not progress.last and resumes:  # the checkpoint's run had finished
            progress.resumed(outcome.iterations)
    report.update(outcome._asdict())
    if is_classifier(model):
        report["classes"] = train_report.plain_labels(model.classes_)

    def write() -> None:
        if args.output and is_root:
            saved = model_file.Saved(whole, data.columns, args.label, options.bare)
            model_file.save(args.output, saved)
        if args.plot and is_root:
            train_report.plot(report, curve or [(outcome.iterations, outcome.objective)], args.plot)

    all_or_raise(comm, write)
    if test := others.get("test"):
        X = all_or_raise(comm, lambda: encoder.transform(test.X) if encoder else test.X)
        report.update(_measure(comm, model, X, test.y, test.weight))
    report["seconds"] = round(time.monotonic() - began, 3)
    results = train_report.as_json(report) if args.json else train_report.summary(report, args)
    return f"{results}\n" if is_root else ""
