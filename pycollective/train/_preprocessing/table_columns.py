"""Tells what a table's column holds, and converts it to numbers, dates or categories."""

import numbers
import re
from collections.abc import Set
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pycollective.train._base.arguments import Floats

ISO_DATE = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d)?))?(?:\.\d+)?(Z|[+-]\d\d:?\d\d)?"
)
# By the answer of pandas' infer_dtype.
KINDS = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal"], "number"),
    **dict.fromkeys(["boolean", "timedelta", "timedelta64"], "number"),
    **dict.fromkeys(["datetime", "datetime64", "date", "period"], "date"),
    **dict.fromkeys(["string", "bytes", "time", "interval"], "text"),
}
Coded = tuple[NDArray[np.intp], list[str | None]]  # each row's index in a list of categories


def as_frame(X: Any) -> pd.DataFrame:
    if isinstance(X, pd.DataFrame):
        return X
    if hasattr(X, "to_pandas"):  # of Arrow or Polars
        return as_frame(X.to_pandas())
    array = np.array(X, object) if isinstance(X, list | tuple) else np.asanyarray(X)
    if array.ndim != 2:
        raise ValueError(f"X must be a table with rows and columns, not of shape {array.shape}.")
    return pd.DataFrame(array, copy=False)


def held(column: Any) -> str:
    """Says what one rank's part of a column holds."""
    if column.dtype.name.startswith(("category", "dictionary")):  # the second is Arrow's
        return "category" if len(column) else "empty"
    if not len(present := column.dropna()):
        return "empty"
    kind = KINDS.get(pd.api.types.infer_dtype(present), "mixed")
    if kind == "mixed" and len(types := set(map(type, present))) == 1:
        raise ValueError(
            f"Column {column.name!r} holds {types.pop().__name__} values, which are not numbers, "
            'text or dates. Drop it, or convert it with astype("category").'
        )
    if kind == "text" and ISO_DATE.fullmatch(str(present.iloc[0])):
        return "dates as text" if _parsed(present).notna().all() else kind
    return kind


def common_kind(name: Any, found: Set[str]) -> str:
    """Returns "number", "date", "category" or "empty", from what each rank's part has `held`."""
    found = found - {"empty"}
    if "category" in found or ("text" in found and found <= {"text", "dates as text"}):
        return "category"
    if not found or found == {"number"}:
        return "number" if found else "empty"
    if found <= {"date", "dates as text"}:
        return "date"
    raise ValueError(
        f"Column {name!r} mixes kinds of value, such as numbers and text. Convert it with "
        'pd.to_numeric, pd.to_datetime or astype("category").'
    )


def as_numbers(column: Any) -> Floats:
    """Converts to floats, with NaN for a missing value. A duration is in seconds."""
    if pd.api.types.infer_dtype(column).startswith("timedelta"):
        column = pd.to_timedelta(column).dt.total_seconds()
    try:
        if column.dtype.kind not in "biuf":
            column = column.astype(object).where(column.notna(), np.nan)
        values: Floats = column.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Column {column.name!r} must hold numbers: {error}") from None
    if np.isinf(values).any():
        raise ValueError(f"Column {column.name!r} holds infinity.")
    return values


def _moment(value: Any) -> Any:
    """Returns a date to the second, as ISO text or an object; or None if it is no date."""
    if match := ISO_DATE.fullmatch(str(value)):
        return f"{match[1]}T{match[2] or '00:00'}{match[3] or 'Z'}"
    return value.start_time if isinstance(value, pd.Period) else None


def _parsed(column: Any) -> Any:
    codes, values = pd.factorize(column)
    times = np.array([*map(_moment, values), None], object)
    return pd.to_datetime(times, format="ISO8601", errors="coerce", utc=True)[codes]


def as_dates(column: Any) -> Any:
    """Converts to a DatetimeIndex in UTC, as `read_shard` and the trees have dates."""
    if isinstance(column.dtype, np.dtype | pd.DatetimeTZDtype) and column.dtype.kind == "M":
        return pd.DatetimeIndex(pd.to_datetime(column, utc=True)).tz_localize(None)
    dates = _parsed(column)
    if len(wrong := column[dates.isna() & column.notna().to_numpy()]):
        raise ValueError(f"Column {column.name!r} must hold dates, not {wrong.iloc[0]!r}.")
    return dates.tz_localize(None)


def _spelling(value: Any) -> str:
    """Names a category. 7, 7.0 and "7" are one, since a missing value turns integers to floats."""
    if isinstance(value, str | bool) or not isinstance(value, numbers.Real):
        return str(value)
    return str(int(float(value))) if isinstance(value, float) and value.is_integer() else str(value)


def as_categories(column: Any) -> Coded:
    """Numbers the distinct values. The last category, None, stands for a missing value."""
    codes, values = pd.factorize(column)
    return np.where(codes < 0, len(values), codes), [*map(_spelling, values.tolist()), None]
