"""Reads CSV and TSV files."""

import collections
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import text_array
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._reading._parsers import MISSING, ROLES, TableParser
from pycollective.train._reading.dialect import LABEL_NAMES, TableDialect, sniff
from pycollective.train._reading.names import Names, decode
from pycollective.train._reading.parts import Part
from pycollective.train._reading.shard import ReadOptions, Shard
from pycollective.train._reading.splits import SplitReader

ASK = "Name it with label= (--label on the command line)."
FEW = 0.2  # words among numeric labels, up to this share, are mistakes and not classes


def _label_position(dialect: TableDialect, options: ReadOptions) -> int | None:
    """Returns the position of the label column, or None if there is none."""
    header, label, columns = dialect.header, options.label, options.columns
    if not options.labelled and columns is not None:
        numbered = all(isinstance(name, int) for name in columns)
        if header and not (numbered and options.has_label):
            return None
        if not options.has_label:
            if dialect.width == len(columns) or options.bare:
                return None
            named = isinstance(label, str) and not label.lstrip("-").isdecimal()
            if named or (numbered and label is None):
                return next(i for i in range(len(columns) + 1) if i not in columns)
    if isinstance(label, str) and label not in (header or ()) and label.lstrip("-").isdecimal():
        label = int(label)
    if isinstance(label, int):
        if not -dialect.width <= label < dialect.width:
            raise ValueError(f"label={label} is not among its {dialect.width} columns, from 0.")
        return label % dialect.width
    if header is None:
        if label is not None:
            raise ValueError(f"it has no header, so label={label!r} must be a position, from 0.")
        return 0
    wanted = LABEL_NAMES if label is None else (label.strip().casefold(),)
    found = [i for i, name in enumerate(header) if name == label]
    found = found or [i for i, name in enumerate(header) if name.casefold() in wanted]
    if len(found) > 1:
        raise ValueError(f"the label could be any of {[header[i] for i in found]}. {ASK}")
    if not found:
        names = "label, target, class or y" if label is None else repr(label)
        shown = ", ".join(header[:30]) + ", ..." * (len(header) > 30)
        raise ValueError(f"no column is named {names}. Which is the label: {shown}? {ASK}")
    return found[0]


def _plan(
    dialect: TableDialect, options: ReadOptions
) -> tuple[list[int], list[Any], Sequence[Any]]:
    """Returns the role and the title of each cell of a row, and the names of X's columns."""
    titles: list[Any] = list(dialect.header or range(dialect.width))
    if options.columns is not None and not dialect.header and dialect.width < len(options.columns):
        raise ValueError(
            f"it has too few columns: {dialect.width}, for {len(options.columns)} features."
        )
    label = _label_position(dialect, options)
    # An unnamed first column is the row number that pandas and R write.
    roles = [ROLES["unnamed" if title == "" and i else "skip"] for i, title in enumerate(titles)]
    features = [i for i, title in enumerate(titles) if i != label and title != ""]
    if label is not None:
        roles[label] = ROLES["label"]
    columns = [titles[i] for i in features] if options.columns is None else options.columns
    if not dialect.header and all(str(name).isdecimal() for name in columns):
        columns = [int(name) for name in columns]
    places = {titles[i]: i for i in features}
    numbered = all(isinstance(name, int) for name in columns)
    if options.bare and (numbered or not dialect.header) and len(features) != len(columns):
        hint = f" Is one a label? {ASK}" if label is None and len(features) > len(columns) else ""
        raise ValueError(
            f"it has {len(features)} feature columns, but the model has {len(columns)}.{hint}"
        )
    if dialect.header and numbered and (len(columns) != len(features) or {*columns} == {*features}):
        places = {i: i for i in features}
    elif len(columns) == len(features) and numbered == bool(dialect.header):
        places = dict(zip(columns, features, strict=True))  # only one of the files has a header
    elif not dialect.header and not options.labelled and label is None:
        places = dict(zip(columns, features, strict=True))
    elif options.has_label and len(columns) == len(features) and numbered:
        places = dict(zip(sorted(columns), features, strict=True))  # the label may have moved
    repeats = collections.Counter(titles[i] for i in features)
    for number, name in enumerate(columns):
        if name not in places:
            raise ValueError(
                f"it has no feature column {name!r}, only {reprlib.repr(list(places))}."
            )
        if repeats[name] > 1:
            raise ValueError(f"{repeats[name]} columns are named {name!r}.")
        roles[places[name]] = number
    return roles, titles, columns


def _plan_parts(parts: list[Part], options: ReadOptions) -> tuple[list[Any], Sequence[Any]]:
    """Returns each part's bytes to skip and arguments of `TableParser.begin`, and X's columns."""
    plans: list[Any] = []
    first = None
    for part in parts:
        dialect = sniff(
            part, options.label, "\t" if options.format == "tsv" else None, options.header
        )
        if dialect is None:
            plans.append((0, ",", [], []))
            continue
        if first and not dialect.header:  # it goes on from the part before
            dialect = first._replace(skip=0)
        try:
            roles, titles, columns = _plan(dialect, options)
        except ValueError as error:
            raise ValueError(f"{part.path}: {error}") from None
        first, options = first or dialect, options._replace(columns=columns)
        plans.append((dialect.skip, dialect.delimiter, roles, titles))
    return plans, options.columns or []


def _check_decimals(
    comm: pc.Communicator, reader: SplitReader, parser: TableParser, semi: bool
) -> None:
    """Raises if decimal marks are mixed, or if a number such as 1,234 stays ambiguous."""
    everyone = comm.allgather(sorted(parser.first_decimals))
    kinds = {kind for theirs in everyone for kind in theirs}
    mixed = "point" in kinds and len(kinds) > 1
    if not mixed and (semi or kinds != {"comma or thousands"}):
        return
    own = {k: f"{reader.place(*at)}: {text}" for k, (*at, text) in parser.first_decimals.items()}
    first = {kind: text for theirs in comm.allgather(own)[::-1] for kind, text in theirs.items()}
    comma = first.get("comma") or first["comma or thousands"]
    if mixed:
        raise ValueError(
            f"{comma} has a comma, but {first['point']} has a point. Use one decimal mark, and no "
            "separator of thousands."
        )
    raise ValueError(f"{comma} may have a decimal comma or a separator of thousands. Use a point.")


def _are_text(
    comm: pc.Communicator, reader: SplitReader, parser: TableParser, y: NDArray[Any]
) -> bool:
    """Whether the labels are text. Raises on missing ones, or on a few words among numbers."""
    odd = sum(word.lower() not in MISSING for word in parser.words)
    own = len(y), int(np.isnan(y).sum()), odd, int(parser.has_codes)
    rows, words, odd, codes = comm.allreduce(own)
    if words and words < rows and (words <= FEW * rows or not odd):
        message = None
        for word, at in list(parser.words.items())[:1]:
            message = f"{reader.place(*at)}: the label {decode(word)!r} is not a number"
        first = next(filter(None, comm.allgather(message)))
        raise ValueError(f"{first}, though {rows - words:,} of the {rows:,} labels are.")
    # "None" is often a class, and so is "NA" among codes of two letters, such as countries'.
    two_letters = comm.allreduce(all(len(word) == 2 for word in parser.words), "and")
    classes = (b"none", b"na") if two_letters else (b"none",)
    gaps = [
        f"{reader.place(*at)}: the label {decode(word)!r} marks a missing value."
        for word, at in parser.words.items()
        if word.lower() in MISSING and word.lower() not in classes
    ]
    if gaps := comm.allreduce(gaps[:1], "concat"):
        raise ValueError(f"{gaps[0]} Remove such rows, or give that class another name.")
    return bool(words or codes)


def read_table(comm: pc.Communicator, parts: list[Part], options: ReadOptions) -> Shard:
    plans, columns = all_or_raise(comm, lambda: _plan_parts(parts, options))
    reader = SplitReader(comm, parts, [plan[0] for plan in plans])
    parser = reader.parse(
        lambda: TableParser(len(columns)), lambda p, part: p.begin(part, *plans[part][1:])
    )
    _check_decimals(comm, reader, parser, any(plan[1] == ";" for plan in plans))
    y: NDArray[Any]
    X, y, numbers = parser.take()
    if not options.labelled:
        y = np.full(len(X), np.nan)
    elif options.text_labels or _are_text(comm, reader, parser, y):
        words = list(Names(parser.vocabulary.names().replace(b'""', b'"')))
        longest = comm.allreduce(max(map(len, words), default=0), "max")
        y = text_array([*words, " " * longest])[numbers]  # of one dtype on all ranks
    return Shard(X, y, np.ones(len(X)), columns)
