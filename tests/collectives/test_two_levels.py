"""Reductions on hosts of several ranks: results keep their values and their order."""

import numpy as np
import pytest

import pycollective as pc
from tests.serial import assert_same, assert_same_bits, fold

PLACEMENTS = [[[0, 1, 2], [3], [4]], [[0, 2, 4], [1, 3]]]


def job(world):
    for teams in PLACEMENTS:
        comm = world.split(0)
        comm._context.selector = comm._context.selector._replace(teams=teams)
        home = next(team for team in teams if comm.rank in team)
        keys = [np.random.default_rng(rank).permutation(900)[:600].tolist() for rank in range(5)]
        for op, value in [("sum", float), ("last", int), ("first", int), ("concat", str)] * 2:
            dicts = [{key: value(key + rank) for key in keys[rank]} for rank in range(5)]
            total = list(fold(dicts, op).items())
            assert list(comm.allreduce(dicts[comm.rank], op).items()) == total
            share = comm.reduce_scatter(dicts[comm.rank], op).items()
            assert list(share) == [item for item in total if comm.owner(item[0]) == comm.rank]
            result = comm.reduce(dicts[comm.rank], op, root=2)
            assert list(result.items()) == total if comm.rank == 2 else result is None
        nested = comm.allreduce({key: {comm.rank: 1} for key in range(99)})
        assert list(nested[98]) == list(range(5))
        assert comm.allreduce(dict.fromkeys(range(99), comm.rank), "mean")[98] == 2
        assert comm.allreduce(set(keys[comm.rank]), "union") == set().union(*keys)
        parts = [pc.Sparse(np.array(own) * 10**6, np.ones(600)) for own in keys]
        assert_same(comm.allreduce(parts[comm.rank]), fold(parts))

        # What only one host holds is added exactly, where its ranks own it.
        x = np.random.default_rng(comm.rank).normal(size=5120) * (0 in home)
        exact, rounded = comm.allreduce(x), comm.allreduce(x, compress="int8")
        assert_same_bits(comm, rounded)
        assert 0 < abs(rounded - exact).max() < abs(exact).max() * 2 / 251
        share = comm.reduce_scatter(x, compress="int8")
        assert np.allclose(share, exact[comm.shard(5120)], atol=1e-12) == (0 in home)
    with pytest.raises((pc.MismatchError, pc.PeerError), match="key"):
        comm.allreduce(dict.fromkeys(range(99 + (comm.rank == 2)), 1.0), "mean")


def test_any_placement_gives_the_serial_result():
    pc.run(job, 5, timeout=60)
