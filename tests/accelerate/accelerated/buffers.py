"""The upper-case collectives."""

import array
import ctypes
import mmap

import numpy as np
import pytest
from mpi4py import MPI

from pycollective.mpi import _memory
from tests.accelerate.accelerated.oracle import bare, comm, last, rank, same, size, taking, values

LENGTHS = [0, 1, 5, 6, 3000, 70_000]  # inline in a header, just past one, in slots, across memories
INTEGER_OPS = [MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX, MPI.BAND, MPI.BOR, MPI.BXOR]


class Dlpack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class Cuda:
    """Host memory, described as a device's is."""

    def __init__(self, x):
        self.__cuda_array_interface__ = x.__array_interface__


@pytest.mark.parametrize("dtype", "?bBhHiIlLqQfdgFDG")
def test_ops_and_datatypes(dtype):
    kind = np.dtype(dtype).kind
    ops = {"b": [MPI.LAND, MPI.LOR, MPI.LXOR], "f": INTEGER_OPS[:4], "c": INTEGER_OPS[:2]}
    x = values(40, dtype)
    for op in ops.get(kind, INTEGER_OPS):
        same(lambda c, x, y, op=op: c.Allreduce(x, y, MPI.Op(op)), x, x)


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("in_place", [False, True])
def test_reductions(n, in_place):
    def source(x, here=True):
        return MPI.IN_PLACE if in_place and here else x

    x, y, counts = values(n), values(n) + 1, [n * (other % 2) + 1 for other in range(size)]
    same(lambda c, x, y: c.Allreduce(source(x), y, op=MPI.MAX), x, y)
    same(lambda c, x, y: c.Scan(source(x), y), x, y)

    def exscan(c, x, y):
        c.Exscan(source(x), y)
        if rank == 0 and c is bare:  # where MPI leaves it undefined, we leave it as it was
            y[:] = values(n) + 1

    same(exscan, x, y)
    same(lambda c, x, y: c.Reduce(source(x, rank == 0), None if rank else y), x, y)
    same(lambda c, x, y: c.Reduce(sendbuf=x, recvbuf=y, root=last), x, y)

    def share(c, whole, count, method, *options):
        here = in_place and c is comm  # MPICH 5.0.2 aborts on some of these in place
        result = whole.copy() if here else np.empty(count)
        getattr(c, method)(source(whole, here), result, *options)
        return result[:count].tobytes()  # in place, MPI says nothing of the rest

    same(lambda c, x: share(c, x, n, "Reduce_scatter_block"), values(n * size))
    same(lambda c, x: share(c, x, counts[rank], "Reduce_scatter", counts), values(sum(counts)))
    if not in_place:
        same(lambda c, x: share(c, x, counts[rank], "Reduce_scatter"), values(sum(counts)))


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("in_place", [False, True])
def test_movement(n, in_place):
    def own(x):
        return MPI.IN_PLACE if in_place and rank == last else x

    def rooted(spec):
        return spec if rank == last else "ignored"

    x, whole = values(n), values(n * size) + 9
    same(lambda c, x: c.Bcast(x, last), x)
    same(lambda c, x, w: c.Scatter(rooted(w), own(x), last), x, whole)
    same(lambda c, x, w: c.Gather(own(x), rooted(w), last), x, whole)
    same(lambda c, x, w: c.Allgather(MPI.IN_PLACE if in_place else x, w), x, whole)

    # Blocks of different sizes, in reverse order, with gaps that must stay as they are.
    counts = [n, 2, 0, n + 1][:size]
    shape = counts, [(last - other) * (n + 3) + 1 for other in range(size)], MPI.DOUBLE
    x, whole = values(counts[rank]), values((n + 3) * size) + 9
    same(lambda c, x, w: c.Scatterv(rooted([w, *shape]), own(x), last), x, whole)
    same(lambda c, x, w: c.Gatherv(own(x), rooted([w, *shape]), last), x, whole)
    same(lambda c, x, w: c.Allgatherv(MPI.IN_PLACE if in_place else x, [w, *shape]), x, whole)


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("in_place", [False, True])
def test_alltoall(n, in_place):
    def source(spec):
        return MPI.IN_PLACE if in_place else spec

    x = values(n * size)
    same(lambda c, x, y: c.Alltoall(source(x), y), x, x + 9)
    same(lambda c, x, y: c.Alltoall(source(Dlpack(x)), y if rank else Cuda(y)), x, x + 9)

    # Blocks of different sizes, in reverse order, with gaps that must stay as they are.
    def shape(pairs):
        counts = [[n, 2, 0][(a + b + (a < b and not in_place)) % 3] for a, b in pairs]
        return counts, [(last - other) * (n + 3) + 1 for other in range(size)], MPI.DOUBLE

    sent = shape([(rank, other) for other in range(size)])
    received = shape([(other, rank) for other in range(size)])
    x = values((n + 3) * size)
    same(lambda c, x, y: c.Alltoallv(source([x, *sent]), [y, *received]), x, x + 9)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(3, 2, 3), (70, 41, 33)])
def test_alltoallw_of_subarrays(shape, dtype):
    """Redistributes an array from each axis to the next, as a parallel FFT does."""
    whole = np.arange(np.prod(shape)).astype(dtype).reshape(shape)

    def split(x, axis, order):
        datatypes, start = [], [0, 0, 0]
        for part in np.array_split(x, size, axis):
            basic = MPI.Datatype.fromcode(whole.dtype.char)
            datatypes.append(basic.Create_subarray(x.shape, part.shape, start, order).Commit())
            start[axis] += part.shape[axis]
        return datatypes

    for old, new in ((0, 2), (2, 0), (1, 2), (0, 1)) if min(shape) >= size else ((0, 2),):
        for letter, order in (("C", MPI.ORDER_C), ("F", MPI.ORDER_F)):
            x = np.array_split(whole, size, old)[rank].copy(letter)
            expected = np.array_split(whole, size, new)[rank]
            y = np.zeros_like(expected, order=letter)
            sent, received = split(x, new, order), split(y, old, order)
            with taking(True):
                comm.Alltoallw([x, ([1] * size, [0] * size), sent], [y, received])
            np.testing.assert_array_equal(y, expected)
            for datatype in sent + received:
                datatype.Free()


@pytest.mark.parametrize("n", [1, 3, 5000])
def test_alltoall_with_every_pair_of_layouts(n):
    doubles = MPI.DOUBLE
    pairs = doubles.Create_vector(2, 1, 2)
    layouts = [  # of 6n doubles, each within 24n of its start
        (6 * n, doubles.Dup()),
        (2, doubles.Create_vector(n, 3, 4)),
        (3 * n, pairs.Dup()),
        (6 * n, doubles.Create_resized(-8, 24)),
        (1, pairs.Create_hvector(n, 3, -88)),
        (3, pairs.Create_subarray([n + 1], [n], [1])),
        (6, doubles.Create_subarray([n + 1], [n], [1])),
        (1, doubles.Create_indexed([6 * n - 1, 1], [1, 0])),
    ]
    x, starts = np.arange(48.0 * n * size) + rank / 8, [(2 * i + 1) * 192 * n for i in range(size)]

    def spec(x, turn):
        counts, datatypes = zip(*(layouts[(turn + i) % 8] for i in range(size)), strict=True)
        return x, counts, starts, [datatype.Commit() for datatype in datatypes]

    for turn in range(8):
        same(lambda c, x, y, t=turn: c.Alltoallw(spec(x, t + rank), spec(y, 3 * t)), x, -x)
        same(lambda c, x, t=turn: c.Alltoallw(MPI.IN_PLACE, spec(x, t)), x)
    same(lambda c, x, y: c.Alltoall([x, *layouts[2]], [y, *layouts[1]]), x, -x)
    for datatype in (pairs, *(datatype for _, datatype in layouts)):
        datatype.Free()


def test_alltoallw_within_one_buffer_and_with_no_datatype():
    right, left = (rank + 1) % size, (rank - 1) % size

    def spec(x, peer, start):
        datatypes = [MPI.DOUBLE if other == peer else MPI.DATATYPE_NULL for other in range(size)]
        return x, [9 * (other == peer) for other in range(size)], [start] * size, datatypes

    x = np.full(18, float(rank))
    with taking(True):
        comm.Alltoallw(spec(x, right, 0), spec(x, left, 72))
    assert x.tolist() == [rank] * 9 + [left] * 9


def test_vector_specs():
    whole = values(4 * size) + 9
    for spec in [(2,), ((2, 4),), ([2] * size,), (np.full(size, 2), "d"), (2, None, "d")]:
        same(lambda c, x, w, spec=spec: c.Allgatherv(x, (w, *spec)), values(2), whole)
    same(lambda c, x, w: c.Allgatherv(x, w), values(2 + (rank == 0)), values(2 * size + 1))


def misaligned(x):
    return np.frombuffer(memoryview(bytearray(b"\0" + x.tobytes()))[1:], x.dtype)


# Ways to name six doubles: (what holds them, its spec).
SPECS = [
    (np.copy, lambda x: x),
    (np.copy, lambda x: x.reshape(3, 2).T),
    (np.copy, lambda x: [x, MPI.DOUBLE]),
    (np.copy, lambda x: (x.view("u1"), 6, "f8")),
    (np.copy, lambda x: [MPI.buffer(x), MPI.DOUBLE]),
    (np.copy, Dlpack),
    (np.copy, Cuda),
    (np.copy, memoryview),
    (np.copy, lambda x: (ctypes.c_double * 6).from_buffer(x)),
    (misaligned, lambda x: [x, MPI.DOUBLE]),
    (lambda x: array.array("d", x), lambda x: x),
    (lambda x: np.r_[x, 7, 7], lambda x: [x, 6]),
    (lambda x: np.r_[7, x, 7], lambda x: [x, (6, 1), MPI.DOUBLE]),
    (lambda x: np.r_[7, 7, x], lambda x: [x, None, 2, MPI.DOUBLE]),
]


@pytest.mark.parametrize("turn", range(len(SPECS)))
def test_each_rank_names_its_buffer_differently(turn):
    hold, spec = SPECS[(turn + rank) % len(SPECS)]

    def calls(c):
        x, y, z, whole = hold(values(6)), hold(values(6)), hold(values(6)), values(6 * size)
        c.Allreduce(spec(x), spec(y))
        c.Scan(MPI.IN_PLACE, spec(x))
        c.Bcast(spec(z), last)
        c.Allgather(spec(x), whole)
        results = [list(x), list(y), list(z), list(whole)]
        c.Reduce_scatter_block(whole, spec(x))
        c.Scatter(whole, spec(y))
        return results, list(x), list(y)

    before = comm.accelerated_calls
    same(calls)
    assert comm.accelerated_calls == before + 6


def test_names_for_one_integer():
    datatype = [MPI.LONG, MPI.INT64_T, MPI.LONG_LONG][rank % 3]
    same(lambda c, x: c.Allreduce(None, [x, datatype]), values(3, "i8"))


@pytest.mark.parametrize("n", [2, 40_000])
@pytest.mark.parametrize("odd", [0, last])
def test_a_derived_datatype_on_one_rank(n, odd, monkeypatch):
    monkeypatch.setattr(_memory, "MOST_BYTES", 100_000)
    doubles = MPI.DOUBLE
    derived = [
        doubles.Create_vector(n, 1, 2).Create_resized(0, 16 * n),
        doubles.Create_indexed([n - 1, 1], [1, 0]),  # no gaps, but out of order
        doubles.Create_contiguous(n),
    ]
    x, whole = np.arange(2.0 * n) + rank, -np.arange(2.0 * n * size)
    for datatype in derived:
        block = (1, datatype.Commit()) if rank == odd else (n, doubles)
        same(lambda c, x, b=block: c.Bcast([x, *b]), x)
        same(lambda c, x, w, b=block: c.Gather([x, *b], [w, *b]), x, whole)
        same(lambda c, x, w, b=block: c.Scatter([w, *b], [x, *b]), x, whole)
        same(lambda c, w, b=block: c.Allgather(MPI.IN_PLACE, [w, *b]), whole)
        datatype.Free()


def test_absolute_addresses_and_structs():
    def call(c, number, pairs):
        datatype = MPI.Datatype.Create_struct(
            [1, 2], [MPI.Get_address(number), MPI.Get_address(pairs)], [MPI.INT, MPI.DOUBLE_INT]
        )
        c.Bcast([MPI.BOTTOM, 1, datatype.Commit()])
        datatype.Free()

    pairs = np.array([(rank, 1), (2, rank)], np.dtype("f8,i4", align=True))
    same(call, np.array([rank], "i4"), pairs)


def test_no_buffer_at_all():
    same(lambda c: c.Bcast([None, MPI.BYTE]))
    same(lambda c: c.Allreduce([None, 0, MPI.INT], [None, 0, MPI.INT]))
    spec = list(range(size))
    same(lambda c, x, w: c.Gatherv(x if rank else [None, "d"], [w, spec]), values(rank), values(9))


def test_read_only_sources():
    with mmap.mmap(-1, 1 << 20, access=mmap.ACCESS_READ) as zeros:
        same(lambda c, x: c.Bcast(x if rank else zeros), values(1 << 20, "u1"))
    same(lambda c, y: c.Allreduce(bytes([rank, 4]), y, MPI.BOR), values(2, "u1"))


def test_room_that_differs_from_what_is_sent():
    room = np.full(9, -1.0)
    comm.Scatterv([np.arange(7.0 * size), [7] * size], room)
    assert room.tolist() == [*range(7 * rank, 7 * rank + 7), -1, -1]
    if rank == 0:
        comm.Bcast(np.ones(9))
    else:
        with pytest.raises(MPI.Exception) as caught:
            comm.Bcast(room[:8])
        assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE and room[8] == -1
    for n in (1, 50):
        room = np.full(n * size + 1, -1.0)
        with pytest.raises(MPI.Exception) as caught:
            comm.Alltoall(np.ones((n + 1) * size), room[:-1])
        assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE and room[-1] == -1


def test_buffers_that_overlap():
    x = np.arange(9001.0)
    comm.Allreduce(x[:-1], x[1:])
    assert np.array_equal(x[1:], np.arange(9000) * size)
    x = np.arange(9000.0 * size)
    comm.Allgather(x[1:9001], x)
    assert np.array_equal(x, np.tile(np.arange(1, 9001), size))


def test_what_is_left_to_mpi():
    def keep_first(a, b, datatype):
        b[:] = a

    op = MPI.Op.Create(keep_first, commute=False)
    same(lambda c, x: c.Allreduce(MPI.IN_PLACE, x, op), values(5), ours=False)
    op.Free()
    same(lambda c, x: c.Allreduce(MPI.IN_PLACE, x, MPI.LAND), values(9, "i4"), ours=False)
    pairs = np.array([(rank % 2, rank)], "i4")
    same(lambda c, x: c.Allreduce(None, [x, MPI.INT_INT], MPI.MAXLOC), pairs, ours=False)
    same(lambda c, x: c.Iallreduce(MPI.IN_PLACE, x).Wait(), values(5), ours=False)


BAD_CALLS = [
    lambda c: c.Allreduce(np.ones(3), np.ones(4)),
    lambda c: c.Allreduce(np.ones(3, "l"), np.ones(3, "d")),
    lambda c: c.Allreduce(None, np.ones(8)[::2]),
    lambda c: c.Allreduce(None, np.ones(3, ">f8")),
    lambda c: c.Allreduce(None, np.ones(3, object)),
    lambda c: c.Allreduce(None, b"read-only"),
    lambda c: c.Allreduce(None, np.broadcast_to(1.0, 1)),
    lambda c: c.Allreduce(None, np.ones(3), "sum"),
    lambda c: c.Allreduce(3, 4),
    lambda c: c.Bcast([np.ones(3)]),
    lambda c: c.Bcast([np.ones(3), -1]),
    lambda c: c.Bcast([np.ones(3), (1, 4)]),
    lambda c: c.Bcast([None, 1, MPI.INT]),
    lambda c: c.Bcast([bytearray(9), MPI.DOUBLE]),
    lambda c: c.Bcast(np.ones(3), size),
    lambda c: c.Allgather(np.ones(1), np.ones(size + 1)),
    lambda c: c.Allgatherv(np.ones(1), [np.ones(size), [1] * (size + 1)]),
    lambda c: c.Alltoall(np.ones(size + 1), np.ones(size)),
    lambda c: c.Alltoallv(None, [np.ones(size), [1] * (size + 1)]),
    lambda c: c.Alltoallw(None, [np.ones(size), [MPI.DOUBLE] * (size + 1)]),
    lambda c: c.Alltoallw(None, [np.ones(size), ["d"] * size]),
    lambda c: c.Alltoallw(None, [np.ones(size), [1] * size, None, [MPI.DOUBLE] * size]),
    lambda c: c.Exscan(np.ones(3), np.ones(4)),
    lambda c: c.alltoall([1] * (size + 1)),
    lambda c: c.Reduce_scatter(np.ones(size), np.ones(2), [1] * size),
    lambda c: c.Reduce_scatter_block(np.ones(size), np.ones(2)),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_a_bad_call_raises_as_in_mpi4py_and_disturbs_nobody(call):
    if rank == 0:
        with pytest.raises(Exception) as expected:
            call(bare)
        with taking(False), pytest.raises(expected.type) as caught:
            call(comm)
        assert expected.type is MPI.Exception or str(caught.value) == str(expected.value)
    with taking(True):
        comm.Barrier()
