"""The part of a job that runs in a Dask worker: registers a rank, and then runs its task."""

import asyncio
import copy
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from pycollective._bootstrap.settings import JOIN_TIMEOUT, Settings
from pycollective._launch.task import Outcome
from pycollective._launch.workers import driver
from pycollective._launch.workers.worker_rank import JoinInfo, WorkerRank
from pycollective.dask import _shards

# The ranks that are registered and have not ended, by task key. If Dask runs a task a second time,
# its rank has already started or is missing here, so the task fails.
_worker_ranks: dict[str, WorkerRank] = {}


def register(
    workers: list[str], keys: list[str], settings: Settings, dask_worker: Any
) -> JoinInfo | None:
    """Prepares this worker's rank before its task is submitted. Rank 0 returns its address."""
    rank = workers.index(dask_worker.address)
    worker_rank = WorkerRank(rank, settings, exclusive=False)
    hosts = [urlsplit(address).hostname or address for address in workers]
    join_info = None if rank else worker_rank.listen(hosts)
    _worker_ranks[keys[rank]] = worker_rank
    dask_worker.loop.add_callback(_watch_task, dask_worker, keys[rank])
    return join_info


def _state(worker: Any, key: str) -> str | None:
    return getattr(worker.state.tasks.get(key), "state", None)


async def _watch_task(worker: Any, key: str) -> None:
    """Cancels the rank if Dask cancels its task, or if the task never arrives.

    Dask cannot stop a running task itself, so this makes the rank's calls raise.
    """
    worker_rank, deadline, arrived = _worker_ranks[key], time.monotonic() + JOIN_TIMEOUT, False
    try:
        while key in _worker_ranks:
            state = _state(worker, key)
            if state == "cancelled" or (not state and (arrived or time.monotonic() > deadline)):
                break
            arrived |= state is not None
            await asyncio.sleep(driver.POLL_SECONDS / 2)
    finally:
        if _worker_ranks.pop(key, None):
            worker_rank.cancel("Dask cancelled its task")


async def has_started(key: str, seconds: float, dask_worker: Any) -> bool:
    """Waits for the task to start. Returns False if it has had no thread for `seconds`.

    The time that it takes to fetch its rows does not count.
    """
    deadline = time.monotonic() + seconds
    while key in _worker_ranks and not _worker_ranks[key].started:
        if _state(dask_worker, key) != "ready":
            deadline = time.monotonic() + seconds
        elif time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.01)
    return True


def work(
    name: bytes,
    rank: int,
    join_info: JoinInfo,
    pickled: bytes,
    values: dict[int, Any],
    *shard: Any,
) -> Outcome:
    """The task that runs one rank.

    `name` is its key, as bytes, since Dask would replace a str by the task's own result. `values`
    are the values of the futures among the arguments, by position.
    """
    import distributed

    key = name.decode()
    worker_rank = _worker_ranks.get(key)
    if worker_rank is None or worker_rank.started:
        raise driver.lost(rank, "was lost, and the task that Dask ran in its place cannot rejoin.")
    worker_rank.started = True

    def load() -> tuple[Callable[..., Any], Sequence[Any]]:
        fn, args = pickle.loads(pickled)
        args = [copy.deepcopy(values[i]) if i in values else arg for i, arg in enumerate(args)]
        return fn, [_shards.join(*shard), *args] if shard else args

    try:
        # Without this, two jobs could each hold a worker's only thread and wait for the other's.
        distributed.secede()
        return worker_rank.work(lambda: join_info, load)
    finally:
        _worker_ranks.pop(key, None)
