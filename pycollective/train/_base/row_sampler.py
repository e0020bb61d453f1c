"""Random draws of rows that do not depend on how the rows are divided among the ranks.

A row's ticket is a hash of the seed, the draw and its number among all ranks' rows.
"""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

import pycollective as pc
from pycollective.train._base.arguments import Floats

Tickets = NDArray[np.uint64]
BUCKET_BITS = 12


def common_seed(comm: pc.Communicator, random_state: Any) -> int:
    """A number stands for itself. Else rank 0 draws one."""
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    return int(comm.broadcast(int(check_random_state(random_state).randint(2**31))))


class Lottery:
    def __init__(self, comm: pc.Communicator, rows: int, seed: int) -> None:
        self._comm, self._seed, self._rows = comm, seed, rows
        self._first = sum(comm.allgather(rows)[: comm.rank])
        self._draws = 0

    def tickets(self) -> Tickets:
        """Those of the next draw. SplitMix64 is one-to-one, so no two rows have the same."""
        self._draws += 1
        x = np.arange(self._first, self._first + self._rows, dtype=np.uint64)
        x *= np.uint64(0x9E3779B97F4A7C15)
        x += np.random.SeedSequence([self._seed, self._draws]).generate_state(1, np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x ^= x >> np.uint64(shift)
            x *= np.uint64(factor)
        x ^= x >> np.uint64(31)
        return x

    def uniform(self) -> Floats:
        """For each row, a number between 0 and 1."""
        return ((self.tickets() >> np.uint64(12)) + 0.5) / 2.0**52

    def draw(self, among: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
        """Marks `count` of all ranks' rows `among`, or all if they are fewer. Collective."""
        tickets = self.tickets()[among]
        buckets = (tickets >> np.uint64(64 - BUCKET_BITS)).astype(np.intp)
        totals = np.cumsum(self._comm.allreduce(np.bincount(buckets, minlength=1 << BUCKET_BITS)))
        if count >= totals[-1]:
            return np.ones(len(among), bool)
        border = np.searchsorted(totals, count, "right")  # the bucket of the first that loses
        near = np.sort(np.concatenate(self._comm.allgather(tickets[buckets == border])))
        winners: NDArray[np.bool_] = tickets < near[count - totals[border]]
        return winners
