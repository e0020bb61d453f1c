"""Reads and copies the attributes of a container or an array, which its items do not carry."""

import contextlib
import copy
import functools
from collections import Counter, defaultdict
from types import MemberDescriptorType
from typing import Any

import numpy as np

# Their own way to be pickled and copied leaves attributes out.
_FORGETFUL = (np.ndarray, Counter, defaultdict)
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> list[tuple[str, MemberDescriptorType]]:
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return [pair for pairs in members for pair in pairs if type(pair[1]) is MemberDescriptorType]


def _is_own_namespace(x: Any) -> bool:
    """Is this dict its own attribute dict, as after `self.__dict__ = self`?"""
    return bool(type(x).__dictoffset__) and vars(x) is x


def of(x: Any) -> dict[str, Any]:
    cls: type = type(x)
    found = dict(vars(x)) if cls.__dictoffset__ and not _is_own_namespace(x) else {}
    for name, slot in _slots(cls):
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(x)
    return found


def has_any(x: Any) -> bool:
    cls: type = type(x)
    return bool((cls.__dictoffset__ and x.__dict__) or (_slots(cls) and of(x)))


def assign(x: Any, attributes: dict[str, Any]) -> Any:
    """Sets attributes on `x` and returns it. As pickle does, it bypasses __setattr__."""
    cls: type = type(x)
    slots = dict(_slots(cls))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(x, value)
        else:
            vars(x)[name] = value
    return x


def carry_over(source: Any, target: Any) -> Any:
    """Returns `target`, with copies of the attributes of `source`. What cannot be copied, such as
    a lock, is shared. An attribute that only repeats a dict's item is left out."""
    if _is_own_namespace(source):
        _become_own_namespace(target, None)
    memo = {id(source): target}
    for name, value in of(source).items():
        if isinstance(source, dict) and name in source and source[name] is value:
            getattr(target, "__dict__", {}).pop(name, None)
            continue
        with contextlib.suppress(Exception):
            value = copy.deepcopy(value, memo)
        assign(target, {name: value})
    return target


@functools.lru_cache(maxsize=256)
def _forgets(cls: type) -> bool:
    base = next((base for base in _FORGETFUL if issubclass(cls, base)), None)
    return (
        base is not None
        and not issubclass(cls, np.memmap)  # whose attributes are about the sender's file
        and all(getattr(cls, name, None) is getattr(base, name, None) for name in _PICKLING)
    )


def _become_own_namespace(x: Any, _: object) -> None:
    object.__setattr__(x, "__dict__", x)


def _restore(x: Any, states: tuple[Any, dict[str, Any]]) -> None:
    state, attributes = states
    if state is not None:
        x.__setstate__(state)
    assign(x, attributes)


def reduce(x: Any) -> Any:
    """A pickler's reducer_override, for the dicts and arrays whose attributes it would lose."""
    cls: type = type(x)
    is_namespace = _is_own_namespace(x)
    if not is_namespace and not (_forgets(cls) and of(x)):
        return NotImplemented
    make, arguments, state, items, pairs = (*x.__reduce_ex__(5), None, None, None)[:5]
    if is_namespace:
        return make, arguments, (), items, pairs, _become_own_namespace
    return make, arguments, (state, of(x)), items, pairs, _restore
