"""Where a call comes when the compiled core cannot take its arguments as they are.

Each function checks the arguments, and hands the value to the file for its family.
"""

from typing import Any

from pycollective._collectives import calls, reductions
from pycollective._collectives.context import Context
from pycollective._collectives.cuda import movement
from pycollective._collectives.whole import Unsplit
from pycollective._core.callbacks import DeviceHeader
from pycollective._values import out as outs
from pycollective._values import views


def reduce(
    context: Context,
    collective: int,
    x: Any,
    op: Any,
    root: Any,
    counts: Any,
    out: Any,
    options: Any,
    exclusive: Any,
) -> Any:
    """An allreduce, reduce, reduce_scatter or scan. `options` are `compress` and `algorithm`."""
    engine = context.engine
    try:
        call, codes = context.parse(collective, op, root, options)
        if exclusive is not False:
            call = call._replace(exclusive=calls.boolean("exclusive", exclusive))
            codes = call.codes()
    except Exception as error:
        engine.refuse(error)
        raise
    if counts is None and not isinstance(x, dict) and (arrays := views.take(x, out)):
        result = engine.reduce_plain(codes, *arrays)
        if result is not NotImplemented:
            return views.restore(result, x, out)
    keeps = context.keeps_result(call)
    out = out if keeps else None
    try:
        if out is not None:
            outs.check(out)
        description, run = reductions.prepare(context, call, x, op, counts, out)
    except Exception as error:
        engine.refuse(error)
        raise
    result = context.run(codes, description, run)
    if type(result) is Unsplit:
        result = context.or_refuse(result.share)
    if out is not None:
        return context.or_refuse(lambda: outs.fill(out, result))
    return result if keeps else None


def move(
    context: Context,
    comm: Any,
    collective: int,
    x: Any,
    root: Any,
    counts: Any,
    out: Any,
    options: Any,
) -> Any:
    """A broadcast, scatter, gather or allgather; or the rest of one, whose header `x` has come."""

    def check() -> tuple[calls.Call, Any, Any]:
        call, _ = context.parse(collective, "", root, options)
        kept = out if call.collective != "gather" or call.root == comm.rank else None
        outs.check(kept)
        return call, kept, outs.view(kept)

    call, out, view = context.or_refuse(check)
    if type(x) is DeviceHeader:
        return movement.finish(comm, call, x, None, None, out)
    result = movement.move(comm, call, x, counts, view)
    return result if view is out else out


def check_message(
    context: Context, name: str, rank: Any, tag: Any, out: Any
) -> tuple[int, int, Any]:
    """Checks the arguments of send or recv. Returns the rank, the tag and a view of `out`."""
    outs.check(out)
    if not 0 <= (number := calls.integer("tag", tag)) < 1 << 64:
        raise ValueError(f"tag={number} must be from 0 to 2**64 - 1. For any tag, use recv_any.")
    return calls.rank_argument(name, rank, context.engine.size), number, outs.view(out)
