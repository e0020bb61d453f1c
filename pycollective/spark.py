"""Jobs on Spark: each rank is a task of one barrier stage.

from pycollective import spark

totals = spark.map_shards(lambda comm, rows: comm.allreduce(sum(rows)), rdd)
"""

import contextlib
import importlib
import json
import pickle
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from pycollective._bootstrap.settings import JOIN_TIMEOUT, SILENCE_TIMEOUT, Settings, resolve
from pycollective._bootstrap.supervisor_link import GRACE_SECONDS
from pycollective._errors import CollectiveError
from pycollective._launch import task
from pycollective._launch.task import Outcome
from pycollective._launch.workers import driver
from pycollective._launch.workers.worker_rank import JoinInfo, WorkerRank

with driver.extra("spark", "pyspark", "py4j"):
    import pyspark
    import pyspark.sql

__all__ = ["map_shards", "run"]

T = TypeVar("T")

_FIRST_EXECUTOR_SECONDS = 30  # a new application has none yet
_LATE_EXECUTOR_SECONDS = 5
_replacement = driver.Replacement()


def run(
    fn: Callable[..., T],
    nprocs: int,
    args: Sequence[Any] = (),
    *,
    transport: str = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
) -> list[T]:
    """Calls fn(comm, *args) in `nprocs` tasks of the active Spark session, and returns the results
    in rank order. If a rank fails, this raises its exception. The keywords are `pc.init`'s."""
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle)
    task.check(fn, args, settings)
    size, context = task.size_of(nprocs), _context()
    stage = _Stage(context, driver.pack(fn, args), settings)
    rdd = context.parallelize(range(size), size).barrier().mapPartitions(lambda _: [stage.work()])
    return _collect(rdd, stage, driver.patience(join_timeout, settings), "Lower nprocs")


def map_shards(
    fn: Callable[..., T],
    data: Any,
    args: Sequence[Any] = (),
    *,
    transport: str = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
) -> list[T]:
    """Calls fn(comm, partition, *args) on each partition of `data`, all at once, and returns the
    results in order. An RDD's partition is a list, and a DataFrame's a pandas DataFrame."""
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle)
    task.check(fn, args, settings)
    if not isinstance(data, pyspark.RDD | pyspark.sql.DataFrame):
        raise TypeError(f"data must be a Spark RDD or DataFrame, not {type(data).__name__}.")
    stage = _Stage(_context(), driver.pack(fn, args), settings)
    if isinstance(data, pyspark.RDD):
        rdd = data.barrier().mapPartitions(lambda rows: [stage.work(lambda: list(rows))])
    else:
        rdd = _map_frames(data, stage)
    advice = "Each partition is a rank, so call repartition() on the data"
    return _collect(rdd, stage, driver.patience(join_timeout, settings), advice)


def _context() -> Any:
    if (context := pyspark.SparkContext._active_spark_context) is None:
        raise RuntimeError(
            "No SparkContext is running. Call SparkSession.builder.getOrCreate() first. A session "
            "of Spark Connect has none, and cannot be used."
        )
    return context


class _Stage:
    """What goes to the tasks. A task does not raise, since only text would reach the driver. It
    adds its failure to an accumulator, which arrives while other tasks may still be running."""

    def __init__(self, context: Any, order: bytes, settings: Settings) -> None:
        self._order, self._settings = order, settings
        self.failures = context.accumulator((), pyspark.accumulators.AddingAccumulatorParam(()))

    def work(self, read: Callable[[], Any] | None = None) -> tuple[bytes]:
        barrier = pyspark.BarrierTaskContext.get()
        worker_rank = WorkerRank(barrier.partitionId(), self._settings)

        def meet() -> JoinInfo:
            if barrier.attemptNumber():
                raise CollectiveError(
                    f"Spark ran rank {worker_rank.rank} again, but it cannot rejoin."
                )
            hosts = [one.address.rpartition(":")[0].strip("[]") for one in barrier.getTaskInfos()]
            encoded = "" if worker_rank.rank else json.dumps(vars(worker_rank.listen(hosts)))
            return JoinInfo(**json.loads(next(filter(None, barrier.allGather(encoded)))))

        def load() -> tuple[Callable[..., Any], Sequence[Any]]:
            fn, args = pickle.loads(self._order)
            return fn, (read(), *args) if read else args

        outcome = worker_rank.work(meet, load)
        if outcome.trace:
            self.failures.add((outcome,))
        return (pickle.dumps(outcome),)


def _map_frames(data: Any, stage: _Stage) -> Any:
    with driver.extra("spark", "pandas", "pyarrow"):
        pandas, _ = map(importlib.import_module, ("pandas", "pyarrow"))
    from pyspark.sql.pandas.types import to_arrow_schema

    schema = to_arrow_schema(data.schema)

    def work(batches: Iterable[Any]) -> Iterator[Any]:
        def read() -> Any:
            frames = list(batches) or [schema.empty_table().to_pandas()]
            return pandas.concat(frames, ignore_index=True).copy()  # Arrow's memory is read-only

        yield pandas.DataFrame([stage.work(read)], columns=["outcome"])

    return data.mapInPandas(work, "outcome binary", barrier=True).rdd


def _reserve(context: Any, size: int, patience: float, advice: str) -> int:
    """Returns the number of slots. Spark's own check gives up only after ten minutes, and PySpark
    has no call that counts them."""
    jvm = context._jsc.sc()

    def total() -> int:
        return int(jvm.maxNumConcurrentTasks(jvm.resourceProfileManager().defaultResourceProfile()))

    def free() -> int:
        running = jvm.taskScheduler().runningTasksByExecutors().values().mkString(" ")
        return total() - sum(map(int, running.split()))

    if not jvm.isLocal() and driver.count_until(1, total, _FIRST_EXECUTOR_SECONDS):
        driver.count_until(size, total, max(_replacement.seconds(size), _LATE_EXECUTOR_SECONDS))
    if (slots := total()) < size:
        raise CollectiveError(
            f"The job needs {size} task slots at once, but Spark has {slots}. {advice}, or add "
            "executors."
        )
    if driver.count_until(size, free, patience) < size:
        raise driver.busy(size, "task slots", patience)
    return slots


@contextlib.contextmanager
def _cancelled_on_failure(context: Any, stage: _Stage) -> Iterator[None]:
    """The job that this thread submits meanwhile ends soon after a rank fails, or on leaving."""
    tag, finished = f"pycollective-{secrets.token_hex(8)}", threading.Event()

    def watch() -> None:
        while not finished.wait(driver.POLL_SECONDS):
            if stage.failures.value and not finished.wait(GRACE_SECONDS):
                context.cancelJobsWithTag(tag)

    watcher = threading.Thread(target=watch, daemon=True)
    context.addJobTag(tag)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
        with contextlib.suppress(Exception):  # the session may be what has failed
            context.removeJobTag(tag)
            context.cancelJobsWithTag(tag)


def _collect(rdd: Any, stage: _Stage, patience: float, advice: str) -> list[Any]:
    if not (size := rdd.getNumPartitions()):
        raise ValueError("data has no partitions, so there would be no ranks.")
    slots = _reserve(rdd.context, size, patience, advice)
    outcomes: Sequence[Outcome]
    try:
        with _cancelled_on_failure(rdd.context, stage):
            outcomes = [pickle.loads(row[0]) for row in rdd.collect()]
    except Exception as error:
        text, outcomes = str(error), stage.failures.value
        if match := re.search(r"barrier task ResultTask\(\d+, (\d+)\).*\n(.*)", text):
            _replacement.expect(slots)
            how = f"died, or its task failed. Spark says: {match[2]}"
            raise driver.lost(int(match[1]), how) from error
        if "BarrierJobUnsupportedRDDChain" in text:
            raise ValueError(
                "Spark cannot run a barrier stage straight after union() or coalesce(). Call "
                "repartition() on the data."
            ) from error
        if not outcomes:
            raise
    finally:
        stage.failures.value = ()  # Spark never lets go of an accumulator
    return driver.results(outcomes)
