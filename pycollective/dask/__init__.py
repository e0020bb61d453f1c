"""Runs a job on Dask, with each rank as a task on a worker of its own.

`run` starts a given number of ranks, and `map_shards` gives each rank its rows of a Dask array or
dataframe. pycollective must be installed on the client and on every worker.
"""

import asyncio
import concurrent.futures
import contextlib
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pycollective._bootstrap.settings import JOIN_TIMEOUT, SILENCE_TIMEOUT, Settings, resolve
from pycollective._comm.annotations import Transport
from pycollective._errors import CollectiveError, PeerError
from pycollective._launch import task
from pycollective._launch.workers import driver
from pycollective.dask import _shards, _tasks

with driver.extra("dask", "dask", "distributed"):
    import distributed

__all__ = ["map_shards", "run"]

T = TypeVar("T")

_LATE_WORKER_SECONDS = 2
_PRIORITY = 1000  # a rank that waits for a thread holds up all the others
_replacement = driver.Replacement()


def run(
    fn: Callable[..., T],
    nprocs: int,
    args: Sequence[Any] = (),
    *,
    client: Any = None,
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> list[T]:
    """Calls `fn(comm, *args)` on several Dask workers, and returns their results.

    Parameters
    ----------
    fn : callable
        The function to call. Its first argument is the rank's `Communicator`. It is sent by
        cloudpickle, so it may be a lambda, a closure or a function from a notebook.
    nprocs : int
        The number of ranks. They run on the least busy workers, one on each.
    args : tuple, optional
        Further arguments for `fn`. Each rank gets its own copy. An item that is a Dask future
        arrives as its value.
    client : distributed.Client, optional
        The cluster's client, which must not be asynchronous. The default is the current client.
    transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt
        The job's settings, as in `pycollective.init`.

    Returns
    -------
    list
        What `fn` returned on each rank, in rank order.

    Raises
    ------
    TypeError
        If an argument has the wrong type, or `fn`, `args` or a result cannot be pickled.
    RuntimeError
        If no Dask client is running.
    CollectiveError
        If Dask has too few workers, or other work holds them for too long.
    PeerError
        If a worker dies.
    Exception
        The exception of the first rank to fail, with that rank's traceback as its cause.

    Examples
    --------
    >>> from dask.distributed import Client
    >>> import pycollective.dask
    >>> with Client() as client:
    ...     client.wait_for_workers(2)
    ...     print(pycollective.dask.run(lambda comm, x: comm.allreduce(x), nprocs=2, args=(21,)))
    [42, 42]
    """
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    task.check(fn, args, settings)
    size, client = task.size_of(nprocs), _client(client)
    packed = _pack(fn, args)
    return _run(client, _workers(client, size)[:size], packed, [()] * size, settings, join_timeout)


def map_shards(
    fn: Callable[..., T],
    data: Any,
    args: Sequence[Any] = (),
    *,
    client: Any = None,
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> list[T]:
    """Calls `fn(comm, rows, *args)` on every Dask worker, each with its share of `data`.

    If `data` has fewer partitions than there are workers, there is one rank for each partition.

    Parameters
    ----------
    fn : callable
        The function to call. Its first argument is the rank's `Communicator`. It is sent by
        cloudpickle, so it may be a lambda, a closure or a function from a notebook.
    data : Dask array or dataframe, or a tuple of them
        The rows. The items of a tuple, such as `(X, y)`, must have the same rows. A rank gets a
        copy of some consecutive partitions, joined into one, so rank order is row order.
    args : tuple, optional
        Further arguments for `fn`. Each rank gets its own copy. An item that is a Dask future
        arrives as its value.
    client : distributed.Client, optional
        The cluster's client, which must not be asynchronous. The default is the current client.
    transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt
        The job's settings, as in `pycollective.init`.

    Returns
    -------
    list
        What `fn` returned on each rank, in rank order.

    Raises
    ------
    TypeError
        If an argument has the wrong type, or `fn`, `args` or a result cannot be pickled.
    ValueError
        If the items of `data` do not have the same rows.
    RuntimeError
        If no Dask client is running.
    CollectiveError
        If Dask has too few workers, or other work holds them for too long.
    PeerError
        If a worker dies.
    Exception
        The exception of the first rank to fail, with that rank's traceback as its cause.

    Examples
    --------
    >>> import dask.array as da
    >>> from dask.distributed import Client
    >>> import pycollective.dask
    >>> def total(comm, rows):
    ...     return int(comm.allreduce(rows.sum()))
    >>> with Client() as client:
    ...     client.wait_for_workers(2)
    ...     print(pycollective.dask.map_shards(total, da.arange(100, chunks=50)))
    [4950, 4950]
    """
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    task.check(fn, args, settings)
    client, packed = _client(client), _pack(fn, args)
    partitions = _shards.partitions(data)
    _workers(client, 1, min(len(partitions), _replacement.slots))
    held = _shards.compute(client, partitions)
    workers, runs = _shards.place(client, held, _workers(client, 1))
    shards = [(isinstance(data, tuple), run) for run in runs]
    return _run(client, workers, packed, shards, settings, join_timeout)


def _client(client: Any) -> Any:
    if client is None:
        try:
            client = distributed.get_client()
        except ValueError:
            raise RuntimeError(
                "No Dask client is running. Call dask.distributed.Client() first."
            ) from None
    if not isinstance(client, distributed.Client) or client.asynchronous:
        raise TypeError(f"client must be a Dask Client that is not asynchronous, not {client!r}.")
    return client


def _pack(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[bytes, dict[int, Any]]:
    """Pickles `fn` and `args`. Futures are kept out of the pickle, so that Dask fetches them."""
    futures = {i: arg for i, arg in enumerate(args) if isinstance(arg, distributed.Future)}
    plain = [None if i in futures else arg for i, arg in enumerate(args)]
    _refuse_futures(plain)
    pickled = driver.pack(fn, plain)
    _shards.wait(list(futures.values()))
    return pickled, futures


def _refuse_futures(args: list[Any]) -> None:
    pending: list[Any] = [args]
    seen = set()
    while pending:
        if isinstance(one := pending.pop(), distributed.Future):
            raise TypeError(
                "A Dask future must be an item of args itself, and not inside one. For a list of "
                "futures, pass args=futures and take *values in fn."
            )
        if isinstance(one, list | tuple | set | frozenset | dict) and id(one) not in seen:
            seen.add(id(one))
            pending.extend(one.values() if isinstance(one, dict) else one)


def _workers(client: Any, needed: int, wanted: int = 0) -> list[str]:
    """Returns the running workers, the least busy first.

    Soon after a worker was lost, it waits until there are `wanted` of them.
    """
    found: list[str] = []

    def count() -> int:
        known = client.sync(client.scheduler.identity)["workers"]
        tasks = client.processing()
        running = [
            address for address in tasks if known.get(address, {}).get("status") == "running"
        ]
        found[:] = sorted(running, key=lambda address: (len(tasks[address]), address))
        return len(found)

    if wanted > needed:
        driver.count_until(wanted, count, _replacement.seconds(wanted))
    seconds = max(_replacement.seconds(needed), _LATE_WORKER_SECONDS)
    if driver.count_until(needed, count, seconds) < needed:
        raise CollectiveError(
            f"The job needs {needed} workers, one for each rank, but Dask has {len(found)} "
            "running. Lower nprocs, or add workers and call client.wait_for_workers()."
        )
    return found


def _run(
    client: Any,
    workers: list[str],
    packed: tuple[bytes, dict[int, Any]],
    shards: Sequence[tuple[Any, ...]],
    settings: Settings,
    join_timeout: float,
) -> list[Any]:
    job, slot_timeout = secrets.token_hex(16), driver.slot_timeout(join_timeout, settings)
    keys = [f"pycollective-{job}-{rank}" for rank in range(len(workers))]
    count = len(client.nthreads())

    def lost(rank: int, cause: BaseException | None = None) -> PeerError:
        _replacement.expect(count)
        return driver.lost(rank, f"died with its Dask worker, {workers[rank]}.", cause)

    def gone(ranks: list[int]) -> dict[int, BaseException]:
        alive = client.nthreads()
        return {rank: lost(rank) for rank in ranks if workers[rank] not in alive}

    def explain(rank: int, error: BaseException) -> BaseException:
        # Dask cancels the tasks that need scattered data, such as fn, when its worker dies.
        if isinstance(error, concurrent.futures.CancelledError):
            return next(iter(gone(list(range(len(workers)))).values()), error)
        died = isinstance(error, OSError | distributed.KilledWorker)
        return lost(rank, error) if died else error

    async def outcome(rank: int, future: Any) -> Any:
        started = await client.run(
            _tasks.has_started, keys[rank], slot_timeout, workers=[workers[rank]]
        )
        if not started[workers[rank]]:
            raise driver.busy(len(workers), "workers", slot_timeout)
        return await future

    with contextlib.ExitStack() as stack:
        [sent] = client.scatter([packed[0]], workers=workers[:1], hash=False)
        stack.callback(sent.release)
        join_infos = client.run(
            _tasks.register, workers, keys, settings, workers=workers, on_error="return"
        )
        for rank, worker in enumerate(workers):
            if isinstance(join_infos[worker], BaseException):
                raise explain(rank, join_infos[worker])
        futures = []
        for rank, (key, worker) in enumerate(zip(keys, workers, strict=True)):
            options = {"key": key, "workers": [worker], "retries": 0, "priority": _PRIORITY}
            call = key.encode(), rank, join_infos[workers[0]], sent, packed[1], *shards[rank]
            future = client.submit(_tasks.work, *call, **options)
            stack.callback(future.release)
            loop = client.loop.asyncio_loop
            futures.append(asyncio.run_coroutine_threadsafe(outcome(rank, future), loop))
            stack.callback(futures[-1].cancel)
        return driver.supervise(futures, explain, gone)
