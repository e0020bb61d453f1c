"""Reduces whole Python values along a schedule. This works for every kind of value."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._core.codes import UNIVERSAL_OPS, Op
from pycollective._schedules.executor import run_on_values, shift
from pycollective._values import kind, numbers


def ready(x: Any, op: str) -> Any:
    """Prepares our own copy of a value for a named op: widens integers, and coalesces a Sparse."""
    if op not in ("sum", "mean"):
        return x
    return kind.apply(x, numbers.before_mean if op == "mean" else kind.unchanged)


def finish(x: Any, call: Call, count: int) -> Any:
    if call.op != "mean":
        return x
    return kind.apply(x, functools.partial(numbers.divide, count=count))


def run(context: Context, call: Call, held: dict[int, Any], op: Op) -> Any:
    """Returns this rank's result, from its own copies: the value as block 0, or each rank's
    share."""
    name = call.algorithm
    if call.collective == "allreduce" and call.op == "function" and not call.forced:
        name = None if context.selector.teams else "binomial"  # one rank computes each result
    schedule = context.selector.schedule(call.collective, name, call.root, 0, in_order=True)
    run_on_values(context.engine, schedule, held, lambda a, b: kind.combine(a, b, op))
    if call.exclusive:
        held[0] = shift(context.engine, held[0])
    if not context.keeps_result(call):
        return None
    result = held[context.engine.rank if call.collective == "reduce_scatter" else 0]
    return finish(result, call, context.contributors(call))


class Unsplit(NamedTuple):
    """A reduce_scatter result that every rank still has whole, and that may prove unsplittable."""

    share: Callable[[], Any]


def _own(context: Context, call: Call, x: Any) -> Any:
    if not (isinstance(x, dict) or (isinstance(x, tuple) and call.op not in UNIVERSAL_OPS)):
        return ready(context.clone(x), call.op)
    (own,), _ = context.operands([x], call.op, 0)
    return ready(own, call.op)


def prepare(context: Context, call: Call, x: Any, op: Op, counts: Any = None) -> Callable[[], Any]:
    held = {0: _own(context, call, x)}
    if call.collective != "reduce_scatter":
        return lambda: run(context, call, held, op)

    def share(result: Any) -> Any:
        shares = kind.kind_of(result).split(result, context.engine.size, counts)
        return context.clone(shares[context.engine.rank])

    everywhere = call._replace(collective="allreduce", algorithm=None)
    return lambda: Unsplit(functools.partial(share, run(context, everywhere, held, op)))


def prepare_items(context: Context, call: Call, items: list[Any], op: Op) -> Callable[[], Any]:
    held = {rank: _own(context, call, item) for rank, item in enumerate(items)}
    return lambda: run(context, call, held, op)
