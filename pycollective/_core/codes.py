"""The vocabulary of a call. An item's position is its code in signatures and the core."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

COLLECTIVES = (
    "allreduce", "reduce", "scan", "broadcast",
    "reduce_scatter", "allgather", "gather", "scatter",
    "barrier", "alltoall", "split", "empty",
)  # fmt: skip
REDUCTIONS = ("allreduce", "reduce", "scan", "reduce_scatter")
ROOTED = ("reduce", "broadcast", "gather", "scatter")

ELEMENTWISE_OPS = ("sum", "prod", "min", "max", "mean", "and", "or", "xor")
BITWISE_OPS = ("and", "or", "xor")
NAMED_OPS = (*ELEMENTWISE_OPS, "concat", "union", "intersection", "first", "last")
OPS = ("", *NAMED_OPS, "function")
UNIVERSAL_OPS = ("first", "last", "function")
ORDERED_OPS = ("concat", *UNIVERSAL_OPS)

COMPRESSIONS = (None, "lz4", "float16", "bfloat16")

DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "longdouble",
    "complex64", "complex128", "clongdouble",
)  # fmt: skip

NESTING_LIMIT = 200

Op = str | Callable[[Any, Any], Any]


class Word(IntEnum):
    """What comes next in a signature's description of a value."""

    NUMBER = 0
    ARRAY = 1  # dtype, ndim, shape
    TUPLE = 2  # length, items
    ROWS = 3  # an array of any length: dtype, ndim, the rest of its shape
    SPARSE = 4  # as ROWS, for its values
    COUNTS = 5  # length, counts
    NAMED = 6  # length, characters: a kind that has nothing more to agree on
    ANY = 7


class Bundle(list[Any]):
    """A list that the library wraps round users' values. It is not a level of nesting."""
