"""CSV and TSV."""

import collections
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.agreement import together
from pycollective.train._base.arguments import text_array
from pycollective.train._reading._parsers import MISSING, ROLES, TableParser
from pycollective.train._reading.layout import LABEL_NAMES, Layout, sniff
from pycollective.train._reading.names import Names, decode
from pycollective.train._reading.parts import Part
from pycollective.train._reading.pieces import Share
from pycollective.train._reading.shard import Request, Shard

ASK = "Name it with label= (--label on the command line)."
FEW = 0.2  # words among numeric labels, up to this share, are mistakes and not classes


def _label_position(layout: Layout, request: Request) -> int | None:
    header, label, columns = layout.header, request.label, request.columns
    if not request.labelled and columns is not None:
        numbered = all(isinstance(name, int) for name in columns)
        if header and not (numbered and request.has_label):
            return None
        if not request.has_label:
            if layout.width == len(columns) or request.bare:
                return None
            named = isinstance(label, str) and not label.lstrip("-").isdecimal()
            if named or (numbered and label is None):
                return next(i for i in range(len(columns) + 1) if i not in columns)
    if isinstance(label, str) and label not in (header or ()) and label.lstrip("-").isdecimal():
        label = int(label)
    if isinstance(label, int):
        if not -layout.width <= label < layout.width:
            raise ValueError(f"label={label} is not among its {layout.width} columns, from 0.")
        return label % layout.width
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


def _plan(layout: Layout, request: Request) -> tuple[list[int], list[Any], Sequence[Any]]:
    """The role and the title of each cell of a row, and the columns."""
    titles: list[Any] = list(layout.header or range(layout.width))
    if request.columns is not None and not layout.header and layout.width < len(request.columns):
        raise ValueError(
            f"it has too few columns: {layout.width}, for {len(request.columns)} features."
        )
    label = _label_position(layout, request)
    # An unnamed first column is the row number that pandas and R write.
    roles = [ROLES["unnamed" if title == "" and i else "skip"] for i, title in enumerate(titles)]
    features = [i for i, title in enumerate(titles) if i != label and title != ""]
    if label is not None:
        roles[label] = ROLES["label"]
    columns = [titles[i] for i in features] if request.columns is None else request.columns
    if not layout.header and all(str(name).isdecimal() for name in columns):
        columns = [int(name) for name in columns]
    places = {titles[i]: i for i in features}
    numbered = all(isinstance(name, int) for name in columns)
    if request.bare and (numbered or not layout.header) and len(features) != len(columns):
        hint = f" Is one a label? {ASK}" if label is None and len(features) > len(columns) else ""
        raise ValueError(
            f"it has {len(features)} feature columns, but the model has {len(columns)}.{hint}"
        )
    if layout.header and numbered and (len(columns) != len(features) or {*columns} == {*features}):
        places = {i: i for i in features}
    elif len(columns) == len(features) and numbered == bool(layout.header):
        places = dict(zip(columns, features, strict=True))  # only one of the files has a header
    elif not layout.header and not request.labelled and label is None:
        places = dict(zip(columns, features, strict=True))
    elif request.has_label and len(columns) == len(features) and numbered:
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


def _survey(parts: list[Part], request: Request) -> tuple[list[Any], Sequence[Any]]:
    """For each part, the bytes to skip and what the parser begins with; and the columns."""
    plans: list[Any] = []
    first = None
    for part in parts:
        layout = sniff(
            part, request.label, "\t" if request.format == "tsv" else None, request.header
        )
        if layout is None:
            plans.append((0, ",", [], []))
            continue
        if first and not layout.header:  # it goes on from the part before
            layout = first._replace(skip=0)
        try:
            roles, titles, columns = _plan(layout, request)
        except ValueError as error:
            raise ValueError(f"{part.path}: {error}") from None
        first, request = first or layout, request._replace(columns=columns)
        plans.append((layout.skip, layout.delimiter, roles, titles))
    return plans, request.columns or []


def _check_decimals(comm: pc.Communicator, share: Share, parser: TableParser, semi: bool) -> None:
    """1,234 and 1.234 can each be read in two ways, unless the rest of the file settles it."""
    everyone = comm.allgather(sorted(parser.sightings))
    kinds = {kind for theirs in everyone for kind in theirs}
    mixed = "point" in kinds and len(kinds) > 1
    if not mixed and (semi or kinds != {"comma or thousands"}):
        return
    own = {k: f"{share.place(*at)}: {text}" for k, (*at, text) in parser.sightings.items()}
    first = {kind: text for theirs in comm.allgather(own)[::-1] for kind, text in theirs.items()}
    comma = first.get("comma") or first["comma or thousands"]
    if mixed:
        raise ValueError(
            f"{comma} has a comma, but {first['point']} has a point. Use one decimal mark, and no "
            "separator of thousands."
        )
    raise ValueError(f"{comma} may have a decimal comma or a separator of thousands. Use a point.")


def _are_text(comm: pc.Communicator, share: Share, parser: TableParser, y: NDArray[Any]) -> bool:
    odd = sum(word.lower() not in MISSING for word in parser.words)
    own = len(y), int(np.isnan(y).sum()), odd, int(parser.has_codes)
    rows, words, odd, codes = comm.allreduce(own)
    if words and words < rows and (words <= FEW * rows or not odd):
        message = None
        for word, at in list(parser.words.items())[:1]:
            message = f"{share.place(*at)}: the label {decode(word)!r} is not a number"
        first = next(filter(None, comm.allgather(message)))
        raise ValueError(f"{first}, though {rows - words:,} of the {rows:,} labels are.")
    # "None" is often a class, and so is "NA" among codes of two letters, such as countries'.
    two_letters = comm.allreduce(all(len(word) == 2 for word in parser.words), "and")
    classes = (b"none", b"na") if two_letters else (b"none",)
    gaps = [
        f"{share.place(*at)}: the label {decode(word)!r} marks a missing value."
        for word, at in parser.words.items()
        if word.lower() in MISSING and word.lower() not in classes
    ]
    if gaps := comm.allreduce(gaps[:1], "concat"):
        raise ValueError(f"{gaps[0]} Remove such rows, or give that class another name.")
    return bool(words or codes)


def read_table(comm: pc.Communicator, parts: list[Part], request: Request) -> Shard:
    plans, columns = together(comm, lambda: _survey(parts, request))
    share = Share(comm, parts, [plan[0] for plan in plans])
    parser = share.parse(
        lambda: TableParser(len(columns)), lambda p, part: p.begin(part, *plans[part][1:])
    )
    _check_decimals(comm, share, parser, any(plan[1] == ";" for plan in plans))
    y: NDArray[Any]
    X, y, numbers = parser.take()
    if not request.labelled:
        y = np.full(len(X), np.nan)
    elif request.text_labels or _are_text(comm, share, parser, y):
        words = list(Names(parser.vocabulary.names().replace(b'""', b'"')))
        longest = comm.allreduce(max(map(len, words), default=0), "max")
        y = text_array([*words, " " * longest])[numbers]  # of one dtype on all ranks
    return Shard(X, y, np.ones(len(X)), columns)
