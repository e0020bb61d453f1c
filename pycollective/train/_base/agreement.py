"""Keeping the ranks in step over what only some of them can see: bad input, and settings."""

import builtins
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import pycollective as pc

T = TypeVar("T")


def together(comm: pc.Communicator, local: Callable[[], T]) -> T:
    """Returns local(), which makes no collective call. If that raises on any rank, every rank
    raises, and the communicator stays usable. It costs one collective call."""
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


def agree(comm: pc.Communicator, caller: str, settings: Mapping[str, Any]) -> None:
    """Raises on every rank unless all have the same settings, which must need no pickle."""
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
