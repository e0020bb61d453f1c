"""Passes a call through torch's dispatcher, where the profiler and dispatch modes see it.

A backend in C++ is reached through an operator such as c10d::allreduce_, whose kernel cannot call a
group in Python. So we call the operator ourselves, with a dispatch mode of ours below all others to
stand in for that kernel. This costs several times what a short call does, so it is done only while
something watches, or for a tensor subclass that has to be unwrapped.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.autograd import profiler
from torch.utils import _python_dispatch as modes

from pycollective.torch import _collectives as ours
from pycollective.torch._compiler import uncompiled
from pycollective.torch._work import Done

_PLAIN = torch.Tensor.__torch_dispatch__
# What torch passes for the arguments that only GPUs or several tensors a rank would need.
_UNUSED: dict[str, Any] = {
    "root_tensor": 0,
    "sparse_indices": None,
    "device_ids": [],
    "timeout": -1,
}


class Operator(NamedTuple):
    name: str  # in torch.ops.c10d
    nested: bool  # whether it takes each operand inside a list of one


# For each collective: its title in the profiler, and its operator.
COLLECTIVES: dict[Callable[..., None], tuple[str, Operator]] = {
    ours.allreduce: ("all_reduce", Operator("allreduce_", True)),
    ours.allreduce_each: ("all_reduce", Operator("allreduce_coalesced_", False)),
    ours.reduce: ("reduce", Operator("reduce_", True)),
    ours.broadcast: ("broadcast", Operator("broadcast_", True)),
    ours.allgather: ("all_gather", Operator("allgather_", True)),
    ours.allgather_each: ("all_gather", Operator("allgather_coalesced_", False)),
    ours.allgather_into: ("all_gather", Operator("_allgather_base_", False)),
    ours.allgather_into_each: ("all_gather", Operator("allgather_into_tensor_coalesced_", False)),
    ours.gather: ("gather", Operator("gather_", True)),
    ours.scatter: ("scatter", Operator("scatter_", True)),
    ours.reduce_scatter: ("reduce_scatter", Operator("reduce_scatter_", True)),
    ours.reduce_scatter_from: ("reduce_scatter", Operator("_reduce_scatter_base_", False)),
    ours.reduce_scatter_from_each: (
        "reduce_scatter",
        Operator("reduce_scatter_tensor_coalesced_", False),
    ),
    ours.alltoall: ("all_to_all", Operator("alltoall_", False)),
    ours.alltoall_rows: ("all_to_all", Operator("alltoall_base_", False)),
    ours.barrier: ("barrier", Operator("barrier", False)),
}


def tensors_of(operands: Sequence[Any]) -> list[Any]:
    """Lists the tensors in nested lists, in order."""
    found = []
    for operand in operands:
        found += tensors_of(operand) if isinstance(operand, list) else [operand]
    return found


def is_needed(operands: Sequence[Any]) -> bool:
    needed = profiler._is_profiler_enabled or torch._C._len_torch_dispatch_stack()
    for tensor in tensors_of(operands):
        needed = needed or getattr(type(tensor), "__torch_dispatch__", _PLAIN) is not _PLAIN
    return bool(needed) and not torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch.DispatchKey.Python
    )


@uncompiled
class _Kernel(modes.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, operator: Any, start: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__()
        self._operator, self._start = operator, start

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `uncompiled` does that

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:  # a subclass unwraps itself, and calls again
            return NotImplemented
        if func is not self._operator:
            return func(*args, **kwargs or {})
        self.work = self._start(args)  # a boxed Work does not keep its Python part alive
        return (args[0], self.work.boxed()) if len(func._schema.returns) > 1 else self.work.boxed()


def _replace_modes(stack: list[Any]) -> list[Any]:
    """Makes `stack` this thread's dispatch modes, from the bottom, and returns the former ones."""
    former = [modes._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    for mode in stack:
        modes._push_mode(mode)
    return former[::-1]


@contextlib.contextmanager
def _modes(stack: list[Any]) -> Iterator[list[Any]]:
    former = _replace_modes(stack)
    try:
        yield former
    finally:
        _replace_modes(former)


def _box(op: Any) -> Any:
    """Returns a reduction op as operators take it. Only C++ makes those, so we catch one."""
    caught: list[Any] = []
    whole = dist.ReduceOp(dist.ReduceOp.SUM)
    whole.op = op  # the constructor refuses PREMUL_SUM

    def catch(args: Sequence[Any]) -> Done:
        caught.append(args[2])
        return Done([])

    with _modes([_Kernel(torch.ops.c10d.reduce_.default, catch)]):
        dist.ProcessGroup(0, 1).reduce(ours.NOTHING, 0, whole)
    return caught[0]


_BOXED = {op: _box(op) for op in dist.ReduceOp.RedOpType.__members__.values()}


def dispatch(
    operator: Operator,
    group: Any,
    operands: Sequence[Any],
    options: Sequence[Any],
    async_op: bool,
    start: Callable[[Sequence[Any]], Any],
) -> Any:
    """Calls the operator, and returns the Work that `start` makes of the operands that reach it."""
    function, count = getattr(torch.ops.c10d, operator.name).default, len(operands)
    given = (_BOXED[one.op] if type(one) is dist.ReduceOp else one for one in options)
    known = {**_UNUSED, "process_group": group.boxed(), "async_op": async_op}
    arguments = [[operand] if operator.nested else operand for operand in operands]
    for argument in function._schema.arguments[count:]:
        arguments.append(known[argument.name] if argument.name in known else next(given))

    kernel = _Kernel(
        function, lambda args: start([one[0] if operator.nested else one for one in args[:count]])
    )
    with _modes([]) as watchers, _modes([kernel, *watchers]), torch.no_grad():
        result = function(*arguments)
    return dist.Work.unbox(result[1] if isinstance(result, tuple) else result)
