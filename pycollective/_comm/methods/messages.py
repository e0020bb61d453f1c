"""Declares a rank's number, and the messages between two ranks: send, recv and probe."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import Any, overload

from pycollective._comm.annotations import ArrayT, Out
from pycollective._comm.methods import compiled
from pycollective._core import BaseCommunicator


@compiled
class Messages(BaseCommunicator):
    @property
    def rank(self) -> int:
        """This rank's number, from 0 to size - 1."""

    @property
    def size(self) -> int:
        """The number of ranks in the communicator."""

    def send(self, x: Any, dest: int, *, tag: int = 0) -> None:
        """Sends a value to one rank, without waiting for it to be received.

        What cannot leave at once is copied, and delivered in the background, so `x` may be
        changed as soon as this returns. Values from one rank with one tag arrive in order.

        Parameters
        ----------
        x : any object
            The value to send.
        dest : int
            The rank to send it to, which may be this one.
        tag : int, default 0
            Only a `recv` with the same tag takes the value.

        Raises
        ------
        TypeError
            If `x` cannot be sent, or `dest` or `tag` is not an integer.
        ValueError
            If `dest` or `tag` is out of range.
        CollectiveError
            If the communicator has failed.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.send({"from": comm.rank}, (comm.rank + 1) % comm.size)
        >>> comm.recv((comm.rank - 1) % comm.size)
        {'from': 1}
        """

    @overload
    def recv(self, source: int, *, tag: int = 0, out: ArrayT) -> ArrayT: ...
    @overload
    def recv(self, source: int, *, tag: int = 0, out: tuple[Any, ...] | None = None) -> Any: ...
    def recv(self, source: int, *, tag: int = 0, out: Out = None) -> Any:
        """Waits for the next value that one rank has sent to this one, and returns it.

        Parameters
        ----------
        source : int
            The rank that sends. There is no wildcard, but `probe` finds a rank that has sent.
        tag : int, default 0
            The tag that the value was sent with.
        out : array or tuple of arrays, optional
            Where to write the value, which must have its exact dtype and shape.

        Returns
        -------
        object
            The value. If `out` is given, it is filled and returned.

        Raises
        ------
        TypeError
            If an argument has the wrong type.
        ValueError
            If `source` or `tag` is out of range, or `out` does not fit the value.
        CollectiveError
            If `source` has left without sending, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import numpy as np
        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> other = 1 - comm.rank
        >>> comm.send(np.full(3, comm.rank), other, tag=7)
        >>> comm.recv(other, tag=7, out=np.empty(3, int))
        array([1, 1, 1])
        """

    def probe(self, *, tag: int = 0, timeout: float = 0) -> int | None:
        """Returns a rank whose next value has arrived, so that `recv` from it will not wait.

        Parameters
        ----------
        tag : int, default 0
            The tag to look for.
        timeout : float, default 0
            The seconds to wait for a value, which may be `math.inf`. The communicator's own
            timeout does not apply.

        Returns
        -------
        int or None
            The rank, or None if no value has arrived in time.

        Raises
        ------
        TypeError
            If `tag` is not an integer, or `timeout` is not a number.
        ValueError
            If `tag` is out of range, or `timeout` is negative.
        PeerError
            If a rank has failed, or `timeout` is infinite and all other ranks have left.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.send("ready", 1 - comm.rank)
        >>> source = comm.probe(timeout=60)
        >>> source, comm.recv(source)
        (1, 'ready')
        """
