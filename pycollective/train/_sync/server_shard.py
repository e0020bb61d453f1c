"""One rank's rows of a ParameterServer, and what each rank may see of them. No communication.

A rank's pushes and clock ticks reach a shard in the order in which it made them. So once a shard
has seen every clock reach c, it has every push that was made before c.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64] | None  # counted from the shard's first; None for all


class Push(NamedTuple):
    rows: Rows
    delta: NDArray[Any]

    def add_to(self, values: NDArray[Any]) -> None:
        # The pusher is on another rank, so a warning of overflow would reach the wrong one.
        with np.errstate(all="ignore"):
            if self.rows is None:
                values += self.delta
            else:  # ufunc.at has a fast loop for one dimension only
                width = math.prod(values.shape[1:])
                places = self.rows[:, None] * width + np.arange(width)
                np.add.at(values.reshape(-1), places.reshape(-1), self.delta.reshape(-1))


class Shard:
    """Rows to which each push is applied as it arrives."""

    def __init__(self, values: NDArray[Any], ranks: int) -> None:
        self.values = values
        self.clocks: list[float] = [0] * ranks  # infinite for a rank that has finished
        self.slowest: float = 0

    def push(self, source: int, push: Push) -> None:
        push.add_to(self.values)

    def set_clock(self, source: int, clock: float) -> None:
        self.clocks[source] = clock
        self.slowest = min(self.clocks)

    def read(self, source: int, rows: Rows) -> NDArray[Any]:
        """Returns rows as rank `source` may see them. The result may be the shard's own memory."""
        return self.values if rows is None else self.values.take(rows, axis=0)


class SynchronousShard(Shard):
    """Rows for staleness 0: a clock's pushes are applied once every rank has ended that clock.

    They are applied in rank order, so what a rank sees does not depend on timing, to the last bit.
    """

    def __init__(self, values: NDArray[Any], ranks: int) -> None:
        super().__init__(values, ranks)
        self._pending: dict[tuple[float, int], _PendingPushes] = {}

    def push(self, source: int, push: Push) -> None:
        key = self.clocks[source], source
        self._pending.setdefault(key, _PendingPushes(self.values)).add(push)

    def set_clock(self, source: int, clock: float) -> None:
        before = self.slowest
        super().set_clock(source, clock)
        if self.slowest > before:
            for key in sorted(key for key in self._pending if key[0] < self.slowest):
                for push in self._pending.pop(key).pushes:
                    push.add_to(self.values)

    def read(self, source: int, rows: Rows) -> NDArray[Any]:
        """Adds the reader's pending pushes. All clocks must have reached the reader's."""
        if (own := self._pending.get((self.clocks[source], source))) is None:
            return super().read(source, rows)
        if rows is None:
            seen = self.values.copy()
            for push in own.pushes:
                push.add_to(seen)
            return seen
        wanted, places = np.unique(rows, return_inverse=True)
        seen = self.values[wanted]
        for push in own.pushes:
            if push.rows is None:
                Push(None, push.delta[wanted]).add_to(seen)
            else:
                at = np.searchsorted(wanted, push.rows)
                found = wanted.take(at, mode="clip") == push.rows
                Push(at[found], push.delta[found]).add_to(seen)
        return seen[places]


class _PendingPushes:
    """One rank's pushes of one clock. They are summed if they grow many or outgrow the shard."""

    MOST_PUSHES = 16

    def __init__(self, like: NDArray[Any]) -> None:
        self._like = like
        self.pushes: list[Push] = []

    def add(self, push: Push) -> None:
        if self.pushes and self.pushes[0].rows is None:
            push.add_to(self.pushes[0].delta)
            return
        self.pushes.append(Push(push.rows, push.delta.copy()))
        if sum(len(push.delta) for push in self.pushes) > len(self._like):
            total = np.zeros_like(self._like)
            for push in self.pushes:
                push.add_to(total)
            self.pushes = [Push(None, total)]
        elif len(self.pushes) > self.MOST_PUSHES:
            indices = np.concatenate([push.rows for push in self.pushes])
            distinct, places = np.unique(indices, return_inverse=True)
            total = np.zeros((len(distinct), *self._like.shape[1:]), self._like.dtype)
            Push(places, np.concatenate([push.delta for push in self.pushes])).add_to(total)
            self.pushes = [Push(distinct, total)]
