"""Checks of the arguments that trainers and metrics share."""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pycollective as pc
from pycollective._values.subclasses import as_bare_array, require_bare

Floats = NDArray[np.float64]

WIDEST_TEXT = 32  # characters, of an array of fixed width


def check_integer(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)


def check_real(name: str, value: Any, most: float = math.inf, *, positive: bool = False) -> float:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 <= number <= most and math.isfinite(number)) or (positive and number == 0):
        least = "above 0" if positive else "0 or more"
        bounds = least if most == math.inf else f"{least} and at most {most:g}"
        raise ValueError(f"{name}={value!r} must be a finite number, {bounds}.")
    return number


def check_choice(name: str, value: Any, *options: Any) -> None:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in options:
        raise ValueError(f"{name}={value!r} must be one of {', '.join(map(repr, options))}.")


def is_cupy(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))


def on_host(x: Any) -> Any:
    """Copies a CuPy array to the host, after its current stream's work. Returns others as is."""
    if not is_cupy(x):
        return x
    with x.device:
        return x.get()


def bare_floats(name: str, x: Any) -> Floats:
    """Converts to a float64 array on the host. Refuses an array with units, a mask or the like."""
    if is_cupy(x):
        require_bare(x, name)
    return np.asarray(as_bare_array(on_host(x), name), np.float64)


def copier_to(like: Any) -> Callable[[NDArray[Any]], Any]:
    """Returns a function that copies a NumPy array to the device of `like`, or on the host."""
    if not is_cupy(like):
        return np.copy
    device = like.device

    def place(x: NDArray[Any]) -> Any:
        with device:
            return sys.modules["cupy"].asarray(x, blocking=True)

    return place


def row_weights(sample_weight: ArrayLike | None, rows: int) -> Floats:
    """Checks `sample_weight`, and returns a weight for each row."""
    weights = np.asarray(1.0 if sample_weight is None else sample_weight, np.float64)
    if weights.shape not in ((), (rows,)):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {rows} rows.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and not negative.")
    return np.broadcast_to(weights, rows).copy()


def text_array(items: Sequence[Any]) -> NDArray[Any]:
    """Makes an array of strings: of fixed width if all are short, and else of objects.

    Fixed width is quick and needs no pickle, but every element takes as much room as the longest.
    """
    longest = max(map(len, items), default=0)
    return np.array(items, object if longest > WIDEST_TEXT else None if items else str)


def is_text(array: NDArray[Any]) -> bool:
    """Whether an array from `labels` or `text_array` holds strings."""
    return array.dtype.kind in "USO"


def unpadded(values: Any) -> Any:
    """Turns a list of strings into an object array, since NumPy would pad all to the longest."""
    if isinstance(values, list | tuple) and len(values):
        array = np.array(values, object)
        if all(isinstance(item, str) for item in array.flat):
            return array
    return values


def labels(name: str, values: ArrayLike) -> NDArray[Any]:
    """Checks that `values` has one label for each row, and returns them as numbers or text."""
    array = np.asarray(unpadded(values))
    if array.ndim != 1:
        raise ValueError(f"{name} must have one label for each row, not shape {array.shape}.")
    if array.dtype.kind in "OT":
        items = array.tolist()
        if len({isinstance(item, str) for item in items}) > 1:
            raise ValueError(f"{name} mixes text with numbers or missing values.")
        if items and isinstance(items[0], str):
            return text_array(items)
        array = np.array(items)
    if array.dtype.kind not in "biufUS" or (array.dtype.kind == "f" and np.isnan(array).any()):
        raise ValueError(f"{name} must hold numbers or text, and no NaN or other missing value.")
    return array


def _distinct(column: NDArray[Any]) -> NDArray[Any] | list[Any]:
    """Returns the distinct labels. Text is a list, which is sent without padding or pickle."""
    if column.dtype.hasobject:
        return [*map(str, set(column.tolist()))]
    found = np.unique(column)
    return list(found.tolist()) if is_text(found) else found


def all_classes(comm: pc.Communicator, *columns: NDArray[Any]) -> NDArray[Any]:
    """Returns the sorted labels of all ranks. A rank without rows does not affect the dtype."""
    own = [_distinct(column) for column in columns if len(column)]
    found = [classes for theirs in comm.allgather(own) for classes in theirs]
    if len({isinstance(classes, list) for classes in found}) > 1:
        raise ValueError("Some labels are text and others are numbers. Use one kind on all ranks.")
    if found and isinstance(found[0], list):
        return text_array(sorted({name for classes in found for name in classes}))
    return np.unique(np.concatenate(found)) if found else np.empty(0)


def class_numbers(classes: NDArray[Any], column: NDArray[Any]) -> NDArray[np.int64]:
    """Returns the index in `classes` of each label."""
    places = np.searchsorted(classes, column) if len(column) else ()
    return np.asarray(places, np.int64)
