"""Pickles what cannot be imported by name, such as a lambda. It is loaded on first use."""

import functools
import io
import sys
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from pycollective._values import attributes, libraries, longdouble


class _Survey(cloudpickle.Pickler):  # type: ignore[misc]
    found: dict[int, Any]

    def persistent_id(self, x: Any) -> int | None:
        if isinstance(x, type | FunctionType) or libraries.library_of(x):
            self.found[id(x)] = x
            return 0
        return None


def reached_from(objects: list[Any]) -> dict[int, Any]:
    """By id, the classes, functions and other libraries' arrays that pickle meets in `objects`,
    without looking inside any of them."""
    survey = _Survey(io.BytesIO(), 5, lambda _: False)
    survey.found = {}
    survey.dump(objects)
    return survey.found


def _is_named_in_main(x: Any) -> bool:
    found: Any = sys.modules["__main__"]
    for name in x.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is x


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle would send the main script's classes by value too, and the receiver would then
    not know them for its own. Here that is only so for those that only a lambda, say, refers to."""

    objects: list[Any]
    apart: dict[int, int]

    @functools.cached_property
    def reached(self) -> dict[int, Any]:
        return reached_from(self.objects)

    def persistent_id(self, x: Any) -> int | None:
        return self.apart.get(id(x))

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, np.dtype):
            longdouble.check(x)
        if not isinstance(x, (type, FunctionType)):
            return attributes.reduce(x) if isinstance(x, (dict, np.ndarray)) else NotImplemented
        if x.__module__ == "__main__" and _is_named_in_main(x) and id(x) in self.reached:
            return NotImplemented
        return super().reducer_override(x)
