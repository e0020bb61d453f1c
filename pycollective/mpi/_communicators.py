"""The accelerated subclasses of mpi4py's communicators.

mpi4py makes instances without calling __init__, as in Dup. So an instance has no state of its own,
and the state is cached as an attribute of the MPI communicator.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mpi4py import MPI

from pycollective.mpi import _joining
from pycollective.mpi._collectives import Movement, Objects, Path, Reductions

Comm = TypeVar("Comm", bound=MPI.Intracomm)

# These return plain communicators, which must be wrapped. Dup, Idup and Clone keep the class.
_CONSTRUCTORS = (
    "Split", "Split_type", "Create", "Create_group", "Create_cart", "Create_graph",
    "Create_dist_graph", "Create_dist_graph_adjacent", "Sub",
)  # fmt: skip


class Accelerated(Reductions, Movement, Objects):
    @functools.cached_property
    def _path(self) -> Path | None:
        return _joining.path_of(MPI.Intracomm(self)) if self else None

    @property
    def accelerated_calls(self) -> int:
        """How many of this rank's calls on this communicator have run on pycollective."""
        return self._path.calls if self._path else 0

    def free(self) -> None:
        # mpi4py skips these two only if they are its own objects, which a wrapper is not.
        if self not in (MPI.COMM_WORLD, MPI.COMM_SELF):
            super().free()

    def __reduce__(self) -> tuple[Any, ...]:
        if self == MPI.COMM_WORLD:  # mpi4py's own object may have been replaced, and lost its name
            return _world, ()
        return wrap, (MPI.Intracomm(self),)


def _world() -> MPI.Intracomm:
    return wrap(MPI.COMM_WORLD)


def _wrapping(constructor: Callable[..., MPI.Intracomm]) -> Callable[..., MPI.Intracomm]:
    @functools.wraps(constructor)
    def construct(self: MPI.Intracomm, *args: Any, **keywords: Any) -> MPI.Intracomm:
        return wrap(constructor(self, *args, **keywords))

    return construct


@functools.cache
def _subclass(kind: type[MPI.Intracomm]) -> type[Accelerated]:
    """Returns the accelerated subclass of `kind`.

    The methods of a program's own subclass come before the accelerated ones, and may call them.
    """
    methods = {
        name: _wrapping(getattr(kind, name)) for name in _CONSTRUCTORS if hasattr(kind, name)
    }
    bases = (Accelerated,) if kind is MPI.Intracomm else (kind, Accelerated)
    return type(kind.__name__, bases, {"__module__": "pycollective.mpi", **methods})


def wrap(comm: Comm, join_now: bool = False) -> Comm:
    if isinstance(comm, Accelerated):
        result: Accelerated = comm
    else:
        kind: Any = type(comm)
        native: Any = _subclass(kind)
        while native.__module__ != MPI.__name__:  # Python allows no other base's __new__
            native = native.__base__
        result = native.__new__(_subclass(kind), comm)
        vars(result).update(getattr(comm, "__dict__", {}))
    if join_now and result._path:
        result._path.open(result)
    return cast(Comm, result)
