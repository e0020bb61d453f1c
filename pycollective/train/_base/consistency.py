"""Raises an error on every rank when only some ranks have bad input or other settings."""

import builtins
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import pycollective as pc

T = TypeVar("T")


def all_or_raise(comm: pc.Communicator, local: Callable[[], T]) -> T:
    """Calls `local()` and returns its result. If it raises on any rank, every rank raises.

    `local` must make no collective call. This costs one, and leaves the communicator usable.
    """
    try:
        result = local()
    except Exception as error:
        kinds = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
        kind = next(name for name in kinds if not name.startswith("Unicode"))
        comm.allgather((kind, str(error)))
        raise
    for rank, failure in enumerate(comm.allgather(None)):
        if failure:
            raise getattr(builtins, failure[0])(f"On rank {rank}: {failure[1]}")
    return result


def require_same(comm: pc.Communicator, caller: str, settings: Mapping[str, Any]) -> None:
    """Raises MismatchError on every rank unless all have the same settings.

    The settings must be plain values that need no pickle.
    """
    everyone = comm.allgather(dict(settings))
    for rank, theirs in enumerate(everyone[1:], 1):
        for name in {**everyone[0], **theirs}:
            first, other = everyone[0].get(name), theirs.get(name)
            if first != other:
                raise pc.MismatchError(
                    f"{caller}: rank 0 has {name}={reprlib.repr(first)}, but rank {rank} has "
                    f"{name}={reprlib.repr(other)}. Every rank must have the same.",
                    [0, rank],
                )
