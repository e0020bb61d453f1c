"""Finds the label and the wanted columns among a table's fields, by name or by position."""

import collections
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from pycollective.train._reading.columns import TableColumns
from pycollective.train._reading.dialect import LABEL_NAMES
from pycollective.train._reading.shard import ReadOptions

ASK = "Name it with label= (--label on the command line)."


class Layout(NamedTuple):
    """Where one file has what is wanted of it."""

    titles: list[Any]  # of all fields; the row names that pandas and R write have ""
    features: list[int]  # the field of each of `columns`
    label: int | None  # the field of `y`
    columns: TableColumns
    categorical: set[int]  # as positions in `columns`


def field(titles: Sequence[Any], name: Any, option: str) -> int:
    """Returns the position of the column that an option gives by name or by position."""
    if name in titles:
        return titles.index(name)
    folded, wanted = [str(title).casefold() for title in titles], str(name).strip().casefold()
    if folded.count(wanted) == 1:
        return folded.index(wanted)
    if wanted.removeprefix("-").isdecimal() and -len(titles) <= int(wanted) < len(titles):
        return int(wanted) % len(titles)
    shown = ", ".join(map(str, titles[:30])) + ", ..." * (len(titles) > 30)
    raise ValueError(f"{option} names {name!r}, but the columns are {shown}.")


def _label_position(header: list[str] | None, width: int, options: ReadOptions) -> int | None:
    """Returns the position of the label column, or None if there is none."""
    label, columns = options.label, options.columns
    if not options.labelled and columns is not None:
        numbered = all(isinstance(name, int) for name in columns)
        if header and not (numbered and options.has_label):
            return None
        if not options.has_label:
            if width == len(columns) or options.bare:
                return None
            named = isinstance(label, str) and not label.lstrip("-").isdecimal()
            if named or (numbered and label is None):
                return next(i for i in range(len(columns) + 1) if i not in columns)
    if isinstance(label, str) and label not in (header or ()) and label.lstrip("-").isdecimal():
        label = int(label)
    if isinstance(label, int):
        if not -width <= label < width:
            raise ValueError(f"label={label} is not among its {width} columns, from 0.")
        return label % width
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


def _match(
    header: list[str] | None, width: int, options: ReadOptions
) -> tuple[dict[Any, int], int | None]:
    """Returns the field of each wanted column, and that of the label."""
    titles: list[Any] = list(header or range(width))
    if options.columns is not None and not header and width < len(options.columns):
        raise ValueError(f"it has too few columns: {width}, for {len(options.columns)} features.")
    label = _label_position(header, width, options)
    features = [i for i, title in enumerate(titles) if i != label and title != ""]
    columns = [titles[i] for i in features] if options.columns is None else options.columns
    if not header and all(str(name).isdecimal() for name in columns):
        columns = [int(name) for name in columns]
    places = {titles[i]: i for i in features}
    numbered = all(isinstance(name, int) for name in columns)
    if options.bare and (numbered or not header) and len(features) != len(columns):
        hint = f" Is one a label? {ASK}" if label is None and len(features) > len(columns) else ""
        raise ValueError(
            f"it has {len(features)} feature columns, but the model has {len(columns)}.{hint}"
        )
    if header and numbered and (len(columns) != len(features) or {*columns} == {*features}):
        places = {i: i for i in features}
    elif len(columns) == len(features) and numbered == bool(header):
        places = dict(zip(columns, features, strict=True))  # only one of the files has a header
    elif not header and not options.labelled and label is None:
        places = dict(zip(columns, features, strict=True))
    elif options.has_label and len(columns) == len(features) and numbered:
        places = dict(zip(sorted(columns), features, strict=True))  # the label may have moved
    repeats = collections.Counter(titles[i] for i in features)
    folded = {str(name).casefold(): place for name, place in places.items()}
    found = {}
    for name in columns:
        place = places.get(name, folded.get(name.casefold()) if isinstance(name, str) else None)
        if place is None or (name not in places and titles[place] in columns):
            raise ValueError(
                f"it has no feature column {name!r}, only {reprlib.repr(list(places))}."
            )
        if repeats[name] > 1 and name not in options.drop:
            raise ValueError(f"{repeats[name]} columns are named {name!r}.")
        found[name] = place
    return found, label


def _layout(header: list[str] | None, width: int, options: ReadOptions) -> Layout:
    titles: list[Any] = list(header or range(width))
    known = options.columns if isinstance(options.columns, TableColumns) else None
    by_position = known and known.among and (not header or isinstance(known[0], int))
    if known and by_position and width >= len(known.among):
        places, label = _match(header, width, options._replace(columns=known.among))
        places = {name: places[name] for name in known}
    else:
        places, label = _match(header, width, options)
    columns, categorical = known, set()
    if columns is None:  # else they have been through these options, and the file may lack some
        dropped = {titles[field(titles, name, "drop")] for name in options.drop}
        fields = {field(titles, name, "categorical") for name in options.categorical}
        if label is not None and titles[label] in dropped:
            raise ValueError(f"drop names the label, {titles[label]!r}.")
        columns = TableColumns(places)
        if dropped:
            columns = columns.without([name for name in places if titles[places[name]] in dropped])
        categorical = {i for i, name in enumerate(columns) if places[name] in fields}
    if not options.labelled:
        label = None if options.identifier is None else field(titles, options.identifier, "--id")
    return Layout(titles, [places[name] for name in columns], label, columns, categorical)


def layouts(tables: list[tuple[str, list[str] | None, int]], options: ReadOptions) -> list[Layout]:
    """Takes each file's name, header and width. The first file decides what the columns are."""
    found = []
    for name, header, width in tables:
        try:
            found.append(_layout(header, width, options))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        options = options._replace(columns=found[0].columns)
    return found
