"""Reads the sparse formats of LIBSVM and ytk-learn."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._reading._parsers import LibsvmParser, SparseParser, Vocabulary, YtkParser
from pycollective.train._reading.columns import HashedColumns
from pycollective.train._reading.names import Names
from pycollective.train._reading.parts import Part
from pycollective.train._reading.shard import ReadOptions, Shard
from pycollective.train._reading.splits import SplitReader

HIGHEST_INDEX = 1 << 28  # one vector of weights then takes 2 GiB


def sparse_format(parts: list[Part], options: ReadOptions) -> str | None:
    """Returns "libsvm" or "ytk", or None for a table."""
    heads = ((part, [line for line in part.head() if line.strip()]) for part in parts)
    part, lines = next((head for head in heads if head[1]), (parts[0], []))
    if any(re.match(rb"[^#,;]+###[^#]*###", line) for line in lines):
        return "ytk"
    suffixes = {suffix.lower() for suffix in Path(part.name).suffixes}
    lines = [line.partition(b"#")[0].strip() for line in lines]
    pairs = rb"([-+.0-9eE]+\s+)?(qid:\S+\s+)?([0-9]+:[-+.0-9eE]+(\s+|$))+"
    if suffixes & {".libsvm", ".svm", ".svmlight"}:
        return "libsvm"
    if suffixes & {".csv", ".tsv"}:
        return None
    if options.label is None and any(re.fullmatch(pairs, line) for line in lines):
        return "libsvm"
    delimited = any(re.search(rb"[,;\t|]", line) for line in lines)
    seconds = [words[1] for words in map(bytes.split, lines) if len(words) > 1]
    aligned = 2 * sum(b":" in word for word in seconds) < len(seconds) or (
        seconds and options.label
    )
    return None if delimited or aligned or isinstance(options.columns, list) else "libsvm"


def _refuse_label(options: ReadOptions, name: str) -> None:
    if options.labelled and options.label not in (None, 0):
        raise ValueError(f"label={options.label!r} is for tables, but this is {name}'s format.")


def _matrix(arrays: tuple[Any, ...], places: NDArray[Any], width: int) -> Any:
    """Builds the CSR matrix. `places` has each entry's column; those out of range are dropped."""
    values, _, starts = arrays
    if len(places) and (places.min() < 0 or places.max() >= width):
        kept = (places >= 0) & (places < width)
        starts = np.concatenate([[0], np.cumsum(kept)])[starts]
        values, places = values[kept], places[kept]
    if len(values) < 1 << 31:  # or SciPy would widen the indices to match
        starts = starts.astype(np.int32)
    matrix = scipy.sparse.csr_matrix((values, places, starts), shape=(len(starts) - 1, width))
    matrix.sort_indices()
    return matrix


def _indices(columns: Sequence[Any]) -> NDArray[np.int64]:
    for name in columns:
        if not re.fullmatch("[0-9]{1,10}", str(name)):
            raise ValueError(f"There is no column {name!r}: LIBSVM's columns are numbers.")
    return np.array([int(name) for name in columns], np.int64)


def _shard(parser: SparseParser, X: Any, columns: Sequence[Any], weight: Any = None) -> Shard:
    weight = np.ones(X.shape[0]) if weight is None else weight
    return Shard(X, parser.take_labels(), weight, columns)


def read_libsvm(comm: pc.Communicator, parts: list[Part], options: ReadOptions) -> Shard:
    _refuse_label(options, "LIBSVM")
    columns = options.columns
    most = min(max(HIGHEST_INDEX, columns.stop if isinstance(columns, range) else 0), 2**31 - 2)
    parser = SplitReader(comm, parts).parse(lambda: LibsvmParser(most, options.labelled))
    if columns is None:
        lowest, highest = comm.allreduce(np.array([-parser.lowest, parser.highest]), "max").tolist()
        columns = range(-lowest, highest + 1)
    arrays = parser.take_matrix()
    places: NDArray[Any] = arrays[1]
    if isinstance(columns, range) and columns.step == 1:
        places -= columns.start
    else:
        wanted = np.append(_indices(columns), 1 << 62)
        order = np.argsort(wanted)
        nearest = order[np.searchsorted(wanted, places, sorter=order)]
        places = np.where(wanted[nearest] == places, nearest, -1).astype(np.int32)
    return _shard(parser, _matrix(arrays, places, len(columns)), columns)


def _joined(first: bytes, second: bytes) -> bytes:
    vocabulary = Vocabulary(first)
    vocabulary.look_up(second, True)
    return vocabulary.names()


def _label_width(parts: list[Part]) -> int:
    """Counts the numbers in the first row's label."""
    rows = (re.match(rb"[^#]+###([^#]*)", line) for part in parts for line in part.head())
    return next((row[1].count(b",") + 1 for row in rows if row), 1)


def _chosen(
    comm: pc.Communicator, own: bytes, entries: NDArray[Any], options: ReadOptions
) -> Names:
    """Returns all ranks' features but the rare and the dropped. `entries` are indices in `own`."""
    names = Names(comm.allreduce(own, _joined))
    if options.min_count == 1 and not options.drop:
        return names
    vocabulary, counts = Vocabulary(names.packed), np.zeros(len(names), np.int64)
    places = vocabulary.look_up(own, False)
    counts[places] = np.bincount(entries, minlength=len(places))
    kept = comm.allreduce(counts) >= (options.min_count if options.min_count > 1 else 0)
    dropped = vocabulary.look_up(Names.of(options.drop).packed, False)
    for name in itertools.compress(options.drop, dropped < 0):
        raise ValueError(f"drop names {name!r}, but no row has that feature.")
    kept[dropped] = False
    return names.where(kept)


def _hashed(arrays: tuple[Any, ...], own: bytes, columns: HashedColumns) -> Any:
    """Builds the matrix that scikit-learn's FeatureHasher would: the hash also gives a sign."""
    from sklearn.utils import murmurhash3_32

    values, entries, starts = arrays
    hashes = np.fromiter(map(murmurhash3_32, Names(own)), np.int64)
    places = (np.abs(hashes) % len(columns)).astype(np.int32)
    if columns.kept is not None:
        places[Vocabulary(columns.kept.packed).look_up(own, False) < 0] = -1
    values *= np.where(hashes < 0, -1, 1).astype(np.int8)[entries]
    matrix = _matrix((values, entries, starts), places[entries], len(columns))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def read_ytk(comm: pc.Communicator, parts: list[Part], options: ReadOptions) -> Shard:
    """Reads ytk-learn's format. The columns are in order of first appearance in the file."""
    _refuse_label(options, "ytk-learn")
    width = all_or_raise(comm, lambda: _label_width(parts)) if options.labelled else 0
    parser = SplitReader(comm, parts).parse(lambda: YtkParser(width))
    own, arrays, columns = parser.vocabulary.names(), parser.take_matrix(), options.columns
    if options.hash_bits and not isinstance(columns, HashedColumns):
        kept = None if columns is None else Names.of(columns)
        if kept is None and (options.min_count > 1 or options.drop):
            kept = _chosen(comm, own, arrays[1], options)
        columns = HashedColumns(options.hash_bits, kept)
    if isinstance(columns, HashedColumns):
        return _shard(parser, _hashed(arrays, own, columns), columns, parser.take_weights())
    columns = _chosen(comm, own, arrays[1], options) if columns is None else Names.of(columns)
    places = Vocabulary(columns.packed).look_up(own, False)[arrays[1]]
    return _shard(parser, _matrix(arrays, places, len(columns)), columns, parser.take_weights())
