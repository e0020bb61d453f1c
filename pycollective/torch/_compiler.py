"""Keeps torch.compile out of the backend, as it stays out of those that are written in C++."""

import inspect
from typing import TypeVar

from torch._C._dynamo import eval_frame

Class = TypeVar("Class", bound=type)
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def uncompiled(cls: Class) -> Class:
    """Marks a class's methods so that neither they nor what they call is traced.

    torch.compiler.disable would import the compiler into every program, and slow each call.
    """
    for method in filter(inspect.isfunction, vars(cls).values()):
        eval_frame.set_code_exec_strategy(method.__code__, _SKIP)  # where it starts a frame
        vars(method)["_torchdynamo_disable"] = True  # where compiled code calls it
    return cls
