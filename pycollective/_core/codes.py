"""The codes that Python, Cython and C share: of collectives, ops, dtypes, faults and so on.

An item's position is its code. setup.py writes the enums of codes.h and codes.pxd from `ENUMS`
below, so this file must import nothing of the package.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

COLLECTIVES = (
    "allreduce", "reduce", "scan", "broadcast",  # their data is one block, the whole value
    "reduce_scatter", "allgather", "gather", "scatter",  # one block for each rank
    "barrier", "alltoall", "split", "empty", "grow",  # alltoall has two a rank; the rest have none
)  # fmt: skip
REDUCTIONS = ("allreduce", "reduce", "scan", "reduce_scatter")
ROOTED = ("reduce", "broadcast", "gather", "scatter")

ELEMENTWISE_OPS = ("sum", "prod", "min", "max", "mean", "and", "or", "xor")
BITWISE_OPS = ("and", "or", "xor")
NAMED_OPS = (*ELEMENTWISE_OPS, "concat", "union", "intersection", "first", "last")
OPS = ("", *NAMED_OPS, "function")
UNIVERSAL_OPS = ("first", "last", "function")
ORDERED_OPS = ("concat", *UNIVERSAL_OPS)

LOSSY_COMPRESSIONS = ("float16", "bfloat16", "int8")
COMPRESSIONS = (None, "lz4", *LOSSY_COMPRESSIONS)

# The algorithms that are no schedule. "native" is the transport's own collective where it has one.
BUILT_IN_ALGORITHMS = (None, "native")

DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "longdouble",
    "complex64", "complex128", "clongdouble",
)  # fmt: skip

NESTING_LIMIT = 200

Op = str | Callable[[Any, Any], Any]


class Form(IntEnum):
    """The kinds of `Description`, and what follows each in its tuple."""

    NUMBER = 0
    ARRAY = 1  # the dtype's code or name, and the shape
    TUPLE = 2  # a list of its items' descriptions
    ROWS = 3  # an array of any length: as ARRAY, without the first axis
    SPARSE = 4  # as ROWS, for its values
    COUNTS = 5  # the rows for each rank, and the array's description
    NAMED = 6  # a label, for a kind of value that has nothing more to agree on
    ANY = 7


# What all ranks must agree on about a call's value, such as (Form.ARRAY, dtype, (3, 4)).
Description = tuple[Any, ...]


class Action(IntEnum):
    """What a step of a schedule does with its blocks."""

    SEND = 0
    RECEIVE = 1  # block = theirs
    REDUCE_LEFT = 2  # block = op(theirs, block)
    REDUCE_RIGHT = 3  # block = op(block, theirs)


class Fault(IntEnum):
    """Why a communicator has failed. The comments name the fields of pc_fault."""

    MISMATCH = 1  # ranks[0] and ranks[1] made calls[0] and calls[1]
    DIED = 2  # it was on the reporter's host, and its sockets closed without a goodbye
    DISCONNECTED = 3  # it may be alive; `text` is the system's reason, if there is one
    SILENT = 4  # it sent no heartbeat for silence_timeout
    LEFT = 5  # it closed, or exited, before making `call`, which is 0 for a send
    FAILED = 6  # it raised an exception, which `cause` and `text` describe
    TIMEOUT = 7  # `ranks` had not reached calls[0], or a send if `call` is 0
    NO_DESCRIPTORS = 8  # it could not open a socket
    FORKED = 9  # this process is a forked child; other ranks are not told of this or the next
    STOPPED = 10  # the communicator was closed while a thread waited in it


class Cause(IntEnum):
    """What a rank raised, as far as that decides the class of the other ranks' exception."""

    NONE = 0
    ERROR = 1  # they raise PeerError
    MISMATCH = 2  # they raise MismatchError


class Health(IntEnum):
    """What this rank knows of another, for the agreement after a failure."""

    UNREACHED = 0  # there is no connection yet
    REACHABLE = 1
    CUT_OFF = 2  # for good, though it may be alive
    GONE = 3  # it said that it has left, or this rank is a witness of its death


class Bundle(list[Any]):
    """A list that the library wraps round users' values. It is not a level of nesting."""


def _numbered(names: tuple[str | None, ...], blank: str = "") -> dict[str, int]:
    return {(name or blank).upper(): code for code, name in enumerate(names)}


def _members(enum: type[IntEnum], prefix: str = "") -> dict[str, int]:
    return {prefix + member.name: member.value for member in enum}


# In C, the enum "op" is pc_op, and its "SUM" is PC_SUM.
ENUMS = {
    "collective": _numbered(COLLECTIVES),
    "op": _numbered(OPS, "no_op") | {"KERNEL_OPS": 1 + len(ELEMENTWISE_OPS)},
    "dtype": _numbered(DTYPES) | {"DTYPE_COUNT": len(DTYPES)},
    "compression": _numbered(COMPRESSIONS[:2], "uncompressed"),  # Python handles the lossy ones
    "algorithm": _numbered(BUILT_IN_ALGORITHMS, "default_algorithm"),
    "form": _members(Form, "FORM_"),
    "action": _members(Action),
    "fault_kind": _members(Fault),
    "cause": _members(Cause, "CAUSE_"),
    "health": _members(Health),
}
