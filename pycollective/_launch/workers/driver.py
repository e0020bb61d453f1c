"""The caller's side of a job on Spark, Ray or Dask: waits for slots, and collects the outcomes."""

import concurrent.futures
import contextlib
import math
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pycollective._bootstrap.settings import JOIN_TIMEOUT, Settings
from pycollective._bootstrap.supervisor_link import GRACE_SECONDS
from pycollective._errors import Blame, CollectiveError, PeerError, root_cause
from pycollective._launch import task
from pycollective._launch.task import Outcome

POLL_SECONDS = 0.1
BUSY_SECONDS = 10  # to wait for slots that other work holds
REPLACEMENT_SECONDS = 30  # to wait for an engine to replace a worker that has died


@contextlib.contextmanager
def extra(name: str, *packages: str) -> Iterator[None]:
    """Turns a failed import of one of `packages` into an error that says what to install."""
    try:
        yield
    except ImportError as error:
        if (missing := (error.name or "").partition(".")[0]) not in packages:
            raise
        raise ModuleNotFoundError(
            f"pycollective.{name} needs {missing}: pip install {' '.join(packages)}", name=missing
        ) from error


def pack(fn: Callable[..., Any], args: Sequence[Any]) -> bytes:
    import cloudpickle

    with task.pickling():
        return bytes(cloudpickle.dumps((fn, tuple(args)), protocol=5))


def slot_timeout(join_timeout: float, settings: Settings) -> float:
    """The seconds to wait for busy slots. `join_timeout` is the keyword as it was given."""
    unset = join_timeout is JOIN_TIMEOUT and settings.join_timeout == JOIN_TIMEOUT
    return BUSY_SECONDS if unset else settings.join_timeout


def busy(size: int, slots: str, seconds: float) -> CollectiveError:
    return CollectiveError(
        f"The job needs {size} free {slots} at once, but other work still held them after "
        f"{seconds:g} s. To wait longer, pass join_timeout."
    )


def count_until(needed: int, count: Callable[[], int], seconds: float) -> int:
    deadline = time.monotonic() + seconds
    while (found := count()) < needed and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return found


class Replacement:
    """Remembers the loss of a worker, so that the next job waits for the engine to replace it."""

    def __init__(self) -> None:
        self._slots, self._deadline = 0, 0.0

    def expect(self, slots: int) -> None:
        self._slots, self._deadline = slots, time.monotonic() + REPLACEMENT_SECONDS

    @property
    def slots(self) -> int:
        """The number of slots before the last worker was lost."""
        return self._slots

    def seconds(self, needed: int) -> float:
        return max(self._deadline - time.monotonic(), 0) if needed <= self._slots else 0


def lost(rank: int, how: str, cause: BaseException | None = None) -> PeerError:
    error = PeerError(f"rank {rank} {how}", [rank])
    error.__cause__ = cause
    return error


def results(outcomes: Iterable[Outcome], losses: Iterable[BaseException] = ()) -> list[Any]:
    """The results in rank order. If any rank raised or was lost, this raises the root cause."""
    ordered = sorted(outcomes)
    failures = [outcome.failure() for outcome in ordered if outcome.trace]
    failures += [(Blame.LOST if isinstance(e, PeerError) else Blame.RAISED, 0, e) for e in losses]
    if (error := root_cause(failures)) is not None:
        raise error
    return [pickle.loads(outcome.pickled) for outcome in ordered]


def supervise(
    futures: Sequence[concurrent.futures.Future[Outcome]],
    explain: Callable[[int, BaseException], BaseException],
    gone: Callable[[list[int]], dict[int, BaseException]] = lambda ranks: {},
) -> list[Any]:
    """Waits for every rank, or for GRACE_SECONDS after one has failed, and returns the results.

    A lost rank is reported before one that raised. `explain` gives the error for a task that
    returned no outcome. `gone` finds the ranks whose workers have died, for an engine that would
    leave their tasks pending.
    """
    running = dict(enumerate(futures))
    outcomes: list[Outcome] = []
    losses: list[BaseException] = []
    deadline = math.inf
    while running and time.monotonic() < deadline:
        concurrent.futures.wait(running.values(), POLL_SECONDS)
        for rank in [rank for rank in running if running[rank].done()]:
            try:
                outcomes.append(running.pop(rank).result())
            except Exception as error:
                losses.append(explain(rank, error))
        for rank, loss in gone(list(running)).items() if running else ():
            del running[rank]
            losses.append(loss)
        if losses or any(outcome.trace for outcome in outcomes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    return results(outcomes, losses)
