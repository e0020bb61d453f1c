"""The ProcessGroup of the backend.

Its methods have the names and arguments that torch calls, from Python and from C++. Where torch has
renamed a method, it has both names.
"""

import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pycollective._comm import lifecycle
from pycollective.torch import _collectives as ours
from pycollective.torch import _joining, _messages, _operators, _profiling
from pycollective.torch._compiler import uncompiled
from pycollective.torch._operators import tensors_of
from pycollective.torch._work import Done, Submitted, Tensors

NAME = "pycollective"


def _op(opts: Any) -> Any:
    """Returns the ReduceOp of `opts`, which may be torch's options, an op, or None."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    return op if type(op) is dist.ReduceOp else dist.ReduceOp(op)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _row(tensors: list[Any]) -> Tensors:
    """Returns the list of one tensor for each rank, which torch may pass inside another list."""
    return _only(tensors) if tensors and isinstance(tensors[0], list) else tensors


def _only(items: Any) -> Any:
    if not isinstance(items, list):
        return items
    if len(items) != 1:
        raise ValueError(f"This call takes one tensor on each rank, not {len(items)}.")
    return items[0]


@uncompiled
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """A process group, which is a job of its own since only its members take part in making it."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._comm = _joining.join(store, rank, size, timeout.total_seconds())
        self._name = self._description = ""

    def _call(self, fn: Any, opts: Any, operands: Sequence[Any], *options: Any) -> Any:
        """Makes a collective call. The first operand holds the tensors that it fills."""
        async_op = getattr(opts, "asyncOp", True)
        if not _operators.is_needed(operands):
            return self._start(fn, async_op, operands, options)
        title, operator = _operators.COLLECTIVES[fn]

        def start(operands: Sequence[Any]) -> Done:
            run = _profiling.timed(title, tensors_of(operands[-1:]), fn)
            return self._start(run, async_op, operands, options)

        return _operators.dispatch(operator, self, operands, options, async_op, start)

    def _start(
        self, fn: Callable[..., None], async_op: bool, operands: Sequence[Any], options: Any
    ) -> Done:
        comm, results = self._comm, tensors_of(operands[:1])
        # A future's callback runs in the background, and may wait there for a call that it makes.
        if async_op and not comm._group.submit_queue.is_worker():
            return Submitted(results, comm.submit(fn, comm, *operands, *options))
        comm._engine.catch_up()
        fn(comm, *operands, *options)
        return Done(results)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        return self._call(ours.allreduce, opts, [_only(tensors)], _op(opts))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        return self._call(ours.allreduce_each, opts, [tensors], _op(opts))

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Any:
        op = _op(opts if hasattr(opts, "reduceOp") else op)
        return self._call(ours.reduce, opts, [_only(tensors)], op, _root(opts))

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:
        return self._call(ours.broadcast, opts, [_only(tensors)], _root(opts))

    def allgather(self, outputs: list[Any], tensors: Any, opts: Any = None) -> Any:
        return self._call(ours.allgather, opts, [_row(outputs), _only(tensors)])

    def allgather_coalesced(
        self, outputs: list[Tensors], tensors: Tensors, opts: Any = None
    ) -> Any:
        return self._call(ours.allgather_each, opts, [outputs, tensors])

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        return self._call(ours.allgather_into, opts, [output, tensor])

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Any:
        return self._call(ours.allgather_into_each, opts, [outputs, tensors])

    def gather(self, outputs: list[Any], tensors: Any, opts: Any = None) -> Any:
        return self._call(ours.gather, opts, [_row(outputs), _only(tensors)], _root(opts))

    def scatter(self, outputs: Any, tensors: list[Any], opts: Any = None) -> Any:
        return self._call(ours.scatter, opts, [_only(outputs), _row(tensors)], _root(opts))

    def reduce_scatter(self, outputs: Any, tensors: list[Any], opts: Any = None) -> Any:
        return self._call(ours.reduce_scatter, opts, [_only(outputs), _row(tensors)], _op(opts))

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        return self._call(ours.reduce_scatter_from, opts, [output, tensor], _op(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Any:
        return self._call(ours.reduce_scatter_from_each, opts, [outputs, tensors], _op(opts))

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        return self._call(ours.alltoall, opts, [outputs, tensors])

    def all_to_all_single(
        self, output: Any, tensor: Any, output_rows: list[int], rows: list[int], opts: Any = None
    ) -> Any:
        return self._call(ours.alltoall_rows, opts, [output, tensor], output_rows, rows)

    def barrier(self, opts: Any = None) -> Any:
        return self._call(ours.barrier, opts, [ours.NOTHING])

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _post(self, fn: Callable[..., Done], name: str, tensors: Tensors, *options: int) -> Any:
        """Posts a send or a receive."""

        def start(operands: Sequence[Any]) -> Done:
            return fn(self._comm, *operands, *options)

        if not _operators.is_needed(operands := [_only(tensors)]):
            return start(operands)
        operator = _operators.Operator(name, nested=True)
        return _operators.dispatch(operator, self, operands, options, True, start)

    def send(self, tensors: Tensors, dest: int, tag: int) -> Any:
        return self._post(_messages.send, "send", tensors, dest, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Any:
        return self._post(_messages.irecv, "recv_", tensors, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self._post(_messages.irecv_any, "recv_any_source_", tensors, tag)

    def shutdown(self) -> None:
        try:
            self._comm.close()
        except Exception as error:  # raising would leave torch's other groups half destroyed
            warnings.warn(f"The process group ended with {error!r}", RuntimeWarning, stacklevel=3)

    def abort(self) -> None:
        lifecycle.close([self._comm._group], RuntimeError("the process group was aborted"))

    def getBackendName(self) -> str:
        return NAME

    # torch's own group keeps these in its backends, and this one has none.

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]

    def _get_backend(self, device: Any) -> Any:
        """torch calls this for each device type, to see whether the backend is Gloo or NCCL."""
        return self if torch.device(device).type == "cpu" else super()._get_backend(device)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description
