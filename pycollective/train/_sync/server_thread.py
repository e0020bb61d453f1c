"""The thread that serves a rank's shard to the other ranks, and the messages that it understands.

Requests and replies have a communicator each, so that the thread takes all of the one kind, and a
caller waits for the other in a plain `recv`, with its timeout, its report and its errors.

`close` waits on the user's communicator, where no failure of these two is heard. So a rank goes
there only once all have answered its CLOSING. A rank that fails before it has answered one just
leaves. One that fails later sends CLOSING itself, and if all answer, OWE: all then make that call.
"""

import contextlib
import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._sync.server_shard import Push, Rows, Shard

# A request is a bare array for a dense push, and otherwise a tuple that starts with one of these.
PUSH = 0  # rows, delta
CLOCK = 1  # the sender's new clock
PULL = 2  # clock, rows: answer with them once every rank has reached the clock
AWAIT = 3  # clock: answer with None once this rank has reached it
CLOSING = 4  # answer with None, unless this rank is leaving with an exception
OWE = 5  # answer with None, and make the call of `close` even though the server fails
# The last four are also the tags of their answers.


class Service:
    def __init__(self, shard: Shard, comm: pc.Communicator) -> None:
        self.shard, self._rank = shard, comm.rank
        self.error: BaseException | None = None
        self.owes_meeting = self._closing = self._barred = False
        self._changed = threading.Condition()  # its lock guards the shard and `_waiting`
        self._waiting: list[tuple[int, tuple[Any, ...]]] = []
        self._thread = threading.Thread(target=self._serve, name="ParameterServer", daemon=True)
        self._links: list[pc.Communicator] = []
        if comm.size > 1:
            requests, replies = comm.split(0), comm.split(0)
            assert requests is not None and replies is not None
            self.requests, self.replies = self._links = [requests, replies]
            self._thread.start()

    def submit(self, owner: int, request: Any) -> None:
        if owner == self._rank:
            self._handle(owner, request)
        else:
            self.requests.send(request, owner)

    def announce(self, kind: int) -> None:
        """Returns once every other rank has answered."""
        others = [rank for rank in range(len(self.shard.clocks)) if rank != self._rank]
        for rank in others:
            self.requests.send((kind,), rank)
        self.owes_meeting |= kind == OWE
        for rank in others:
            self.replies.recv(rank, tag=kind)

    def bar_closing(self) -> bool:
        """Keeps the other ranks from waiting in `close`. False if it is too late for that."""
        with self._changed:
            self._barred = not self._closing
            return self._barred

    def read(self, clock: float, rows: Rows, out: NDArray[Any]) -> None:
        """This rank's own pull. All ranks have reached `clock`, but the news may be under way."""
        with self._changed:
            self._changed.wait_for(lambda: self.error or self.shard.slowest >= clock)
            self.check()
            out[...] = self.shard.read(self._rank, rows)

    def collect(self, out: NDArray[Any]) -> None:
        """All ranks' rows, once all have said that they have finished. Collective."""
        if self._links:
            self._thread.join()
            self.check()
            self.replies.allgather(self.shard.values, out=out)
            for link in self._links:
                link.close()
        else:
            out[...] = self.shard.values

    def check(self) -> None:
        if self.error is not None:
            raise self.error from None

    def fail(self, error: BaseException) -> None:
        """Ends the service, and with it the other ranks' waits for this one."""
        with self._changed:
            if self.error is not None:
                return
            self.error = error
            self._changed.notify_all()
        # The others hear of a communicator's fault first hand. Our echo would take the blame.
        cause = None if isinstance(error, pc.CollectiveError) else error
        for link in self._links:
            with contextlib.suppress(pc.CollectiveError):
                link.__exit__(None, cause, None)

    def _serve(self) -> None:
        unfinished = set(range(self.requests.size)) - {self._rank}
        try:
            while unfinished:
                source = self.requests.probe(timeout=math.inf)
                assert source is not None
                self._handle(source, self.requests.recv(source))
                if self.shard.clocks[source] == math.inf:
                    unfinished.remove(source)
        except BaseException as error:
            self.fail(error)

    def _handle(self, source: int, request: Any) -> None:
        with self._changed:
            if isinstance(request, np.ndarray):
                self.shard.push(source, Push(None, request))
            elif request[0] == PUSH:
                self.shard.push(source, Push(*request[1:]))
            elif request[0] == CLOCK:
                self.shard.set_clock(source, request[1])
                self._waiting = [entry for entry in self._waiting if not self._answer(*entry)]
                self._changed.notify_all()
            elif request[0] in (CLOSING, OWE):
                if not self._barred:
                    self._closing = True
                    self.owes_meeting |= request[0] == OWE
                    self.replies.send(None, source, tag=request[0])
            elif not self._answer(source, request):
                self._waiting.append((source, request))

    def _answer(self, source: int, request: tuple[Any, ...]) -> bool:
        """False if it is too early."""
        kind, clock = request[:2]
        if (self.shard.slowest if kind == PULL else self.shard.clocks[self._rank]) < clock:
            return False
        answer = self.shard.read(source, request[2]) if kind == PULL else None
        self.replies.send(answer, source, tag=kind)
        return True
