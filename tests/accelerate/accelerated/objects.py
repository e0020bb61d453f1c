"""The lower-case collectives."""

import json
import operator
import pickle
import threading
from collections import Counter

import numpy as np
import pytest
from mpi4py import MPI

from tests.accelerate.accelerated.oracle import bare, comm, last, rank, same, size, taking


class Term(str):
    """Its sum shows the order of the operations."""

    def __add__(self, other):
        return Term(f"({self} + {other})")


VALUES = [None, rank, "x" * 50 * rank, {"a": (rank, [])}, np.arange(3), bytes(300_000 * rank)]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_movement(value):
    same(lambda c: c.bcast(value, last))
    same(lambda c: c.gather(value, root=last))
    same(lambda c: c.allgather(value))
    same(lambda c: c.scatter(((value, other) for other in range(size)), last))
    same(lambda c: c.scatter(None))
    same(lambda c: c.alltoall((value, other) for other in range(size)))
    same(lambda c: c.alltoall(None))


def test_results_are_copies():
    loop = [[]]
    loop.append(loop)
    for copy in comm.bcast(loop), comm.allgather(loop)[rank]:
        assert copy is not loop and copy[0] is not loop[0] and copy[1] is copy


REDUCTIONS = [
    (0.1 * (rank + 1), MPI.SUM),
    (10**30 if rank else 0.5, MPI.PROD),
    (True, MPI.SUM),
    (float("nan") if rank == 1 else 1.0, MPI.MAX),
    (rank, MPI.LAND),
    ([rank, "a"], MPI.SUM),
    ((rank, 1), MPI.SUM),
    (Term(rank), MPI.SUM),
    (Counter({"a": 1, rank: -1}), MPI.SUM),
    (np.arange(3) * rank, MPI.SUM),
    (np.ma.array([rank, 1], mask=[0, rank == 1]), MPI.SUM),
    ({rank}, MPI.BOR),
    ((rank % 2, rank), MPI.MAXLOC),
    (rank, MPI.REPLACE),
]


@pytest.mark.parametrize(("value", "op"), REDUCTIONS, ids=range(len(REDUCTIONS)))
def test_reductions(value, op):
    ours = size <= 4 or isinstance(value, int | float)
    same(lambda c: c.allreduce(value, op), ours=ours)
    same(lambda c: c.reduce(value, op=op, root=last), ours=ours)
    same(lambda c: c.scan(value, op), ours=ours)
    same(lambda c: c.exscan(value, op), ours=ours)


def test_the_order_of_a_sum_of_floats():
    for x in np.random.default_rng(rank).normal(size=5).tolist():
        same(lambda c, x=x: (c.allreduce(x), c.scan(x), c.exscan(x)))


def test_a_function_on_any_rank_sends_all_to_mpi():
    same(lambda c: c.allreduce([rank], operator.add if rank == last else MPI.SUM), ours=False)


def test_the_programs_own_serializer():
    MPI.pickle.__init__(lambda x: json.dumps(x).encode(), lambda data: json.loads(bytes(data)))
    try:
        with taking(True):
            assert comm.allgather((1, 2)) == [[1, 2]] * size
    finally:
        MPI.pickle.__init__(pickle.dumps, pickle.loads)


@pytest.mark.parametrize(
    "call",
    [
        lambda c: c.bcast(threading.Lock()),
        lambda c: c.allgather(threading.Lock()),
        lambda c: c.allreduce(threading.Lock()),
        lambda c: c.scatter([1] * (size + 1)),
        lambda c: c.scatter(3),
    ],
)
def test_a_bad_call_raises_as_in_mpi4py_and_disturbs_nobody(call):
    spare = bare.Dup()  # mpi4py's own is out of step after such an allreduce
    spare.allreduce(0)
    if rank == 0:
        with pytest.raises(Exception) as expected:
            call(spare)
        with pytest.raises(expected.type) as caught:
            call(comm)
        assert str(caught.value) == str(expected.value)
    spare.Free()
    same(lambda c: c.allreduce(1))


def test_threads_take_turns():
    results, child = [], comm.Dup()  # it joins while they are at it

    def work():
        results.extend([child.allgather("x" * 99) for _ in range(20)])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [["x" * 99] * size] * 80 and child.accelerated_calls == 16
    child.Free()
