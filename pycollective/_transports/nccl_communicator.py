"""One non-blocking NCCL communicator, and the thread that makes every call on it.

That one thread satisfies three rules. Its device is the communicator's, so no call makes a context
on another GPU. It aborts the communicator itself, so no thread is inside NCCL at that time. And it
lives as long as the communicator, whose background work refers to the caller's thread-local state.
"""

import contextlib
import ctypes
import importlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pycollective._transports import nccl_library as library
from pycollective._transports.nccl_library import NcclError

Step = tuple[Any, ...]  # an NCCL function, and its arguments but for the communicator and stream

_NOT_READY = 600  # cudaErrorNotReady


class NcclCommunicator:
    """Belongs to the device that is current when it is made. No method waits but `join`."""

    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy")
        self._device = self._cupy.cuda.Device()
        self._handle = ctypes.c_void_p()
        self._stream: Any = None
        self._scratch: Any = None
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._aborting = threading.Event()
        self._thread = threading.Thread(target=self._work, name="pycollective-nccl", daemon=True)
        self._thread.start()

    def unique_id(self) -> Future[bytes]:
        def make() -> bytes:
            library.call("GetUniqueId", name := library.UniqueId())
            return bytes(name)

        return self._submit(make)

    def start(self, name: bytes, rank: int, size: int) -> Future[None]:
        """Joins the other ranks, and reduces a byte, since NCCL connects them only on first use."""

        def start() -> None:
            if os.environ.get("NCCL_COMM_BLOCKING", "").strip() == "1":
                raise NcclError("NCCL_COMM_BLOCKING=1 would make its calls impossible to abort")
            self._stream = self._cupy.cuda.Stream(non_blocking=True)
            with self._stream:  # another stream's pool may give memory that its kernels still use
                self._scratch = self._cupy.empty(1, "uint8")
            unique_id, config = library.UniqueId.from_buffer_copy(name), library.Config
            library.call(
                "CommInitRankConfig", self._handle, size, unique_id, rank, config.non_blocking()
            )
            self._poll(self._is_idle)
            address, how = self._scratch.data.ptr, (library.TYPES.index("uint8"), 0)
            self._run([("AllReduce", address, address, 1, *how)])

        return self._submit(start)

    def run(self, steps: list[Step]) -> Future[None]:
        """Runs them as one group, after the work on the caller's current stream."""
        queued = self._cupy.cuda.get_current_stream().record()

        def run() -> None:
            self._stream.wait_event(queued)
            self._run(steps)

        return self._submit(run)

    def abort(self) -> None:
        """Ends what is running, and frees the communicator. That needs no other rank."""
        self._aborting.set()
        self._jobs.put(None)

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        self._jobs.put((future := Future[Any](), job))
        return future

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            try:
                self._device.use()
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
        if self._handle:
            with contextlib.suppress(NcclError):  # the communicator is gone either way
                library.call("CommAbort", self._handle)
        self._stream = self._scratch = None  # here, where their device is current

    def _run(self, steps: list[Step]) -> None:
        library.call("GroupStart")
        try:
            for function, *arguments in steps:
                library.call(function, *arguments, self._handle, self._stream.ptr)
        finally:
            library.call("GroupEnd")
        # Until NCCL is idle it may not have launched the kernel, so the stream would look done.
        self._poll(lambda: self._is_idle() and self._is_stream_done())

    def _is_idle(self) -> bool:
        library.call("CommGetAsyncError", self._handle, state := ctypes.c_int())
        library.check(state.value, "NCCL")
        return state.value == library.SUCCESS

    def _is_stream_done(self) -> bool:
        if self._cupy.cuda.runtime.streamQuery(self._stream.ptr) == _NOT_READY:
            return False
        self._stream.synchronize()  # which raises if a kernel has failed
        return True

    def _poll(self, is_done: Callable[[], bool]) -> None:
        start = time.monotonic()
        while not is_done():
            if self._aborting.wait(min((time.monotonic() - start) / 16, 0.005)):
                raise NcclError("NCCL was aborted")
