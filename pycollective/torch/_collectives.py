"""Implements torch.distributed's collectives with a communicator's.

They work in place. As in Gloo, those that only move data check a tensor's length, not its shape.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pycollective._comm.annotations import Op
from pycollective._comm.communicator import Communicator
from pycollective._errors import OutMismatchError
from pycollective._values.libraries import Array
from pycollective._values.sparse import Sparse
from pycollective._values.tensors import TENSORS

_NAMES: dict[str, Op] = {
    "SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max",
    "BAND": "and", "BOR": "or", "BXOR": "xor",
}  # fmt: skip
_OPS = {int(getattr(dist.ReduceOp, theirs)): ours for theirs, ours in _NAMES.items()}
_LOGICAL: dict[Op, Op] = {"sum": "or", "prod": "and"}
NOTHING = torch.empty(0, device="cpu")  # a barrier's operand, from which torch tells the device


class _Checking:
    """Reports an error in the block to the other ranks, as a call with a bad argument."""

    __slots__ = ("_comm",)

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._comm._engine.refuse(error)


def _op(op: Any, tensor: Any) -> Op:
    if (name := _OPS.get(int(op.op))) is None:
        raise ValueError(
            f"{op.op} is not supported. Use SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR or BXOR."
        )
    if name == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"ReduceOp.AVG needs a float tensor to hold the mean, not {tensor.dtype}.")
    return _LOGICAL.get(name, name) if tensor.dtype is torch.bool else name


def _writable(tensor: Any) -> Array:
    TENSORS.check_out(tensor)
    return TENSORS.to_host(tensor)


def flat(tensor: Any) -> Array:
    return TENSORS.to_host(tensor).reshape(-1)


class Target:
    """A tensor to be filled. `flat` is its own memory, unless it has gaps."""

    def __init__(self, tensor: Any) -> None:
        self._view = _writable(tensor)
        self.flat = self._view.reshape(-1)

    def receive(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        """Fills the tensor by calling `call` with it as `out`."""
        try:
            call(*arguments, **keywords, out=self.flat)
        except OutMismatchError:
            raise ValueError(
                f"The tensor to be filled has {self.flat.size} elements of {self.flat.dtype}, but "
                "what was sent has another length or dtype. They must be the same."
            ) from None
        if not self._view.flags.c_contiguous:
            self._view[...] = self.flat.reshape(self._view.shape)

    def fill(self, values: Array, source: int) -> None:
        if (values.dtype, values.size) != (self.flat.dtype, self.flat.size):
            raise ValueError(
                f"rank {source} sent {values.size} elements of {values.dtype}, but the tensor for "
                f"them has {self.flat.size} of {self.flat.dtype}."
            )
        self._view[...] = values.reshape(self._view.shape)


def _one_for_each(comm: Communicator, tensors: Sequence[Any]) -> Sequence[Any]:
    if len(tensors) != comm.size:
        raise ValueError(
            f"The list needs a tensor for each of the {comm.size} ranks, but it has {len(tensors)}."
        )
    return tensors


def _deliver(comm: Communicator, targets: list[Target], values: list[Array]) -> None:
    with _Checking(comm):
        for source, (target, value) in enumerate(zip(targets, values, strict=True)):
            target.fill(value, source)


def allreduce(comm: Communicator, tensor: Any, op: Any) -> None:
    if tensor.is_sparse:
        return _allreduce_sparse(comm, tensor, op)
    with _Checking(comm):
        name, x = _op(op, tensor), _writable(tensor)
    comm.allreduce(x, name, out=x)


def allreduce_each(comm: Communicator, tensors: list[Any], op: Any) -> None:
    if len(tensors) == 1:
        return allreduce(comm, tensors[0], op)
    with _Checking(comm):
        name, views = _op(op, tensors[0]), tuple(map(_writable, tensors))
    for x in views if name in ("min", "max") else [views]:
        comm.allreduce(x, name, out=x)


def _allreduce_sparse(comm: Communicator, tensor: Any, op: Any) -> None:
    """Reduces a sparse COO tensor, which DistributedDataParallel uses for sparse embeddings."""
    with _Checking(comm):
        name, shape = _op(op, tensor), tuple(tensor.shape[: tensor.sparse_dim()])
        places = np.ravel_multi_index(tuple(TENSORS.to_host(tensor._indices())), shape)
        own = Sparse(places, TENSORS.to_host(tensor._values()))
    total = comm.allreduce(own, name)
    indices = torch.from_numpy(np.stack(np.unravel_index(total.indices, shape)))
    values = TENSORS.from_host(total.values)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(
            torch.sparse_coo_tensor(
                indices, values, tensor.shape, is_coalesced=True, check_invariants=False
            )
        )


def reduce(comm: Communicator, tensor: Any, op: Any, root: int) -> None:
    with _Checking(comm):
        name, x = _op(op, tensor), _writable(tensor)
    comm.reduce(x, name, root=root, out=x)


def broadcast(comm: Communicator, tensor: Any, root: int) -> None:
    if comm.rank == root:
        with _Checking(comm):
            x = flat(tensor)
        comm.broadcast(x, root=root, out=x)
        return
    with _Checking(comm):
        target = Target(tensor)
    target.receive(comm.broadcast, None, root=root)


def allgather(comm: Communicator, outputs: list[Any], tensor: Any) -> None:
    with _Checking(comm):
        x, targets = flat(tensor), list(map(Target, _one_for_each(comm, outputs)))
    _deliver(comm, targets, comm.allgather(x))


def allgather_each(comm: Communicator, outputs: list[list[Any]], tensors: list[Any]) -> None:
    """`outputs` has a list for each rank."""
    with _Checking(comm):
        pairs = list(zip(zip(*outputs, strict=True), tensors, strict=True))
    for column, tensor in pairs:
        allgather(comm, list(column), tensor)


def allgather_into(comm: Communicator, output: Any, tensor: Any) -> None:
    with _Checking(comm):
        x, target = flat(tensor), Target(output)
    target.receive(comm.allgather, x)


def allgather_into_each(comm: Communicator, outputs: list[Any], tensors: list[Any]) -> None:
    with _Checking(comm):
        pairs = list(zip(outputs, tensors, strict=True))
    for output, tensor in pairs:
        allgather_into(comm, output, tensor)


def gather(comm: Communicator, outputs: list[Any], tensor: Any, root: int) -> None:
    with _Checking(comm):
        x = flat(tensor)
        targets = list(map(Target, _one_for_each(comm, outputs) if comm.rank == root else ()))
    _deliver(comm, targets, comm.gather(x, root=root) or [])


def scatter(comm: Communicator, output: Any, tensors: list[Any], root: int) -> None:
    with _Checking(comm):
        target = Target(output)
        shares = list(map(flat, _one_for_each(comm, tensors))) if comm.rank == root else None
    target.receive(comm.scatter, shares, root=root)


def reduce_scatter(comm: Communicator, output: Any, tensors: list[Any], op: Any) -> None:
    with _Checking(comm):
        name, target = _op(op, output), Target(output)
        shares = list(map(flat, _one_for_each(comm, tensors)))
        x, counts = np.concatenate(shares, casting="no"), list(map(len, shares))
    target.receive(comm.reduce_scatter, x, name, counts=counts)


def reduce_scatter_from(comm: Communicator, output: Any, tensor: Any, op: Any) -> None:
    with _Checking(comm):
        name, target, x = _op(op, output), Target(output), flat(tensor)
        if x.size != comm.size * target.flat.size:
            raise ValueError(
                f"The input has {x.size} elements, but it needs the output's {target.flat.size} "
                f"for each of the {comm.size} ranks."
            )
    target.receive(comm.reduce_scatter, x, name)


def reduce_scatter_from_each(
    comm: Communicator, outputs: list[Any], tensors: list[Any], op: Any
) -> None:
    with _Checking(comm):
        pairs = list(zip(outputs, tensors, strict=True))
    for output, tensor in pairs:
        reduce_scatter_from(comm, output, tensor, op)


def alltoall(comm: Communicator, outputs: list[Any], tensors: list[Any]) -> None:
    with _Checking(comm):
        targets = list(map(Target, _one_for_each(comm, outputs)))
        shares = list(map(flat, _one_for_each(comm, tensors)))
    _deliver(comm, targets, comm.alltoall(shares))


def _counts(comm: Communicator, tensor: Any, rows: list[int]) -> list[int]:
    """Returns how many elements of a tensor are in each rank's rows."""
    total = math.prod(tensor.shape[:1])
    rows = rows or [total // comm.size] * comm.size
    if not tensor.dim() or len(rows) != comm.size or sum(rows) != total or min(rows) < 0:
        raise ValueError(
            f"A tensor of shape {list(tensor.shape)} cannot be split into {rows} rows, one part "
            f"for each of the {comm.size} ranks."
        )
    width = math.prod(tensor.shape[1:])
    return [count * width for count in rows]


def alltoall_rows(
    comm: Communicator, output: Any, tensor: Any, output_rows: list[int], rows: list[int]
) -> None:
    with _Checking(comm):
        expected, counts = _counts(comm, output, output_rows), _counts(comm, tensor, rows)
        target, x = Target(output), flat(tensor)
    # Wrong splits may still add up to the output's length, and would then shift rows silently.
    coming = comm.alltoall(np.array(counts, np.int64)).tolist()
    with _Checking(comm):
        if coming != expected:
            raise ValueError(
                f"The ranks send {coming} elements, but the output is split into {expected}."
            )
    target.receive(comm.alltoall, x, counts=counts)


def barrier(comm: Communicator, _: Any) -> None:
    comm.barrier()
