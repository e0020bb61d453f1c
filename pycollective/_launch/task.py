"""Checks the arguments of every `run`, and carries a rank's result or exception to the caller."""

import contextlib
import pickle
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from pycollective._bootstrap.settings import Settings
from pycollective._collectives import calls
from pycollective._errors import Blame, PeerError


class RemoteTraceback(Exception):
    """Set as the cause of a rank's exception, to show that rank's traceback."""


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


def _pickle(result: Any) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(result, protocol=5))
    except Exception as error:
        raise TypeError(f"The result of fn cannot be sent back: {error}") from error


class Outcome(NamedTuple):
    """How the function ended on one rank, in a form that can be sent to the caller."""

    rank: int
    pickled: bytes  # the result, or the exception; empty if that cannot be pickled
    trace: str | None = None  # the traceback, if it raised
    blame: Blame = Blame.RAISED
    moment: float = 0

    @classmethod
    def returned(cls, rank: int, result: Any) -> "Outcome":
        return cls(rank, _pickle(result))

    @classmethod
    def raised(cls, rank: int, error: BaseException) -> "Outcome":
        moment, trace, pickled = time.time(), "".join(traceback.format_exception(error)), b""
        with contextlib.suppress(TypeError):
            pickled = _pickle(error)
        return cls(rank, pickled, trace, Blame.of(error), moment)

    def failure(self) -> tuple[Blame, float, BaseException]:
        """For `root_cause`: the exception, with the rank's traceback as its cause."""
        rank, trace = self.rank, self.trace or ""
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            error = RuntimeError(f"rank {rank} raised {trace.strip().splitlines()[-1]}")
        if isinstance(error, SystemExit):  # raising it here would end the caller silently
            code = error.args[0] if error.args else None  # Dask's way of pickling it drops .code
            error = PeerError(f"rank {rank} called sys.exit({code!r}).", [rank])
        error.__cause__ = RemoteTraceback(f"on rank {rank}:\n\n{trace}")
        return self.blame, self.moment, error
