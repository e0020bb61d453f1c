"""Under mpirun, with mpi4py as the oracle and as the host program."""

import numpy as np
import pytest

import pycollective as pc
from tests.serial import assert_same

pytestmark = pytest.mark.mpi


@pytest.fixture
def mpi():
    from mpi4py import MPI

    return MPI


def test_against_mpi4py(comm, mpi):
    x = np.random.default_rng(comm.rank).integers(0, 9, 5000)
    for name, op in {"sum": mpi.SUM, "prod": mpi.PROD, "min": mpi.MIN, "xor": mpi.BXOR}.items():
        expected = np.empty_like(x)
        mpi.COMM_WORLD.Allreduce(x, expected, op)
        for algorithm in (None, "native"):
            assert_same(comm.allreduce(x, name, algorithm=algorithm), expected)


def test_native_is_mpis_own(comm, monkeypatch):
    from pycollective._transports import mpi_native

    calls, reduce = [], mpi_native._reduce
    monkeypatch.setattr(mpi_native, "_reduce", lambda *args: calls.append(args[1]) or reduce(*args))
    assert comm.allreduce(np.ones(3), algorithm="native")[0] == comm.size
    assert calls == ["allreduce"]


@pytest.mark.parametrize("transport", ["shm", "tcp", "mpi"])
def test_from_mpi_leaves_the_programs_traffic_alone(mpi, transport):
    half = mpi.COMM_WORLD.Split(mpi.COMM_WORLD.rank % 2)
    message = np.zeros(1)
    wildcard = half.Irecv(message, mpi.ANY_SOURCE, mpi.ANY_TAG)
    with pc.from_mpi(half, transport=transport) as comm:
        assert (comm.rank, comm.size, comm.transport) == (half.rank, half.size, transport)
        assert comm.allreduce(np.ones(5000))[0] == half.size
        assert not wildcard.Test()
        comm.barrier()
        half.Send(np.ones(1), (half.rank + 1) % half.size)
        wildcard.Wait()
        assert message[0] == 1

        # Rank 1 cannot reach the barrier until rank 0's MPI has made progress inside it.
        large, request = np.ones((200_000, 2)), mpi.REQUEST_NULL
        strided = mpi.DOUBLE.Create_vector(200_000, 1, 2).Commit()
        if half.size > 1 and half.rank == 0:
            request = half.Isend((large, 1, strided), 1, 5)
        if half.rank == 1:
            half.Recv(np.empty(200_000), 0, 5)
        comm.barrier()
        request.Wait()
        strided.Free()
    half.Free()


def test_an_mpi_whose_functions_are_hidden(mpi, monkeypatch):
    from pycollective._transports import mpi_transport

    assert mpi_transport.is_available()
    monkeypatch.setattr(mpi_transport, "NAMES", ("MPI_Hidden",))
    with pytest.raises(pc.CollectiveError, match="hides MPI's functions"):
        pc.from_mpi(mpi.COMM_WORLD, transport="mpi")
    with pc.from_mpi(mpi.COMM_WORLD, transport="tcp") as comm:
        assert comm.allreduce(1) == comm.size


def test_from_mpi_refuses_other_things(mpi):
    with pytest.raises(TypeError, match="intracommunicator"):
        pc.from_mpi(None)
    with pytest.raises((TypeError, ValueError)):
        pc.from_mpi(mpi.COMM_NULL)
