"""The Work objects that a process group's calls return."""

import concurrent.futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pycollective._errors import CollectiveTimeout
from pycollective.torch._compiler import uncompiled

Tensors = list[Any]


def _seconds(timeout: timedelta | None) -> float | None:
    """Converts a timeout to seconds, or to None for no limit, which torch writes as zero."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else None


@uncompiled
class Done(dist.Work):  # type: ignore[misc]
    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> Tensors:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self.result())
        return future


@uncompiled
class Submitted(Done):
    def __init__(self, tensors: Tensors, future: concurrent.futures.Future[Any]) -> None:
        super().__init__(tensors)
        self._future = future

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self._future.result(limit := _seconds(timeout))
        except concurrent.futures.TimeoutError:
            raise CollectiveTimeout(
                f"The call had not ended after {limit:g} s. It is still under way.", ()
            ) from None
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def exception(self) -> BaseException | None:
        return self._future.exception() if self._future.done() else None

    def get_future(self) -> Any:
        # C++ would mistake an exception from set_exception for a result, so a callback raises it.
        ended = torch.futures.Future()
        concluded = ended.then(lambda _: self.result())
        self._future.add_done_callback(lambda _: ended.set_result(None))
        return concluded
