"""Reads a data set so that each rank parses only its own part of it."""

import zlib
from collections.abc import Sequence
from typing import Any, Literal

import pycollective as pc
from pycollective.train._base.arguments import check_choice
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._reading import parts as files
from pycollective.train._reading.names import Names
from pycollective.train._reading.shard import Paths, ReadOptions, Shard
from pycollective.train._reading.sparse import read_libsvm, read_ytk, sparse_format
from pycollective.train._reading.table import read_table

READERS = {"libsvm": read_libsvm, "ytk": read_ytk, "csv": read_table, "tsv": read_table}


def read_shard(
    path: Paths,
    comm: pc.Communicator | None,
    *,
    format: Literal["libsvm", "csv", "tsv", "ytk"] | None = None,
    label: str | int | None = None,
    columns: Sequence[Any] | None = None,
    header: bool | None = None,
) -> Shard:
    r"""Read this rank's share of the rows of a data set.

    Collective. Each rank parses only its own range of bytes. The ranks' rows, taken in rank order,
    are those of the file, and all ranks get the same columns. An error is raised on every rank.

    Parameters
    ----------
    path : str, path or a sequence of them
        A file, a folder of parts, or a glob. Files may be gzipped, and their text may be UTF-8,
        UTF-16 or Windows-1252.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.
    format : {"libsvm", "csv", "tsv", "ytk"}, optional
        By default it is inferred from the content.
    label : str or int, optional
        A table's label column, by name or by position from 0. By default it is the first column
        without a header, and with one the column named label, target, class or y.
    columns : sequence, optional
        The feature columns to return, in this order. Read a test file with the training data's
        `columns`.
    header : bool, optional
        Whether a table has a header. By default that is inferred from the content.

    Returns
    -------
    Shard
        This rank's `X`, `y` and `weight`, and the names of the `columns`.

    Raises
    ------
    FileNotFoundError
        If `path` matches no file.
    ValueError
        If there are no rows, a column is not found, or a line is invalid. The message names the
        first bad line.
    TypeError
        If `label` or `columns` is of the wrong type.
    MismatchError
        If the ranks see different files, or pass different options.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "flowers.csv")
    ...     _ = path.write_text("length,class\n1.4,setosa\n4.7,versicolor\n")
    ...     data = train.read_shard(path, comm)
    >>> data.columns, comm.allreduce(len(data.y))
    (['length'], 2)
    """
    return read(path, comm_or_serial(comm), ReadOptions(format, label, columns, header=header))


def _checked(options: ReadOptions) -> ReadOptions:
    check_choice("format", options.format, None, *READERS)
    check_choice("header", options.header, None, True, False)
    label, columns = options.label, options.columns
    if label is not None and not isinstance(label, str):
        if isinstance(label, bool) or not hasattr(label, "__index__"):
            raise TypeError(f"label={label!r} must be a column's name or position.")
        label = int(label)
    if columns is not None and not isinstance(columns, range | Names):
        if isinstance(columns, str | bytes | set) or not hasattr(columns, "__iter__"):
            raise TypeError("columns must be a list of names or numbers, such as data.columns.")
        columns = [int(name) if hasattr(name, "__index__") else str(name) for name in columns]
        if len(set(columns)) < len(columns):
            raise ValueError("columns names a column twice.")
    return options._replace(label=label, columns=columns)


def read(path: Paths, comm: pc.Communicator, options: ReadOptions) -> Shard:
    """Does `read_shard`, with the further options that the command line needs."""
    options, parts = all_or_raise(comm, lambda: (_checked(options), files.find(path)))
    columns = options.columns
    text = columns.packed if isinstance(columns, Names) else ascii(columns).encode()
    settings = {
        "format": options.format,
        "label": options.label,
        "header": options.header,
        "columns with checksum": zlib.crc32(text),
    }
    require_same(comm, "read_shard", settings)
    files.check_same(comm, parts)
    parts = [part for part in parts if part.size]
    if not parts:
        raise ValueError(f"{path} is empty.")
    kind = options.format or all_or_raise(comm, lambda: sparse_format(parts, options)) or "csv"
    shard = READERS[kind](comm, parts, options)
    if not comm.allreduce(shard.X.shape[0]):
        raise ValueError(f"{path} has no rows.")
    return shard
