"""The futures of isend and irecv, and the thread that tells their waiters and callbacks."""

import concurrent.futures
import functools
import threading
import time
from collections.abc import Generator
from typing import Any

from pycollective._comm.submit_queue import Future
from pycollective._core import Engine, MessageRequest

SLICE_SECONDS = 0.25  # between the notifier's looks at who is waiting

_initialising = threading.Lock()


class MessageFuture(MessageRequest, Future[Any]):
    """The future of an `isend` or an `irecv`.

    `result` and `done` are compiled, and move the messages on themselves. The state of the standard
    Future costs more than a short message, so it is made only when its lock is first asked for:
    by `wait`, `as_completed`, `add_done_callback` or `await`.
    """

    _awaited = False

    @functools.cached_property
    def _condition(self) -> threading.Condition:  # type: ignore[override]
        with _initialising:
            if first := "_condition" not in vars(self):
                vars(self).update(vars(concurrent.futures.Future()))
        if first:
            self._watch()
        return self._condition

    def _publish(self, cancelled: bool, value: Any, error: BaseException | None) -> None:
        if cancelled:
            concurrent.futures.Future.cancel(self)
            self.set_running_or_notify_cancel()
        elif error is not None:
            self.set_exception(error)
        else:
            self.set_result(value)

    def __await__(self) -> Generator[Any, None, Any]:
        self._awaited = True
        return super().__await__()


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
        future.add_done_callback(self._futures.pop)  # type: ignore[arg-type]

    def _run(self) -> None:
        waiter, since = None, 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._futures, SLICE_SECONDS)
                if not (futures := list(self._futures)) or self._engine.closed:
                    self._running = False
                    return
            # The timeout applies while the program waits, and not to a future that it merely keeps.
            future = next((one for one in futures if one._waiters or one._awaited), futures[0])
            latest = next(iter(future._waiters), future if future._awaited else None)
            if latest is not waiter:
                waiter, since = latest, time.monotonic()
            try:
                future._serve(SLICE_SECONDS, time.monotonic() - since if waiter else None)
            except BaseException as error:  # from a callback
                self._engine.fail(error)
            if len(self._futures) != len(futures):
                waiter = None
            del futures, future, latest
