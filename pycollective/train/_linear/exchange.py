"""Brings a linear model's weights to the ranks that use them, and their gradient back.

The solver's variables have a row for each column of X and a last one for the intercept, and each
rank owns a shard of those rows. Since the columns are centred, the intercept that the rows of X see
is a sum over all variables: each times its `lever`, which is minus its column's centre.
"""

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats

# An alltoall of only the columns in use is chosen if it sends at most this share of the numbers.
MOST_SHARE = 2 / 3
LEAST_NUMBERS = 1 << 12  # below this, the time is all latency


class Exchange:
    """Sends all columns, by an allgather and a reduce-scatter."""

    def __init__(self, comm: pc.Communicator, levers: Floats, outputs: int) -> None:
        self._comm, self._levers, self._shape = comm, levers, (len(levers), outputs)
        self.columns = np.arange(len(levers) - 1)  # those that `pull` gives and `push` takes

    def whole(self, shard: Floats) -> Floats:
        """Returns the weights of all columns, and then the intercepts. Collective."""
        weights: Floats = self._comm.allgather(shard, out=np.empty(self._shape))
        weights[-1] = np.einsum("j,jk->k", self._levers, weights)  # BLAS's bits depend on threads
        return weights

    def pull(self, shard: Floats) -> Floats:
        """Returns the weights of `columns`, and then the intercepts. Collective."""
        return self.whole(shard)

    def push(self, gradient: Floats) -> Floats:
        """Takes a gradient by what `pull` gave. Returns a shard of all ranks' sum. Collective."""
        total = np.outer(self._levers, gradient[-1])
        total[:-1] += gradient[:-1]
        shard: Floats = self._comm.reduce_scatter(total)
        return shard


class SparseExchange(Exchange):
    """Sends each rank only the columns that it uses, by an alltoall each way.

    Each block ends with a row for the intercept: its owner's terms on the way out, and the sender's
    derivative on the way back. Blocks are summed in rank order, so every run gives the same bits.
    """

    def __init__(
        self, comm: pc.Communicator, levers: Floats, outputs: int, used: NDArray[np.bool_]
    ) -> None:
        super().__init__(comm, levers, outputs)
        own = comm.shard(len(levers))
        self.columns, self._own_levers = np.flatnonzero(used), levers[own]
        self._cuts = np.searchsorted(self.columns, comm.allgather(own.start)[1:])
        asked = comm.alltoall(np.split(self.columns, self._cuts))
        self._asked = [columns - own.start for columns in asked]

    def pull(self, shard: Floats) -> Floats:
        terms = self._own_levers @ shard
        blocks = self._comm.alltoall([np.vstack([shard.take(j, 0), terms]) for j in self._asked])
        return np.vstack([*(block[:-1] for block in blocks), sum(block[-1] for block in blocks)])

    def push(self, gradient: Floats) -> Floats:
        parts = np.split(gradient[:-1], self._cuts)
        blocks = self._comm.alltoall([np.vstack([part, gradient[-1]]) for part in parts])
        shard = np.outer(self._own_levers, sum(block[-1] for block in blocks))
        for columns, block in zip(self._asked, blocks, strict=True):
            shard[columns] = shard.take(columns, 0) + block[:-1]
        return shard


def cheapest_exchange(
    comm: pc.Communicator, levers: Floats, outputs: int, used: NDArray[np.bool_]
) -> Exchange:
    """Chooses an exchange, given which columns this rank's rows use. Collective."""
    few = comm.allreduce(int(used.sum())) <= MOST_SHARE * comm.size * len(used)
    if few and len(used) * outputs >= LEAST_NUMBERS:
        return SparseExchange(comm, levers, outputs, used)
    return Exchange(comm, levers, outputs)
