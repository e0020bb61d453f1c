"""torch.distributed's send and recv.

A send never waits for its recv, so a recv needs no thread. It is carried out when its Work is
waited for or polled, after any earlier recv that could match the same message. As in Gloo, messages
do not wait for collectives that are under way.
"""

import os
import threading
import time
from datetime import timedelta
from typing import Any

from pycollective._comm.communicator import Communicator
from pycollective._errors import PeerError
from pycollective.torch import _work
from pycollective.torch._collectives import Target, flat

YIELD_SECONDS = 0.001
PEER_CHECK_SECONDS = 0.02


class Messages:
    def __init__(self, comm: Communicator, timeout: float) -> None:
        self._comm, self._point_to_point, self._timeout = comm, comm._point_to_point(), timeout
        self._check = comm._engine.callbacks.check_message
        self._posted: list[RecvRequest] = []
        self._lock = threading.RLock()

    def send(self, tensor: Any, dest: int, tag: int) -> _work.Done:
        self._point_to_point.send(flat(tensor), *self._check("dst", dest, tag, None)[:2])
        return _work.Done([tensor])

    def recv(self, tensor: Any, source: int | None, tag: int) -> "RecvRequest":
        """A source of None is any other rank."""
        self._check("src", source or 0, tag, None)
        others = [rank for rank in range(self._comm.size) if rank != self._comm.rank]
        request = RecvRequest(self, tensor, others if source is None else [source], tag)
        self._posted.append(request)
        return request

    def recv_any(self, tensor: Any, tag: int) -> "RecvRequest":
        return self.recv(tensor, None, tag)

    def poll(self) -> None:
        """Matches each message that has arrived with the oldest posted request for it."""
        with self._lock:
            empty = set()  # a message that comes in meanwhile must not go to a later request
            for request in self._posted[:]:
                for source in request.sources:
                    if (source, request.tag) in empty:
                        continue
                    if self._point_to_point.has_message(source, request.tag, request.target.flat):
                        self._take(request, source)
                        break
                    empty.add((source, request.tag))

    def wait(self, request: "RecvRequest", timeout: float | None) -> None:
        """Waits for one request by polling, so that other requests and threads make progress."""
        start, limit, next_check = time.monotonic(), timeout or self._timeout, PEER_CHECK_SECONDS
        while not request.is_completed():
            waited = time.monotonic() - start
            if waited > limit:
                raise _work.timeout_error(limit, request.sources)
            if waited > next_check:
                next_check = waited + min(waited, 0.5)
                ended = [self._point_to_point.has_ended(source) for source in request.sources]
                if all(ended) and not request.is_completed():
                    raise PeerError(
                        f"recv: every rank that could send with tag {request.tag} has left.",
                        request.sources,
                    )
            if waited < YIELD_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 16, 0.002))

    def _take(self, request: "RecvRequest", source: int) -> None:
        try:
            request.target.receive(lambda out: self._point_to_point.recv(source, request.tag, out))
        except Exception as error:
            request.error = error
        self._posted.remove(request)
        request.source = source


class RecvRequest(_work.Done):
    def __init__(self, messages: Messages, tensor: Any, sources: list[int], tag: int) -> None:
        super().__init__([tensor])
        self._messages, self.target, self.sources, self.tag = messages, Target(tensor), sources, tag
        self.source: int | None = None  # once it is done
        self.error: Exception | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._messages.wait(self, _work.seconds(timeout))
        if self.error is not None:
            raise self.error
        return True

    def is_completed(self) -> bool:
        if self.source is None:
            self._messages.poll()
        return self.source is not None

    def exception(self) -> BaseException | None:
        return self.error

    def get_future(self) -> Any:
        raise NotImplementedError("An irecv has no future. Use wait() or is_completed().")

    def source_rank(self) -> int | None:
        return self.source

    _source_rank = source_rank
