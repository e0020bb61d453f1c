"""Reduces a Sparse: indices go to their owners, or through a dense array if that sends less."""

from collections.abc import Callable

import numpy as np

from pycollective._collectives import whole
from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._schedules import executor
from pycollective._schedules.owners import send_to_owners
from pycollective._values import numbers
from pycollective._values.sparse import SPARSE, Sparse, add


def prepare(context: Context, call: Call, x: Sparse) -> Callable[[], Sparse | None]:
    own = whole.ready(x, call.op)  # which copies a Sparse

    def run() -> Sparse | None:
        if context.needs_schedule(call):
            scatters = call.collective == "reduce_scatter"
            shares = SPARSE.split(own, context.engine.size, None) if scatters else [own]
            scheduled: Sparse | None = whole.run(context, call, dict(enumerate(shares)), call.op)
            return scheduled
        total = _sum(context, call, own)
        if total is None or call.op != "mean":
            return total
        return Sparse(total.indices, numbers.divide(total.values, context.engine.size))

    return run


def _add_up(parts: list[Sparse]) -> Sparse | None:
    """Merges the parts pairwise, so that each row is copied log(len(parts)) times."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=False)
        parts = [add(a, b) for a, b in pairs] + parts[len(parts) // 2 * 2 :]
    return parts[0] if parts else None


def _sum(context: Context, call: Call, own: Sparse) -> Sparse | None:
    engine = context.engine
    if call.collective != "reduce_scatter" and (span := _dense_span(context, own)):
        return _sum_densely(context, call, own, span)
    share: Sparse | None = own
    if engine.size > 2 or call.collective == "reduce_scatter":
        shares, teams = SPARSE.split(own, engine.size, None), context.selector.teams
        share = _add_up(send_to_owners(engine, teams, shares, lambda _, parts: _add_up(parts)))
    if call.collective == "reduce_scatter":
        return share
    return _add_up(executor.gather(engine, share, context.collector(call)))


def _dense_span(context: Context, own: Sparse) -> range | None:
    """Returns the range of all ranks' indices, if a dense array over it is the fewer bytes."""
    size, count = context.engine.size, len(own.indices)
    extent = np.array([count, *(own.indices[[0, -1]] if count else (0, 0))])
    extents = [extent.tolist() for extent in context.engine.allgather(extent) if extent[0]]
    if not extents:
        return None
    counts, lows, highs = zip(*extents, strict=True)
    span = max(highs) - min(lows) + 1
    # Beyond two ranks, a rank sends its own rows and then its share of the result.
    rows = max(counts) if size <= 2 else (sum(counts) / size + min(span, sum(counts))) / 2
    row_bytes = own.values.itemsize * int(np.prod(own.values.shape[1:]))
    return (
        range(min(lows), max(highs) + 1)
        if span * (row_bytes + 1 / 8) < rows * (row_bytes + 8)
        else None
    )


def _sum_densely(context: Context, call: Call, own: Sparse, span: range) -> Sparse | None:
    engine, places = context.engine, own.indices - span.start
    # Minus zero is what leaves every float as it is, minus zero included.
    values = -np.zeros((len(span), *own.values.shape[1:]), own.values.dtype)
    present = np.zeros(len(span), bool)
    values[places], present[places] = own.values, True
    bits = np.packbits(present)
    for array, op in ((values, "sum"), (bits, "or")):
        engine.redirect(call._replace(op=op).codes())
        engine.reduce_leaves([array], [array])
    engine.redirect(call.codes())
    if not context.keeps_result(call):
        return None
    places = np.flatnonzero(np.unpackbits(bits).view(bool))
    return Sparse(places + span.start, values.take(places, axis=0))
