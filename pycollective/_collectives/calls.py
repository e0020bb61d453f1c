"""Checks a call's options, and turns them into codes for the compiled core."""

import operator
from typing import Any, NamedTuple

import numpy as np

from pycollective._core.codes import (
    COLLECTIVES,
    COMPRESSIONS,
    NAMED_OPS,
    OPS,
    ORDERED_OPS,
    REDUCTIONS,
)
from pycollective._errors import enumerate_words
from pycollective._schedules import selection


class Call(NamedTuple):
    """A collective and its options, which all ranks must agree on."""

    collective: str
    op: str = ""
    root: int = 0
    algorithm: str | None = None
    compress: str | None = None
    exclusive: bool = False

    def codes(self) -> tuple[int, ...]:
        return (
            COLLECTIVES.index(self.collective),
            OPS.index(self.op),
            self.root,
            selection.NAMES.index(self.algorithm),
            COMPRESSIONS.index(self.compress),
            self.exclusive,
        )

    @classmethod
    def from_codes(cls, codes: tuple[int, ...]) -> "Call":
        collective, op, root, algorithm, compress, exclusive = codes
        return cls(
            COLLECTIVES[collective],
            OPS[op],
            root,
            selection.NAMES[algorithm],
            COMPRESSIONS[compress],
            bool(exclusive),
        )

    @property
    def forced(self) -> bool:
        return self.algorithm in selection.TABLE

    @property
    def lossy(self) -> bool:
        return self.compress in ("float16", "bfloat16")


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    return operator.index(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}.")
    return bool(value)


def rank_argument(name: str, value: Any, size: int) -> int:
    rank = integer(name, value)
    if not 0 <= rank < size:
        raise ValueError(f"{name}={rank} is not a rank. The ranks are 0 to {size - 1}.")
    return rank


def op_name(op: Any) -> str:
    if callable(op):
        return "function"
    if isinstance(op, str) and op in NAMED_OPS:
        return str(op)
    raise (ValueError if isinstance(op, str) else TypeError)(
        f"op={op!r} is unknown. Use {', '.join(map(repr, NAMED_OPS))} or a function f(a, b)."
    )


def _choice(name: str, value: Any, choices: tuple[str | None, ...], where: str = "") -> str | None:
    if value is None or (isinstance(value, str) and value in choices):
        return value
    raise (ValueError if isinstance(value, str) else TypeError)(
        f"{name}={value!r} is unknown{where}. Use {enumerate_words(map(repr, choices))}."
    )


def parse(collective: str, op: str, root: Any, algorithm: Any, compress: Any, size: int) -> Call:
    names = (None,) if algorithm is None else (*selection.algorithms(collective), None)
    call = Call(
        collective,
        op,
        rank_argument("root", root, size),
        _choice("algorithm", algorithm, names, f" for {collective}"),
        _choice("compress", compress, COMPRESSIONS),
    )
    if call.forced and op in ORDERED_OPS:
        usable = selection.candidates(collective, in_order=True)
        if algorithm not in usable:
            raise ValueError(
                f"algorithm={algorithm!r} does not keep whole values in rank order, as "
                f"{describe_op(op)} needs. Use {enumerate_words(map(repr, (*usable, None)))}."
            )
    if call.lossy and op not in ("sum", "mean"):
        raise ValueError(
            f"compress={compress!r} is lossy, and only for sums and means of float arrays. "
            "compress='lz4' works for everything."
        )
    if call.lossy and call.forced and algorithm != "direct":
        raise ValueError(
            f"compress={compress!r} sends each block straight to its owner, so that it is rounded "
            f"only once on the way. It cannot use algorithm={algorithm!r}."
        )
    return call


def bind_reduction(
    collective: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[int, Any, Any, Any, Any, Any] | None:
    """The collective's code, x, op, root, out and algorithm, if the call is a reduction with no
    other arguments."""
    positional = dict(zip(("x", "op"), args, strict=False))
    given = positional | kwargs
    known = {"x", "op", "out", "algorithm", *(["root"] if collective == "reduce" else [])}
    if len(given) < len(args) + len(kwargs) or "x" not in given or collective not in REDUCTIONS:
        return None
    if given.get("compress") is None:
        given.pop("compress", None)
    if collective == "reduce_scatter" and given.get("counts") is None:
        given.pop("counts", None)
    if collective == "scan" and given.get("exclusive") is False:
        del given["exclusive"]
    if not given.keys() <= known:
        return None
    options = given.get("op", "sum"), given.get("root", 0), given.get("out"), given.get("algorithm")
    return COLLECTIVES.index(collective), given["x"], *options


def describe_op(op: str) -> str:
    return "a function as op" if op == "function" else f"op={op!r}"
