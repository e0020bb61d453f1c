"""Lets the compiled core reduce a tensor, or a flat tuple with some, through NumPy views."""

from typing import Any

from pycollective._values import libraries, subclasses
from pycollective._values.tensors import TENSORS


def _view(x: Any) -> Any:
    if libraries.library_of(x) is not TENSORS:
        return x
    if subclasses.carries_meaning(x):
        raise TypeError("a view would keep only the elements")
    return TENSORS.to_host(x)


def _views(x: Any, out: Any) -> tuple[Any, Any]:
    view = _view(x)
    out_view = view if out is x else None if out is None else _view(out)
    if out_view is not out:
        TENSORS.check_writable(out)
    return view, out_view


def take(x: Any, out: Any) -> tuple[Any, Any] | None:
    """Returns `x` and `out` with views in place of tensors; or None for the general path, which
    also says what is wrong."""
    try:
        if type(x) is not tuple:
            return _views(x, out) if libraries.library_of(x) is TENSORS else None
        if TENSORS not in map(libraries.library_of, x) or not (out is None or type(out) is tuple):
            return None
        pairs = zip(x, (None,) * len(x) if out is None else out, strict=True)
        views, outs = zip(*(_views(*pair) for pair in pairs), strict=True)
        return views, None if out is None else outs
    except Exception:
        return None


def restore(result: Any, x: Any, out: Any) -> Any:
    """Converts the result of reducing the views back to tensors."""
    if result is None:
        return None
    if type(x) is not tuple:
        return libraries.like(x, result) if out is None else out
    if out is not None and all(item is not None for item in out):
        return out
    return tuple(map(restore, result, x, out or (None,) * len(x)))
