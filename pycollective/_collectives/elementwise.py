"""Converts or rounds arrays and numbers on their way to the compiled reduction."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from pycollective import _core
from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._values import arrays, kind, libraries, tuples
from pycollective._values.arrays import Array
from pycollective._values.compression import lossy
from pycollective._values.out import check_fit
from pycollective._values.out import view as view_of


def _is_array(x: Any) -> bool:
    return kind.kind_of(x) is arrays.ARRAYS


def is_float_array(x: Any) -> bool:
    floats = ("float16", "bfloat16", "float32", "float64")
    return _is_array(x) and libraries.layout(x).dtype.name in floats


def check_lossy(call: Call, x: Any) -> None:
    kind.check(x, call.op)
    leaves = [x] if call.collective == "reduce_scatter" else [leaf for leaf, _ in tuples.leaves(x)]
    if not any(map(is_float_array, leaves)):
        given = arrays.label(x) if _is_array(x) else f"a {type(x).__name__}"
        raise TypeError(
            f"compress={call.compress!r} is for a float array, or a tuple with some, but x is "
            f"{given}. compress='lz4' works for everything."
        )


def _direct(out: Any, work: Array) -> Array | None:
    """Returns `out` if the kernels can write the result for `work` straight into it."""
    usable = type(out) is np.ndarray and out.dtype == work.dtype
    return out if usable and out.flags.c_contiguous and out.flags.aligned else None


def _restore(result: Any, x: Any, op: str) -> Any:
    if result is None or not _is_array(x):
        return result
    with np.errstate(all="ignore"):
        return result.astype(arrays.result_dtype(x.dtype, op), copy=False)


def _returned(result: Any, x: Any, out: Any, view: Any) -> Any:
    if result is None:
        return None
    return out if result is view else libraries.like(x, result)


def prepare(context: Context, call: Call, leaves: list[tuple[Any, Any]]) -> Callable[[], list[Any]]:
    """Returns a function that reduces `leaves`: pairs of a host array or a number, and its
    `out`."""
    types: set[Any] = {type(item) for leaf in leaves for item in leaf}
    if not any(map(libraries.library_for, types)):
        return _prepare(context, call, leaves)
    views = []
    for x, out in leaves:
        host = libraries.to_host(x)
        views.append((host, host if out is x else view_of(out)))
    run = _prepare(context, call, views)
    return lambda: [
        _returned(result, x, out, view)
        for result, (x, out), (_, view) in zip(run(), leaves, views, strict=True)
    ]


def _prepare(
    context: Context, call: Call, leaves: list[tuple[Any, Any]]
) -> Callable[[], list[Any]]:
    keeps = context.keeps_result(call)
    works: list[Any] = []
    outs: list[Array | None] = []
    for x, out in leaves:
        if _is_array(x) and keeps and out is not None:
            check_fit(out, arrays.result_dtype(x.dtype, call.op), x.shape)
        works.append(arrays.plain(x, call.op) if _is_array(x) else x)
        copied = _is_array(x) and not np.may_share_memory(works[-1], x)
        outs.append(works[-1] if copied else _direct(out, works[-1]) if _is_array(x) else None)

    def run() -> list[Any]:
        if call.lossy:
            results = _reduce_lossy(context, call, leaves, works, outs)
        else:
            results = context.engine.reduce_leaves(works, outs)
        pairs = zip(results, leaves, strict=True)
        return [_restore(result, x, call.op) if keeps else None for result, (x, _) in pairs]

    return run


def prepare_scatter(
    context: Context, call: Call, x: Any, starts: list[int], out: Any
) -> Callable[[], Any]:
    view = view_of(out)
    run = _prepare_scatter(context, call, libraries.to_host(x), starts, view)
    return lambda: _returned(run(), x, out, view)


def _prepare_scatter(
    context: Context, call: Call, x: Array, starts: list[int], out: Any
) -> Callable[[], Any]:
    rank = context.engine.rank
    shape = (starts[rank + 1] - starts[rank], *x.shape[1:])
    if out is not None:
        check_fit(out, arrays.result_dtype(x.dtype, call.op), shape)
    work = arrays.plain(x, call.op)

    def run() -> Any:
        if not call.lossy:
            return _restore(
                context.engine.reduce_scatter(work, starts, _direct(out, work)), x, call.op
            )
        values: Array = np.asarray(work, _lossy_dtype(work))
        result, row = np.empty(shape, values.dtype), values[:1].size
        _run_lossy(context, call, values, [start * row for start in starts], result)
        return _restore(result, x, call.op)

    return run


def _lossy_dtype(x: Array) -> type:
    return np.float64 if x.dtype.itemsize == 8 else np.float32


def _run_lossy(context: Context, call: Call, values: Array, starts: list[int], out: Array) -> None:
    errors = None
    if context.rounding_errors is not None:
        context.rounding_errors.append(errors := np.zeros(values.size, values.dtype))
    lossy.Reduction(
        context.engine,
        () if call.collective == "scan" or call.forced else context.selector.teams,
        context.selector.window(context.engine.size),
        call.collective,
        str(call.compress),
        mean=call.op == "mean",
        root=call.root,
        exclusive=call.exclusive,
        errors=errors,
    ).run(values.reshape(-1), starts, out.reshape(-1) if context.keeps_result(call) else None)


def _reduce_lossy(
    context: Context, call: Call, leaves: list[tuple[Any, Any]], works: list[Any], outs: list[Any]
) -> list[Any]:
    """Reduces with float arrays rounded, in one exchange for each width. Other leaves stay
    exact."""
    group = _core.simd_kernels.SCALE_GROUP
    batches: dict[type | None, list[int]] = {}
    for i, (x, _) in enumerate(leaves):
        batches.setdefault(_lossy_dtype(x) if is_float_array(x) else None, []).append(i)
    results: dict[int, Any] = {}
    for dtype, batch in batches.items():
        if dtype is None:
            exact = context.engine.reduce_leaves([works[i] for i in batch], [None] * len(batch))
            results.update(zip(batch, exact, strict=True))
            continue
        # Each array starts a group, so that it never shares a scale with another.
        rooms = [-(-works[i].size // group) * group for i in batch]
        places = list(zip(batch, itertools.accumulate([0, *rooms]), strict=False))
        if len(leaves) == 1 and works[0].dtype == dtype:
            values, target = works[0], outs[0]
            if target is None or (target is not values and np.may_share_memory(target, values)):
                target = np.empty_like(values)
            results[0] = target
        else:
            values = target = np.zeros(sum(rooms), dtype)
            for i, start in places:
                results[i] = values[start : start + works[i].size].reshape(works[i].shape)
                results[i][...] = works[i]
        starts = arrays.row_starts(sum(rooms) // group, context.engine.size, None)
        _run_lossy(context, call, values, [min(s * group, values.size) for s in starts], target)
    return [results[i] for i in range(len(leaves))]
