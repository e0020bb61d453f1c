"""NCCL, for ranks that each have a GPU of their own.

NCCL waits for ever for a rank that is dead or that made another call. So the ranks first sync over
their ordinary transport, which compares their calls; and while NCCL works, the caller watches the
control plane and aborts it on a fault.

Kernels of two communicators can deadlock unless all GPUs run them in one order. So a call first
gets its *turn*: the sole use of the GPU of each of its ranks.
"""

import contextlib
import functools
import importlib
import socket
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import numpy as np

from pycollective._core import Engine
from pycollective._core.polling import ticks
from pycollective._transports import nccl_library
from pycollective._transports.nccl_communicator import NcclCommunicator, Step
from pycollective._transports.nccl_library import OPS, TYPES

__all__ = ["BYTE", "Nccl", "Step", "can_reduce", "reduction"]

START_SECONDS = 120
ABORT_SECONDS = 5
DIAGNOSIS_SECONDS = 0.5  # after an error of NCCL's, for news of a lost rank that caused it
BYTE = TYPES.index("uint8")


@functools.cache
def _machine() -> str:
    """Identifies this machine, alike in containers and namespaces that may share a GPU."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text() if boot.exists() else socket.gethostname()


def can_reduce(dtype: np.dtype[Any], op: str) -> bool:
    """Does NCCL give NumPy's result? It has no bitwise ops, and may drop NaN in min and max."""
    if dtype.kind == "c":
        return op in ("sum", "mean")
    ops = ("sum", "mean", "prod") if dtype.kind == "f" else OPS
    return dtype.name in TYPES and op in ops


def reduction(dtype: np.dtype[Any], op: str) -> tuple[int, int, int]:
    """NCCL's element size, type and op. A complex number is two elements; a mean is a sum."""
    element = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    return element.itemsize, TYPES.index(element.name), OPS.index("sum" if op == "mean" else op)


class _Gpu:
    """The calls of this process that want one GPU."""

    def __init__(self) -> None:
        self.tickets: list[list[int]] = []
        self.in_use = threading.Lock()


_gpus: dict[str, _Gpu] = {}  # by PCI address


class Nccl:
    """One communicator's use of NCCL. All but `close` is collective, within a call that is begun,
    and works on the current device."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        self._engine, self._timeout = engine, timeout
        # By the ranks' GPUs. None where NCCL has failed to start.
        self._communicators: dict[tuple[Any, ...], NcclCommunicator | None] = {}
        self._places: tuple[Any, ...] = ()  # each rank's machine and GPU, in the current call
        self._ticket: list[int] = []

    def agree(self) -> bool:
        """Does NCCL work on all ranks, and has each another GPU? If so, `run` may follow."""
        own = None
        if nccl_library.is_installed():
            own = _machine(), importlib.import_module("cupy").cuda.Device().pci_bus_id
        places, arrivals = zip(*self._engine.allgather((own, time.time_ns())), strict=True)
        self._places, self._ticket = places, sorted(arrivals, reverse=True)
        if None in places or len(set(places)) < len(places):
            return False
        if places not in self._communicators:
            with self._turn():
                self._start()
        return self._communicators[places] is not None

    def run(self, steps: list[Step]) -> None:
        """Runs them as one group, after the work on the current stream, and waits for the end."""
        engine, communicator = self._engine, self._communicators[self._places]
        assert communicator is not None
        with self._turn():
            deadline, future = time.monotonic() + self._timeout, communicator.run(steps)
            if not self._wait(future, deadline):
                engine.time_out((engine.rank + 1) % engine.size)
                engine.check()
            if future.exception():
                for _ in ticks(time.monotonic() + DIAGNOSIS_SECONDS):
                    engine.check()
            future.result()
            # A kernel may end before its data has left the host, and closing would drop that data.
            engine.allgather(None)

    def close(self) -> None:
        """Aborts NCCL, which frees it without waiting for pending work or for other ranks."""
        communicators, self._communicators = list(filter(None, self._communicators.values())), {}
        for communicator in communicators:
            communicator.abort()
        for communicator in communicators:
            communicator.join(ABORT_SECONDS)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Holds the GPUs of all ranks. An error fails the communicator and aborts NCCL.

        Every rank is in the call by now, so none holds its GPU while it waits for a late one. They
        keep their GPUs only if all got theirs, so no two calls wait for each other. A GPU goes to
        the lowest ticket, which is the same on all of a call's ranks, so that call gets them all.
        """
        engine, ticket = self._engine, self._ticket
        gpu = _gpus.setdefault(self._places[engine.rank][1], _Gpu())
        with contextlib.ExitStack() as held:
            try:
                gpu.tickets.append(ticket)
                for _ in ticks():
                    got = ticket == min(gpu.tickets.copy()) and gpu.in_use.acquire(blocking=False)
                    if got:
                        held.callback(gpu.in_use.release)
                    if all(engine.allgather(got)):
                        break
                    held.close()
                    engine.check()
                yield
            except BaseException as error:
                engine.fail(error)
                self.close()
                raise
            finally:
                gpu.tickets.remove(ticket)

    def _wait(self, future: Future[Any], deadline: float) -> bool:
        """Is it done by `deadline`? Raises on a fault."""
        for _ in ticks(deadline):
            if wait([future], 0.02).done:
                return True
            self._engine.check()
        return False

    def _start(self) -> None:
        """Starts NCCL on all ranks, or on none."""
        rank, size = self._engine.rank, self._engine.size
        deadline = time.monotonic() + min(self._timeout, START_SECONDS)
        communicator = self._communicators[self._places] = NcclCommunicator()
        naming = None if rank else communicator.unique_id()
        if (failure := self._failure(naming, deadline)) is None:
            name = self._engine.allgather(naming and naming.result())[0]
            failure = self._failure(communicator.start(name, rank, size), deadline)
        if failure is not None:
            communicator.abort()
            communicator.join(ABORT_SECONDS)
            self._communicators[self._places] = None
            if rank == 0:
                text = f"GPU arrays go through the host, since NCCL did not start on {failure}."
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _failure(self, future: Future[Any] | None, deadline: float) -> str | None:
        """Waits until every rank's future has succeeded, or returns why one has not.

        The ranks compare as they wait, since one that fails leaves the others waiting in NCCL.
        """
        while True:
            done = future is None or self._wait(future, min(deadline, time.monotonic() + 0.05))
            error = future.exception() if future and done else None
            state = done, error and str(error), not done and time.monotonic() > deadline
            dones, errors, lates = zip(*self._engine.allgather(state), strict=True)
            for rank, text in enumerate(errors):
                if text is not None:
                    return f"rank {rank}: {text.rstrip('.')}"
            if any(lates):
                return f"rank {lates.index(True)} in {min(self._timeout, START_SECONDS):g} s"
            if all(dones):
                return None
