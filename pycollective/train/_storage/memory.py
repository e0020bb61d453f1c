"""Keeps a fit's checkpoint in every rank's memory, so that it outlives the loss of any of them."""

import json
import math
import time
from collections.abc import Callable
from typing import Any

import pycollective as pc
from pycollective.train._base.arguments import Floats

TIME_SHARE = 0.02  # of a fit, that commits may take

Record = tuple[dict[str, Any], Floats]  # the header and the array of a checkpoint file
Packed = tuple[str, Floats]  # with the header as JSON, which is much quicker to copy


class Memory:
    """The checkpoint that an elastic job committed last, and the pace of its next commits.

    `commit` is collective, and does not return if the ranks change.
    """

    def __init__(
        self, comm: pc.Communicator, saved: Packed | None, commit: Callable[[Packed], None]
    ) -> None:
        self._comm, self._saved, self._commit = comm, saved, commit
        self._interval, self._iterations, self._since = 1, 0, time.monotonic()

    @property
    def is_empty(self) -> bool:
        return self._saved is None

    def load(self) -> Record | None:
        self._since = time.monotonic()
        return self._saved and (json.loads(self._saved[0]), self._saved[1].copy())

    def save(self, record: Callable[[], Record], last: bool) -> None:
        """Counts an iteration, and commits `record()` if it is time or the last. Collective.

        The ranks agree beforehand on the iteration, so the others cost no call.
        """
        self._iterations += 1
        if self._iterations < self._interval and not last:
            return
        began = time.monotonic()
        header, x = record()
        self._commit((json.dumps(header), x))
        pace = max(began - self._since, 1e-9) / self._iterations
        own = math.ceil((time.monotonic() - began) / TIME_SHARE / pace)
        # The rank that came last has the least, since it has waited for nobody. It at most
        # doubles, so that one slow commit is not taken for the rule.
        self._interval = self._comm.allreduce(max(min(own, 2 * self._interval), 1), "min")
        self._iterations, self._since = 0, time.monotonic()
