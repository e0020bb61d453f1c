"""Samples rows by hashing their global index, so the sample is the same at any rank count."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

import pycollective as pc
from pycollective.train._base.arguments import Floats

Hashes = NDArray[np.uint64]
BUCKET_BITS = 12


def common_seed(comm: pc.Communicator, random_state: Any) -> int:
    """Returns the same seed on every rank: `random_state` if an integer, else rank 0's draw."""
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    return int(comm.broadcast(int(check_random_state(random_state).randint(2**31))))


class RowSampler:
    """Draws random numbers and samples for this rank's rows. Creating one is collective."""

    def __init__(self, comm: pc.Communicator, rows: int, seed: int) -> None:
        self._comm, self._seed, self._rows = comm, seed, rows
        self._first = sum(comm.allgather(rows)[: comm.rank])
        self.draws = 0

    def hashes(self) -> Hashes:
        """Hashes the seed, the number of this draw, and each row's global index.

        SplitMix64 is one-to-one, so no two rows have the same hash.
        """
        self.draws += 1
        x = np.arange(self._first, self._first + self._rows, dtype=np.uint64)
        x *= np.uint64(0x9E3779B97F4A7C15)
        x += np.random.SeedSequence([self._seed, self.draws]).generate_state(1, np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x ^= x >> np.uint64(shift)
            x *= np.uint64(factor)
        x ^= x >> np.uint64(31)
        return x

    def uniform(self) -> Floats:
        """Returns a random number between 0 and 1 for each row."""
        return ((self.hashes() >> np.uint64(12)) + 0.5) / 2.0**52

    def draw(self, among: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
        """Samples `count` of all ranks' rows `among`, or all if they are fewer. Collective.

        Returns a mask over `among`, of the rows with the least hashes.
        """
        hashes = self.hashes()[among]
        buckets = (hashes >> np.uint64(64 - BUCKET_BITS)).astype(np.intp)
        totals = np.cumsum(self._comm.allreduce(np.bincount(buckets, minlength=1 << BUCKET_BITS)))
        if count >= totals[-1]:
            return np.ones(len(among), bool)
        boundary = np.searchsorted(totals, count, "right")  # the bucket of the first row left out
        near = np.sort(np.concatenate(self._comm.allgather(hashes[buckets == boundary])))
        selected: NDArray[np.bool_] = hashes < near[count - totals[boundary]]
        return selected
