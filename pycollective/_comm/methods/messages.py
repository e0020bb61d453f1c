"""Declares a rank's number, and the messages between two ranks."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import Any, overload

from pycollective._comm.annotations import ArrayT, Out
from pycollective._comm.methods import compiled
from pycollective._comm.submit_queue import Future
from pycollective._core import BaseCommunicator
from pycollective._core.callbacks import Message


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
        Nothing limits those copies: to hold a fast sender back, wait for `isend`.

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
            The rank that sends. `recv_any` takes a value from any rank.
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

    def recv_any(self, *, tag: int | None = None, out: Out = None) -> Message:
        """Waits for the next value from any rank, and returns it with its source and its tag.

        Ranks that have sent take turns, so none is starved.

        Parameters
        ----------
        tag : int, optional
            The tag that the value was sent with. By default it may be any.
        out : array or tuple of arrays, optional
            Where to write the value, which must have its exact dtype and shape.

        Returns
        -------
        Message
            The named tuple `(value, source, tag)`.

        Raises
        ------
        TypeError
            If an argument has the wrong type.
        ValueError
            If `tag` is out of range, or `out` does not fit the value.
        CollectiveError
            If all other ranks have left, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.send("ready", 1 - comm.rank, tag=7)
        >>> comm.recv_any()
        Message(value='ready', source=1, tag=7)
        """

    def sendrecv(
        self, x: Any, dest: int | None, source: int | None, *, tag: int = 0, out: Out = None
    ) -> Any:
        """Sends a value to one rank while it receives one from another, or from the same.

        It copies nothing, so a value of more than 64 KiB waits until `dest` receives it.

        Parameters
        ----------
        x : any object
            The value to send.
        dest : int or None
            The rank to send it to, or None to send nothing.
        source : int or None
            The rank to receive from, or None to receive nothing.
        tag : int, default 0
            The tag of both messages.
        out : array or tuple of arrays, optional
            Where to write the value, which must have its exact dtype and shape. It may be `x`.

        Returns
        -------
        object
            The value. If `out` is given, it is filled and returned. With no source it is None, and
            `out` is left alone.

        Raises
        ------
        TypeError
            If `x` cannot be sent, or an argument has the wrong type.
        ValueError
            If a rank or `tag` is out of range, or `out` does not fit the value.
        CollectiveError
            If `dest` or `source` has left too soon, a rank has failed, or the timeout has run out.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> comm.sendrecv(10 * comm.rank, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size)
        10
        """

    def isend(self, x: Any, dest: int, *, tag: int = 0) -> Future[None]:
        """Starts to send a value without copying it, and returns a future.

        The future is done when `x` may change. For a value of more than 64 KiB, that is once
        `dest` has asked for it, so waiting for each send holds a fast sender back.

        Parameters
        ----------
        x : any object
            The value to send. Do not change it until the future is done.
        dest : int
            The rank to send it to, which may be this one.
        tag : int, default 0
            Only a receive with the same tag takes the value.

        Returns
        -------
        Future
            A `concurrent.futures.Future` that can be awaited. It holds None, or a `PeerError` if
            `dest` leaves while the value waits for it.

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

        >>> import numpy as np
        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> sent = comm.isend(np.full(3, comm.rank), 1 - comm.rank)
        >>> comm.recv(1 - comm.rank)
        array([1, 1, 1])
        >>> sent.result()
        """

    @overload
    def irecv(self, source: int, *, tag: int = 0, out: ArrayT) -> Future[ArrayT]: ...
    @overload
    def irecv(
        self, source: int, *, tag: int = 0, out: tuple[Any, ...] | None = None
    ) -> Future[Any]: ...
    def irecv(self, source: int, *, tag: int = 0, out: Out = None) -> Future[Any]:
        """Starts to receive the next value from one rank, and returns a future of it.

        The value arrives in the background, and no other call waits for it. Receives for one
        source and tag get their values in the order in which they were started.

        Parameters
        ----------
        source : int
            The rank that sends.
        tag : int, default 0
            The tag that the value was sent with.
        out : array or tuple of arrays, optional
            Where to write the value, which must have its exact dtype and shape. Do not touch it
            until the future is done.

        Returns
        -------
        Future
            A `concurrent.futures.Future` that can be awaited, and cancelled until a value has
            matched it. It holds what `recv` would return or raise.

        Raises
        ------
        TypeError
            If an argument has the wrong type.
        ValueError
            If `source` or `tag` is out of range.
        CollectiveError
            If the communicator has failed.

        Examples
        --------
        On rank 0 of 2 ranks:

        >>> import pycollective as pc
        >>> comm = pc.init()
        >>> request = comm.irecv(1 - comm.rank)
        >>> comm.send({"from": comm.rank}, 1 - comm.rank)
        >>> request.result()
        {'from': 1}
        """

    def probe(self, *, tag: int = 0, timeout: float = 0) -> int | None:
        """Returns a rank whose next value has begun to arrive, so that `recv` can take it.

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
