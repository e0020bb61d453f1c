"""The communicator as an object, those made from it, and MPI's traffic beside it."""

import copy
import pickle
import threading

import numpy as np
import psutil
import pytest
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor
from mpi4py.util import pkl5

import pycollective as pc
from pycollective.mpi import _joining, accelerate
from tests.accelerate.accelerated.oracle import bare, comm, last, rank, size, taking


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    """MPICH's own calls take milliseconds where ranks outnumber cores."""
    monkeypatch.setattr(_joining, "CALLS_BEFORE_JOINING", 2)


def assert_joins(child):
    for call in range(3):
        with taking(call == 2 and child.size > 1, child):
            assert child.allreduce(1) == child.size


def test_it_is_the_same_communicator():
    assert isinstance(comm, MPI.Intracomm) and comm == bare and comm.name == bare.name
    assert accelerate(comm) is comm
    comm.free()
    for twin in accelerate(bare), copy.deepcopy(comm), pickle.loads(pickle.dumps(comm)):
        with taking(True):
            (twin if rank else comm).Barrier()
    request = bare.isend(rank, (rank + 1) % size)
    assert comm.recv() == (rank - 1) % size
    request.wait()


def test_other_libraries_take_it(tmp_path):
    assert pkl5.Intracomm(comm).bcast(rank) == 0
    with pc.from_mpi(comm) as ours:
        assert ours.allreduce(1) == size
    with MPICommExecutor(comm) as executor:
        assert executor is None or list(executor.map(abs, [-1, -2])) == [1, 2]
    name = comm.bcast(str(tmp_path / "file"))
    MPI.File.Open(comm, name, MPI.MODE_CREATE | MPI.MODE_WRONLY).Close()


def idup():
    child, request = comm.Idup()
    request.Wait()
    return child


CHILDREN = {
    "Dup": comm.Dup,
    "Idup": idup,
    "Split": lambda: comm.Split(rank // 2, key=-rank),
    "Split_type": lambda: comm.Split_type(MPI.COMM_TYPE_SHARED),
    "Create": lambda: comm.Create(comm.group),
    "Create_group": lambda: comm.Create_group(comm.group),
    "Create_dist_graph_adjacent": lambda: comm.Create_dist_graph_adjacent([], []),
    "Sub": lambda: comm.Create_cart([size, 1]).Sub([True, False]),
}


@pytest.mark.parametrize("name", CHILDREN)
def test_a_child_joins_once_it_is_used(name):
    child = CHILDREN[name]()
    assert_joins(child)
    assert isinstance(child, MPI.Cartcomm) == (name == "Sub")
    child.Free()
    assert child == MPI.COMM_NULL
    with pytest.raises(MPI.Exception):
        child.Barrier()


def test_a_rank_that_is_left_out():
    child = comm.Split(MPI.UNDEFINED if rank == 0 else 0)
    assert (child == MPI.COMM_NULL) == (rank == 0) and child.accelerated_calls == 0
    child.free()


def test_bad_calls_on_one_rank_do_not_make_it_join_alone():
    child = comm.Dup()
    for _ in range(3 if rank == 0 else 0):
        with pytest.raises(TypeError):
            child.Bcast(3)
        with pytest.raises(TypeError):
            child.bcast(threading.Lock())
    assert_joins(child)
    child.Free()


def test_a_subclass_keeps_its_own_methods():
    class Doubling(MPI.Intracomm):
        def allreduce(self, x):
            return super().allreduce(x * self.factor)

    original = Doubling(bare)
    original.factor = 2
    with taking(True):
        assert accelerate(original).allreduce(1) == 2 * size


def test_a_subclass_with_two_of_mpi4pys_bases():
    ours = accelerate(pkl5.Intracomm(bare))
    assert isinstance(ours, pkl5.Intracomm) and ours.bcast(rank) == 0
    with taking(True):
        assert ours.allreduce(1) == size
    for child in ours.Dup(), ours.Split():
        assert child.allgather(rank) == list(range(size))
        child.Free()


def test_children_are_limited_and_freed(monkeypatch):
    monkeypatch.setattr(_joining, "MOST_COMMUNICATORS", 3)
    threads = []
    for _ in range(3):
        children = [accelerate(comm.Dup()) for _ in range(3)]
        assert [child.allreduce(1) for child in children] == [size] * 3
        assert [child.accelerated_calls for child in children] == [1, 1, 0]
        threads.append(psutil.Process().num_threads())
        for child in children:
            MPI.Intracomm(child).Free()  # as another library would
    assert threads[2] <= threads[0] + 2


def test_another_transport_leaves_all_to_mpi(monkeypatch):
    monkeypatch.setenv("PYCOLLECTIVE_TRANSPORT", "tcp")
    child = accelerate(comm.Dup())
    with taking(False, child):
        assert child.allreduce(1) == size
    child.Free()


def test_it_refuses_other_things():
    with pytest.raises(TypeError, match=r"intracommunicator .* not Communicator"):
        accelerate(pc.init())
    with pytest.raises(ValueError, match="null or freed"):
        accelerate(MPI.Intracomm())


def test_a_waiting_rank_keeps_mpi_moving():
    """Rank `last` cannot reach each call until rank 0's MPI has made progress inside it."""
    large, strided = np.ones((200_000, 2)), MPI.DOUBLE.Create_vector(200_000, 1, 2).Commit()
    window = MPI.Win.Create(large, comm=comm)

    def put():
        window.Lock(0)
        window.Put(np.full(9, 5.0), 0)
        window.Unlock(0)

    exchanges = [
        (lambda: comm.Isend((large, 1, strided), last), lambda: comm.Recv(np.empty(200_000), 0)),
        (lambda: comm.Irecv(large, last), lambda: comm.Ssend(large, 0)),
        (MPI.Request, put),
    ]
    for start, finish in exchanges:
        request = start() if rank == 0 else MPI.Request()
        if rank == last:
            finish()
        with taking(True):
            comm.Allreduce(MPI.IN_PLACE, np.ones(1))
        request.Wait()
    window.Free()
    strided.Free()


def test_a_wildcard_receive_takes_nothing_of_ours():
    wildcard = comm.Irecv(np.empty(99), MPI.ANY_SOURCE, MPI.ANY_TAG)
    comm.Bcast(MPI.buffer(bytearray(8)))
    assert comm.allgather(wildcard.Test()) == [False] * size
    wildcard.Cancel()
    wildcard.Wait()
