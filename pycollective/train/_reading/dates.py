"""Converts a column of text to dates, and settles the order of day, month and year."""

import itertools
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as compute
from numpy.typing import NDArray

from pycollective.train._reading import spellings
from pycollective.train._reading.cells import Mask, TextColumn

Dates = NDArray[np.datetime64]
DTYPE = "datetime64[us]"
# These formats are for a day whose parts have been joined by spaces.
CLEAR = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
ORDERS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
NOT_A_DATE = "is not a date, as the column's other cells are."


def formatted(texts: Any, date_format: str) -> Dates:
    """Parses by a `strptime` format, to UTC. A text that does not fit gives NaT."""
    texts = pd.Series(texts, dtype=object)
    found = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    if re.fullmatch("(%[YymdHMS])+", date_format):  # or 202411 would pass for 2024-01-01
        found = found.where(texts.str.len() == len(pd.Timestamp(0).strftime(date_format)))
    dates: Dates = found.dt.tz_localize(None).to_numpy(DTYPE)
    return dates


def _days(texts: Any) -> dict[str, Dates]:
    """Parses the days in each of ORDERS."""
    distinct = texts.dictionary_encode()
    parts = (
        re.findall("[0-9]+|[a-z]{3}(?=[a-z]*(?:[^a-z]|$))", re.sub("([a-z]{3})[a-z]+", r"\1", day))
        for day in compute.ascii_lower(distinct.dictionary).to_pylist()
    )
    days = np.array([" ".join(words) for words in parts], object)

    def fill(dates: Dates, formats: tuple[str, ...]) -> Dates:
        for one in formats:
            if (rest := np.isnat(dates) & (days != "")).any():
                dates[rest] = formatted(days[rest], one)
        return dates

    clear = fill(np.full(len(days), "NaT", DTYPE), CLEAR)
    found = {order: fill(clear.copy(), formats) for order, formats in ORDERS.items()}
    short = np.array([bool(re.match("[0-9] ", day)) for day in days], bool)
    found["ymd"][short] = clear[short]  # a year has at least two digits
    return {order: dates[np.asarray(distinct.indices)] for order, dates in found.items()}


def _times(fields: Any) -> NDArray[np.timedelta64]:
    """Returns the time since the day began in UTC."""

    def number(name: str) -> Any:
        text = compute.replace_substring(fields.field(name), ",", ".")
        return np.asarray(compute.utf8_lpad(text, 1, "0").cast(pa.float64()))

    def has(name: str, *texts: str) -> Any:
        return np.asarray(compute.is_in(fields.field(name), pa.array(texts)), bool)

    hour = number("hour")
    hour = np.where(has("half", ""), hour, hour % 12 + 12 * has("half", "p", "P"))
    zone = (60 * number("zone_hour") + number("zone_minute")) * (1 - 2 * has("sign", "-"))
    seconds = 60 * (60 * hour + number("minute") - zone) + number("second")
    times: NDArray[np.timedelta64] = np.round(seconds * 1e6).astype("timedelta64[us]")
    return times


def _order(spelling: str) -> str:
    """Returns the order in a format, as in "dmy" for "%d/%m/%Y"."""
    return "".join(re.findall("%([dmy])", spelling.replace("%Y", "%y"))) or spelling


def convert(column: TextColumn, filled: Mask, spelling: str) -> tuple[Dates, str]:
    """Returns each row's date or NaT, and the column's spelling. Collective.

    `spelling` is the user's format or the training data's spelling, if there is one.
    """
    if "%" in spelling:
        dates = formatted(column.values.to_pylist(), spelling)
        if column.count(filled & ~np.isnat(dates))[0]:
            column.refuse(filled & np.isnat(dates), f"does not fit date_format={spelling!r}.")
            return dates[column.codes], spelling
    column.refuse(filled & ~column.matches(spellings.DATE), NOT_A_DATE)
    fields = compute.extract_regex(column.values.filter(filled), f"^{spellings.DATE}$")
    readings, times = {}, _times(fields)
    for order, days in _days(fields.field("day")).items():
        readings[order] = np.full(len(filled), "NaT", DTYPE)
        readings[order][filled] = days + times
    failures = column.count(*(filled & np.isnat(dates) for dates in readings.values()))
    best = [order for order, count in zip(ORDERS, failures, strict=True) if count == min(failures)]
    if _order(spelling) in best:
        best = [_order(spelling)]
    column.refuse(filled & np.isnat(readings[best[0]]), NOT_A_DATE)
    for first, second in itertools.pairwise(best):
        examples = [repr(ORDERS[order][0].replace(" ", "/")) for order in (first, second)]
        column.refuse(
            filled & (readings[first] != readings[second]),
            "is an ambiguous date. Give the order of its parts with date_format= (--date-format), "
            f"as in {' or '.join(examples)}.",
        )
    return readings[best[0]][column.codes], best[0] if len(best) == 1 else ""
