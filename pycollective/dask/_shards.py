"""Divides Dask collections into one shard of rows for each rank."""

from collections import Counter
from typing import Any

import numpy as np

Partitions = list[list[Any]]  # indexed by partition, and then by collection

_ADVICE = "If they come from one dataframe, persist() it first, or pass its columns as dataframes."


def partitions(data: Any) -> Partitions:
    """Returns the partitions of `data` as delayed values, each of which holds whole rows."""
    import dask

    collections = data if isinstance(data, tuple) else (data,)
    if not collections:
        raise ValueError("data is an empty tuple.")
    for one in collections:
        if not dask.is_dask_collection(one) or not (_is_array(one) or hasattr(one, "divisions")):
            raise TypeError(
                "data must be a Dask array or dataframe, or a tuple of them, not "
                f"{type(one).__name__}."
            )
        if not getattr(one, "ndim", 0):
            raise ValueError("data must have rows, and a scalar has none.")
    _refuse_separate_shuffles(collections)
    # The optimizer would give each frame a read and a shuffle of its own, for just its columns, and
    # those can differ in their partitions and their order. Unoptimized, frames share these tasks.
    optimize = sum(not _is_array(one) for one in collections) == 1
    columns = _columns(collections, optimize)
    if optimize and len(set(map(len, columns))) > 1:
        columns = _columns(collections, False)
    if len(set(map(len, columns))) > 1:
        counts = " and ".join(str(len(column)) for column in columns)
        raise ValueError(
            f"The items of data must have the same rows, but have {counts} partitions. {_ADVICE}"
        )
    return [list(row) for row in zip(*columns, strict=True)]


def _is_array(collection: Any) -> bool:
    return hasattr(type(collection), "chunks")  # a frame may have a column of that name


def _columns(collections: tuple[Any, ...], optimize_frames: bool) -> list[list[Any]]:
    columns, rows = [], None
    for one in collections:
        if _is_array(one):
            layout = {axis: -1 for axis in range(1, one.ndim) if one.numblocks[axis] > 1}
            rows = rows or one.chunks[0]
            if sum(rows) == one.shape[0]:  # never, if either has chunks of unknown size
                layout[0] = rows
            array = one.rechunk(layout) if layout else one
            columns.append(list(array.to_delayed(optimize_graph=len(collections) == 1).ravel()))
        else:
            columns.append(one.to_delayed(optimize_graph=optimize_frames))
    return columns


def _refuse_separate_shuffles(collections: tuple[Any, ...]) -> None:
    """Raises if the items have separate shuffles on disk, which give a new order each time.

    An array that was made from a frame has its own copy of the frame's tasks, and no index by
    which `join` could notice the difference.
    """
    from dask.utils import key_split

    if len(collections) == 1 or not any(map(_is_array, collections)):
        return
    shuffles = {
        frozenset(key for key in one.__dask_graph__() if key_split(key).startswith("zpartd"))
        for one in collections
    }
    if len(shuffles - {frozenset()}) > 1:
        raise ValueError(
            "The items of data must have the same rows, but each has its own shuffle on disk, "
            f"which puts them in another order. {_ADVICE}"
        )


def compute(client: Any, delayed: Partitions) -> Partitions:
    """Computes the partitions, and returns their futures once all are in the workers' memory."""
    import distributed

    persisted = iter(client.persist([one for row in delayed for one in row]))
    held = [[distributed.futures_of(next(persisted))[0] for _ in row] for row in delayed]
    wait([future for row in held for future in row])
    return held


def wait(futures: list[Any]) -> None:
    """Waits for the futures without fetching their results, and raises the first error."""
    import distributed

    for future in distributed.as_completed(futures, futures[0].client.loop) if futures else ():
        if future.status in ("error", "cancelled"):
            future.result()


def place(client: Any, held: Partitions, workers: list[str]) -> tuple[list[str], list[Partitions]]:
    """Chooses each rank's worker and partitions.

    A rank's rows do not depend on where Dask has put them, so a second run gives the same bits.
    The rank then goes to a free worker that holds as many of them as possible.
    """
    splits = np.array_split(np.arange(len(held)), min(len(held), len(workers)))
    runs = [[held[index] for index in split] for split in splits]
    holders = client.who_has([future for row in held for future in row])
    shares = Counter(
        (rank, worker)
        for rank, run in enumerate(runs)
        for row in run
        for future in row
        for worker in holders.get(future.key, ())
    )
    chosen: dict[int, str] = {}
    free = dict.fromkeys(workers)
    for (rank, worker), _ in shares.most_common():
        if rank not in chosen and worker in free:
            chosen[rank] = worker
            del free[worker]
    spare = iter(free)
    return [chosen.get(rank) or next(spare) for rank in range(len(runs))], runs


def join(several: bool, run: Partitions) -> Any:
    """Concatenates a rank's partitions into a copy, so that it cannot change the cluster's data."""
    from dask.utils import is_dataframe_like, is_series_like

    for row in run:
        if len({part.shape[0] for part in row}) > 1:
            counts = " and ".join(str(part.shape[0]) for part in row)
            raise ValueError(
                f"The items of data must have the same rows, but a partition has {counts}."
            )
        indexes = [part.index for part in row if is_dataframe_like(part) or is_series_like(part)]
        if not all(index.equals(indexes[0]) for index in indexes[1:]):
            raise ValueError(
                "The items of data must have the same rows, but their indexes differ in a "
                "partition. Take them from one dataframe, after any shuffle or merge."
            )
    joined = tuple(_concatenate(list(parts)) for parts in zip(*run, strict=True))
    return joined if several else joined[0]


def _concatenate(parts: list[Any]) -> Any:
    from dask.utils import is_dataframe_like, is_index_like, is_series_like

    first = parts[0]
    if len(parts) == 1:
        return first.copy()
    if is_dataframe_like(first) or is_series_like(first) or is_index_like(first):
        from dask.dataframe.dispatch import concat

        return concat(parts)
    from dask.array.dispatch import concatenate_lookup

    return concatenate_lookup.dispatch(type(first))(parts, axis=0)
