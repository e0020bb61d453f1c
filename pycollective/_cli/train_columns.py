"""Chooses the columns to train on: a table's identifiers are left out, and k-means has no label."""

import argparse
import dataclasses
import sys
from typing import Any

import numpy as np

import pycollective as pc
from pycollective._cli import train_identifiers
from pycollective.train._reading import first_header
from pycollective.train._reading.columns import TableColumns
from pycollective.train._reading.shard import ReadOptions, Shard

LABEL_NAMES = ("label", "target", "class")  # and not y, which here is as likely a coordinate


def unlabelled(paths: list[str], options: ReadOptions) -> ReadOptions:
    """Selects every column but the label, if one is named. Without a header none is assumed."""
    options = options._replace(labelled=False)
    table, columns = first_header(paths, options), options.columns
    if table is None or (columns is None and options.label is not None):
        return options
    header, width = table
    chosen: list[Any]
    if header:
        chosen = [name for name in header if name and name.casefold() not in LABEL_NAMES]
        bare = not columns and len(chosen) == width
        return options._replace(columns=columns or chosen, bare=bare)
    chosen = [int(name) if name.isdecimal() else name for name in columns or ()]
    for name in chosen:
        if name not in range(width):
            raise ValueError(
                f"{paths[0]} has no header, and no column {name!r}: only 0 to {width - 1}."
            )
    return options._replace(columns=chosen or list(range(width)), bare=not chosen)


def without_identifiers(
    comm: pc.Communicator, data: Shard, args: argparse.Namespace
) -> tuple[Shard, list[Any]]:
    """Leaves out the identifiers that no option asks for, and returns their names. Collective."""
    if args.columns or not isinstance(data.columns, TableColumns):
        return data, []
    asked = {name.casefold() for name in args.categorical or ()}
    found = train_identifiers.find(comm, data.X, data.columns)
    if not (found := [name for name in found if str(name).casefold() not in asked]):
        return data, []
    for name in found if comm.rank == 0 else ():
        note = f"Column {name!r} only identifies rows, so it is left out. --columns can keep it."
        print(note, file=sys.stderr, flush=True)
    columns = data.columns.without(found)
    if isinstance(data.X, np.ndarray):
        X = data.X.compress([name not in found for name in data.columns], axis=1)
    elif all(kind.type == "number" for kind in columns.kinds.values()):
        X = np.ascontiguousarray(data.X[list(columns)])
    else:
        X = data.X[list(columns)]
    return dataclasses.replace(data, X=X, columns=columns), found
