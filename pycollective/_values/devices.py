"""CuPy's arrays. Host code sees only copies of them, made in chunks through pinned memory.

Every copy is put on the current stream of the array's device, so it follows the work that the
caller has queued there, and it is over before the call returns.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pycollective._core.callbacks import DeviceHeader
from pycollective._values import libraries, subclasses
from pycollective._values.libraries import Array, ArrayLayout

CHUNK_BYTES = 4 << 20

T = TypeVar("T")


def cupy() -> ModuleType:
    return sys.modules.get("cupy") or libraries.load(
        "cupy", "cupy-cuda12x", "Receiving a GPU array"
    )


@functools.lru_cache(maxsize=256)
def is_array_type(cls: type) -> bool:
    return libraries.library_for(cls) is DEVICE_ARRAYS


def is_array(x: object) -> bool:
    return libraries.library_of(x) is DEVICE_ARRAYS


def device_of(*candidates: Any) -> Any:
    """Returns the device of the first array that is on one, or else the current device."""
    found = [x.device for x in candidates if is_array(x)]
    return found[0] if found else cupy().cuda.Device()


def contiguous(x: Any) -> Any:
    """Returns `x`, or a contiguous copy. cupy.ascontiguousarray would give a 0-d array an axis."""
    return x if x.flags.c_contiguous else x.copy(order="C")


class Span(NamedTuple):
    """Bytes of a contiguous device array."""

    owner: Any
    start: int
    size: int

    @classmethod
    def of(cls, x: Any) -> "Span":
        return cls(x, 0, x.nbytes)

    @property
    def pointer(self) -> Any:
        return self.owner.data + self.start

    @property
    def address(self) -> int:
        return int(self.owner.data.ptr) + self.start

    def part(self, start: int, size: int) -> "Span":
        """Cut short, or empty, where it would pass the end."""
        start = min(start, self.size)
        return Span(self.owner, self.start + start, min(size, self.size - start))


def apart(x: Any, result: Any, in_place: int | None) -> Any:
    """Returns `x`, copied if it overlaps `result`, unless that starts `in_place` bytes into it."""
    a, b = x.data.ptr, result.data.ptr
    overlap = max(a, b) < min(a + x.nbytes, b + result.nbytes)
    return x.copy() if overlap and b - a != in_place else x


def recv_buffer(out: Any, layout: ArrayLayout | DeviceHeader) -> Any:
    """Returns `out` if the result can be written straight into it, else a new device array."""
    fits = (
        is_array(out)
        and (out.dtype, out.shape) == (layout.dtype, layout.shape)
        and out.flags.c_contiguous
        and out.device.id == cupy().cuda.Device().id
    )
    return out if fits else cupy().empty(layout.shape, layout.dtype)


class StagingBuffers:
    """Two pinned buffers, so that the device copies one chunk while the host works on another."""

    def __init__(self, capacity: int) -> None:
        self._stream = cupy().cuda.get_current_stream()
        self._capacity = max(capacity, 1)
        self._buffers: dict[int, Array] = {}
        self._copies: dict[int, Any] = {}  # the event after each buffer's last copy
        self._turn = 0

    def _settle(self, turn: int) -> None:
        if (event := self._copies.pop(turn, None)) is not None:
            event.synchronize()

    def take(self) -> Array:
        """The other buffer, once the device is done with it."""
        turn = self._turn = 1 - self._turn
        self._settle(turn)
        if turn not in self._buffers:
            memory = cupy().cuda.alloc_pinned_memory(self._capacity)
            self._buffers[turn] = np.frombuffer(memory, np.uint8, self._capacity)
        return self._buffers[turn]

    def upload(self, target: Span, offset: int = 0) -> None:
        """Starts a copy from the buffer that was taken last."""
        if target.size:
            source = self._buffers[self._turn][offset:].ctypes.data
            target.pointer.copy_from_host_async(source, target.size, self._stream)
            self._copies[self._turn] = self._stream.record()

    def _download(self, sources: list[Span]) -> tuple[int, list[Array]]:
        buffer, parts = self.take(), []
        for source in sources:
            part, buffer = buffer[: source.size], buffer[source.size :]
            if source.size:
                source.pointer.copy_to_host_async(part.ctypes.data, source.size, self._stream)
                self._copies[self._turn] = self._stream.record()
            parts.append(part)
        return self._turn, parts

    def downloads(self, sources: list[Span], starts: range) -> Iterator[list[Array]]:
        """For each start, the chunk of each source. A chunk is good until the next is asked for."""
        started = (self._download([s.part(at, starts.step) for s in sources]) for at in starts)
        current = next(started, None)
        while current is not None:
            ahead = next(started, None)
            self._settle(current[0])
            yield current[1]
            current = ahead

    def close(self) -> None:
        """CuPy's pool hands pinned memory out again at once, so no copy may be left pending."""
        for turn in list(self._copies):
            self._settle(turn)


def staging_buffers(capacity: int) -> contextlib.closing[StagingBuffers]:
    return contextlib.closing(StagingBuffers(capacity))


def following_caller(fn: Callable[[], T], values: list[Any]) -> Callable[[], T]:
    """Wraps `fn` to run on another thread, after the GPU work that this thread has queued.

    CuPy's current device and stream are per thread, so it takes this one's, or the device of an
    array in `values`.
    """
    if "cupy" not in sys.modules:
        return fn
    try:
        with (device := device_of(_find(values, 4))):
            stream = cupy().cuda.get_current_stream()
            queued = stream.record()
    except RuntimeError:  # CuPy's errors derive from it: there is no GPU to use
        return fn

    def follow() -> T:
        device.use()  # leaving a `with` would select device 0, which makes a context there
        with stream:
            queued.synchronize()  # the per-thread default stream is another one here
            return fn()

    return follow


def _find(x: Any, depth: int) -> Any:
    if not isinstance(x, tuple | list | dict):
        return x if is_array(x) else None
    items = () if not depth else x.values() if isinstance(x, dict) else x
    return next((found for item in items if (found := _find(item, depth - 1)) is not None), None)


class DeviceArrays(libraries.Library):
    code = 2

    def claims(self, cls: type) -> bool:
        return issubclass(cls, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def is_plain(self, x: Any) -> bool:
        return not subclasses.carries_meaning(x)

    def layout(self, x: Any) -> ArrayLayout:
        return ArrayLayout(x.dtype, x.shape)

    def to_host(self, x: Any) -> Array:
        array: Array = np.empty(x.shape, x.dtype)
        raw, starts = array.reshape(-1).view(np.uint8), range(0, x.nbytes, CHUNK_BYTES)
        with x.device, staging_buffers(min(x.nbytes, CHUNK_BYTES)) as down:
            chunks = down.downloads([Span.of(contiguous(x))], starts)
            for start, (chunk,) in zip(starts, chunks, strict=True):
                raw[start : start + CHUNK_BYTES] = chunk
        return array

    def from_host(self, array: Array, like: Any = None) -> Any:
        with device_of(like):
            x = cupy().empty(array.shape, array.dtype)
        self.assign(x, array)
        return x

    def assign(self, out: Any, array: Array) -> None:
        raw = np.ascontiguousarray(array, out.dtype).reshape(-1).view(np.uint8)
        with out.device:
            target = recv_buffer(out, self.layout(out))
            with staging_buffers(min(raw.size, CHUNK_BYTES)) as up:
                for start in range(0, raw.size, CHUNK_BYTES):
                    chunk = raw[start : start + CHUNK_BYTES]
                    up.take()[: chunk.size] = chunk
                    up.upload(Span.of(target).part(start, CHUNK_BYTES))
        copy(out, target)


def copy(out: Any, x: Any) -> None:
    """From one device array to another of its dtype and shape."""
    if out is x:
        return
    if out.device.id != x.device.id:
        return DEVICE_ARRAYS.assign(out, DEVICE_ARRAYS.to_host(x))
    with out.device:
        out[...] = x
        cupy().cuda.get_current_stream().synchronize()


DEVICE_ARRAYS = DeviceArrays()
libraries.register(DEVICE_ARRAYS)
