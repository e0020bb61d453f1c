"""A short cut for reducing a tensor, or a flat tuple with some: the compiled path takes views."""

from typing import Any

from pycollective._values import libraries, subclasses
from pycollective._values.tensors import TENSORS


def _views(x: Any, out: Any) -> tuple[Any, Any]:
    if subclasses.carries_meaning(x) or subclasses.carries_meaning(out):
        raise TypeError
    view = TENSORS.to_host(x) if libraries.library_of(x) is TENSORS else x
    if libraries.library_of(out) is not TENSORS:
        return view, out
    TENSORS.check_out(out)
    return view, view if out is x else TENSORS.to_host(out)


def take(x: Any, out: Any) -> tuple[Any, Any] | None:
    """`x` and `out` with NumPy's views for tensors. None leaves the call to the long way, which
    also says what is wrong with it."""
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
    """What the call returns, given what it returned for the views."""
    if result is None:
        return None
    if type(x) is not tuple:
        return libraries.like(x, result) if out is None else out
    if out is not None and all(item is not None for item in out):
        return out
    return tuple(map(restore, result, x, out or (None,) * len(x)))
