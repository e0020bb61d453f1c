"""Caches which rank owns each key of a dict, so that a repeated reduction sends only values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycollective._collectives import whole
from pycollective._collectives.calls import Call
from pycollective._collectives.context import Context
from pycollective._core.codes import Bundle, Op
from pycollective._schedules import executor
from pycollective._schedules.algorithms.two_level import Teams
from pycollective._schedules.owners import send_to_owners
from pycollective._values import _columns, _keys, dicts, kind

Positions = NDArray[np.int64]


def _shorten(positions: Positions, ranks: int) -> tuple[Any, Any]:
    """Positions as their differences, which are mostly near the number of ranks; and apart from
    them, those that are too large for that."""
    steps = np.diff(positions, prepend=0)
    limits = np.iinfo(np.uint8 if ranks <= 32 else np.uint16)
    large = (steps < 0) | (steps >= limits.max)
    return np.where(large, limits.max, steps).astype(limits.dtype), steps[large]


def _lengthen(small: Any, large: Any) -> Positions:
    steps: Positions = small.astype(np.int64)
    steps[small == np.iinfo(small.dtype).max] = large
    return steps.cumsum()


class _Union:
    """The distinct keys of several lists, and where each list's keys are among them."""

    def __init__(self, lists: list[list[Any]]) -> None:
        self.keys, self._places = _keys.unite(lists)
        # Freeing only the duplicates would leave holes all over the heap, in which the keys of
        # later calls get scattered. That makes those calls up to 1.8 times as slow.
        self.kept_alive = lists

    def earliest(self, positions: list[Positions]) -> Positions:
        """The least of the positions that the lists give each key."""
        least = np.full(len(self.keys), np.iinfo(np.int64).max)
        for places, own in zip(self._places, positions, strict=True):
            least[places] = np.minimum(least[places], own)
        return least

    def fold(self, columns: list[Any], op: Op) -> Any:
        for places in self._places if op == "mean" else ():
            if len(places) < len(self.keys):
                missing = np.setdiff1d(np.arange(len(self.keys)), places)
                raise dicts.keys_differ(self.keys[missing[0]])
        return _columns.fold(columns, self._places, self.keys, op, kind.combine)


class DictPlan:
    """The routing of one set of keys. Making it is collective.

    Each key is merged by its owner, so that a rank's work follows the size of the result; but two
    ranks do less by each merging everything. A key's position is where it first stands in the
    ranks' dicts, end to end. Sorting by that gives a serial merge's order.
    """

    def __init__(
        self, context: Context, call: Call, teams: Teams, keys: list[Any], counts: list[int]
    ) -> None:
        engine = context.engine
        self.use, self.teams = (call.collective, call.root), teams
        self.own, self.total = keys, sum(counts)
        self._shares: list[Positions] | None = None
        self._order: Positions | None = None
        self._in_team: dict[int, _Union] = {}  # by the owners for which this rank is the proxy
        self.uses = 0
        self._template: dict[Any, Any] | None = None
        if engine.size <= 2 and call.collective != "reduce_scatter":
            self._union = _Union(executor.gather(engine, keys, context.collector(call)))
            self._keys = self._union.keys
            return

        def unite(parts: list[Bundle]) -> tuple[_Union, Bundle]:
            union = _Union([part[0] for part in parts])
            positions = union.earliest([_lengthen(*part[1:]) for part in parts])
            return union, Bundle([union.keys, *_shorten(positions, engine.size)])

        def merge(owner: int, parts: list[Bundle]) -> Bundle:
            self._in_team[owner], merged = unite(parts)
            return merged

        self._shares, start = _keys.split_by_owner(keys, engine.size), sum(counts[: engine.rank])
        shares = [
            Bundle([_columns.take(keys, share), *_shorten(start + share, engine.size)])
            for share in self._shares
        ]
        self._union, owned = unite(send_to_owners(engine, self.teams, shares, merge))
        self._keys = self._union.keys
        if call.collective == "reduce_scatter":
            if self.teams:  # the teams' parts need not come in rank order
                self._order = np.argsort(_lengthen(*owned[1:]), kind="stable")
                self._keys = _columns.take(self._keys, self._order)
        elif parts := executor.gather(engine, owned, context.collector(call)):
            positions = np.concatenate([_lengthen(*part[1:]) for part in parts])
            self._order = np.argsort(positions, kind="stable")
            self._keys = _columns.take(_columns.join([part[0] for part in parts]), self._order)

    def reduce(self, context: Context, call: Call, column: Any, op: Op) -> dict[Any, Any] | None:
        engine, collector = context.engine, context.collector(call)
        if self.uses == 2:  # these keys stay, so their memory matters more
            for union in (self._union, *self._in_team.values()):
                union.kept_alive = []
        if self._shares is None:
            columns = executor.gather(engine, column, collector)
        else:
            columns = send_to_owners(
                engine,
                self.teams,
                [_columns.take(column, share) for share in self._shares],
                lambda owner, parts: self._in_team[owner].fold(parts, op),
            )
        column = self._union.fold(columns, op)
        if call.op == "mean":
            values = column if isinstance(column, list) else column.tolist()
            column = [whole.finish(value, call, engine.size) for value in values]
        if self._shares is not None and call.collective != "reduce_scatter":
            column = _columns.join(executor.gather(engine, column, collector))
        if not context.keeps_result(call):
            return None
        if self._order is not None:
            column = _columns.take(column, self._order)
        if self.uses > 1 and self._template is None:
            self._template = _columns.build(self._keys, [None] * len(self._keys))
        return _columns.build(self._keys, column, self._template)
