"""Records calls in torch.profiler, as "pycollective:all_reduce" and so on."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import profiler

T = TypeVar("T")


def timed(title: str, tensors: list[Any], fn: Callable[..., T]) -> Callable[..., T]:
    """Starts an event, and returns `fn` changed to end it, on whichever thread that runs.

    With no profiler running, it returns `fn` itself.
    """
    if not profiler._is_profiler_enabled:
        return fn
    ended = torch.futures.Future()
    event = torch.autograd._record_function_with_args_enter(f"pycollective:{title}", *tensors)
    with torch._C._DisableTorchDispatch():
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)

    def run(*arguments: Any) -> T:
        try:
            return fn(*arguments)
        finally:
            if profiler._is_profiler_enabled:  # one that has stopped has freed its events
                ended.set_result(None)

    return run
