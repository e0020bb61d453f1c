"""Subclasses of arrays and containers keep what they mean, or are refused."""

import collections
import operator
import time

import numpy as np
import pytest

import pycollective as pc
from tests.serial import assert_same


class Length(np.ndarray):
    """As in NumPy's guide to subclassing. NumPy's own pickle of it has no unit."""

    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


class Kilometres(np.ndarray):
    metres = 1000


class Labelled(np.ndarray):
    def describe(self):
        return f"{len(self)} rows"


class Wrapper:
    units = "km"

    def __array__(self, dtype=None, copy=None):
        return np.ones(4)


def with_attributes(x, **attributes):
    for name, value in attributes.items():
        setattr(x, name, value)
    return x


def length(rows=4):
    return with_attributes(np.arange(float(rows)).view(Length), unit="km")


MEANINGFUL = [
    length,
    lambda: np.ones(4).view(Kilometres),
    lambda: with_attributes(np.ones(4).view(Labelled), frame="icrs"),
    lambda: np.ma.array(np.ones(4), mask=[0, 1, 0, 0]),
]


@pytest.mark.parametrize("make", MEANINGFUL)
def test_an_array_with_meaning_is_never_reduced_to_its_elements(comm, make):
    x, plain = make(), np.ones(4)
    calls = [
        lambda: comm.allreduce(x, "concat"),
        lambda: comm.allreduce(x, "mean", compress="float16"),
        lambda: comm.allreduce((1.0, (x,))),
        lambda: comm.allreduce({"a": plain, "b": x}),
        lambda: comm.allreduce({"a": {"b": (x,)}}, "mean"),
        lambda: comm.allreduce(x, out=plain),
        lambda: comm.allreduce(plain, out=x),
        lambda: comm.allreduce(x, "first", out=plain),
        lambda: comm.reduce(x, "max"),
        lambda: comm.scan(x),
        lambda: comm.reduce_scatter(x),
        lambda: comm.reduce_scatter([x] * comm.size),
        lambda: comm.submit(comm.allreduce, x).result(),
        lambda: comm.broadcast(x, out=plain),
        lambda: comm.broadcast(plain, out=x),
        lambda: comm.allgather(x, out=np.empty(4 * comm.size)),
        lambda: pc.Sparse(range(4), x),
        lambda: pc.Sparse([0, 1], [plain, x]),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=type(x).__name__):
            call()
    assert comm.allreduce(1) == comm.size and plain.tolist() == [1] * 4


def test_a_wrapper_with_units_is_refused(comm):
    for call in (comm.allreduce, lambda x: pc.Sparse(range(4), x)):
        with pytest.raises(TypeError, match=r"Wrapper.*in a unit"):
            call(Wrapper())


def test_an_array_with_meaning_moves_whole(comm):
    x, own = length(2 * comm.size), comm.shard(2 * comm.size)
    comm.send(x, comm.rank)
    for moved in (
        comm.broadcast(x),
        comm.allgather({"in": [x]})[-1]["in"][0],
        comm.alltoall([x] * comm.size)[0],
        comm.recv(comm.rank),
        comm.allreduce(x, "last"),
        comm.scan(x, np.maximum),
    ):
        assert_same(moved, x)
        assert moved.unit == "km"
    framed = with_attributes(np.asarray(x).view(Labelled), frame="icrs")
    masked = np.ma.masked_greater(np.asarray(x), 0)
    for split in (comm.scatter, lambda x: comm.reduce_scatter(x, "first")):
        assert_same(split(x), x[own])
        assert (split(x).unit, split(framed).frame) == ("km", "icrs")
        assert split(masked).tolist() == masked[own].tolist()
    total = comm.allreduce(masked, operator.add)
    assert total.tolist() == [0] + [None] * (len(x) - 1)


def test_subclasses_that_are_only_their_elements(comm, tmp_path):
    mapped = np.memmap(tmp_path / f"rows{comm.rank}", float, "w+", shape=(comm.size, 2))
    mapped[:] = 1
    total = np.full(mapped.shape, float(comm.size))
    for x in (mapped, *(np.ones(mapped.shape).view(cls) for cls in (np.matrix, Labelled))):
        assert_same(comm.allreduce(x), total)
        assert np.array_equal(comm.allreduce({"x": x})["x"], total)
        assert_same(comm.scatter(x), np.ones((1, 2)))
        assert_same(comm.allreduce(pc.Sparse(range(comm.size), x)).values, total)
        assert comm.allreduce(x, out=x) is x and np.array_equal(x, total)


def test_records_are_joined(comm):
    joined = comm.allreduce(np.rec.array([(comm.rank, 0.5)]), "concat")
    assert joined.tolist() == [(rank, 0.5) for rank in range(comm.size)]


class Table(dict):
    __slots__ = ("note",)


class Tally(collections.Counter):
    pass


class Groups(collections.defaultdict):
    pass


class Row(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))

    def __getnewargs__(self):
        return tuple(self)


class Log(list):
    pass


class Namespace(dict):
    def __init__(self, items=()):
        super().__init__(items)
        self.__dict__ = self


DICTS = [collections.OrderedDict, collections.Counter, Table, Tally, lambda x: Groups(list, x)]


@pytest.mark.parametrize("make", DICTS)
def test_a_dict_keeps_its_type_and_attributes(comm, make):
    for items in ({0: 1}, dict.fromkeys(range(50), 1), {0: np.ones(2)}):
        x = with_attributes(make(items), note={"version": [2]})
        total = {key: value * comm.size for key, value in items.items()}
        results = [
            (comm.broadcast(x), items),
            (comm.allgather([x, Log()])[-1][0], items),
            (comm.allreduce(x), total),
            (comm.allreduce(x if comm.rank == comm.size - 1 else make(items)), total),
            (comm.allreduce(x, "first"), items),
            (comm.allreduce((x, 1))[0], total),
            (comm.allreduce({"in": x})["in"], total),
            (comm.scan(x, "max"), items),
            (comm.scatter(x), {k: v for k, v in items.items() if comm.owner(k) == comm.rank}),
            (comm.reduce_scatter(x), {k: total[k] for k in total if comm.owner(k) == comm.rank}),
        ]
        for result, expected in results:
            assert type(result) is type(x) and result.note == x.note
            assert result.note["version"] is not x.note["version"]
            assert_same(dict(result), expected)


def test_a_dict_that_is_its_own_namespace(comm):
    x = Namespace({"loss": 1.0})
    assert comm.allreduce(x).loss == comm.allreduce({"in": x})["in"].loss == comm.size
    assert x.loss == 1


class Journal(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        vars(self).setdefault("written", []).append(key)

    def clear(self):
        super().clear()
        self.written.clear()


def test_a_dict_that_keeps_track_of_its_items(comm):
    x = Journal()
    x["a"] = 1
    total = comm.allreduce(x)
    assert total == {"a": comm.size} and total.written == x.written == ["a"]


def test_a_tuple_or_a_list_keeps_its_type_and_attributes(comm):
    row, log = with_attributes(Row(1, np.ones(2)), note="a"), with_attributes(Log([1]), note="a")
    total = Row(comm.size, np.full(2, float(comm.size)))
    for result, expected in [
        (comm.broadcast(row), row),
        (comm.allreduce(row), total),
        (comm.allreduce(row, out=(None, np.empty(2))), total),
        (comm.allreduce({"in": row})["in"], total),
        (comm.reduce_scatter([row] * comm.size), total),
        (comm.scan(row, "mean"), Row(1.0, np.ones(2))),
        (comm.broadcast(log), log),
        (comm.allreduce(log, "concat"), Log([1] * comm.size)),
        (comm.allreduce({"in": log}, "concat")["in"], Log([1] * comm.size)),
    ]:
        assert_same(result, expected)
        assert result.note == "a"
    assert_same(comm.allreduce(time.gmtime(0), "and"), time.struct_time(tuple(time.gmtime(0))))
