"""Runs a job on Spark, with each rank as a task of one barrier stage.

`run` starts a given number of ranks, and `map_shards` one for each partition of an RDD or a
DataFrame. pycollective must be installed on the driver and on every executor.
"""

import contextlib
import importlib
import json
import pickle
import re
import secrets
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from pycollective._bootstrap.settings import JOIN_TIMEOUT, SILENCE_TIMEOUT, Settings, resolve
from pycollective._bootstrap.supervisor_link import GRACE_SECONDS
from pycollective._comm.annotations import Transport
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
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> list[T]:
    """Calls `fn(comm, *args)` in several tasks of the Spark session, and returns their results.

    Parameters
    ----------
    fn : callable
        The function to call. Its first argument is the rank's `Communicator`. It is sent by
        cloudpickle, so it may be a lambda, a closure or a function from a notebook.
    nprocs : int
        The number of ranks. Each needs a task slot at the same time.
    args : tuple, optional
        Further arguments for `fn`. Each rank gets its own copy.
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
        If no Spark session is running.
    CollectiveError
        If Spark has too few task slots, or other work holds them for too long.
    PeerError
        If a worker dies.
    Exception
        The exception of the first rank to fail, with that rank's traceback as its cause.

    Examples
    --------
    >>> from pyspark.sql import SparkSession
    >>> import pycollective.spark
    >>> spark = SparkSession.builder.getOrCreate()
    >>> pycollective.spark.run(lambda comm, x: comm.allreduce(x), nprocs=2, args=(21,))
    [42, 42]
    """
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    task.check(fn, args, settings)
    size, context = task.size_of(nprocs), _context()
    stage = _Stage(context, driver.pack(fn, args), settings)
    rdd = context.parallelize(range(size), size).barrier().mapPartitions(lambda _: [stage.work()])
    return _collect(rdd, stage, driver.slot_timeout(join_timeout, settings), "Lower nprocs")


def map_shards(
    fn: Callable[..., T],
    data: Any,
    args: Sequence[Any] = (),
    *,
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> list[T]:
    """Calls `fn(comm, partition, *args)` on all partitions of `data` at once, each as a rank.

    Parameters
    ----------
    fn : callable
        The function to call. Its first argument is the rank's `Communicator`. It is sent by
        cloudpickle, so it may be a lambda, a closure or a function from a notebook.
    data : pyspark.RDD or pyspark.sql.DataFrame
        The rows. `fn` gets an RDD's partition as a list, and a DataFrame's as a pandas DataFrame.
        Each partition needs a task slot at the same time.
    args : tuple, optional
        Further arguments for `fn`. Each rank gets its own copy.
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
        If `data` has no partitions, or comes straight from `union` or `coalesce`.
    RuntimeError
        If no Spark session is running.
    CollectiveError
        If Spark has too few task slots, or other work holds them for too long.
    PeerError
        If a worker dies.
    Exception
        The exception of the first rank to fail, with that rank's traceback as its cause.

    Examples
    --------
    >>> from pyspark.sql import SparkSession
    >>> import pycollective.spark
    >>> spark = SparkSession.builder.getOrCreate()
    >>> rdd = spark.sparkContext.parallelize(range(100), 2)
    >>> pycollective.spark.map_shards(lambda comm, rows: comm.allreduce(sum(rows)), rdd)
    [4950, 4950]
    """
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    task.check(fn, args, settings)
    if not isinstance(data, pyspark.RDD | pyspark.sql.DataFrame):
        raise TypeError(f"data must be a Spark RDD or DataFrame, not {type(data).__name__}.")
    stage = _Stage(_context(), driver.pack(fn, args), settings)
    if isinstance(data, pyspark.RDD):
        rdd = data.barrier().mapPartitions(lambda rows: [stage.work(lambda: list(rows))])
    else:
        rdd = _map_frames(data, stage)
    advice = "Each partition is a rank, so call repartition() on the data"
    return _collect(rdd, stage, driver.slot_timeout(join_timeout, settings), advice)


def _context() -> Any:
    if (context := pyspark.SparkContext._active_spark_context) is None:
        raise RuntimeError(
            "No SparkContext is running. Call SparkSession.builder.getOrCreate() first. A session "
            "of Spark Connect has none, and cannot be used."
        )
    return context


class _Stage:
    """The object that is sent to every task, and runs its rank.

    A task does not raise, since only the error's text would reach the driver. It adds its failure
    to an accumulator, which the driver sees while other tasks may still be running.
    """

    def __init__(self, context: Any, pickled: bytes, settings: Settings) -> None:
        self._pickled, self._settings = pickled, settings
        self.failures = context.accumulator((), pyspark.accumulators.AddingAccumulatorParam(()))

    def work(self, read: Callable[[], Any] | None = None) -> tuple[bytes]:
        barrier = pyspark.BarrierTaskContext.get()
        worker_rank = WorkerRank(barrier.partitionId(), self._settings)

        def get_join_info() -> JoinInfo:
            if barrier.attemptNumber():
                raise CollectiveError(
                    f"Spark ran rank {worker_rank.rank} again, but it cannot rejoin."
                )
            hosts = [one.address.rpartition(":")[0].strip("[]") for one in barrier.getTaskInfos()]
            encoded = "" if worker_rank.rank else json.dumps(vars(worker_rank.listen(hosts)))
            return JoinInfo(**json.loads(next(filter(None, barrier.allGather(encoded)))))

        def load() -> tuple[Callable[..., Any], Sequence[Any]]:
            fn, args = pickle.loads(self._pickled)
            return fn, (read(), *args) if read else args

        outcome = worker_rank.work(get_join_info, load)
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


def _wait_for_slots(context: Any, size: int, slot_timeout: float, advice: str) -> int:
    """Waits until `size` task slots are free, and returns the number of slots in all.

    Spark's own check gives up only after ten minutes, and PySpark has no call that counts slots.
    """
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
    if driver.count_until(size, free, slot_timeout) < size:
        raise driver.busy(size, "task slots", slot_timeout)
    return slots


@contextlib.contextmanager
def _cancelled_on_failure(context: Any, stage: _Stage) -> Iterator[None]:
    """Cancels the Spark job of this block soon after a rank fails, and when the block ends."""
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


@contextlib.contextmanager
def _plain_interrupts() -> Iterator[None]:
    """Sets PySpark's handler of Ctrl-C aside. It would cancel other threads' jobs too, and it
    raises Py4JError if it finds this thread waiting for Java."""
    handler = signal.getsignal(signal.SIGINT)
    is_pysparks = getattr(handler, "__module__", "").startswith("pyspark.")
    with contextlib.ExitStack() as stack:
        if is_pysparks and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGINT, handler)
        yield


@_plain_interrupts()
def _collect(rdd: Any, stage: _Stage, slot_timeout: float, advice: str) -> list[Any]:
    if not (size := rdd.getNumPartitions()):
        raise ValueError("data has no partitions, so there would be no ranks.")
    slots = _wait_for_slots(rdd.context, size, slot_timeout, advice)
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
        stage.failures.value = ()  # Spark never frees an accumulator
    return driver.results(outcomes)
