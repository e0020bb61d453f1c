"""Checks `out=`, and fills it where a result could not be written straight into it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pycollective._core.callbacks import DeviceHeader
from pycollective._errors import OutMismatchError
from pycollective._values import arrays, devices, libraries, subclasses
from pycollective._values.kind import kind_of
from pycollective._values.numbers import NUMBERS
from pycollective._values.tuples import like


def check(out: Any) -> None:
    """Raises for whatever is wrong with `out` that can be seen without the result."""
    if isinstance(out, tuple):
        for item in out:
            check(item)
    elif out is not None and kind_of(out) is not arrays.ARRAYS:
        raise TypeError(f"out must be an array or a tuple of arrays, not {type(out).__name__}.")
    elif subclasses.carries_meaning(out):
        raise TypeError(
            f"out cannot be a {type(out).__name__}, as only its elements would be written, and not "
            "what they mean. Pass a plain array, or take the value that the call returns."
        )
    elif library := libraries.library_of(out):
        library.check_out(out)
    elif out is not None and not out.flags.writeable:
        raise ValueError("out is read-only. Pass an array that can be written to.")


def view(out: Any) -> Any:
    """Returns what the compiled core can write into: `out`, or a NumPy view of a tensor."""
    return out if devices.is_array(out) else libraries.to_host(out)


def check_fit(
    out: Any, dtype: np.dtype[Any], shape: tuple[int, ...], error: type[ValueError] = ValueError
) -> None:
    own = libraries.layout(out)
    if (
        isinstance(out, tuple)
        or arrays.native(own.dtype) != arrays.native(dtype)
        or own.shape != shape
    ):
        given = "a tuple" if isinstance(out, tuple) else arrays.label(out)
        raise error(
            f"out is {given}, but the result is {dtype}[{', '.join(map(str, shape))}]. It must "
            "have the result's exact dtype and shape."
        )


def _as_array(value: Any) -> arrays.Array:
    if kind_of(value) not in (arrays.ARRAYS, NUMBERS):
        raise TypeError(f"out= holds arrays, but the result is a {type(value).__name__}.")
    subclasses.require_bare(value, "out=")
    return np.asarray(libraries.to_host(value))


def _by_position(out: tuple[Any, ...], values: list[Any]) -> None:
    for value in values:
        if not isinstance(value, tuple) or len(value) != len(out):
            raise OutMismatchError(f"out is a tuple of {len(out)} items, but the result is not.")


def fill(out: Any, value: Any) -> Any:
    """Copies `value` into `out`, and returns the call's result. None in a tuple keeps that item."""
    if out is None or out is value or type(value) is DeviceHeader:
        return value
    if isinstance(out, tuple):
        _by_position(out, [value])
        items = [fill(*pair) for pair in zip(out, value, strict=True)]
        return out if all(a is b for a, b in zip(items, out, strict=True)) else like(value, items)
    if devices.is_array(out) and devices.is_array(value):
        subclasses.require_bare(value, "out=")
        check_fit(out, value.dtype, value.shape, OutMismatchError)
        devices.copy(out, value)
        return out
    array = _as_array(value)
    check_fit(out, array.dtype, array.shape, OutMismatchError)
    if library := libraries.library_of(out):
        library.assign(out, array)
    else:
        out[...] = array
    return out


def joined(parts: Sequence[Any], out: Any) -> libraries.ArrayLayout:
    """Returns the dtype and shape of the ranks' arrays when they are joined on axis 0; or stacked,
    if `out` has an axis more than they have."""
    first = parts[0]
    stacks = not isinstance(out, tuple) and out.ndim - 1 == len(first.shape) > 0
    same = slice(0 if stacks else 1, None)
    for rank, part in enumerate(parts):
        if (part.dtype, part.shape[same]) != (first.dtype, first.shape[same]):
            rule = "must be alike" if stacks else "may differ only on axis 0"
            raise OutMismatchError(
                f"rank 0 passed {arrays.label(first)}, but rank {rank} passed "
                f"{arrays.label(part)}. To be {'stacked' if stacks else 'joined'} into out, they "
                f"{rule}."
            )
    if stacks:
        return libraries.ArrayLayout(first.dtype, (len(parts), *first.shape))
    rows = sum(part.shape[0] if part.shape else 1 for part in parts)
    return libraries.ArrayLayout(first.dtype, (rows, *first.shape[1:]))


def join(out: Any, values: list[Any]) -> Any:
    """Fills `out` with the ranks' arrays, joined on axis 0 or stacked. A number is one row."""
    if out is None:
        return values
    if isinstance(out, tuple):
        _by_position(out, values)
        columns = zip(*values, strict=True)
        items = [join(own, list(column)) for own, column in zip(out, columns, strict=True)]
        return out if all(own is not None for own in out) else tuple(items)
    parts = [_as_array(value) for value in values]
    layout = joined(parts, out)
    check_fit(out, *layout, OutMismatchError)
    parts = [part[np.newaxis] if part.ndim < out.ndim else part for part in parts]
    if devices.is_array(out):
        return fill(out, np.concatenate(parts))
    np.concatenate(parts, out=libraries.to_host(out))
    return out
