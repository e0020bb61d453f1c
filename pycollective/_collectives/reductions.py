"""Prepares the reductions that the compiled core cannot take as they are.

Preparing checks and copies the arguments without any communication, so that a bad one is refused
before the call begins.
"""

from collections.abc import Callable
from typing import Any

from pycollective._collectives import dicts, elementwise, sparse, whole
from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._collectives.cuda import device
from pycollective._core.codes import ELEMENTWISE_OPS, UNIVERSAL_OPS, Description, Form, Op
from pycollective._values import _aliases, arrays, devices, kind, tuples
from pycollective._values.dicts import DICTS
from pycollective._values.numbers import NUMBERS
from pycollective._values.sparse import SPARSE

Prepared = tuple[Description, Callable[[], Any]]  # for the signature; and what runs the call

_A_DICT = DICTS.describe({}, "")


def prepare(context: Context, call: Call, x: Any, op: Op, counts: Any, out: Any) -> Prepared:
    description, run = _prepare(context, call, x, op, counts, out)
    if call.op != "mean":
        return description, run
    by_item = call.collective == "reduce_scatter" and isinstance(x, tuple | list)
    return description, lambda: kind.narrow(run(), x[context.engine.rank] if by_item else x)


def _prepare(context: Context, call: Call, x: Any, op: Op, counts: Any, out: Any) -> Prepared:
    if not isinstance(x, dict) or call.lossy:  # most dicts hold only numbers, and need no walk
        _aliases.check(x, call.op not in UNIVERSAL_OPS)
    if call.lossy:
        elementwise.check_lossy(call, x)
    if isinstance(x, dict):
        kind.refuse_counts(counts, DICTS.label)
        return _A_DICT, dicts.prepare(context, call, x, op)
    if call.collective == "reduce_scatter" and kind.kind_of(x) is not SPARSE:
        return _prepare_scatter(context, call, x, op, counts, out)
    kind.refuse_counts(counts, SPARSE.label)
    if call.op in UNIVERSAL_OPS:
        return (Form.ANY,), whole.prepare(context, call, x, op)
    kind.check(x, call.op)
    description = kind.kind_of(x).describe(x, call.op)
    if call.op not in ELEMENTWISE_OPS:
        return description, whole.prepare(context, call, x, op)
    return description, _prepare_leaves(context, call, x, out)


def _prepare_leaves(context: Context, call: Call, x: Any, out: Any) -> Callable[[], Any]:
    leaves = list(tuples.leaves(x, out))
    fused: list[int] = []
    others: dict[int, Callable[[], Any]] = {}
    for i, (leaf, own) in enumerate(leaves):
        if (leaf_kind := kind.kind_of(leaf)) is DICTS:
            others[i] = dicts.prepare(context, call, leaf, call.op)
        elif leaf_kind is SPARSE:
            others[i] = sparse.prepare(context, call, leaf)
        elif devices.is_array(leaf):
            others[i] = device.prepare(context, call, leaf, own)
        elif leaf_kind not in (NUMBERS, arrays.ARRAYS):  # a kind with no faster way of its own
            others[i] = whole.prepare(context, call, leaf, call.op)
        else:
            if leaf_kind is NUMBERS and type(leaf) not in (int, float):
                context.engine.pack(leaf)  # a Fraction, say, which may have to be refused
            fused.append(i)
    run_fused = elementwise.prepare(context, call, [leaves[i] for i in fused])

    def run() -> Any:
        results = {i: run_other() for i, run_other in others.items()}
        if fused or not others:
            results.update(zip(fused, run_fused(), strict=True))
        return tuples.rebuild(x, (results[i] for i in range(len(leaves))))

    return run


def _prepare_scatter(
    context: Context, call: Call, x: Any, op: Op, counts: Any, out: Any
) -> Prepared:
    size, universal = context.engine.size, call.op in UNIVERSAL_OPS
    if kind.kind_of(x) is not arrays.ARRAYS:
        items = kind.kind_of(x).split(x, size, counts)
        for item in items:
            _aliases.check(item, not universal)
            if not universal:
                kind.check(item, call.op)
        description = (Form.ANY,) if universal else tuples.TUPLES.describe(items, call.op)
        return description, whole.prepare_items(context, call, items, op)

    arrays.require_rows(x)
    if not universal:
        kind.check(x, call.op)
    description = arrays.ARRAYS.describe(x, call.op if not universal else "concat")
    # The length of a concatenation is not known yet, so there only the form of counts is checked.
    known = call.op in ELEMENTWISE_OPS or counts is None
    starts = arrays.row_starts(len(x) if known else sum(counts), size, counts)
    if counts is not None and starts != arrays.row_starts(starts[-1], size, None):
        description = Form.COUNTS, list(map(int, counts)), description
    if call.op in ELEMENTWISE_OPS and devices.is_array(x):
        return description, device.prepare(context, call, x, out, starts)
    if call.op in ELEMENTWISE_OPS:
        return description, elementwise.prepare_scatter(context, call, x, starts, out)
    return description, whole.prepare(context, call, x, op, counts)
