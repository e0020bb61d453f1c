"""What runs in a Dask worker: a rank's place, which is kept for it beforehand, and its task."""

import asyncio
import copy
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from pycollective._bootstrap.settings import JOIN_TIMEOUT, Settings
from pycollective._launch.workers import driver
from pycollective._launch.workers.worker_rank import Guest, Invitation, Outcome
from pycollective.dask import _shards

# By task key: the ranks that have been announced and have not ended. A task that Dask
# runs again finds that its place is taken, or gone.
_guests: dict[str, Guest] = {}


def seat(
    workers: list[str], keys: list[str], settings: Settings, dask_worker: Any
) -> Invitation | None:
    rank = workers.index(dask_worker.address)
    guest = Guest(rank, settings, exclusive=False)
    hosts = [urlsplit(address).hostname or address for address in workers]
    invitation = None if rank else guest.invite(hosts)
    _guests[keys[rank]] = guest
    dask_worker.loop.add_callback(_attend, dask_worker, keys[rank])
    return invitation


def _state(worker: Any, key: str) -> str | None:
    return getattr(worker.state.tasks.get(key), "state", None)


async def _attend(worker: Any, key: str) -> None:
    """Dask cannot stop a task that it has cancelled, so this makes the rank's calls raise. It also
    frees the place of a task that never comes."""
    guest, deadline, arrived = _guests[key], time.monotonic() + JOIN_TIMEOUT, False
    try:
        while key in _guests:
            state = _state(worker, key)
            if state == "cancelled" or (not state and (arrived or time.monotonic() > deadline)):
                break
            arrived |= state is not None
            await asyncio.sleep(driver.POLL_SECONDS / 2)
    finally:
        if _guests.pop(key, None):
            guest.dismiss("Dask cancelled its task")


async def has_begun(key: str, seconds: float, dask_worker: Any) -> bool:
    """False once the task has waited that long for a thread. Fetching its rows does not count."""
    deadline = time.monotonic() + seconds
    while key in _guests and not _guests[key].started:
        if _state(dask_worker, key) != "ready":
            deadline = time.monotonic() + seconds
        elif time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.01)
    return True


def work(
    name: bytes,
    rank: int,
    invitation: Invitation,
    order: bytes,
    values: dict[int, Any],
    *shard: Any,
) -> Outcome:
    """The key comes as bytes, since Dask would take a str for the task's own result. `values` are
    those of the futures among the arguments, by position."""
    import distributed

    key = name.decode()
    guest = _guests.get(key)
    if guest is None or guest.started:
        raise driver.lost(rank, "was lost, and the task that Dask ran in its place cannot rejoin.")
    guest.started = True

    def load() -> tuple[Callable[..., Any], Sequence[Any]]:
        fn, args = pickle.loads(order)
        args = [copy.deepcopy(values[i]) if i in values else arg for i, arg in enumerate(args)]
        return fn, [_shards.join(*shard), *args] if shard else args

    try:
        # Without this, two jobs could each hold a worker's only thread and wait for the other's.
        distributed.secede()
        return guest.work(lambda: invitation, load)
    finally:
        _guests.pop(key, None)
