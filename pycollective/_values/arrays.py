"""Arrays as a kind of value. Other libraries' arrays are handled through NumPy views."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycollective._core import dtype_code
from pycollective._core.codes import BITWISE_OPS, ELEMENTWISE_OPS, Description, Form
from pycollective._errors import MismatchError
from pycollective._values import attributes, devices, libraries, longdouble, subclasses
from pycollective._values.kind import Kind, refusal, register, unchanged
from pycollective._values.libraries import layout, like, to_host

Array = NDArray[Any]

UFUNCS: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def ops_for(dtype: np.dtype[Any]) -> tuple[str, ...]:
    if dtype_code(native(dtype)) < 0:
        longdouble.check(dtype)
        return ()
    barred = {"b": ("sum", "prod"), "i": (), "u": ()}.get(dtype.kind, BITWISE_OPS)
    return tuple(op for op in ELEMENTWISE_OPS if op not in barred)


def bool_hint(dtype: np.dtype[Any]) -> str:
    return " To count, pass x.astype(int)." if dtype.kind == "b" else ""


def result_dtype(dtype: np.dtype[Any], op: str) -> np.dtype[Any]:
    return np.dtype(np.float64) if op == "mean" and dtype.kind in "biu" else dtype


def working_dtype(dtype: np.dtype[Any], op: str) -> np.dtype[Any]:
    """Returns the dtype to reduce in. As in np.mean, 16-bit floats are added in float32."""
    result = native(result_dtype(dtype, op))
    return np.dtype(np.float32) if op == "mean" and result.itemsize == 2 else result


def plain(x: Array, op: str) -> Array:
    """Returns `x` contiguous, aligned and in the working dtype, copied only if need be."""
    return np.require(x, working_dtype(x.dtype, op), ["C", "A", "E"])


def label(x: Any) -> str:
    x = layout(x)
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"


def describe(form: Form, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Description:
    if dtype.type is np.record:  # as a recarray's elements arrive
        dtype = np.dtype((np.void, dtype))
    longdouble.check(dtype)
    code = dtype_code(native(dtype))
    return form, code if code >= 0 else str(dtype), shape


def row_starts(rows: int, size: int, counts: Any) -> list[int]:
    """Returns the first row of each rank's share, and then the number of rows."""
    if counts is None:
        return [rows // size * rank + min(rank, rows % size) for rank in range(size + 1)]
    given = np.asarray(counts)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(f"counts must be a sequence of {size} integers, not {counts!r}.")
    if len(given) != size or given.min() < 0 or sum(given.tolist()) != rows:
        raise ValueError(
            f"counts={given.tolist()} must have an entry for each of the {size} ranks, none "
            f"negative, that add up to the {rows} rows of x."
        )
    return [0, *itertools.accumulate(given.tolist())]


def require_rows(x: Array) -> None:
    if x.ndim == 0:
        raise TypeError("A 0-d array has no axis 0 to split or join on. Pass x.reshape(1).")


def _with_attributes(rows: Any, x: Any) -> Any:
    """Gives a slice of a subclass those attributes that slicing has not handed on."""
    if library := libraries.library_of(rows):
        rows = library.compact(rows)
    same = type(rows) is type(x)
    return attributes.assign(rows, attributes.of(x) | attributes.of(rows)) if same else rows


class Arrays(Kind):
    label = "an array"

    def claims(self, cls: type) -> bool:
        return bool(libraries.library_for(cls)) or issubclass(cls, np.ndarray)

    def check(self, x: Array, op: str, depth: int) -> None:
        dtype = layout(x).dtype
        if subclasses.carries_meaning(x):
            raise refusal(op, f"a {type(x).__name__}", (), subclasses.hint(x))
        if op == "concat":
            return require_rows(x)
        if op not in ops_for(dtype):
            raise refusal(op, f"an array of {dtype}", (*ops_for(dtype), "concat"), bool_hint(dtype))

    def describe(self, x: Array, op: str) -> Description:
        own = layout(x)
        if op == "concat":
            return describe(Form.ROWS, own.dtype, own.shape[1:])
        if devices.is_array(x):  # which takes another protocol than a host array
            return Form.NAMED, f"a GPU array of {label(x)}"
        return describe(Form.ARRAY, own.dtype, own.shape)

    def combine(self, a: Array, b: Array, op: str) -> Any:
        left, right = to_host(a), to_host(b)
        if self.describe(left, op) != self.describe(right, op):
            raise MismatchError(f"one rank passed {label(a)} and another {label(b)}.")
        if op == "concat":
            return like(a, np.concatenate([left, right], dtype=left.dtype))
        left = left if left.flags.writeable else left.copy()
        with np.errstate(all="ignore"):
            UFUNCS[op](left, right, out=left)
        return like(a, left)

    def apply(self, x: Array, function: Callable[[Any], Any]) -> Any:
        return x if function is unchanged else like(x, function(to_host(x)))

    def narrow(self, mean: Any, x: Any) -> Any:
        dtype = layout(x).dtype
        if result_dtype(dtype, "mean").itemsize != 2 or layout(mean).dtype == dtype:
            return mean
        return like(mean, to_host(mean).astype(dtype))

    def split(self, x: Array, size: int, counts: Any) -> list[Array]:
        layout(x)  # which refuses what is not dense
        require_rows(x)
        starts = row_starts(len(x), size, counts)
        if subclasses.carries_meaning(x):
            return [_with_attributes(x[start:end], x) for start, end in itertools.pairwise(starts)]
        rows = x if libraries.library_of(x) else np.asarray(x)
        return [rows[start:end] for start, end in itertools.pairwise(starts)]


ARRAYS = Arrays()
register(ARRAYS)
