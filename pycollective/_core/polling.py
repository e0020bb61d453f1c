"""Paces the polling loops that are off the hot path, such as those of joining and closing."""

import math
import sys
import time
from collections.abc import Iterator

from pycollective._core import IDLE_HOOKS


def ticks(deadline: float = math.inf) -> Iterator[None]:
    """Yields at once, then after growing sleeps, and for the last time at `deadline`."""
    start = time.monotonic()
    while True:
        yield
        now = time.monotonic()
        if now >= deadline:
            return
        for hook in tuple(IDLE_HOOKS):
            hook()
        time.sleep(min((now - start) / 8 + 5e-5, 0.02, deadline - now))


class Notice:
    """Tells the user once why a polling loop has lasted `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._due = seconds, time.monotonic() + seconds

    def give(self, reason: str) -> None:
        if time.monotonic() > self._due:
            self._due = math.inf
            print(
                f"pycollective: after {self._seconds:g} s, {reason}.", file=sys.stderr, flush=True
            )
