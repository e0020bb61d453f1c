"""The communicator for `comm=None`: one process, even under a launcher, where pc.init() joins."""

from typing import Any, cast

import pycollective as pc


class _SerialCommunicator:
    """The collectives that this package calls, for one rank. They may return `x` uncopied."""

    rank = local_rank = 0
    size = local_size = 1

    def shard(self, n: int) -> slice:
        return slice(0, n)

    def allreduce(self, x: Any, op: Any = "sum", **options: Any) -> Any:
        return x

    reduce_scatter = scatter = broadcast = alltoall = allreduce

    def allgather(self, x: Any, *, out: Any = None) -> Any:
        if out is None:
            return [x]
        out[...] = x
        return out


def comm_or_serial(comm: pc.Communicator | None) -> pc.Communicator:
    """Returns `comm`, or a serial communicator for None."""
    if comm is None:
        return cast(pc.Communicator, _SerialCommunicator())
    if not isinstance(comm, pc.Communicator | _SerialCommunicator):
        raise TypeError(
            "comm must be a communicator, from pc.init() or pc.from_mpi(), or None for one "
            f"process, not {type(comm).__name__}."
        )
    return comm
