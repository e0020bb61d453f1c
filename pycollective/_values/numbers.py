"""Python's numbers and NumPy's scalars."""

import functools
import numbers
import operator
from typing import Any

import numpy as np

from pycollective._core.codes import BITWISE_OPS, ELEMENTWISE_OPS, Description, Form
from pycollective._values import arrays
from pycollective._values.kind import Kind, refusal, register

_OPERATORS = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_REAL_OPS = tuple(op for op in ELEMENTWISE_OPS if op not in BITWISE_OPS)


class Numbers(Kind):
    label = "a number"

    def claims(self, cls: type) -> bool:
        return issubclass(cls, numbers.Number | np.generic) and not issubclass(cls, str | bytes)

    def check(self, x: Any, op: str, depth: int) -> None:
        hint = ""
        if isinstance(x, np.generic):
            ops, hint = arrays.ops_for(x.dtype), arrays.bool_hint(x.dtype)
        elif isinstance(x, complex):
            ops = ("sum", "prod", "mean")
        else:
            ops = ELEMENTWISE_OPS if isinstance(x, int) else _REAL_OPS
        if op not in ops:
            raise refusal(op, f"a number of type {type(x).__name__}", ops, hint)

    def describe(self, x: Any, op: str) -> Description:
        return (Form.NUMBER,)

    def narrow(self, mean: Any, x: Any) -> Any:
        both = isinstance(mean, np.generic) and isinstance(x, np.generic)
        return arrays.ARRAYS.narrow(mean, x) if both else mean

    def combine(self, a: Any, b: Any, op: str) -> Any:
        if isinstance(a, np.generic) or isinstance(b, np.generic):
            with np.errstate(all="ignore"):
                return arrays.UFUNCS[op](a, b)
        if op in _OPERATORS:
            return _OPERATORS[op](a, b)
        return b if b != b or (b < a if op == "min" else b > a) else a


NUMBERS = Numbers()
register(NUMBERS)


def before_mean(x: Any) -> Any:
    """Widens a number for a mean: NumPy's integers would wrap, and 16-bit floats overflow."""
    if isinstance(x, np.ndarray | np.generic):
        return x.astype(arrays.working_dtype(x.dtype, "mean"), copy=False)
    return x


def divide(x: Any, count: int) -> Any:
    if not isinstance(x, np.ndarray | np.generic):
        return x / count
    with np.errstate(all="ignore"):
        quotient = np.asarray(np.divide(x, count), x.dtype)
    return quotient if isinstance(x, np.ndarray) else quotient[()]


def fold(values: list[Any], op: str) -> Any:
    combine = functools.partial(NUMBERS.combine, op=op)
    if op == "mean":
        mean = divide(functools.reduce(combine, map(before_mean, values)), len(values))
        alike = all(type(value) is type(values[0]) for value in values)
        return NUMBERS.narrow(mean, values[0]) if alike else mean
    return functools.reduce(combine, values)
