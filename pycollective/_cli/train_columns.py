"""Chooses the columns of a table to cluster, which need not have a label."""

from typing import Any

from pycollective.train._reading import parts as files
from pycollective.train._reading.dialect import sniff
from pycollective.train._reading.shard import ReadOptions
from pycollective.train._reading.sparse import sparse_format

LABEL_NAMES = ("label", "target", "class")  # and not y, which here is as likely a coordinate


def unlabelled(paths: list[str], options: ReadOptions) -> ReadOptions:
    """Selects every column but the label, if one is named. Without a header none is assumed."""
    options = options._replace(labelled=False)
    parts = [part for part in files.find(paths) if part.size]
    if not parts or (options.format or sparse_format(parts, options)) in ("libsvm", "ytk"):
        return options

    dialects = (sniff(part, options) for part in parts)
    dialect, columns = next(filter(None, dialects), None), options.columns
    if dialect is None or (columns is None and options.label is not None):
        return options
    chosen: list[Any]
    if dialect.header:
        chosen = [name for name in dialect.header if name and name.casefold() not in LABEL_NAMES]
        bare = not columns and len(chosen) == dialect.width
        return options._replace(columns=columns or chosen, bare=bare)
    chosen = [int(name) if name.isdecimal() else name for name in columns or ()]
    for name in chosen:
        if name not in range(dialect.width):
            raise ValueError(
                f"{paths[0]} has no header, and no column {name!r}: only 0 to {dialect.width - 1}."
            )
    return options._replace(columns=chosen or list(range(dialect.width)), bare=not chosen)
