"""Reduces a Sparse: indices go to their owners, or through a dense array if that sends less.
Between hosts, a short one goes along a schedule, which crosses between them least often."""

import math
from collections.abc import Callable

import numpy as np

from pycollective._collectives import whole
from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._schedules import executor
from pycollective._schedules.owners import send_to_owners
from pycollective._values import numbers
from pycollective._values.sparse import SPARSE, Sparse, add

SHORT_BYTES = 16 << 10  # on any rank


def prepare(context: Context, call: Call, x: Sparse) -> Callable[[], Sparse | None]:
    own = whole.ready(x, call.op)  # which copies a Sparse

    def run() -> Sparse | None:
        scatters = call.collective == "reduce_scatter"
        extents = [] if scatters or context.needs_schedule(call) else _extents(context, own)
        most_rows = max((rows for rows, _, _ in extents), default=0)
        if context.needs_schedule(call, most_rows * (_row_bytes(own) + 8) <= SHORT_BYTES):
            shares = SPARSE.split(own, context.engine.size, None) if scatters else [own]
            scheduled: Sparse | None = whole.run(context, call, dict(enumerate(shares)), call.op)
            return scheduled
        span = _dense_span(context.engine.size, extents, _row_bytes(own))
        total = _sum_densely(context, call, own, span) if span else _sum(context, call, own)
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
    share: Sparse | None = own
    if engine.size > 2 or call.collective == "reduce_scatter":
        shares, teams = SPARSE.split(own, engine.size, None), context.selector.teams
        share = _add_up(send_to_owners(engine, teams, shares, lambda _, parts: _add_up(parts)))
    if call.collective == "reduce_scatter":
        return share
    return _add_up(executor.gather(engine, share, context.collector(call)))


def _row_bytes(x: Sparse) -> int:
    return x.values.itemsize * math.prod(x.values.shape[1:])


def _extents(context: Context, own: Sparse) -> list[list[int]]:
    """Returns the number of rows, and the first and last index, of each rank that has any."""
    count = len(own.indices)
    extent = np.array([count, *(own.indices[[0, -1]] if count else (0, 0))])
    return [extent.tolist() for extent in context.engine.allgather(extent) if extent[0]]


def _dense_span(size: int, extents: list[list[int]], row_bytes: int) -> range | None:
    """Returns the range of all ranks' indices, if a dense array over it is the fewer bytes."""
    if not extents:
        return None
    counts, lows, highs = zip(*extents, strict=True)
    span = max(highs) - min(lows) + 1
    # Beyond two ranks, a rank sends its own rows and then its share of the result.
    rows = max(counts) if size <= 2 else (sum(counts) / size + min(span, sum(counts))) / 2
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
