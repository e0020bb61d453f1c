"""Reduces a dict. The ranks first exchange a short header, and choose from it how to go on:

- a few numbers on every rank are sent in the headers themselves;
- arrays under the same keys on every rank are reduced as a tuple is;
- objects that may share parts, which a result could keep, go along a schedule, all together;
- so does a short dict of numbers between hosts, since a schedule crosses between them least often;
- anything else goes by a DictPlan, which is cached, so that the same keys are not sent again.
"""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pycollective._collectives import elementwise, whole
from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._collectives.cuda import device
from pycollective._collectives.dict_plan import DictPlan
from pycollective._core.codes import ELEMENTWISE_OPS, ORDERED_OPS, UNIVERSAL_OPS, Bundle, Op
from pycollective._schedules.algorithms.two_level import Teams
from pycollective._values import _aliases, _columns, _keys, attributes, devices, dicts, libraries
from pycollective._values.dicts import DICTS, Dict

FEW_KEYS = 32
SHORT_KEYS = 1024
KEPT_PLANS = 8
KEPT_KEYS = 1 << 22  # over all ranks and plans; the latest plan is kept whatever its size
KEPT_UNUSED_KEYS = 1 << 19  # in plans that have served only once, beside the latest two

_WITH_ATTRIBUTES = "+"
_NUMBER_OPS = ("sum", "prod", "min", "max", "mean", *UNIVERSAL_OPS)


class _Input(NamedTuple):
    type_name: str
    empty: Dict  # of the caller's type
    items: Dict  # numbers, our own copies of the values, or with a digest the caller's arrays
    keys: list[Any]
    column: Any = None  # the values, if they are known to be numbers of one type
    digest: bytes | None = None
    reduce_arrays: Callable[[], list[Any]] = list  # for when all ranks have this digest
    together: bool = False  # sending the values to their owners would copy what they share


def prepare(context: Context, call: Call, x: Dict, op: Op) -> Callable[[], Dict | None]:
    items = x if type(x) is dict else dict(x)
    type_name, empty = ("", {}) if x is items else (_type_name(x), dicts.empty_like(x))
    if odd := _keys.check(items):
        context.engine.pack(odd)  # so that it is refused here, and not halfway through the call
    takes_numbers = call.op in _NUMBER_OPS
    if (
        len(items) <= FEW_KEYS
        and takes_numbers
        and _columns.holds_numbers(items)
        and not call.forced
    ):
        return lambda: _reduce_few(context, call, type_name, empty, items, op)
    own = _Input(type_name, empty, items, list(items), _columns.column_of(items))
    if isinstance(own.column, list) or not takes_numbers:
        own = own._replace(column=None)  # whose references would make each value seem shared
        own = _prepare_values(context, call, own)
    return lambda: _reduce(context, call, own, op)


def _prepare_values(context: Context, call: Call, own: _Input) -> _Input:
    _aliases.check(own.items, call.op not in UNIVERSAL_OPS)
    if call.op not in UNIVERSAL_OPS:
        DICTS.check(own.items, call.op, 0)
    if digest := _digest(call, own.items):
        run = _prepare_arrays(context, call, list(own.items.values()))
        return own._replace(digest=digest, reduce_arrays=run)
    values, entangled = context.operands(own.items.values(), call.op, 1)
    items = whole.ready(dict(zip(own.keys, values, strict=True)), call.op)
    together = entangled and call.op not in ELEMENTWISE_OPS and call.collective != "reduce_scatter"
    return own._replace(items=items, together=together)


def _digest(call: Call, items: Dict) -> bytes | None:
    """Hashes the keys, dtypes and shapes, if the values are all arrays and could be fused."""
    if call.op not in ELEMENTWISE_OPS or call.collective == "reduce_scatter" or not items:
        return None
    types = set(map(type, items.values()))
    places = set(map(devices.is_array_type, types))
    if len(places) > 1 or not all(map(libraries.library_for, types - {np.ndarray})):
        return None
    values = items.values() if types == {np.ndarray} else map(libraries.layout, items.values())
    pairs = zip(items, values, strict=True)
    plans = [*places, *((key, str(own.dtype), own.shape) for key, own in pairs)]
    return hashlib.blake2b(repr(plans).encode(), digest_size=16).digest()


def _type_name(x: Dict) -> str:
    return type(x).__qualname__ + _WITH_ATTRIBUTES * attributes.has_any(x)


def _empty_result(context: Context, empty: Dict, type_names: list[str]) -> Dict:
    """Returns an empty dict of the result's type: that of the first rank with a subclass. Unless
    all ranks have attributes of their own, it has those of the first of that type with any."""
    if len(set(type_names)) == 1:
        return empty
    type_name = next(filter(None, type_names))
    richer = type_name + _WITH_ATTRIBUTES
    first = type_names.index(richer if richer in type_names else type_name)
    own = empty if first == context.engine.rank else None
    theirs: Dict = context.engine.allgather(own, keep_own=True)[first]
    return theirs


def _reduce_few(
    context: Context, call: Call, type_name: str, empty: Dict, items: Dict, op: Op
) -> Dict | None:
    """Reduces a small dict by sending it as its header, paired with its type if that is a
    subclass."""
    engine = context.engine
    headers = engine.allgather(Bundle([type_name, items]) if type_name else items, True)
    if set(map(type, headers)) != {dict}:
        if tuple in map(type, headers):
            own = _Input(type_name, empty, items, list(items))
            return _reduce(context, call, own, op, again=True)
        empty = _empty_result(context, empty, ["" if type(h) is dict else h[0] for h in headers])
        headers = [h if type(h) is dict else h[1] for h in headers]
    if call.exclusive and not engine.rank:
        return None
    headers[engine.rank] = items.copy()
    total = headers[0]
    for other in headers[1 : context.contributors(call)]:
        total = DICTS.combine(total, other, op)
    if call.collective == "reduce_scatter":
        total = DICTS.split(total, engine.size, None)[engine.rank]
    if call.op == "mean":
        total = whole.finish(total, call, context.contributors(call))
    return dicts.filled(empty, total)


def _reduce(context: Context, call: Call, own: _Input, op: Op, again: bool = False) -> Dict | None:
    engine, items, keys, column, digest = (
        context.engine,
        own.items,
        own.keys,
        own.column,
        own.digest,
    )
    known = [
        number
        for number, plan in context.plans.items()
        if plan.use == (call.collective, call.root) and _keys.same(plan.own, keys)
    ]
    header = own.type_name, len(keys), known, digest, own.together, _plain_type(context, own)
    headers = engine.allgather(header, True)
    if not again and set(map(type, headers)) != {tuple}:  # some had expected to be done by now
        headers = engine.allgather(header, True)
    type_names, counts, all_known, digests, together, types = map(list, zip(*headers, strict=True))
    empty = _empty_result(context, own.empty, type_names)

    result: Dict | None
    if digest and len(set(digests)) == 1:
        result = dict(zip(keys, own.reduce_arrays(), strict=True))
    else:
        if digest:
            items = whole.ready({key: context.clone(one) for key, one in items.items()}, call.op)
        present = set(itertools.compress(types, counts))
        short = max(counts) <= SHORT_KEYS and not present & {None, "array"}
        if context.needs_schedule(call, short) or (engine.size > 2 and any(together)):
            scatters = call.collective == "reduce_scatter"
            shares = DICTS.split(items, engine.size, None) if scatters else [items.copy()]
            result = whole.run(context, call, dict(enumerate(shares)), op)
        else:
            in_order = call.op in ORDERED_OPS or len(present) > 1 or None in present
            teams = context.selector.teams_for(in_order)
            common = set.intersection(*map(set, all_known))
            fitting = (number for number in common if context.plans[number].teams == teams)
            plan = _plan(context, call, teams, keys, counts, max(fitting, default=None))
            column = _columns.column_of(items) if column is None else column
            result = plan.reduce(context, call, column, op)
    return None if result is None else dicts.filled(empty, result)


def _plain_type(context: Context, own: _Input) -> str | None:
    """Names the values' type, if they may meet out of rank order, as hosts' ranks can. For others,
    such as dicts or a mix of ints and floats, that order shows in the result."""
    if own.column is not None:
        return str(own.column.dtype.char)
    arrays = context.selector.teams and set(map(type, own.items.values())) == {np.ndarray}
    return "array" if arrays else None


def _prepare_arrays(context: Context, call: Call, values: list[Any]) -> Callable[[], list[Any]]:
    if devices.is_array(values[0]):
        return lambda: [device.prepare(context, call, value, None)() for value in values]
    return elementwise.prepare(context, call, [(value, None) for value in values])


def _plan(
    context: Context,
    call: Call,
    teams: Teams,
    keys: list[Any],
    counts: list[int],
    number: int | None,
) -> DictPlan:
    """Finds or makes the DictPlan for these keys. All ranks number and drop theirs in step."""
    plans = context.plans
    if number is not None:
        plan: DictPlan = plans.pop(number)
    else:
        while plans and (
            len(plans) >= KEPT_PLANS
            or sum(counts) + sum(old.total for old in plans.values()) > KEPT_KEYS
        ):
            del plans[next(iter(plans))]
        # Keys that never return would hold memory, and make each call fault in fresh pages.
        unused = [number for number, old in plans.items() if old.uses == 1]
        while len(unused) > 1 and sum(plans[n].total for n in unused) > KEPT_UNUSED_KEYS:
            del plans[unused.pop(0)]
        number = context.plans_made = context.plans_made + 1
        plan = DictPlan(context, call, teams, keys, counts)
    plans[number] = plan
    plan.uses += 1
    return plan
