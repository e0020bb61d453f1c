"""The exceptions that collectives raise, and how to find the cause among several failures."""

import contextlib
import enum
import errno
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class CollectiveError(RuntimeError):
    """The ranks could not complete a call together.

    It is the base of `MismatchError`, `PeerError` and `CollectiveTimeout`. Every rank raises, in
    the same call or in its next one. After that, the communicator can only be shrunk or closed.

    Parameters
    ----------
    message : str
        What went wrong.
    ranks : iterable of int
        The ranks that the message names.

    Attributes
    ----------
    ranks : list of int
        Those ranks, sorted.

    Examples
    --------
    >>> import pycollective as pc
    >>> try:
    ...     pc.run(lambda comm: comm.broadcast("x", root=comm.rank), nprocs=2)
    ... except pc.CollectiveError as error:
    ...     print(type(error).__name__, error.ranks)
    MismatchError [0, 1]
    """

    __module__ = "pycollective"

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(set(ranks))


class MismatchError(CollectiveError):
    """Two ranks made different calls.

    They differ in the collective, op, root, dtype, shape, kind of value, algorithm or compression.
    The message shows both calls.

    Parameters
    ----------
    message : str
        What went wrong.
    ranks : iterable of int
        The ranks whose calls differ.

    Attributes
    ----------
    ranks : list of int
        Those ranks, sorted.

    Examples
    --------
    >>> import pycollective as pc
    >>> try:
    ...     pc.run(lambda comm: comm.allreduce(1, "max" if comm.rank else "sum"), nprocs=2)
    ... except pc.MismatchError as error:
    ...     print(error.ranks)
    [0, 1]
    """

    __module__ = "pycollective"


class PeerError(CollectiveError):
    """Another rank died, became unreachable, raised an exception, or left without making a call.

    The other ranks can go on without it by calling `Communicator.shrink`.

    Parameters
    ----------
    message : str
        What went wrong.
    ranks : iterable of int
        The ranks that failed.

    Attributes
    ----------
    ranks : list of int
        Those ranks, sorted.

    Examples
    --------
    >>> import pycollective as pc
    >>> try:
    ...     pc.run(lambda comm: comm.recv(1) if comm.rank == 0 else None, nprocs=2)
    ... except pc.PeerError as error:
    ...     print(error.ranks)
    [1]
    """

    __module__ = "pycollective"


class CollectiveTimeout(CollectiveError):
    """A call waited longer than `timeout`, or a join longer than `join_timeout`.

    Parameters
    ----------
    message : str
        What went wrong.
    ranks : iterable of int
        The ranks that had not arrived.

    Attributes
    ----------
    ranks : list of int
        Those ranks, sorted.

    Examples
    --------
    >>> import pycollective as pc
    >>> try:
    ...     pc.connect("127.0.0.1:29400", size=2, rank=0, token="a secret", join_timeout=0.1)
    ... except pc.CollectiveTimeout as error:
    ...     print(error.ranks)
    [1]
    """

    __module__ = "pycollective"


class OutMismatchError(MismatchError, ValueError):
    """`out` does not fit what other ranks sent: a bad argument here, or a disagreement."""


class Blame(enum.IntEnum):
    """How likely it is that a rank's failure is what made a job fail, from most to least."""

    LOST = 0  # its process ended without reporting an error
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
    """Picks the failure to report from (blame, time, failure): by blame, and then by time."""
    first = min(failures, key=lambda failure: failure[:2], default=None)
    return None if first is None else first[2]


@contextlib.contextmanager
def writing(name: object) -> Iterator[None]:
    """Adds the file's name to the OSError of a full disk, which otherwise has none."""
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
