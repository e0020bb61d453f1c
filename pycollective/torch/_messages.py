"""Implements torch.distributed's messages with a communicator's.

As in Gloo, they do not wait for collectives that are under way. torch makes its `send` from
`isend` and a wait, so both use our `send`, which never waits for the receiver.
"""

import concurrent.futures
from datetime import timedelta
from typing import Any

from pycollective._comm.communicator import Communicator
from pycollective.torch import _profiling
from pycollective.torch._collectives import Target, flat
from pycollective.torch._compiler import uncompiled
from pycollective.torch._work import Done, Submitted

ANY_SOURCE = -1


@uncompiled
class _Received(Submitted):
    def __init__(self, tensor: Any, target: Target, future: concurrent.futures.Future[Any]) -> None:
        super().__init__([tensor], future)
        self._target: Target | None = target  # until it has been filled

    def wait(self, timeout: timedelta | None = None) -> bool:
        if (target := self._target) is not None:
            wait = _profiling.timed("recv", self._tensors, super().wait)
            target.receive(lambda out: wait(timeout))
            self._target = None
        return True

    def is_completed(self) -> bool:
        """A tensor with gaps is filled here, from the buffer that took the message."""
        return self._future.done() and (self.exception() is not None or self.wait())

    def source_rank(self) -> int:
        return self._future._peer  # type: ignore[attr-defined, no-any-return]

    _source_rank = source_rank


def _checked(comm: Communicator, name: str, rank: int, tag: int) -> tuple[int, int]:
    return comm._engine.callbacks.check_message(name, rank, tag, None)[:2]


def send(comm: Communicator, tensor: Any, dest: int, tag: int) -> Done:
    run = _profiling.timed("send", [tensor], comm._engine.point_to_point.send)
    run(flat(tensor), *_checked(comm, "dst", dest, tag))
    return Done([tensor])


def _post_receive(comm: Communicator, tensor: Any, source: int, tag: int) -> Done:
    target = Target(tensor)
    future = comm._engine.point_to_point.irecv(comm, source, tag, target.flat, target.flat)
    return _Received(tensor, target, future)


def irecv(comm: Communicator, tensor: Any, source: int, tag: int) -> Done:
    return _post_receive(comm, tensor, *_checked(comm, "src", source, tag))


def irecv_any(comm: Communicator, tensor: Any, tag: int) -> Done:
    return _post_receive(comm, tensor, ANY_SOURCE, _checked(comm, "src", 0, tag)[1])
