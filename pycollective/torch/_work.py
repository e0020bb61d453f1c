"""The Work objects that a process group's calls return."""

import concurrent.futures
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pycollective._errors import CollectiveTimeout
from pycollective.torch._compiler import uncompiled

Tensors = list[Any]


def seconds(timeout: timedelta | None) -> float | None:
    """Converts a timeout to seconds, or to None for no limit, which torch writes as zero."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else None


def timeout_error(timeout: float | None, ranks: Iterable[int] = ()) -> CollectiveTimeout:
    return CollectiveTimeout(
        f"The call had not ended after {timeout:g} s. It is still under way.", ranks
    )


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
            self._future.result(seconds(timeout))
        except concurrent.futures.TimeoutError:
            raise timeout_error(seconds(timeout)) from None
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def exception(self) -> BaseException | None:
        return self._future.exception() if self._future.done() else None

    def get_future(self) -> Any:
        # C++ would mistake an exception from set_exception for a result, so a callback raises it.
        ended, future, tensors = torch.futures.Future(), self._future, self._tensors

        def conclude(_: Any) -> Tensors:
            future.result()
            return tensors

        concluded = ended.then(conclude)
        future.add_done_callback(lambda _: ended.set_result(None))
        return concluded
