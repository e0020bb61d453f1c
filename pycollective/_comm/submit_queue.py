"""The queue behind comm.submit, whose calls run in the background, in order.

A Python thread runs them one by one. A reduction of a plain array goes straight to the engine's C
worker thread, unless another kind of call is queued before it. It then proceeds even while the
program holds the GIL, and the Python thread only collects its result.
"""

import collections
import concurrent.futures
import contextlib
import math
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from pycollective._core import IDLE_HOOKS, Engine, Request

T = TypeVar("T")

RECEIVING = ("recv", "recv_any", "probe")
MESSAGES = (*RECEIVING, "send", "sendrecv", "isend", "irecv")


def _make_progress() -> float:
    """Lets MPI make progress, as every wait does, and returns how long the wait may now sleep."""
    for hook in tuple(IDLE_HOOKS):
        hook()
    return 0.002 if IDLE_HOOKS else 0.1


class Future(concurrent.futures.Future[T]):
    """The result of a call that runs in the background, from `submit`, `isend` or `irecv`.

    It is a `concurrent.futures.Future` that can also be awaited. Only an `irecv` that has not
    matched can be cancelled. If its call fails and nobody asks it for the result, closing the
    communicator raises the error.

    Examples
    --------
    On rank 0 of 2 ranks:

    >>> import pycollective as pc
    >>> comm = pc.init()
    >>> future = comm.submit(comm.allreduce, 21)
    >>> future.result(), future.done()
    (42, True)
    """

    def __init__(self, engine: Engine, worker: threading.Thread | None = None) -> None:
        super().__init__()
        self._engine, self._worker = engine, worker
        self._seen = False
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits for the call to end, and returns the exception that it raised.

        Parameters
        ----------
        timeout : float, optional
            The seconds to wait. By default there is no limit.

        Returns
        -------
        BaseException or None
            The exception, or None if the call succeeded.

        Raises
        ------
        concurrent.futures.TimeoutError
            If the call has not ended in time. It goes on running.
        RuntimeError
            If a submitted call waits for one that was submitted after it.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> print(comm.submit(comm.barrier).exception())
        None
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if not self.done() and threading.current_thread() is self._worker:
            raise RuntimeError("A submitted call cannot wait for one that was submitted after it.")
        while not self.done() and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(concurrent.futures.TimeoutError):
                super().exception(min(left, _make_progress()))
        error = super().exception(0)
        self._seen = True
        if error is not None and self._engine.failed:
            self._engine.reported = True
        return error

    def result(self, timeout: float | None = None) -> T:
        """Waits for the call to end, and returns its result.

        Parameters
        ----------
        timeout : float, optional
            The seconds to wait. By default there is no limit.

        Returns
        -------
        object
            What the call returned.

        Raises
        ------
        concurrent.futures.TimeoutError
            If the call has not ended in time. It goes on running.
        RuntimeError
            If a submitted call waits for one that was submitted after it.
        Exception
            Whatever the call raised.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.submit(comm.allgather, comm.rank).result(timeout=60)
        [0, 1]
        """
        self.exception(timeout)
        return super().result(0)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


class _Entry(NamedTuple):
    future: Future[Any]
    run: Callable[[], Any]
    name: str
    native: bool  # whether the C worker runs it
    origin: str  # the user's file and line that submitted it
    owner: object  # the communicator, kept alive until the call has run


class SubmitQueue:
    """One communicator's submitted calls.

    While it holds any, it is set as the engine's `submit_queue`, so that direct calls wait for it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._entries: collections.deque[_Entry] = collections.deque()
        self._changed = threading.Condition()
        self._worker: threading.Thread | None = None
        self._closing = False
        self._failures: list[Future[Any]] = []

    @property
    def origin(self) -> str:
        """Where the call in progress was submitted."""
        return self._entries[0].origin

    def is_worker(self) -> bool:
        return threading.current_thread() is self._worker

    def add(
        self,
        run: Callable[[], T],
        start_request: Callable[[], Request | None],
        name: str,
        origin: str,
        owner: object,
    ) -> Future[T]:
        with self._changed:
            if self._worker is None:
                worker = threading.Thread(target=self._work, name="pycollective", daemon=True)
                worker.start()
                self._worker = worker
            future: Future[T] = Future(self._engine, self._worker)
            self._engine.submit_queue = self
            request = None
            try:
                if not self._entries or self._entries[-1].native:
                    request = start_request()
            finally:
                run = request.finish if request else run
                self._entries.append(_Entry(future, run, name, bool(request), origin, owner))
                self._changed.notify_all()
        return future

    def run_now(self, run: Callable[[], T], name: str) -> Future[T]:
        future: Future[T] = Future(self._engine)
        reported = self._engine.reported
        self._resolve(future, run, name)
        self._engine.reported = reported  # an error in a future has not reached the program yet
        return future

    def _resolve(self, future: Future[T], run: Callable[[], T], name: str) -> None:
        engine = self._engine
        engine.refused = 0
        try:
            result = run()
        except BaseException as error:
            if not self.is_worker() and not isinstance(error, Exception):
                raise
            # Tell the other ranks that this call is skipped, or they would match it with our next.
            if name not in MESSAGES and engine.refused != id(error):
                with contextlib.suppress(Exception):  # it has failed, or is closed
                    engine.refuse(error)
            self.record_failure(future)
            unawaitable = isinstance(error, StopIteration)
            future.set_exception(RuntimeError(f"it raised {error!r}") if unawaitable else error)
        else:
            future.set_result(result)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._entries or self._closing)
                if not self._entries:
                    return
            try:
                self._resolve(*self._entries[0][:3])
            except BaseException as error:  # from a callback
                self._engine.fail(error)
            with self._changed:
                done = self._entries.popleft()
                if not self._entries:
                    self._engine.submit_queue = None
                self._changed.notify_all()
            del done

    def wait(self, but_receives: bool = False) -> bool:
        """Waits until the queue is empty, or with `but_receives` holds only receives.

        Returns False if it cannot wait: the caller is a submitted call, or the communicator has
        failed.
        """
        if self.is_worker():
            return False
        try:
            while not self._engine.failed:
                seconds = _make_progress()
                with self._changed:
                    if all(but_receives and entry.name in RECEIVING for entry in self._entries):
                        return True
                    self._changed.wait(seconds)
        except BaseException as error:
            self._engine.fail(error)
            raise
        return False

    def record_failure(self, future: Future[Any]) -> None:
        self._failures = [*self.unseen()[:100], future]

    def unseen(self) -> list[Future[Any]]:
        """Returns the failed futures whose result nobody has asked for."""
        return [future for future in self._failures if not future._seen]

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        if self._worker and not self.is_worker():
            self._worker.join(1)
