"""The exceptions that a collective raises when the fault is not only this rank's."""

import contextlib
import errno
from collections.abc import Iterable, Iterator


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
