"""The futures of isend and irecv, and the thread that tells their waiters and callbacks."""

import collections
import concurrent.futures
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any

from pycollective._comm.submit_queue import Future
from pycollective._core import Engine, MessageRequest, Wait, now

SLICE_SECONDS = 0.25  # between the notifier's looks at who is waiting
MOST_SHOWN = 32  # of the requests that the program waits for, by surveys

_initialising = threading.Lock()
_adding = threading.local()  # its `queue` is set while the thread is in add_done_callback


class _Waiters(list[Any]):
    """A future's waiters from `wait` and `as_completed`, whose sleeps it marks and times.

    A waiter stays on the list while the body of an `as_completed` loop runs, which is no wait.
    """

    def append(self, waiter: Any) -> None:
        known = weakref.ref(waiter)  # a cycle would keep the futures' values alive

        def wait(timeout: float | None = None) -> bool:
            start, own = now(), known()
            assert own is not None
            own.sleep = object()
            try:
                ended = threading.Event.wait(own.event, timeout)
            finally:
                own.sleep = None
            for last in own.finished_futures[-1:]:
                if isinstance(last, MessageFuture) and last._traced:
                    last._record_wait(start)
            return ended

        waiter.event.wait, waiter.sleep = wait, None
        super().append(waiter)


class MessageFuture(MessageRequest, Future[Any]):
    """The future of an `isend` or an `irecv`.

    `result` and `done` are compiled, and move the messages on themselves. The state of the standard
    Future costs more than a short message, so it is made only when its lock is first asked for:
    by `wait`, `as_completed`, `add_done_callback` or `await`.
    """

    _awaited = 0  # by this many coroutines

    @functools.cached_property
    def _condition(self) -> threading.Condition:  # type: ignore[override]
        with _initialising:
            if first := "_condition" not in vars(self):
                vars(self).update(vars(concurrent.futures.Future()), _waiters=_Waiters())
        if first:
            self._watch()
        return self._condition

    @property
    def _blocked(self) -> object:
        """Stands for the program's present wait for this future, or is None if there is none."""
        waiters: list[Any] = self._waiters[:]
        return next((one.sleep for one in waiters if one.sleep), self if self._awaited else None)

    def _publish(self, cancelled: bool, value: Any, error: BaseException | None) -> None:
        if cancelled:
            concurrent.futures.Future.cancel(self)
            self.set_running_or_notify_cancel()
        elif error is not None:
            self.set_exception(error)
        else:
            self.set_result(value)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """A callback that is run at once adds its own callbacks only once it has returned.

        Otherwise one that starts the next receive would recurse for every message in a backlog.
        """
        if hasattr(_adding, "queue"):
            return _adding.queue.append((self, fn))  # type: ignore[no-any-return]
        queue = _adding.queue = collections.deque([(self, fn)])
        try:
            while queue:
                Future.add_done_callback(*queue.popleft())
        finally:
            del _adding.queue

    def __await__(self) -> Generator[Any, None, Any]:
        self._awaited += 1
        try:
            return (yield from super().__await__())
        finally:
            self._awaited -= 1


class Notifier:
    """Finishes one communicator's watched futures as they end, on a thread that lives as needed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._futures: dict[MessageFuture, None] = {}
        self._changed = threading.Condition()
        self._running = False

    def watch(self, future: MessageFuture) -> None:
        with self._changed:
            self._futures[future] = None
            self._changed.notify()
            if not self._running:
                threading.Thread(target=self._run, name="pycollective", daemon=True).start()
                self._running = True
        Future.add_done_callback(future, self._futures.pop)  # type: ignore[arg-type]

    def _run(self) -> None:
        with contextlib.ExitStack() as showing:
            self._serve(showing)

    def _serve(self, showing: contextlib.ExitStack) -> None:
        waiter, since = None, 0.0
        waits: list[tuple[Wait, int]] = []
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._futures, SLICE_SECONDS)
                if not (futures := list(self._futures)) or self._engine.closed:
                    self._running = False
                    return
            # The timeout applies while the program waits, and not to a future that it merely keeps.
            future = next((one for one in futures if one._blocked), futures[0])
            latest = future._blocked
            if latest is not waiter:
                waiter, since, waits = latest, time.monotonic(), []
                showing.close()
            try:
                if waiter and not waits and time.monotonic() > since + SLICE_SECONDS / 2:
                    waits = _show(futures, since, showing)
                for wait, peer in waits:
                    wait.on(peer)
                future._serve(SLICE_SECONDS, time.monotonic() - since if waiter else None)
            except BaseException as error:  # from a callback
                self._engine.fail(error)
            if len(self._futures) != len(futures):
                waiter, waits = None, []
                showing.close()
            del futures, future, latest


def _show(
    futures: list[MessageFuture], since: float, showing: contextlib.ExitStack
) -> list[tuple[Wait, int]]:
    """Shows surveys the requests that the program waits for. The first reports for them all."""
    awaited = [one for one in futures if one._blocked][:MOST_SHOWN]
    waited = time.monotonic() - since
    return [
        (showing.enter_context(one._new_wait(waited, not i)), one._peer)
        for i, one in enumerate(awaited)
    ]
