"""What a kind of value must define, and the functions that pick a value's kind."""

import functools
from collections.abc import Callable
from typing import Any

from pycollective._core.codes import NESTING_LIMIT, Description, Form, Op
from pycollective._errors import MismatchError, enumerate_words
from pycollective._values import subclasses


class Kind:
    """Defines the ops and the splitting of one kind of value. This base class serves all other
    values, which take only "first", "last" and functions."""

    label = ""
    ops: tuple[str, ...] = ()

    def claims(self, cls: type) -> bool:
        return False

    def check(self, x: Any, op: str, depth: int) -> None:
        """Raises unless `x` takes a named op other than "first" and "last"."""
        if op not in self.ops:
            raise refusal(op, self.label or f"a {type(x).__name__}", self.ops, _hint(x))

    def describe(self, x: Any, op: str) -> Description:
        """Returns what the ranks must agree on about `x`, for the call's signature."""
        return Form.NAMED, self.label

    def combine(self, a: Any, b: Any, op: str) -> Any:
        """Returns op(a, b), and may change `a` to do so. Here "mean" adds."""
        raise AssertionError(f"{op} was not refused")

    def apply(self, x: Any, function: Callable[[Any], Any]) -> Any:
        """Returns `x` with `function` applied to its numbers and arrays. It may change `x`."""
        return function(x)

    def narrow(self, mean: Any, x: Any) -> Any:
        """Casts a mean back to 16-bit floats wherever this rank's `x` had those."""
        return mean

    def split(self, x: Any, size: int, counts: Any) -> list[Any]:
        """Returns each rank's share of `x`. They may share memory with it."""
        raise TypeError(
            f"{(self.label or f'a {type(x).__name__}').replace('a', 'A', 1)} cannot be split among "
            f"ranks. Pass an array, a dict, a Sparse, or a list or tuple of {size} items."
        )


_KINDS: list[Kind] = []
_OTHER = Kind()


def register(kind: Kind) -> None:
    _KINDS.append(kind)


@functools.lru_cache(maxsize=256)
def _kind_for(cls: type) -> Kind:
    return next((kind for kind in _KINDS if kind.claims(cls)), _OTHER)


def kind_of(x: object) -> Kind:
    cls: type = type(x)
    return _kind_for(cls)


def check(x: Any, op: str, depth: int = 0) -> None:
    if depth > NESTING_LIMIT:
        raise ValueError(
            f"This value is nested more than {NESTING_LIMIT} levels deep, or contains itself."
        )
    kind_of(x).check(x, op, depth)


def combine(a: Any, b: Any, op: Op) -> Any:
    """op(a, b), for values that `check` has passed. It may change and return `a`."""
    kind = kind_of(a)
    if callable(op) or op in ("first", "last"):
        if not (isinstance(a, dict) and isinstance(b, dict)):
            return op(a, b) if callable(op) else a if op == "first" else b
    elif kind is not kind_of(b):
        raise MismatchError(f"one rank passed {kind.label} and another {kind_of(b).label}.")
    return kind.combine(a, b, op)  # type: ignore[arg-type]  # dicts take functions too


def apply(x: Any, function: Callable[[Any], Any]) -> Any:
    return kind_of(x).apply(x, function)


def unchanged(leaf: Any) -> Any:
    return leaf


def narrow(mean: Any, x: Any) -> Any:
    return None if mean is None else kind_of(x).narrow(mean, x)


def refusal(op: str, what: str, ops: tuple[str, ...], hint: str = "") -> TypeError:
    usable = enumerate_words([*map(repr, (*ops, "first", "last")), "a function f(a, b)"])
    return TypeError(f"op={op!r} does not apply to {what}, which takes {usable}.{hint}")


def refuse_counts(counts: Any, label: str) -> None:
    if counts is not None:
        raise TypeError(f"counts= gives the rows of an array for each rank, but x is {label}.")


def _hint(x: object) -> str:
    if isinstance(x, list):
        return " To combine by element, pass np.array(x) or tuple(x)."
    module = type(x).__module__
    for prefix, hint in (
        ("pandas", " Pass x.to_numpy() to combine by position, or x.to_dict() by label."),
        ("scipy.sparse", " Pass x.toarray(), or a pc.Sparse."),
    ):
        if module.startswith(prefix):
            return hint
    return subclasses.hint(x)
