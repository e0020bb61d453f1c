"""What every `run` does with the function that it is given, and with a rank's exception."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

from pycollective._bootstrap.settings import Settings
from pycollective._collectives import calls
from pycollective._errors import PeerError


class RemoteTraceback(Exception):
    """Stands as the cause of a rank's exception, to show where that rank raised it."""


def check(fn: object, args: object, settings: Settings) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. For one, pass (value,).")
    if settings.transport == "mpi":
        raise ValueError("transport='mpi' needs ranks that MPI started, and run starts its own.")


def size_of(nprocs: object) -> int:
    if (size := calls.integer("nprocs", nprocs)) < 1:
        raise ValueError(f"nprocs={size} must be 1 or more.")
    return size


@contextlib.contextmanager
def pickling() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TypeError(f"fn and args cannot be sent to the ranks: {error}") from error


def pickle_result(result: Any) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(result, protocol=5))
    except Exception as error:
        raise TypeError(f"The result of fn cannot be sent back: {error}") from error


def pickle_error(error: BaseException) -> bytes:
    """Empty if it cannot be pickled. `rebuild` then makes do with the traceback."""
    try:
        return pickle_result(error)
    except TypeError:
        return b""


def rebuild(rank: int, pickled: bytes, text: str) -> BaseException:
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(f"rank {rank} raised {text.strip().splitlines()[-1]}")
    if isinstance(error, SystemExit):  # which would end the caller without a word
        code = error.args[0] if error.args else None  # Dask's way of pickling it drops .code
        error = PeerError(f"rank {rank} called sys.exit({code!r}).", [rank])
    error.__cause__ = RemoteTraceback(f"on rank {rank}:\n\n{text}")
    return error
