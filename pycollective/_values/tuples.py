"""Tuples, which are reduced by position."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pycollective._core.codes import Description, Form
from pycollective._errors import MismatchError
from pycollective._values import attributes, kind


def like(x: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """Makes a tuple of the items, of the same subclass and with the same attributes."""
    cls, plain = type(x), tuple(items)
    if cls is tuple:
        return plain
    rebuilt: tuple[Any, ...]
    try:
        rebuilt = tuple.__new__(cls, plain)
    except TypeError:  # a class written in C, such as torch.Size, which may not take these items
        with contextlib.suppress(TypeError):
            return cls(plain)
        return plain
    if cls.__dictoffset__:
        attributes.carry_over(x, rebuilt)
    return rebuilt


def leaves(x: Any, out: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yields what nested tuples hold, in order, each with its part of `out`."""
    if not isinstance(x, tuple):
        yield x, out
        return
    if out is not None and not (isinstance(out, tuple) and len(out) == len(x)):
        raise ValueError(f"x is a tuple of {len(x)} items, so out must be one too.")
    for item, own in zip(x, out or (None,) * len(x), strict=True):
        yield from leaves(item, own)


def rebuild(x: Any, results: Iterator[Any]) -> Any:
    return (
        like(x, [rebuild(item, results) for item in x]) if isinstance(x, tuple) else next(results)
    )


def one_for_each_rank(x: Sequence[Any], size: int, counts: Any) -> list[Any]:
    kind.refuse_counts(counts, f"a {type(x).__name__}")
    if len(x) != size:
        raise ValueError(
            f"A {type(x).__name__} needs one item for each of the {size} ranks, but this one has "
            f"{len(x)}."
        )
    return list(x)


class Tuples(kind.Kind):
    label = "a tuple"

    def claims(self, cls: type) -> bool:
        return issubclass(cls, tuple)

    def check(self, x: tuple[Any, ...], op: str, depth: int) -> None:
        if op in ("min", "max"):
            raise TypeError(
                f"op={op!r} of a tuple could mean two things. For the {op}imum tuple, pass the "
                f"function: op={op}. For the {op}imum at each position, pass np.array(x)."
            )
        for item in x:
            kind.check(item, op, depth + 1)

    def describe(self, x: Sequence[Any], op: str) -> Description:
        return Form.TUPLE, [kind.kind_of(item).describe(item, op) for item in x]

    def combine(self, a: tuple[Any, ...], b: tuple[Any, ...], op: str) -> tuple[Any, ...]:
        if len(a) != len(b):
            raise MismatchError(f"one rank passed a tuple of {len(a)} and another of {len(b)}.")
        return like(a, [kind.combine(*pair, op) for pair in zip(a, b, strict=True)])

    def apply(self, x: tuple[Any, ...], function: Callable[[Any], Any]) -> tuple[Any, ...]:
        return like(x, [kind.apply(item, function) for item in x])

    def narrow(self, mean: tuple[Any, ...], x: tuple[Any, ...]) -> tuple[Any, ...]:
        return like(mean, map(kind.narrow, mean, x))

    def split(self, x: tuple[Any, ...], size: int, counts: Any) -> list[Any]:
        return one_for_each_rank(x, size, counts)


TUPLES = Tuples()
kind.register(TUPLES)
