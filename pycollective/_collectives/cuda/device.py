"""Reduces a GPU array by element: by NCCL, or else chunk by chunk on the host."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from pycollective._collectives import elementwise
from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._transports import nccl
from pycollective._values import arrays, devices
from pycollective._values.devices import Span
from pycollective._values.libraries import ArrayLayout
from pycollective._values.out import check_fit, fill


def prepare(
    context: Context, call: Call, x: Any, out: Any, starts: list[int] | None = None
) -> Callable[[], Any]:
    """Returns a function that makes the call. `starts` has reduce_scatter's row boundaries."""
    shape, shares, rank = x.shape, None, context.engine.rank
    if starts is not None:
        shape = (starts[rank + 1] - starts[rank], *x.shape[1:])
        shares = [start * (x.size // max(len(x), 1)) for start in starts]
    layout = ArrayLayout(arrays.result_dtype(x.dtype, call.op), shape)
    if out is not None:
        check_fit(out, *layout)
    if not elementwise.is_float_array(x) and call.lossy:
        call = call._replace(compress=None)
    by_nccl = (
        call.collective != "scan"
        and call.algorithm is call.compress is None
        and nccl.can_reduce(arrays.working_dtype(x.dtype, call.op), call.op)
    )

    def run() -> Any:
        with x.device:
            source, result = devices.contiguous(x), None
            if context.keeps_result(call):
                result = devices.recv_buffer(out, layout)
                in_place = (shares[rank] if shares else 0) * x.itemsize
                source = devices.apart(
                    source, result, in_place if layout.dtype == x.dtype else None
                )
            if by_nccl and context.nccl.agree():
                _by_nccl(context, call, source, result, shares)
            else:
                _by_host(context, call, source, result, shares)
        return None if result is None else fill(out, result)

    return run


def _by_nccl(context: Context, call: Call, x: Any, result: Any, shares: list[int] | None) -> None:
    dtype = arrays.working_dtype(x.dtype, call.op)
    x = x.astype(dtype, copy=False)
    total = (
        None if result is None else devices.recv_buffer(result, ArrayLayout(dtype, result.shape))
    )
    unit, *how = nccl.reduction(dtype, call.op)
    source = x.data.ptr
    target = source if total is None or not total.size else total.data.ptr  # which is not written
    steps: list[nccl.Step]
    if shares is None:
        steps = [("AllReduce", source, target, x.nbytes // unit, *how)]
        if call.collective == "reduce":
            steps = [("Reduce", source, target, x.nbytes // unit, *how, call.root)]
    else:
        parts = [(a * x.itemsize, (b - a) * x.itemsize) for a, b in itertools.pairwise(shares)]
        steps = [
            ("Reduce", source + start, target, size // unit, *how, root)
            for root, (start, size) in enumerate(parts)
            if size
        ]
        if len({size for _, size in parts}) == 1:
            steps = [("ReduceScatter", source, target, parts[0][1] // unit, *how)]
    if x.size:
        context.nccl.run(steps)
    if total is not None and call.op == "mean":
        total /= context.engine.size
        if total is not result:
            result[...] = total
        devices.cupy().cuda.get_current_stream().synchronize()


def _by_host(context: Context, call: Call, x: Any, result: Any, shares: list[int] | None) -> None:
    dtype, rank = arrays.result_dtype(x.dtype, call.op), context.engine.rank
    step = devices.CHUNK_BYTES // dtype.itemsize
    starts = range(0, max(x.nbytes, 1), step * x.itemsize)  # an empty one must still be compared
    room, done = min(step, x.size), 0
    with (
        devices.staging_buffers(room * x.itemsize) as down,
        devices.staging_buffers(room * dtype.itemsize) as up,
    ):
        for start, (raw,) in zip(starts, down.downloads([Span.of(x)], starts), strict=True):
            chunk, first = raw.view(x.dtype), start // x.itemsize
            count, cuts = chunk.size, None
            if shares is not None:
                cuts = np.clip(np.array(shares) - first, 0, chunk.size).tolist()
                count = cuts[rank + 1] - cuts[rank]
            target = None if result is None else up.take()[: count * dtype.itemsize].view(dtype)
            if cuts is None:
                (value,) = elementwise.prepare(context, call, [(chunk, target)])()
            else:
                value = elementwise.prepare_scatter(context, call, chunk, cuts, target)()
            if target is not None:
                fill(target, value)
                up.upload(Span.of(result).part(done, target.nbytes))
                done += target.nbytes
