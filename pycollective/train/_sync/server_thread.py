"""The thread that serves a rank's shard to the other ranks, and its protocol.

Requests and replies have a communicator each. The thread receives all requests, and a caller waits
for its reply in a plain `recv`, which gives it timeouts, reports of long waits, and errors.

`close` ends with an allreduce on the user's communicator, which does not notice a failure of those
two. So a rank enters it only once all ranks have answered its CLOSING. A rank that fails before it
has answered one just leaves. One that fails later sends CLOSING itself and, if all answer,
CALL_ALLREDUCE. Every rank then calls the allreduce, so that none is left waiting in it.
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
CALL_ALLREDUCE = (
    5  # answer with None, and call the allreduce of `close` even though the server fails
)
# The last four are also the tags of their answers.


class ShardServer:
    """Answers requests for this rank's shard, from a thread if there are other ranks."""

    def __init__(self, shard: Shard, comm: pc.Communicator) -> None:
        self.shard, self._rank = shard, comm.rank
        self.error: BaseException | None = None
        self.must_call_allreduce = self._closing = self._refusing = False
        self._changed = threading.Condition()  # its lock guards the shard and `_waiting`
        self._waiting: list[tuple[int, tuple[Any, ...]]] = []
        self._thread = threading.Thread(target=self._serve, name="ParameterServer", daemon=True)
        self._comms: list[pc.Communicator] = []
        if comm.size > 1:
            requests, replies = comm.split(0), comm.split(0)
            assert requests is not None and replies is not None
            self.requests, self.replies = self._comms = [requests, replies]
            self._thread.start()

    def submit(self, owner: int, request: Any) -> None:
        if owner == self._rank:
            self._handle(owner, request)
        else:
            self.requests.send(request, owner)

    def announce(self, kind: int) -> None:
        """Sends a request to every other rank, and waits for all the answers."""
        others = [rank for rank in range(len(self.shard.clocks)) if rank != self._rank]
        for rank in others:
            self.requests.send((kind,), rank)
        self.must_call_allreduce |= kind == CALL_ALLREDUCE
        for rank in others:
            self.receive(rank, kind)

    def receive(self, source: int, kind: int, out: NDArray[Any] | None = None) -> None:
        """Waits for the answer to a request."""
        try:
            self.replies.recv(source, tag=kind, out=out)
        except pc.PeerError:
            # `source` may only have left because it heard of another rank's failure before we did.
            if self.requests._engine.lost_ranks():
                with contextlib.suppress(ValueError):  # our thread has closed it, and has the error
                    self.requests.probe()
            self.check()
            raise

    def refuse_closing(self) -> bool:
        """Stops answering CLOSING, so that no rank enters the allreduce. False if too late."""
        with self._changed:
            self._refusing = not self._closing
            return self._refusing

    def read(self, clock: float, rows: Rows, out: NDArray[Any]) -> None:
        """Reads this rank's own shard, once the messages that all have reached `clock` arrive."""
        with self._changed:
            self._changed.wait_for(lambda: self.error or self.shard.slowest >= clock)
            self.check()
            out[...] = self.shard.read(self._rank, rows)

    def collect(self, out: NDArray[Any]) -> None:
        """Gathers all ranks' rows, once all have finished pushing. Collective."""
        if self._comms:
            self._thread.join()
            self.check()
            self.replies.allgather(self.shard.values, out=out)
            for comm in self._comms:
                comm.close()
        else:
            out[...] = self.shard.values

    def check(self) -> None:
        if self.error is not None:
            raise self.error from None

    def fail(self, error: BaseException) -> None:
        """Stops serving, which ends the other ranks' waits for this one."""
        with self._changed:
            if self.error is not None:
                return
            self.error = error
            self._changed.notify_all()
        # All ranks see a communicator's error. Reporting it again would blame this rank for it.
        cause = None if isinstance(error, pc.CollectiveError) else error
        for comm in self._comms:
            with contextlib.suppress(pc.CollectiveError):
                comm.__exit__(None, cause, None)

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
            elif request[0] in (CLOSING, CALL_ALLREDUCE):
                if not self._refusing:
                    self._closing = True
                    self.must_call_allreduce |= request[0] == CALL_ALLREDUCE
                    self.replies.send(None, source, tag=request[0])
            elif not self._answer(source, request):
                self._waiting.append((source, request))

    def _answer(self, source: int, request: tuple[Any, ...]) -> bool:
        """Answers a PULL or an AWAIT. Returns False if its clock has not been reached."""
        kind, clock = request[:2]
        if (self.shard.slowest if kind == PULL else self.shard.clocks[self._rank]) < clock:
            return False
        answer = self.shard.read(source, request[2]) if kind == PULL else None
        self.replies.send(answer, source, tag=kind)
        return True
