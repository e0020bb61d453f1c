"""Shared memory with no name: one rank makes it, and passes its descriptor to the others."""

import contextlib
import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterator

from pycollective._core import FOR_SEGMENT, Engine, memory_file
from pycollective._errors import CollectiveError


def _create(size: int) -> int:
    if (fd := memory_file()) < 0:
        logging.getLogger("pycollective").info("with no memfd_create, memory is shared by a file")
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        os.ftruncate(fd, size)
        if hasattr(os, "posix_fallocate"):  # running out later would be a SIGBUS
            os.posix_fallocate(fd, 0, size)
    except OSError as error:
        os.close(fd)
        raise CollectiveError(
            f"Could not reserve {size >> 20} MiB of shared memory: {error.strerror}. "
            "transport='tcp' needs none."
        ) from error
    return fd


@contextlib.contextmanager
def shared(
    engine: Engine,
    identity: int,
    peers: dict[int, int],
    size: int,
    waiting_for: Callable[[int], Iterator[None]],
) -> Iterator[int]:
    """Yields the descriptor of a new shared segment, on every rank of `peers`.

    `peers` maps those ranks to their ranks in the job. `waiting_for(rank)` paces a polling loop,
    and raises on a fault or a timeout.
    """
    leader, *followers = peers

    def connection_to(rank: int) -> socket.socket:
        takes = (
            engine.endpoint.take(peers[rank], FOR_SEGMENT, identity, dialed=rank == leader)
            for _ in waiting_for(rank)
        )
        return socket.socket(fileno=next(filter(None, takes))[1].detach())

    def fetch() -> int:
        """Gets the descriptor, and dials again if the connection breaks, as after a long stop."""
        attempts = waiting_for(leader)
        while True:
            next(attempts)
            engine.endpoint.dial(peers[leader], FOR_SEGMENT, identity)
            with (
                contextlib.suppress(ConnectionError, TimeoutError),
                connection_to(leader) as connection,
            ):
                for _ in waiting_for(leader):
                    with contextlib.suppress(BlockingIOError):
                        if fds := socket.recv_fds(connection, 1, 1)[1]:
                            return fds[0]
                        break

    def hand_to(rank: int) -> None:
        while True:
            with connection_to(rank) as connection, contextlib.suppress(ConnectionError):
                socket.send_fds(connection, [b"\0"], [fd])
                return

    fd = _create(size) if engine.rank == leader else fetch()
    try:
        yield fd
        for rank in followers if engine.rank == leader else ():
            hand_to(rank)
    finally:
        os.close(fd)
