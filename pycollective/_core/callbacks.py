"""The interface by which the compiled core calls up into Python, and the records that it passes.

_comm/callbacks.py implements it. A call on contiguous arrays or numbers uses none of it, once its
schedule has been compiled.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pycollective._core.codes import Fault

if TYPE_CHECKING:
    from pycollective._core.compiled import Engine, Plan

Array = NDArray[Any]


class SignedCall(NamedTuple):
    """A call as its signature records it."""

    codes: tuple[int, ...]  # as Call.codes gives them
    value: str  # such as "float64[3]"; empty if the ranks need not agree on it


class Refusal(NamedTuple):
    """An exception that a rank raised in place of making a call."""

    cause: int  # a Cause
    text: str


class FaultRecord(NamedTuple):
    """The first failure of a communicator, which every rank is told of."""

    kind: Fault
    cause: int  # a Cause
    text: str
    call: int  # the number of the call in which `reporter` found it, or 0 for none
    reporter: int
    ranks: list[int]
    calls: list[SignedCall | Refusal | None]  # None for one that is no longer on record


class DeviceHeader(NamedTuple):
    """Sent in place of an array on a GPU, whose data follows by NCCL or in chunks."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    longest: int  # the bytes of the largest array in the call


class Message(NamedTuple):
    """What `Communicator.recv_any` returns: a value, the rank that sent it, and its tag."""

    value: Any
    source: int
    tag: int


class Callbacks(Protocol):
    # Calls whose arguments need checking or converting.

    def reduce(
        self,
        collective: int,
        x: Any,
        op: Any,
        root: Any,
        counts: Any,
        out: Any,
        options: Any,
        exclusive: Any,
    ) -> Any:
        """Makes a whole reduction. `options` are `compress` and `algorithm`."""

    def move(
        self, comm: Any, collective: int, x: Any, root: Any, counts: Any, out: Any, options: Any
    ) -> Any:
        """Makes a whole broadcast, scatter or gather; or the rest, if `x` is a DeviceHeader."""

    def alltoall(self, comm: Any, x: Any, counts: Any, out: Any, compress: Any) -> Any:
        """Makes a whole alltoall."""

    def check_message(self, name: str, rank: Any, tag: Any, out: Any) -> tuple[int, int, Any]:
        """Checks the arguments of send or recv. Returns the rank, the tag and a view of `out`."""

    # Values other than NumPy's arrays and numbers.

    def encode(self, x: Any, /) -> Array:
        """Serialises any value to bytes."""

    def decode(self, data: Array, /) -> Any: ...

    def is_on_device(self, kind: type, /) -> bool:
        """Is this the class of an array on a GPU?"""

    def to_host(self, x: Any) -> tuple[int, Array] | None:
        """For another library's plain array, that library's code and the elements; else None."""

    def from_host(self, library: int, array: Array) -> Any: ...

    def split(self, x: Any, counts: Any) -> list[Any]:
        """Each rank's share, for scatter."""

    def store(self, out: Any, result: Any, concatenate: bool) -> Any:
        """Copies a result into `out`; or a list of them, joined on axis 0 or stacked."""

    def reduce_numbers(self, values: list[Any], op: int) -> Any:
        """Combines numbers that do not fit a machine word."""

    # Moving the data.

    def plan(self, collective: int, algorithm: int, root: int, size: int) -> "Plan":
        """Chooses and compiles the schedule for `size` bytes."""

    def start_native(
        self, collective: int, op: int, dtype: int, root: int, blocks: list[Any]
    ) -> Iterator[Any] | None:
        """MPI's own requests for algorithm="native"; or None if a schedule must run instead."""

    def exchange_compressed(self, engine: "Engine", parts: list[Any], element_size: int, /) -> None:
        """Sends and receives (peer, sending, buffers) with compress="lz4"."""

    # The futures of isend and irecv.

    def watch(self, future: Any, /) -> None:
        """Has a thread finish the future when it ends, since it has waiters or callbacks."""

    def record_failure(self, future: Any, /) -> None:
        """Keeps a future whose error must be raised at close, unless the program reads it."""

    # Failures.

    def explain(self, fault: FaultRecord) -> Exception:
        """The exception to raise."""

    def report_wait(self) -> bool:
        """Reports this thread's long wait; or returns False if another's report tells of it."""


class PendingCalls(Protocol):
    """What the core needs of the submit queue, while that holds any calls."""

    def is_worker(self) -> bool:
        """Is this the thread that runs them?"""

    def wait(self, but_receives: bool = False) -> bool: ...
