"""Joining down a tree, made three levels deep by a small fan-out."""

import pytest

import pycollective as pc
from pycollective._bootstrap import relays
from tests.processes import free_address


def test_peer_info_and_errors_go_down_the_tree(size=8):
    def rank(world):
        relays.FANOUT, sent = 2, []
        send, reach = relays.RelayedRendezvous._send, relays.RelayedRendezvous._reach_parent

        def spy(self, message, ranks):
            sent.extend(ranks if "infos" in message else ())
            send(self, message, ranks)

        def join(transport="tcp"):
            sent.clear()
            place = {"size": size, "rank": world.rank, "token": "t", "transport": transport}
            with pc.connect(world.broadcast(free_address()), **place) as comm:
                assert comm.allgather(comm.rank) == list(range(size))
            return sorted(set(sent))

        relays.RelayedRendezvous._send = spy
        whole = join()
        with pytest.raises(pc.MismatchError, match="transport"):
            join("auto" if world.rank == 7 else "tcp")
        if world.rank == 3:  # its parent's port is closed to it
            relays.RelayedRendezvous._reach_parent = lambda self, at: reach(self, [at[0], 0])
        detour = join()
        if world.rank == 5:
            relays.RelayedRendezvous.exchange = lambda self, info: 1 / 0
        with pytest.raises(ZeroDivisionError if world.rank == 5 else pc.PeerError) as caught:
            join()
        assert world.rank == 5 or list(caught.value.ranks) == [5]
        return whole, detour

    whole, detour = zip(*pc.run(rank, size), strict=True)
    assert whole == ([1, 2], [3, 4], [5, 6], [7], [], [], [], [])
    assert detour == ([1, 2, 3], [4], [5, 6], [7], [], [], [], [])
