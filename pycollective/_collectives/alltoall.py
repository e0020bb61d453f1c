"""The all-to-all of a list, and of the arrays that the compiled core cannot take as they are."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._collectives.cuda import movement
from pycollective._core import dtype_code
from pycollective._core.codes import COLLECTIVES, Description, Form
from pycollective._schedules import executor
from pycollective._values import arrays, devices, libraries, subclasses, tuples
from pycollective._values import out as outs
from pycollective._values.arrays import Array
from pycollective._values.kind import kind_of

_ALLTOALL = COLLECTIVES.index("alltoall")
_A_LIST = Form.NAMED, "a list"


def alltoall(context: Context, comm: Any, x: Any, counts: Any, out: Any, compress: Any) -> Any:
    def prepare() -> Callable[[], Any]:
        call, codes = context.parse(_ALLTOALL, "", 0, (compress, None))
        outs.check(out)
        if not isinstance(x, list | tuple):
            return _prepare_array(context, comm, call, x, counts, out)
        items = tuples.one_for_each_rank(x, comm.size, counts)
        return _prepare_items(context, codes, _A_LIST, items, lambda values: outs.join(out, values))

    return context.or_refuse(prepare)()


def _prepare_items(
    context: Context,
    codes: tuple[int, ...],
    description: Description,
    items: list[Any],
    finish: Callable[[list[Any]], Any],
) -> Callable[[], Any]:
    engine = context.engine
    sent = [engine.pack(item) for item in items]

    def run() -> Any:
        received = context.run(codes, description, lambda: executor.transpose(engine, sent))
        return context.or_refuse(lambda: finish([engine.unpack(packed) for packed in received]))

    return run


def _prepare_array(
    context: Context, comm: Any, call: Call, x: Any, counts: Any, out: Any
) -> Callable[[], Any]:
    if kind_of(x) is not arrays.ARRAYS:
        raise TypeError(
            f"alltoall takes an array, or a list of {comm.size} items, not {type(x).__name__}."
        )
    if subclasses.carries_meaning(x):
        raise TypeError(
            f"Joining rows would keep only the elements of a {type(x).__name__}, not what they "
            "mean. Pass a list with a slice of it for each rank."
        )
    description = arrays.ARRAYS.describe(x, "concat")
    arrays.require_rows(x)
    starts = arrays.row_starts(len(x), comm.size, counts)
    rows = [end - start for start, end in itertools.pairwise(starts)]
    if devices.is_array(x):
        return lambda: movement.alltoall(comm, call, x, rows, out)
    host: Array = np.asarray(libraries.to_host(x))
    view = outs.view(out)

    def deliver(result: Array) -> Any:
        if result is view:
            return out
        result = result.astype(host.dtype, copy=False)
        return libraries.like(x, result) if out is None else outs.fill(out, result)

    if host.dtype.hasobject or not host.itemsize:
        shares = np.split(host, starts[1:-1])
        return _prepare_items(
            context, call.codes(), description, shares, lambda parts: deliver(np.concatenate(parts))
        )
    work = np.require(host, arrays.native(host.dtype), ["C", "A"])

    def run() -> Any:
        result = context.run(
            call.codes(), description, lambda: _exchange(context, work, rows, view)
        )
        return context.or_refuse(lambda: deliver(result))

    return run


def _exchange(context: Context, x: Array, rows: list[int], out: Any) -> Array:
    """Exchanges the rows of a contiguous array. Those of a dtype without a code go as bytes."""
    if dtype_code(x.dtype) >= 0:
        return context.engine.exchange_rows(x, rows, out)
    raw = x.reshape(-1).view(np.uint8).reshape(len(x), math.prod(x.shape[1:]) * x.itemsize)
    received = context.engine.exchange_rows(raw, rows, None)
    return received.reshape(-1).view(x.dtype).reshape(len(received), *x.shape[1:])
