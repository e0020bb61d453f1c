"""Bootstraps a job over a duplicate of an MPI communicator, apart from the program's traffic."""

import time
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from pycollective._bootstrap import network
from pycollective._core.polling import ticks
from pycollective._errors import CollectiveTimeout

if TYPE_CHECKING:
    from mpi4py import MPI

_unfinished: list[object] = []  # MPI may still write to their buffers


class MpiBootstrap:
    def __init__(self, comm: "MPI.Intracomm", join_timeout: float) -> None:
        self._join_timeout = join_timeout
        self._others = [rank for rank in range(comm.size) if rank != comm.rank]
        self.comm, request = comm.Idup()
        self._finish(request)

    def exchange(self, info: Any) -> list[Any]:
        own = np.frombuffer(msgpack.packb(info), np.uint8)
        own_size, sizes = np.array([own.size]), np.empty(self.comm.size, np.int64)
        self._finish(self.comm.Iallgather(own_size, sizes), own_size, sizes)
        infos = np.empty(sizes.sum(), np.uint8)
        self._finish(self.comm.Iallgatherv(own, (infos, sizes.tolist())), own, infos)
        return [msgpack.unpackb(part) for part in np.split(infos, sizes.cumsum()[:-1])]

    def addresses(self) -> list[str]:
        return network.own_addresses()

    def _finish(self, request: "MPI.Request", *buffers: object) -> None:
        """Polls, so that the wait can be interrupted and leaves the core to ranks that need it."""
        _unfinished.append(pending := (request, buffers, self.comm))
        for _ in ticks(time.monotonic() + self._join_timeout):
            if any(request.Test() for _ in range(20)):
                _unfinished[:] = [other for other in _unfinished if other is not pending]
                return
        raise CollectiveTimeout(
            "Not every rank of the MPI communicator had called pc.init() or pc.from_mpi() when "
            "join_timeout ran out. MPI does not tell which is missing.",
            self._others,
        )
