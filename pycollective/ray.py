"""Runs a job on Ray, with each rank as an actor in one placement group.

`run` starts the ranks. pycollective must be installed on every node.
"""

import contextlib
import io
import math
import numbers
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import cloudpickle

from pycollective._bootstrap.settings import JOIN_TIMEOUT, SILENCE_TIMEOUT, Settings, resolve
from pycollective._comm.annotations import Transport
from pycollective._errors import CollectiveError, CollectiveTimeout
from pycollective._launch import task
from pycollective._launch.task import Outcome
from pycollective._launch.workers import driver
from pycollective._launch.workers.worker_rank import JoinInfo, WorkerRank

with driver.extra("ray", "ray"):
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

__all__ = ["run"]

T = TypeVar("T")

_HANDLES = ray.ObjectRef, ray.actor.ActorHandle
_LONGEST_WAIT = 1e6  # seconds; Ray takes no infinite time limit


def run(
    fn: Callable[..., T],
    nprocs: int,
    args: Sequence[Any] = (),
    *,
    resources: Mapping[str, float] | None = None,
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> list[T]:
    """Calls `fn(comm, *args)` in several new Ray actors, and returns their results.

    Parameters
    ----------
    fn : callable
        The function to call. Its first argument is the rank's `Communicator`. It is sent by
        cloudpickle, so it may be a lambda, a closure or a function from a notebook.
    nprocs : int
        The number of ranks. They are packed onto as few nodes as will hold them.
    args : tuple, optional
        Further arguments for `fn`. Each rank gets its own copy. An `ObjectRef` stays a reference,
        so that a rank can fetch only its own shard.
    resources : dict, optional
        What each rank reserves, such as `{"CPU": 4, "GPU": 1}`. "CPU" is 1 unless it is given.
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
        If Ray is not running.
    CollectiveError
        If Ray's nodes have too few resources, or other work holds them for too long.
    PeerError
        If a worker dies.
    Exception
        The exception of the first rank to fail, with that rank's traceback as its cause.

    Examples
    --------
    >>> import ray
    >>> import pycollective.ray
    >>> context = ray.init()
    >>> pycollective.ray.run(lambda comm, x: comm.allreduce(x), nprocs=2, args=(21,))
    [42, 42]
    >>> ray.shutdown()
    """
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    task.check(fn, args, settings)
    size, bundle = task.size_of(nprocs), _bundle(resources)
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running. Call ray.init() first.")
    packed = ray.put(_pack(fn, args))
    if (slots := _slots(bundle)) < size:
        raise CollectiveError(
            f"The job needs {size} slots of {bundle} at once, but Ray's nodes have {slots}. Lower "
            "nprocs, or add nodes."
        )

    with contextlib.ExitStack() as stack:
        group = ray.util.placement_group([bundle] * size, strategy="PACK")
        stack.callback(ray.util.remove_placement_group, group)  # which kills its actors
        seconds = driver.slot_timeout(join_timeout, settings)
        if not group.wait(math.ceil(min(seconds, _LONGEST_WAIT))):
            raise driver.busy(size, f"slots of {bundle}", seconds)
        actors = [_start(group, rank, bundle, settings) for rank in range(size)]
        join_info = actors[0].listen.remote(_hosts(group))
        if not ray.wait([join_info], timeout=min(settings.join_timeout, _LONGEST_WAIT))[0]:
            raise CollectiveTimeout("Ray had not started rank 0 when join_timeout ran out.", [0])
        calls = [actor.work.remote(join_info, packed) for actor in actors]
        return driver.supervise([call.future() for call in calls], _explain)


def _bundle(resources: Mapping[str, float] | None) -> dict[str, float]:
    if not isinstance(resources, Mapping | None):
        raise TypeError(
            f"resources must be a dict such as {{'CPU': 2}}, not {type(resources).__name__}."
        )
    bundle = {"CPU": 1, **(resources or {})}
    for name, amount in bundle.items():
        if not isinstance(amount, numbers.Real) or not 0 <= amount < math.inf:
            raise ValueError(f"resources[{name!r}]={amount!r} must be a number, 0 or more.")
    if not any(bundle.values()):
        raise ValueError("resources must give each rank some of one resource at least.")
    return {name: amount for name, amount in bundle.items() if amount}


def _slots(bundle: dict[str, float]) -> int:
    return sum(
        int(min(node["Resources"].get(name, 0) / bundle[name] for name in bundle) + 1e-9)
        for node in ray.nodes()
        if node["Alive"]
    )


def _hosts(group: Any) -> list[str]:
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    return [addresses[nodes[rank]] for rank in range(len(nodes))]


def _start(group: Any, rank: int, bundle: dict[str, float], settings: Settings) -> Any:
    others = dict(bundle)
    return _ACTOR.options(
        num_cpus=others.pop("CPU", 0),
        num_gpus=others.pop("GPU", 0),
        memory=others.pop("memory", None),
        resources=others,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
    ).remote(rank, settings)


def _explain(rank: int, error: BaseException) -> BaseException:
    alive = isinstance(error, ray.exceptions.RayTaskError)  # as when rank 0 cannot listen
    how = f"died with its Ray worker ({type(error).__name__})."
    return error if alive else driver.lost(rank, how, error)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles `fn` and `args`, since Ray's own serializer would give the ranks read-only arrays.

    References to Ray's objects and actors are kept out of the pickle, so that Ray can count them.
    Inside a pickle, Ray would keep them alive for ever.
    """

    handles: list[Any]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, _HANDLES):
            return None
        self.handles.append(value)
        return len(self.handles) - 1


def _pack(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[bytes, list[Any]]:
    with task.pickling(), io.BytesIO() as file:
        pickler = _Pickler(file, protocol=5)
        pickler.handles = []
        pickler.dump((fn, tuple(args)))
        return file.getvalue(), pickler.handles


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, handles: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._handles = handles

    def persistent_load(self, index: int) -> Any:
        return self._handles[index]


class _Rank:
    def __init__(self, rank: int, settings: Settings) -> None:
        self._worker_rank = WorkerRank(rank, settings)

    def __repr__(self) -> str:
        """Ray puts this before each line that the rank prints."""
        return f"rank {self._worker_rank.rank}"

    def listen(self, hosts: list[str]) -> JoinInfo:
        return self._worker_rank.listen(hosts)

    def work(self, join_info: JoinInfo, packed: tuple[bytes, list[Any]]) -> Outcome:
        return self._worker_rank.work(lambda: join_info, _Unpickler(*packed).load)


_ACTOR = ray.remote(max_restarts=0, max_task_retries=0)(_Rank)
