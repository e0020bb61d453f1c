"""Pickling what has no name to go by, such as a lambda. It is imported on first use."""

import contextlib
import io
import pickle
from types import FunctionType
from typing import Any

import cloudpickle

from pycollective._values import attributes, libraries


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


def with_names(objects: list[Any]) -> set[int]:
    """The ids of the classes and functions in `objects` that can go by name."""
    named = set()
    for key, x in reached_from(objects).items():
        if isinstance(x, type | FunctionType):
            with contextlib.suppress(pickle.PicklingError, AttributeError):
                pickle.dumps(x, 5)
                named.add(key)
    return named


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle would send the main script's classes by value too, and the receiver would then
    not know them for its own."""

    named: set[int]
    apart: dict[int, int]

    def persistent_id(self, x: Any) -> int | None:
        return self.apart.get(id(x))

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, type | FunctionType):
            return NotImplemented if id(x) in self.named else super().reducer_override(x)
        return attributes.reduce(x)
