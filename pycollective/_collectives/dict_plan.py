"""Caches which rank owns each key of a dict, so that a repeated reduction sends only values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycollective._collectives import whole
from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._core.codes import Bundle, Op
from pycollective._schedules import executor
from pycollective._values import _columns, _keys, dicts, kind


class DictPlan:
    """The routing of one set of keys. Making it is collective.

    Each key is merged by its owner, so that a rank's work follows the size of the result; but two
    ranks do less by each merging everything.
    """

    def __init__(self, context: Context, call: Call, keys: list[Any], counts: list[int]) -> None:
        engine = context.engine
        self.use = call.collective, call.root
        self.own, self.total = keys, sum(counts)
        self._shares: list[NDArray[np.int64]] | None = None
        self._order: NDArray[np.int64] | None = None
        self.uses = 0
        self._template: dict[Any, Any] | None = None
        if engine.size <= 2 and call.collective != "reduce_scatter":
            lists = executor.gather(engine, keys, context.collector(call))
            self._merged, self._places = _keys.unite(lists)
            self._keys = self._merged
            return

        self._shares = _keys.split_by_owner(keys, engine.size)
        lists = executor.alltoall(engine, [_columns.take(keys, share) for share in self._shares])
        self._merged, self._places = _keys.unite(lists)
        self._keys = self._merged
        if call.collective == "reduce_scatter":
            return
        # Where each key first stands in the ranks' dicts, end to end, gives a serial merge's order.
        positions = executor.alltoall(engine, self._shares)
        first = np.empty(len(self._merged), np.int64)
        for rank in reversed(range(engine.size)):
            first[self._places[rank]] = positions[rank] + sum(counts[:rank])
        if parts := executor.gather(engine, Bundle([self._merged, first]), context.collector(call)):
            self._order = np.argsort(np.concatenate([part[1] for part in parts]), kind="stable")
            self._keys = _columns.take(_columns.join([part[0] for part in parts]), self._order)

    def reduce(self, context: Context, call: Call, column: Any, op: Op) -> dict[Any, Any] | None:
        engine, collector = context.engine, context.collector(call)
        if call.op == "mean":
            self._require_same_keys()
        if self._shares is None:
            columns = executor.gather(engine, column, collector)
        else:
            columns = executor.alltoall(engine, [_columns.take(column, s) for s in self._shares])
        column = _columns.fold(columns, self._places, self._merged, op, kind.combine)
        if call.op == "mean":
            values = column if isinstance(column, list) else column.tolist()
            column = [whole.finish(value, call, engine.size) for value in values]
        if self._shares is not None and call.collective != "reduce_scatter":
            columns = executor.gather(engine, column, collector)
            if self._order is not None:
                column = _columns.take(_columns.join(columns), self._order)
        if not context.keeps_result(call):
            return None
        if self.uses > 1 and self._template is None:
            self._template = _columns.build(self._keys, [None] * len(self._keys))
        return _columns.build(self._keys, column, self._template)

    def _require_same_keys(self) -> None:
        for places in self._places:
            if len(places) < len(self._merged):
                missing = np.setdiff1d(np.arange(len(self._merged)), places)
                raise dicts.keys_differ(self._merged[missing[0]])
