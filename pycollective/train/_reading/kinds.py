"""Decides whether a column of text holds numbers, dates or categories."""

import itertools
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from pycollective.train._reading import spellings
from pycollective.train._reading.cells import BadCell, Mask, TextColumn, is_in
from pycollective.train._reading.columns import NUMBER, Kind
from pycollective.train._reading.numbers import Numbers

FEW = 0.2  # words among numbers, up to this share, are mistakes and not categories
FEW_WORDS = 5  # and so are this many different words, among as many different numbers
WAYS_OUT = (
    "Correct it, or name the column in categorical= or drop= (--categorical or --drop on the "
    "command line)."
)


def infer(numbers: Numbers, date_format: str | None) -> Kind:
    """Returns the kind of most of the column, whose other cells are then errors. Collective."""
    column = numbers.column
    filled = ~column.is_any_of(spellings.MISSING)
    words = filled & ~numbers.mask
    dates = column.matches(spellings.DATE)
    if date_format:
        from pycollective.train._reading.dates import formatted

        dates |= ~np.isnat(formatted(column.values.to_pylist(), date_format))
    booleans, amounts = column.is_any_of(spellings.BOOLEANS), column.matches(spellings.AMOUNT)
    rows, *counts = column.count(filled, words, dates, booleans, amounts)
    word_count, date_count, boolean_count, amount_count = counts
    if date_count and 2 * date_count >= rows:
        return Kind("date", date_format or "")
    if boolean_count == rows or word_count <= FEW * rows:
        return NUMBER
    if amount_count and 2 * (amount_count + numbers.count) >= rows:
        return NUMBER
    if numbers.count:
        different = column.distinct(words, FEW_WORDS + 1)
        if different <= column.distinct(numbers.mask, FEW_WORDS):
            return NUMBER
        if numbers.marks and numbers.count >= word_count:
            return NUMBER
    return Kind("category")


def are_booleans(numbers: Numbers) -> bool:
    """Whether a column of kind number has true and false. Raises if it has other words."""
    column = numbers.column
    words = ~column.is_any_of(spellings.MISSING) & ~numbers.mask
    others = words if numbers.count else words & ~column.is_any_of(spellings.BOOLEANS)
    column.refuse(others, f"is not a finite number. {WAYS_OUT}")
    return bool(column.count(words)[0])


def _missing(column: TextColumn, codes: bool) -> Mask:
    """The missing values among words: "None" is often a class, and so is "NA" among `codes`."""
    return column.is_any_of(spellings.MISSING - ({"none", "na"} if codes else {"none"}))


def _are_codes(column: TextColumn) -> bool:
    """Whether the words are all of two letters, as countries' codes are."""
    words = ~column.is_any_of(spellings.MISSING)
    count, others = column.count(words, words & ~column.matches("[A-Za-z]{2}"))
    return bool(count and not others)


def category_kind(column: TextColumn) -> Kind:
    if _are_codes(column):
        return Kind("category", "codes")
    others = ~column.is_any_of(spellings.MISSING) & ~column.matches("-?[0-9]+(?:[.]0+)?")
    return Kind("category", "" if column.count(others)[0] else "whole")


def respelled(texts: list[str], known: list[str]) -> list[str]:
    """Takes OSLO for the known Oslo, unless letter case tells the known categories apart.

    Those of a program's DataFrame may have blanks around them, which cells have lost.
    """
    cells = {unicodedata.normalize("NFC", text).strip(): text for text in known}
    folded = {cell.casefold(): text for cell, text in cells.items()}
    if len(folded) < len(cells):
        return [cells.get(text, text) for text in texts]
    return [folded.get(text.casefold(), text) for text in texts]


def categories(column: TextColumn, kind: Kind, known: Any) -> Any:
    """Returns a Categorical. It has the `known` categories, and then all ranks' others, sorted."""
    import pandas as pd

    if known is None:
        column.unify_case()
    values, missing = column.values, _missing(column, kind.spelling == "codes")
    if kind.spelling == "whole":  # pandas writes 7.0 in a column that has a gap
        values = compute.replace_substring_regex(values, "^(-?[0-9]+)[.]0+$", r"\1")
    texts = [unicodedata.normalize("NFC", text) for text in values.to_pylist()]
    if known is not None:
        texts = respelled(texts, known.tolist())
        missing = missing & ~is_in(pa.array(texts, pa.string()), known.tolist())
    values = pa.array(texts, pa.string())
    everyone = column.comm.allgather(list(itertools.compress(texts, ~missing)))
    found = compute.unique(pa.chunked_array(everyone, pa.string())).sort()
    if known is not None:
        found = compute.unique(pa.chunked_array([known.tolist(), found], pa.string()))
    codes = np.where(missing, -1, compute.index_in(values, found).fill_null(-1))
    return pd.Categorical.from_codes(codes[column.codes], pd.Index(found.to_pandas()))


def labels_are_text(numbers: Numbers) -> bool:
    """Raises on missing labels, or on a few words among numbers. Collective."""
    column, words = numbers.column, ~numbers.mask
    odd = words & ~column.is_any_of(spellings.MISSING)
    # A number would not keep 007, nor more digits than a float has.
    codes = column.matches("0[0-9]+|[0-9]{17,}|9[0-9]{15}")
    word_count, odd_count, code_count = column.count(words, odd, codes)
    rows = word_count + numbers.count
    if word_count and numbers.count and (word_count <= FEW * rows or not odd_count):
        cell = column.first(words)
        share = f"{numbers.count:,} of the {rows:,} labels"
        raise BadCell(cell, f"the label {cell} is not a number, though {share} are.")
    gaps = _missing(column, _are_codes(column))
    if column.count(gaps)[0]:
        cell = column.first(gaps)
        remedy = "Remove such rows, or give that class another name."
        raise BadCell(cell, f"the label {cell} marks a missing value. {remedy}")
    return bool(word_count or code_count)
