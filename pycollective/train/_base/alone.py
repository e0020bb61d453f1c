"""What `comm=None` stands for: one process, even under a launcher, where pc.init() would join."""

from typing import Any, cast

import pycollective as pc


class _Alone:
    """The calls that this package makes. Unlike a communicator's, they may return `x` itself."""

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


def or_alone(comm: pc.Communicator | None) -> pc.Communicator:
    if comm is None:
        return cast(pc.Communicator, _Alone())
    if not isinstance(comm, pc.Communicator | _Alone):
        raise TypeError(
            "comm must be a communicator, from pc.init() or pc.from_mpi(), or None for one "
            f"process, not {type(comm).__name__}."
        )
    return comm
