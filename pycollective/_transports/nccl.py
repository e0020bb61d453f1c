"""NCCL, through CuPy's bindings, for ranks that each have a GPU of their own.

NCCL waits for ever for a rank that is dead or that made another call. So the ranks first sync over
their ordinary transport, which compares their calls; and NCCL is then called on a thread of its
own, while the caller watches the control plane and aborts it on a fault.
"""

import contextlib
import functools
import importlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import numpy as np

from pycollective._core import Engine
from pycollective._core.polling import ticks

ABORT_SECONDS = 5

_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64")

Step = tuple[Any, ...]  # a method of NcclCommunicator, and its arguments but for the stream


def _cuda() -> Any:
    return importlib.import_module("cupy.cuda")


@functools.cache
def _bindings() -> Any:
    """Returns CuPy's NCCL module, or None without NCCL."""
    try:
        from cupy.cuda import nccl
    except ImportError:
        return None
    return nccl if nccl.available else None


@functools.cache
def _machine() -> str:
    """Identifies this machine, alike in containers and namespaces that may share a GPU."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text() if boot.exists() else socket.gethostname()


def can_reduce(dtype: np.dtype[Any], op: str) -> bool:
    """Does NCCL give NumPy's result? It has no bitwise ops, and may drop NaN in min and max."""
    if dtype.kind == "c":
        return op in ("sum", "mean")
    ops = ("sum", "mean", "prod") if dtype.kind == "f" else ("sum", "prod", "min", "max")
    return dtype.name in _TYPES and op in ops


def reduction(dtype: np.dtype[Any], op: str) -> tuple[int, int, int]:
    """NCCL's element size, type and op. A complex number is two elements; a mean is a sum."""
    element = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    names = element.name.upper(), "SUM" if op == "mean" else op.upper()
    kind, code = (getattr(_bindings(), f"NCCL_{name}") for name in names)
    return element.itemsize, kind, code


def byte_type() -> int:
    return int(_bindings().NCCL_UINT8)


def _in_thread(fn: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    device = _cuda().Device()

    def run() -> None:
        try:
            device.use()
            future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="pycollective-nccl", daemon=True).start()
    return future


class Nccl:
    """One communicator's use of NCCL. All but `close` is collective, within a call that is begun,
    and works on the current device."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        self._engine, self._timeout = engine, timeout
        self._cliques: dict[tuple[Any, ...], tuple[Any, Any]] = {}  # by the ranks' GPUs
        self._gpus: tuple[Any, ...] = ()

    def agree(self) -> bool:
        """Do all ranks have NCCL, and each another GPU? If so, `run` may follow."""
        own = (_machine(), _cuda().Device().pci_bus_id) if _bindings() else None
        gpus = self._gpus = tuple(self._engine.allgather(own))
        if None in gpus or len(set(gpus)) < len(gpus):
            return False
        if gpus not in self._cliques:
            nccl, rank = _bindings(), self._engine.rank
            name = self._engine.allgather(None if rank else nccl.get_unique_id())[0]
            with self._watching() as watch:
                clique = watch(_in_thread(lambda: nccl.NcclCommunicator(len(gpus), name, rank)))
            self._cliques[gpus] = clique, _cuda().Stream(non_blocking=True)
        return True

    def run(self, steps: list[Step]) -> None:
        """Runs them as one group, after the work on the current stream, and waits for the end."""
        clique, stream = self._cliques[self._gpus]
        stream.wait_event(_cuda().get_current_stream().record())

        def enqueue() -> None:
            _bindings().groupStart()
            try:
                for method, *arguments in steps:
                    getattr(clique, method)(*arguments, stream.ptr)
            finally:
                _bindings().groupEnd()

        with self._watching() as watch:
            watch(_in_thread(enqueue))
            for _ in ticks():
                if stream.done:
                    break
                clique.check_async_error()
                watch(None)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Callable[[Future[Any] | None], Any]]:
        engine, deadline = self._engine, time.monotonic() + self._timeout

        def watch(future: Future[Any] | None) -> Any:
            while True:
                if future is not None and wait([future], 0.02).done:
                    return future.result()
                if time.monotonic() > deadline:
                    engine.time_out((engine.rank + 1) % engine.size)
                engine.check()
                if future is None:
                    return None

        try:
            yield watch
        except BaseException as error:
            engine.fail(error)
            self.close()
            raise

    def close(self) -> None:
        """Aborts the NCCL communicator, which frees it without waiting for pending work."""
        cliques, self._cliques = self._cliques, {}
        aborts = [threading.Thread(target=one.abort, daemon=True) for one, _ in cliques.values()]
        for abort in aborts:
            with contextlib.suppress(RuntimeError):  # no thread can be started at exit
                abort.start()
                abort.join(ABORT_SECONDS)
