"""The ProcessGroup of the backend.

Its methods have the names and arguments that torch calls, from Python and from C++. Where torch has
renamed a method, it has both names.
"""

import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pycollective._comm import lifecycle
from pycollective._comm.communicator import Communicator
from pycollective.torch import _collectives as ours
from pycollective.torch import _joining
from pycollective.torch._messages import Messages
from pycollective.torch._work import Done, Submitted, Tensors

NAME = "pycollective"


def _each(comm: Communicator, fn: Callable[..., None], pairs: Any, *arguments: Any) -> None:
    for pair in pairs:
        fn(comm, *pair, *arguments)


def _op(opts: Any) -> Any:
    """Returns the ReduceOp of `opts`, which may be torch's options, an op, or None."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    return op if type(op) is dist.ReduceOp else dist.ReduceOp(op)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _listed(tensors: Any) -> Tensors:
    return tensors if isinstance(tensors, list) else [tensors]


def _row(tensors: list[Any]) -> Tensors:
    """Returns the list of one tensor for each rank, which torch may pass inside another list."""
    return _only(tensors) if tensors and isinstance(tensors[0], list) else tensors


def _only(items: Any) -> Any:
    if len(items := _listed(items)) != 1:
        raise ValueError(f"This call takes one tensor on each rank, not {len(items)}.")
    return items[0]


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """A process group, which is a job of its own since only its members take part in making it."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._comm = _joining.join(store, rank, size, timeout.total_seconds())
        self._messages = Messages(self._comm, timeout.total_seconds())
        self._name = self._description = ""

    def _call(self, opts: Any, results: Tensors, fn: Callable[..., None], *arguments: Any) -> Done:
        comm = self._comm
        # A future's callback runs in the background, and may wait there for a call that it makes.
        if getattr(opts, "asyncOp", True) and not comm._group.submit_queue.is_worker():
            return Submitted(results, comm.submit(fn, comm, *arguments))
        comm._engine.catch_up()
        fn(comm, *arguments)
        return Done(results)

    def allreduce(self, tensors: Any, opts: Any = None) -> Done:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Done:
        return self._call(opts, tensors, ours.allreduce, tensors, _op(opts))

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Done:
        arguments = _only(tensors), _op(opts if hasattr(opts, "reduceOp") else op), _root(opts)
        return self._call(opts, _listed(tensors), ours.reduce, *arguments)

    def broadcast(self, tensors: Any, opts: Any = None) -> Done:
        return self._call(opts, _listed(tensors), ours.broadcast, _only(tensors), _root(opts))

    def allgather(self, outputs: list[Any], tensors: Any, opts: Any = None) -> Done:
        return self._call(opts, _row(outputs), ours.allgather, _row(outputs), _only(tensors))

    def allgather_coalesced(
        self, outputs: list[Tensors], tensors: Tensors, opts: Any = None
    ) -> Done:
        """`outputs` has a list for each rank."""
        pairs = zip(zip(*outputs, strict=True), tensors, strict=True)
        results = [tensor for row in outputs for tensor in row]
        return self._call(opts, results, _each, ours.allgather, list(pairs))

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Done:
        return self._call(opts, [output], ours.allgather_into, output, tensor)

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Done:
        pairs = list(zip(outputs, tensors, strict=True))
        return self._call(opts, outputs, _each, ours.allgather_into, pairs)

    def gather(self, outputs: list[Any], tensors: Any, opts: Any = None) -> Done:
        results = _row(outputs)
        return self._call(opts, results, ours.gather, results, _only(tensors), _root(opts))

    def scatter(self, outputs: Any, tensors: list[Any], opts: Any = None) -> Done:
        arguments = _only(outputs), _row(tensors), _root(opts)
        return self._call(opts, _listed(outputs), ours.scatter, *arguments)

    def reduce_scatter(self, outputs: Any, tensors: list[Any], opts: Any = None) -> Done:
        arguments = _only(outputs), _row(tensors), _op(opts)
        return self._call(opts, _listed(outputs), ours.reduce_scatter, *arguments)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Done:
        return self._call(opts, [output], ours.reduce_scatter_from, output, tensor, _op(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Done:
        pairs = list(zip(outputs, tensors, strict=True))
        return self._call(opts, outputs, _each, ours.reduce_scatter_from, pairs, _op(opts))

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Done:
        return self._call(opts, outputs, ours.alltoall, outputs, tensors)

    def all_to_all_single(
        self, output: Any, tensor: Any, output_rows: list[int], rows: list[int], opts: Any = None
    ) -> Done:
        return self._call(opts, [output], ours.alltoall_rows, output, tensor, output_rows, rows)

    def barrier(self, opts: Any = None) -> Done:
        return self._call(opts, [], Communicator.barrier)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, dest: int, tag: int) -> Done:
        return self._messages.send(_only(tensors), dest, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Done:
        return self._messages.recv(_only(tensors), source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Done:
        return self._messages.recv(_only(tensors), None, tag)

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
