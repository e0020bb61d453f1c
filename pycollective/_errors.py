"""The exceptions that collectives raise, and how to find the cause among several failures."""

import contextlib
import enum
import errno
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class CollectiveError(RuntimeError):
    """The ranks could not complete a call together. `ranks` are those that the message names."""

    __module__ = "pycollective"

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(set(ranks))


class MismatchError(CollectiveError):
    """Ranks disagree on the collective, op, root, dtype, shape, algorithm or compression."""

    __module__ = "pycollective"


class PeerError(CollectiveError):
    """The ranks in `ranks` died, were cut off, failed, or left without making a call."""

    __module__ = "pycollective"


class CollectiveTimeout(CollectiveError):
    """`timeout` or `join_timeout` ran out before the ranks in `ranks` arrived."""

    __module__ = "pycollective"


class OutMismatchError(MismatchError, ValueError):
    """`out` does not fit what other ranks sent: a bad argument here, or a disagreement."""


class Blame(enum.IntEnum):
    """How likely it is that a rank's failure is what made a job fail, from most to least."""

    LOST = 0  # its process went away without a word
    RAISED = 1
    SECONDARY = 2  # it raised because another rank had failed
    KILLED = 3  # by the launcher, because another rank had failed

    @classmethod
    def of(cls, error: BaseException | None) -> "Blame":
        """SECONDARY for a PeerError, and for an exception that was raised because of one."""
        for _ in range(100):  # a chain of exceptions can be a cycle
            if error is None or isinstance(error, PeerError):
                break
            error = error.__cause__ or error.__context__
        return cls.SECONDARY if isinstance(error, PeerError) else cls.RAISED


def root_cause(failures: Iterable[tuple[Blame, float, T]]) -> T | None:
    """The failure to report, of (blame, time, failure): the earliest of the most to blame."""
    first = min(failures, key=lambda failure: failure[:2], default=None)
    return None if first is None else first[2]


@contextlib.contextmanager
def writing(name: object) -> Iterator[None]:
    """Names the file in the error of a full disk, which the system leaves without one."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = str(name)
        raise


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 2", or "ranks 1, 2 and 5"."""
    names = [str(rank) for rank in ranks]
    if len(names) > 12:
        names[10:] = [f"{len(names) - 10} more"]
    return f"rank {names[0]}" if len(names) == 1 else f"ranks {enumerate_words(names, 'and')}"


def enumerate_words(words: Iterable[str], conjunction: str = "or") -> str:
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last
