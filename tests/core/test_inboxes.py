"""The shared-memory transport of more than 8 ranks, on threads."""

import numpy as np
import pytest

import pycollective as pc
from pycollective._core import segment_size

SIZE = 12


def on_threads(job, *args):
    def run(comm):
        return comm.run_threads(job, SIZE, args=args)

    return pc.run(run, 1, timeout=60)[0]


def values(rank, count):
    return np.random.default_rng([rank, count]).integers(0, 1 << 40, count)


@pytest.mark.parametrize("ranks", [2, 8, 9, 16, 64, 256, 1024])
def test_memory_grows_as_the_ranks_do(ranks):
    assert segment_size(ranks, False) <= max(ranks * 528 << 10, 16 << 20)


def collectives(comm):
    for count in (0, 1, 510, 511, 40_000):  # with its header, 510 fills a cell
        everyone = [values(rank, count) for rank in range(comm.size)]
        own = everyone[comm.rank]
        for name in (name for name in pc.algorithms("allreduce") if name != "native"):
            np.testing.assert_array_equal(comm.allreduce(own, algorithm=name), sum(everyone))
        for name in (name for name in pc.algorithms("gather") if name != "native"):
            got = comm.gather(own, root=5, algorithm=name)
            np.testing.assert_array_equal(got, everyone if comm.rank == 5 else None)


def test_every_schedule_gives_numpys_result():
    on_threads(collectives)


def crowded(comm, counts):
    """All fill rank 0's inbox, and it then wants their messages in the opposite order."""
    for sender in range(1, comm.size):
        if comm.rank == sender:
            for count in counts:
                comm.send(values(sender, count), 0)
        comm.barrier()
    for sender in range(comm.size - 1, 0, -1) if comm.rank == 0 else ():
        for count in counts:
            np.testing.assert_array_equal(comm.recv(sender), values(sender, count))


@pytest.mark.parametrize("counts", [range(40), [50_000, 3, 9000]], ids=["short", "long"])
def test_unwanted_messages_hold_up_no_other_sender(counts):
    on_threads(crowded, counts)


def all_pairs(comm):
    """Messages and collectives at once, while every rank writes to every inbox."""
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    for turn in range(3):
        sends = [comm.isend(values(comm.rank, 3000 * (peer + turn)), peer) for peer in others]
        total = comm.allreduce(np.full(30_000, comm.rank), algorithm="direct")
        assert (total == sum(range(comm.size))).all()
        for peer in np.random.default_rng(comm.rank).permutation(others).tolist():
            expected = values(peer, 3000 * (comm.rank + turn))
            np.testing.assert_array_equal(comm.recv(peer), expected)
        for send in sends:
            send.result()


def test_all_pairs_at_once():
    on_threads(all_pairs)


def unread(comm):
    """Rank 0 sets the others' messages aside to get the last rank's, and never reads them."""
    last = comm.size - 1
    if 0 < comm.rank < last:
        comm.send(values(comm.rank, 8000), 0)
    comm.barrier()
    if comm.rank == last:
        comm.send("last", 0)
    return comm.recv(last) if comm.rank == 0 else None


def test_closing_with_messages_set_aside():
    assert on_threads(unread)[0] == "last"
