"""Reads a data set so that each rank parses only its own part of it."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import pycollective as pc
from pycollective.train._base.arguments import check_choice, check_integer
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._reading import parts as files
from pycollective.train._reading.columns import HashedColumns, TableColumns
from pycollective.train._reading.dialect import sniff
from pycollective.train._reading.names import Names
from pycollective.train._reading.shard import Paths, ReadOptions, Shard
from pycollective.train._reading.sparse import read_libsvm, read_ytk, sparse_format

TABLES = ("csv", "tsv", "parquet")
FORMATS = (*TABLES, "libsvm", "ytk")
LIMITED_OPTIONS = {
    "drop": (*TABLES, "ytk"),
    "categorical": TABLES,
    "date_format": TABLES,
    "identifier": TABLES,
    "hash_bits": ("ytk",),
    "min_count": ("ytk",),
}
MOST_BITS = 28


def read_shard(
    path: Paths,
    comm: pc.Communicator | None,
    *,
    format: Literal["libsvm", "csv", "tsv", "parquet", "ytk"] | None = None,
    label: str | int | None = None,
    columns: Sequence[Any] | None = None,
    header: bool | None = None,
    drop: Sequence[str | int] | None = None,
    categorical: Sequence[str | int] | None = None,
    date_format: str | None = None,
    hash_bits: int | None = None,
    min_count: int = 1,
) -> Shard:
    r"""Read this rank's share of the rows of a data set.

    Collective. Each rank parses only its own range of bytes, or its own row groups. The ranks'
    rows, taken in rank order, are those of the file, and all ranks get the same columns, types and
    categories. An error is raised on every rank.

    Parameters
    ----------
    path : str, path or a sequence of them
        A file, a folder of parts, or a glob. Files may be compressed by gzip, bzip2, xz, zstd or
        zip, and their text may be UTF-8, UTF-16 or Windows-1252.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.
    format : {"libsvm", "csv", "tsv", "parquet", "ytk"}, optional
        By default it is inferred from the content.
    label : str or int, optional
        A table's label column, by name or by position from 0. By default it is the first column
        without a header, and with one the column named label, target, class or y.
    columns : sequence, optional
        The feature columns to return, in this order. Read a test file with the training data's
        `columns`, which also carries their types and their hashing.
    header : bool, optional
        Whether a table has a header. By default that is inferred from the content.
    drop : sequence, optional
        Columns to leave out, by name or by position.
    categorical : sequence, optional
        A table's columns that are categories whatever they look like, such as postal codes.
    date_format : str, optional
        A `strptime` format such as ``"%d/%m/%Y"``, for dates that are ambiguous or not recognised.
    hash_bits : int, optional
        Hashes the named features of ytk-learn's format into ``2**hash_bits`` columns. At most 28.
    min_count : int, default=1
        Leaves out the named features that fewer rows of all ranks have.

    Returns
    -------
    Shard
        This rank's `X`, `y` and `weight`, and the names of the `columns`.

    Raises
    ------
    FileNotFoundError
        If `path` matches no file.
    ValueError
        If there are no rows, a column is not found, or a line or a cell is invalid or ambiguous.
        The message names its line.
    TypeError
        If `label` or a list of columns is of the wrong type.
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
    given: Any = format, label, columns, header, drop, categorical, date_format
    options = ReadOptions(*given)._replace(hash_bits=hash_bits, min_count=min_count)
    return read(path, comm_or_serial(comm), options)


def _names(option: str, names: Any) -> list[Any]:
    if isinstance(names, str | bytes) or not hasattr(names, "__iter__"):
        raise TypeError(f"{option} must be a list of names or numbers.")
    return [int(name) if hasattr(name, "__index__") else str(name) for name in names]


def _checked(options: ReadOptions) -> ReadOptions:
    check_choice("format", options.format, None, *FORMATS)
    check_choice("header", options.header, None, True, False)
    label, columns, bits = options.label, options.columns, options.hash_bits
    if label is not None and not isinstance(label, str):
        if isinstance(label, bool) or not hasattr(label, "__index__"):
            raise TypeError(f"label={label!r} must be a column's name or position.")
        label = int(label)
    if columns is not None and not isinstance(
        columns, range | Names | TableColumns | HashedColumns
    ):
        if isinstance(columns, set):
            raise TypeError("columns must be a list of names or numbers, such as data.columns.")
        columns = _names("columns", columns)
        if len(set(columns)) < len(columns):
            raise ValueError("columns names a column twice.")
    if bits is not None and (bits := check_integer("hash_bits", bits, 1)) > MOST_BITS:
        raise ValueError(f"hash_bits={bits} must be at most {MOST_BITS}.")
    if isinstance(columns, HashedColumns) and bits not in (None, columns.bits):
        raise ValueError(f"hash_bits={bits}, but columns were hashed with {columns.bits} bits.")
    if (date_format := options.date_format) is not None:
        if not isinstance(date_format, str) or "%" not in date_format:
            raise ValueError(f"date_format={date_format!r} must be a format such as '%d/%m/%Y'.")
        from pycollective.train._reading.dates import formatted

        formatted(["0"], date_format)  # which refuses an unknown directive
    lists = {"drop": options.drop, "categorical": options.categorical}
    drop, categorical = (
        sorted(_names(name, [] if x is None else [x] if isinstance(x, str) else x), key=str)
        for name, x in lists.items()
    )
    options = options._replace(label=label, columns=columns, drop=drop, categorical=categorical)
    return options._replace(
        hash_bits=bits, min_count=check_integer("min_count", options.min_count, 1)
    )


def _checksum(columns: Any) -> int:
    if isinstance(columns, HashedColumns):
        return columns.bits + _checksum(columns.kept)
    if isinstance(columns, Names):
        return zlib.crc32(columns.packed)
    return zlib.crc32(ascii((columns, getattr(columns, "kinds", None))).encode())


def _format(parts: list[files.Part], options: ReadOptions) -> str:
    if any(part.is_parquet for part in parts):
        if options.format not in (None, "parquet"):
            raise ValueError(f"format={options.format!r}, but this is a Parquet file.")
        return "parquet"
    return options.format or sparse_format(parts, options) or "csv"


def _reader(kind: str, options: ReadOptions) -> Callable[..., Shard]:
    """Returns the format's reader, if it has the options. Only tables need Arrow."""
    for name, formats in LIMITED_OPTIONS.items():
        if kind not in formats and getattr(options, name) not in ([], getattr(ReadOptions(), name)):
            shown = "--id" if name == "identifier" else name
            raise ValueError(f"{shown} is only for {', '.join(formats)} files, but this is {kind}.")
    if kind == "parquet":
        from pycollective.train._reading.parquet import read_parquet

        return read_parquet
    if kind in TABLES:
        from pycollective.train._reading.delimited import read_delimited

        return read_delimited
    return read_ytk if kind == "ytk" else read_libsvm


def first_header(path: Paths, options: ReadOptions) -> tuple[list[str] | None, int] | None:
    """Returns a table's header and width, or None if it is blank or in a sparse format."""
    options, parts = _checked(options), [part for part in files.find(path) if part.size]
    if not parts or (kind := _format(parts, options)) not in TABLES:
        return None
    if kind == "parquet":
        from pycollective.train._reading.parquet import ParquetPart

        header = ParquetPart(parts[0]).header
        return header, len(header)
    dialect = next(filter(None, (sniff(part, options) for part in parts)), None)
    return dialect and (dialect.header, dialect.width)


def read(path: Paths, comm: pc.Communicator, options: ReadOptions) -> Shard:
    """Does `read_shard`, with the further options that the command line needs."""
    options, parts = all_or_raise(comm, lambda: (_checked(options), files.find(path)))
    settings = {**options._asdict(), "columns with checksum": _checksum(options.columns)}
    del settings["columns"]
    require_same(comm, "read_shard", settings)
    files.check_same(comm, parts)
    parts = [part for part in parts if part.size]
    if not parts:
        raise ValueError(f"{path} is empty.")
    reader = all_or_raise(comm, lambda: _reader(_format(parts, options), options))
    shard = reader(comm, parts, options)
    if not comm.allreduce(shard.X.shape[0]):
        raise ValueError(f"{path} has no rows.")
    return shard
