"""Turns a table's categories and dates into the numbers that trees split on.

A category becomes its index in a list that all ranks agree on, and any other value becomes NaN. A
date becomes its seconds since 1970, and adds three columns after those of the table.
"""

import json
import sys
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats, row_weights
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.estimator import Matrix
from pycollective.train._boosting._trees import FEW_CATEGORIES, LEAST_CATEGORY_ROWS

MOST_CATEGORIES = 65_535  # a bin has two bytes, and one value is for missing
CALENDAR = ("month", "day_of_week", "hour")

# What a column holds. The last three are categorical, and differ in how LightGBM reads them: codes
# are numbers that it takes as they are, categories it looks up, and objects we know only as text.
NUMBERS, DATES, CODES, CATEGORIES, OBJECTS = "numbers", "dates", "codes", "categories", "objects"
BLANK = "blank"  # objects that are all missing, on one rank
Category = str | float


def checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def is_frame(X: Any) -> bool:
    return isinstance(X, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def as_pandas(X: Any) -> Any:
    """Converts a table of Polars or Arrow, if the libraries for that are there."""
    convertible = hasattr(X, "to_pandas") and find_spec("pandas") and find_spec("pyarrow")
    return X.to_pandas() if convertible else X


def _as_table(X: Any) -> Any:
    """Returns X as a DataFrame or as a CSC matrix, so that its columns can be taken."""
    if scipy.sparse.issparse(X):
        return scipy.sparse.csc_array(X)
    if is_frame(X):
        return X
    import pandas as pd

    array = np.asarray(X, object if isinstance(X, list | tuple) else None)
    if array.ndim != 2:
        raise ValueError(f"X must have two dimensions, not shape {array.shape}.")
    return pd.DataFrame(array, copy=False)


def _column(table: Any, j: int) -> Any:
    import pandas as pd

    if is_frame(table):
        return table.iloc[:, j]
    return pd.Series(table[:, [j]].toarray()[:, 0], name=j)


def _kind(column: Any) -> str:
    import pandas as pd

    if column.dtype.kind in "biufcm":
        return NUMBERS
    found = "date" if column.dtype.kind == "M" else pd.api.types.infer_dtype(column)
    if found in ("date", "datetime", "datetime64"):
        return DATES
    plain = ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "timedelta")
    return NUMBERS if found in plain else CATEGORIES


def _factorize(column: Any, kind: str) -> tuple[NDArray[np.intp], list[Any]]:
    """Returns each row's index among the distinct values, or -1 if it has none, and those."""
    try:
        codes, distinct = column.factorize()
    except TypeError as error:
        raise TypeError(f"Column {column.name!r} cannot be categories: {error}.") from None
    values = distinct.tolist()
    if kind == CODES and -1 in values:  # how pandas and OrdinalEncoder write a missing code
        codes = np.where(codes == values.index(-1), -1, codes)
    return codes, values


def _plain(value: Any) -> Category:
    """Spells a category the same way on every rank, as a value of JSON."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, int | float | np.integer | np.floating):
        return str(value)
    return int(value) if value % 1 == 0 else float(value)


def _numbers(column: Any) -> Floats:
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    try:
        if column.dtype.kind == "c" or (_kind(column) == DATES and column.notna().any()):
            raise TypeError(f"it holds {column.dtype}")
        if column.dtype == "category":
            column = column.astype(object)
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Column {column.name!r} must hold numbers, but: {error}. A column of categories must "
            "be one in fit too, and be among any categorical_features that are given."
        ) from None


def _dates(column: Any) -> list[Floats]:
    """Returns the seconds since 1970, and the parts of the CALENDAR in UTC."""
    import pandas as pd

    if column.isna().all():
        return [np.full(len(column), np.nan)] * (1 + len(CALENDAR))
    if _kind(column) != DATES:
        raise ValueError(f"Column {column.name!r} holds {column.dtype}, where dates were fitted.")
    dates = pd.DatetimeIndex(pd.to_datetime(column, utc=True)).tz_localize(None).as_unit("us")
    seconds = (dates.to_numpy() - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    return [seconds, *(np.asarray(getattr(dates, part), np.float64) for part in CALENDAR)]


def _declared(given: Any, table: Any) -> set[int]:
    """Returns the columns that `categorical_features` gives by index, by name or as a mask."""
    width, items = table.shape[1], list(given)
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != width:
            raise ValueError(
                f"categorical_features is a mask of {len(items)} columns, but X has {width}."
            )
        return set(np.flatnonzero(items).tolist())
    names = {name: j for j, name in enumerate(getattr(table, "columns", ()))}
    for item in items:
        if isinstance(item, str) and item not in names:
            raise ValueError(f"categorical_features has {item!r}, but X has no such column.")
        if not isinstance(item, str) and not (
            isinstance(item, int | np.integer) and 0 <= item < width
        ):
            raise ValueError(
                f"categorical_features has {item!r}, which is neither a column's name nor an index "
                f"from 0 to {width - 1}."
            )
    return {names[item] if isinstance(item, str) else int(item) for item in items}


def _own_kinds(X: Any, categorical_features: Any) -> tuple[list[int], dict[int, str]]:
    """Returns the columns that are declared categorical, and the kinds of all but plain numbers."""
    by_dtype = isinstance(categorical_features, str)
    declares = not by_dtype and categorical_features is not None and len(categorical_features)
    if not (declares or is_frame(X)):
        return [], {}
    table = _as_table(X)
    declared = _declared(categorical_features, table) if declares else set()
    others = {j for j, dtype in enumerate(getattr(table, "dtypes", ())) if dtype.kind not in "biuf"}
    kinds = {}
    for j in declared | others:
        column = _column(table, j)
        kind = BLANK if column.dtype == object and column.isna().all() else _kind(column)
        if j in declared:
            kinds[j] = CODES if kind in (NUMBERS, BLANK) else CATEGORIES
        elif kind == DATES or (kind != NUMBERS and by_dtype):
            kinds[j] = kind
    return sorted(declared), kinds


def _joined(everyone: list[dict[int, str]]) -> dict[int, str]:
    """Settles each column's kind from what the ranks found. A blank one goes by the others."""
    kinds = {}
    for j in sorted({j for theirs in everyone for j in theirs}):
        found = {theirs.get(j, NUMBERS) for theirs in everyone} - {BLANK} or {CATEGORIES}
        kinds[j] = min(found, key=(DATES, CATEGORIES, CODES, NUMBERS).index)
    return {j: kind for j, kind in kinds.items() if kind != NUMBERS}


def _count(
    column: Any, kind: str, live: NDArray[np.bool_]
) -> tuple[list[Category], list[int], bool]:
    """Returns a column's categories, the `live` rows of each, and whether any is an odd object."""
    codes, values = _factorize(column, kind)
    counts = np.bincount(codes[live] + 1, minlength=len(values) + 1)[1:]
    odd = not all(isinstance(value, str | int | float | np.number | np.bool_) for value in values)
    return [*map(_plain, values)], counts.tolist(), odd


def _common(counts: Mapping[Category, int], least: int) -> list[Category]:
    """Returns the categories that a model keeps, sorted."""
    found = sorted(value for value, count in counts.items() if count)
    if len(found) <= FEW_CATEGORIES:
        return found
    ranked = sorted(found, key=lambda value: -counts[value])[:MOST_CATEGORIES]
    return sorted(v for i, v in enumerate(ranked) if i < FEW_CATEGORIES or counts[v] >= least)


@dataclass
class Features:
    """The columns of a table that are not plain numbers."""

    kinds: dict[int, str] = field(default_factory=dict)
    categories: dict[int, list[Category]] = field(default_factory=dict)

    @classmethod
    def find(
        cls,
        comm: pc.Communicator,
        X: Any,
        sample_weight: Any,
        categorical_features: Any,
        least: int,
    ) -> "Features":
        """Finds the kinds and categories of all ranks' columns. Collective.

        A column of many categories keeps those that a split can place, with `least` rows in a leaf.
        """
        declared, own = all_or_raise(comm, lambda: _own_kinds(X, categorical_features))
        kinds = _joined(comm.allgather(own))
        if not kinds:
            return cls()
        table = all_or_raise(comm, lambda: _as_table(X))
        names = [*map(str, getattr(table, "columns", range(table.shape[1])))]
        settings = {"columns": len(names), "column names with checksum": checksum(names)}
        require_same(comm, "fit", {**settings, "categorical_features": declared})
        categorical = [j for j, kind in kinds.items() if kind != DATES]

        def count() -> list[tuple[list[Category], list[int], bool]]:
            live = row_weights(sample_weight, table.shape[0]) > 0
            return [_count(_column(table, j), kinds[j], live) for j in categorical]

        features = cls(kinds)
        for j, *parts in zip(categorical, *comm.allgather(all_or_raise(comm, count)), strict=True):
            totals: Counter[Category] = Counter()
            for values, counts, odd in parts:
                kinds[j] = OBJECTS if odd else kinds[j]
                for value, rows in zip(values, counts, strict=True):
                    totals[value] += rows
            examples = {isinstance(value, str): value for value in totals}
            if len(examples) > 1:
                raise ValueError(
                    f"Column {names[j]!r} mixes text such as {examples[True]!r} with numbers such "
                    f"as {examples[False]!r}. Give it one type, on all ranks."
                )
            features.categories[j] = _common(totals, min(least, LEAST_CATEGORY_ROWS))
        return features

    def extended(self, later: "Features") -> "Features":
        """Adds the categories of a warm start, and keeps the numbers of those that are known."""
        for j in later.kinds:
            if j not in self.kinds or (j in self.categories) != (j in later.categories):
                raise ValueError(
                    f"With warm_start, column {j} must hold what it held in the last fit: "
                    f"{self.kinds.get(j, NUMBERS)}, not {later.kinds[j]}."
                )
        joined = {
            j: [*dict.fromkeys(known + later.categories.get(j, []))][:MOST_CATEGORIES]
            for j, known in self.categories.items()
        }
        return Features(self.kinds, joined)

    def dumps(self) -> str:
        return json.dumps([[j, kind, self.categories.get(j)] for j, kind in self.kinds.items()])

    @classmethod
    def loads(cls, text: str) -> "Features":
        columns = json.loads(text)
        categories = {j: values for j, _, values in columns if values is not None}
        return cls({j: kind for j, kind, _ in columns}, categories)

    @property
    def dates(self) -> list[int]:
        return [j for j, kind in self.kinds.items() if kind == DATES]

    @property
    def added(self) -> list[int]:
        """The date behind each column that the matrix has after those of the table."""
        return [j for j in self.dates for _ in CALENDAR]

    def applies_to(self, X: Any) -> bool:
        """Whether X needs `matrix`, or is all numbers that scikit-learn can convert."""
        return bool(self.kinds) or (is_frame(X) and any(d.kind not in "biuf" for d in X.dtypes))

    def matrix(self, X: Any) -> Matrix:
        """Converts X, which has the right columns. It is sparse if X is."""
        table = _as_table(X)
        if not is_frame(table):
            return self._sparse_matrix(table)
        matrix, calendar = np.empty((len(table), table.shape[1] + len(self.added))), table.shape[1]
        for j in range(table.shape[1]):
            column = _column(table, j)
            if j in self.categories:
                matrix[:, j] = self._codes(j, column)
            elif j in self.kinds:
                matrix.T[[j, *range(calendar, calendar + len(CALENDAR))]] = _dates(column)
                calendar += len(CALENDAR)
            else:
                matrix[:, j] = _numbers(column)
        return matrix

    def _sparse_matrix(self, table: Any) -> Matrix:
        if self.dates:
            raise ValueError(f"Column {self.dates[0]} held dates in fit, so X cannot be sparse.")
        blocks, start = [], 0
        for j in self.categories:
            codes = self._codes(j, _column(table, j))
            blocks += table[:, start:j], scipy.sparse.csc_array(codes[:, None])
            start = j + 1
        return scipy.sparse.hstack([*blocks, table[:, start:]], "csc").tocsr()

    def _codes(self, j: int, column: Any) -> Floats:
        known = self.categories[j]
        codes, values = _factorize(column, self.kinds[j])
        values = [*map(_plain, values)]
        text = bool(known) and isinstance(known[0], str)
        for value in values if known else ():
            if isinstance(value, str) != text:
                raise ValueError(
                    f"The categories of column {column.name!r} are {'text' if text else 'numbers'}"
                    f", such as {known[0]!r}, but it holds {value!r}."
                )
        places = {value: i for i, value in enumerate(known)}
        return np.array([*(places.get(value, np.nan) for value in values), np.nan])[codes]
