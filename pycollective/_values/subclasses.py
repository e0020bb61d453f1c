"""Detects array subclasses that are more than their elements, such as those with units or a
mask."""

import functools
import sys
from types import FunctionType
from typing import Any

import numpy as np

from pycollective._values import attributes

# What a class can have without a say in what its elements mean, beside ordinary methods.
_INCIDENTAL = {
    "__module__", "__doc__", "__dict__", "__weakref__", "__slots__", "__slotnames__",
    "__annotations__", "__firstlineno__", "__static_attributes__", "__orig_bases__",
    "__parameters__", "__new__", "__init__", "__repr__", "__str__", "__array_finalize__",
    "__array_priority__",
}  # fmt: skip
_NUMBERS = {bool, int, float, complex, *np.sctypeDict.values()}


@functools.lru_cache(maxsize=256)
def _standard_base(cls: type) -> type:
    """Returns the nearest base class of NumPy, torch or CuPy that holds only elements."""
    standard: list[type] = [np.ndarray, np.memmap, np.matrix, np.recarray]
    if torch := sys.modules.get("torch"):
        standard += [torch.Tensor, torch.nn.Parameter]
    if cupy := sys.modules.get("cupy"):
        standard.append(cupy.ndarray)
    return next((base for base in cls.__mro__ if base in standard), cls)


@functools.lru_cache(maxsize=256)
def _adds_meaning(cls: type) -> bool:
    added = (base for base in cls.__mro__ if base not in _standard_base(cls).__mro__)
    return any(
        name.startswith("__") or not isinstance(member, FunctionType | classmethod | staticmethod)
        for base in added
        for name, member in vars(base).items()
        if name not in _INCIDENTAL
    )


def carries_meaning(x: Any) -> bool:
    """Is `x` an array of any library whose class or attributes add to its elements?"""
    cls: type = type(x)
    return _standard_base(cls) is not cls and (_adds_meaning(cls) or attributes.has_any(x))


def hint(x: Any) -> str:
    """Returns advice on getting the bare elements, or "" if `x` has nothing more."""
    if isinstance(x, np.ma.MaskedArray):
        return " Pass x.filled(value), to say what masked elements count as."
    if hasattr(type(x), "unit") or hasattr(type(x), "units") or "units" in attributes.of(x):
        return " Pass its bare numbers, in a unit that all ranks agree on."
    return " Pass its bare elements, if they mean the same on all ranks." * carries_meaning(x)


def _loss(x: Any, needs: str, how: str) -> TypeError:
    name = type(x).__name__
    return TypeError(f"{needs} would keep only the elements of a {name}, not what they mean.{how}")


def require_bare(x: Any, needs: str) -> None:
    """Raises if `x` carries meaning. `needs` names what would keep only its elements."""
    if carries_meaning(x):
        raise _loss(x, needs, hint(x))


def as_bare_array(x: Any, needs: str) -> np.ndarray[Any, Any]:
    """np.asarray, unless that would lose units, a mask or the like."""
    if type(x) is np.ndarray:
        return x
    _require_bare_throughout(x, needs)
    return np.asarray(x)


def _require_bare_throughout(x: Any, needs: str) -> None:
    if isinstance(x, (list, tuple)):
        for item in () if _NUMBERS.issuperset(map(type, x)) else x:
            _require_bare_throughout(item, needs)
    elif type(x) is not np.ndarray and (how := hint(x)):
        raise _loss(x, needs, how)
