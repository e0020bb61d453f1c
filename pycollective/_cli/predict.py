"""Print a saved model's prediction for each row of a data file."""

import argparse
from pathlib import Path
from typing import Any

import pycollective as pc
from pycollective._cli import failures, output, train

BATCH_ROWS = 1 << 16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a file from train --output")
    train.configure_data(parser)
    parser.add_argument("--id", metavar="COLUMN", help="print CSV, with this column first")
    parser.add_argument(
        "--probability",
        action="store_true",
        help="print the second class's probability; with more classes, each one's, in sorted order",
    )


def main(args: argparse.Namespace) -> int:
    train.require_extra()
    comm = pc.init()
    return failures.on_all_ranks(comm, "predict", lambda: _predict(comm, args))


def _lines(model: Any, X: Any, ids: Any, args: argparse.Namespace) -> str:
    from pycollective._cli.train_report import plain_labels

    if args.probability:
        table = model.predict_proba(X)
        rows = (table[:, 1:] if table.shape[1] == 2 else table).tolist()
    else:
        found = model.predict(X)
        rows = [[x] for x in plain_labels(found)] if found.ndim == 1 else found.tolist()
    if args.id is not None:
        return output.as_csv([name, *row] for name, row in zip(ids, rows, strict=True))
    # One line for each row, even if a class's name has several.
    return "".join(" ".join("\t".join(map(str, row)).splitlines()) + "\n" for row in rows)


def _columns(saved: Any) -> Any:
    """Returns the columns to read. Of a DataFrame's, only the model knows which held text."""
    import pandas as pd

    from pycollective.train._reading.columns import Kind, TableColumns

    first = saved.estimator
    if saved.columns is None:
        return list(range(first.n_features_in_))
    while hasattr(first, "steps"):
        first = first.steps[0][1]
    if type(saved.columns) is not list:
        return saved.columns
    types, known = ["number"] * len(saved.columns), {}
    if hasattr(first, "kinds_"):
        types = [kind.replace("empty", "category") for kind in first.kinds_]
        sources = zip(first._sources(), first.categories_, strict=True)
        known = {j: [*filter(None, values)] for (j, part), values in sources if not part}
    elif hasattr(first, "_known_features"):
        features = first._known_features()
        known = {j: v for j, v in features.categories.items() if v and isinstance(v[0], str)}
        types = [
            "date" if j in features.dates else "category" if j in known else "number"
            for j in range(len(types))
        ]
    elif hasattr(first, "transform") and first is not saved.estimator:
        return saved.columns  # another transformer, which may take anything
    whole = {j for j, values in known.items() if all(v.lstrip("-").isdecimal() for v in values)}
    kinds = {name: Kind(types[j], "whole" * (j in whole)) for j, name in enumerate(saved.columns)}
    categories = {saved.columns[j]: pd.Index(values) for j, values in known.items()}
    return TableColumns(saved.columns, kinds, categories=categories)


def _read(comm: pc.Communicator, saved: Any, args: argparse.Namespace) -> tuple[Any, Any]:
    """Returns this rank's rows as the model was fitted to them, and their ids."""
    import pandas as pd

    from pycollective._cli.train_job import read_for
    from pycollective.train._reading.columns import TableColumns
    from pycollective.train._reading.shard import ReadOptions

    model, nameless = saved.estimator, saved.columns is None
    options = ReadOptions(
        args.format,
        saved.label if args.label is None else args.label,
        _columns(saved),
        args.header,
        date_format=args.date_format,
        labelled=False,
        identifier=args.id,
        has_label=args.label is not None,
        bare=saved.bare or nameless,
    )
    data = read_for(model, args.data, comm, options)
    if not isinstance(data.columns, TableColumns):
        if nameless:
            raise ValueError(
                f"{args.model} does not say what its columns are. Save it with columns=."
            )
    elif hasattr(model, "feature_names_in_") and not isinstance(data.X, pd.DataFrame):
        return pd.DataFrame(data.X, columns=model.feature_names_in_), data.y
    return data.X, data.y


def _predict(comm: pc.Communicator, args: argparse.Namespace) -> None:
    from pycollective.train._base.consistency import all_or_raise
    from pycollective.train._storage import model_file

    saved = all_or_raise(comm, lambda: model_file.load(args.model))
    model = saved.estimator
    if not hasattr(model, "predict_proba" if args.probability else "predict"):
        lacking = "probabilities" if args.probability else "predictions"
        raise ValueError(f"{args.model} holds a model that gives no {lacking}.")
    X, ids = _read(comm, saved, args)
    batches = [slice(start, start + BATCH_ROWS) for start in range(0, len(ids), BATCH_ROWS)]
    texts = comm.gather(
        all_or_raise(comm, lambda: [_lines(model, X[b], ids[b], args) for b in batches])
    )
    all_or_raise(comm, lambda: output.write(text for theirs in texts or () for text in theirs))
