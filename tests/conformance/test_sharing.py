"""Values that hold something twice."""

import collections
import dataclasses

import numpy as np
import pytest

from tests.serial import assert_same

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(eq=False)
class Node:
    parent: object


def count_parents(nodes):
    return len({id(node.parent) for node in nodes})


def test_what_a_rank_sends_arrives_with_one_parent(comm):
    parent = Node(list(range(1000)))
    nodes = [Node(parent) for _ in range(100)]
    for container in (list, tuple, set):
        assert count_parents(comm.broadcast(container(nodes))) == 1
        assert count_parents(comm.allgather(container(nodes))[-1]) == 1
    assert count_parents(comm.scatter(dict(enumerate(nodes))).values()) == 1
    assert count_parents(comm.allreduce(nodes, "concat")) == comm.size
    for op in ("first", "last", lambda a, b: b):
        for reduce in (comm.allreduce, comm.scan, comm.reduce_scatter):
            assert count_parents(reduce(dict(enumerate(nodes)), op).values()) == 1
    lists = comm.allreduce({(comm.rank, i): [node] for i, node in enumerate(nodes)}, "concat")
    assert count_parents(node for (node,) in lists.values()) == comm.size


def extend(a, b):
    a[0].extend(b[0])
    return a


def extend_parent(a, b):
    a.parent.extend(b.parent)
    return a


def test_an_object_in_two_places_is_reduced_in_each(comm):
    n, one, frozen = comm.size, np.ones(2), np.ones(2)
    frozen.flags.writeable = False
    for value, op, total in [
        (one, "sum", one * n),
        (one, "mean", one),
        ({"in": one, "n": 1}, "sum", {"in": one * n, "n": n}),
        (Pair(frozen, frozen), "sum", Pair(one * n, one * n)),
        (Pair(one, one), "sum", Pair(one * n, one * n)),
        ([1], "concat", [1] * n),
        ({comm.rank}, "union", set(range(n))),
    ]:
        x = {"a": value, "b": value, "c": (value, value)}
        assert_same(comm.allreduce(x, op), {"a": total, "b": total, "c": (total, total)})
        assert_same(comm.allreduce((value, value), op), (total, total))
        assert_same(comm.reduce_scatter([(value, value)] * n, op), (total, total))
    shared = [1]
    assert comm.allreduce({k: (shared, k) for k in "ab"}, extend) == {k: ([1] * n, k) for k in "ab"}
    nodes = comm.allreduce(dict.fromkeys("ab", Node([1])), extend_parent)
    assert [node.parent for node in nodes.values()] == [[1] * n] * 2
    inner = {"x": 0}
    x = {"a": inner, "b": inner} if comm.rank == 0 else {"a": {"x": 1}}
    assert comm.allreduce(x, "last") == {"a": {"x": int(n > 1)}, "b": {"x": 0}}


def test_containers_that_double_at_every_level(comm):
    lists, tuples, dicts = [], (1,), {}
    for _ in range(100):
        lists, tuples, dicts = [lists, lists], (tuples, tuples), {0: dicts, 1: dicts}
    for x in (lists, tuples, dicts):
        moved = comm.broadcast(x)
        assert moved[0] is moved[1] and len(moved[0][0]) == 2
    assert len(comm.allreduce({"in": lists}, lambda a, b: b)["in"]) == 2
    for x, op in ((tuples, "sum"), ({"in": tuples}, "sum"), (dicts, "sum"), (dicts, "first")):
        with pytest.raises(ValueError, match="over and over"):
            comm.allreduce(x, op)
    assert comm.allreduce(1) == comm.size
