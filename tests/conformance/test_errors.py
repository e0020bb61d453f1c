import collections
import threading

import numpy as np
import pytest

import pycollective as pc

X = np.ones(4)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def key(depth):
    return (key(depth - 1),) if depth else 0


class Frozen(dict):
    def clear(self):
        raise TypeError("It is frozen.")


def local_key():
    class Key(str):
        def __reduce__(self):
            raise TypeError("no")

    return Key("a")


REFUSALS = [
    (lambda c: c.allreduce([1.0]), TypeError, r"a list, which takes 'concat'.*np\.array"),
    (lambda c: c.allreduce(np.ones(2, bool)), TypeError, "astype"),
    (lambda c: c.allreduce(np.True_, "prod"), TypeError, "bool"),
    (lambda c: c.allreduce(np.ma.ones(2)), TypeError, "filled"),
    (lambda c: c.allreduce(np.array(["a"])), TypeError, "<U1"),
    (lambda c: c.allreduce(X, "xor"), TypeError, "float64"),
    (lambda c: c.allreduce(1.5, "and"), TypeError, "float"),
    (lambda c: c.allreduce((1, 2), "max"), TypeError, "op=max"),
    (lambda c: c.allreduce({"a": [1]}), TypeError, "Under the key 'a'"),
    (lambda c: c.allreduce({frozenset(): 1}), TypeError, "key cannot be a frozenset"),
    (lambda c: c.allreduce({1}), TypeError, "union"),
    (lambda c: c.allreduce(None), TypeError, "NoneType"),
    (lambda c: c.allreduce(pc.Sparse([1], [1]), "max"), TypeError, "'sum', 'mean'"),
    (lambda c: c.allreduce(X, "avg"), ValueError, "'mean'"),
    (lambda c: c.allreduce(X, algorithm="chain"), ValueError, "'ring'"),
    (lambda c: c.allreduce(X, max, algorithm="ring"), ValueError, "rank order"),
    (lambda c: c.allreduce(X, compress="zip"), ValueError, "'lz4'"),
    (lambda c: c.allreduce(X, "max", compress="float16"), ValueError, "lossy"),
    (lambda c: c.allreduce(np.arange(3), compress="float16"), TypeError, "float array"),
    (lambda c: c.broadcast(X, compress="bfloat16"), ValueError, "lossy"),
    (lambda c: c.allreduce(X, out=np.ones(4, "f4")), ValueError, r"float32\[4\]"),
    (lambda c: c.allreduce(X, out=[0] * 4), TypeError, "list"),
    (lambda c: c.allreduce(X, out=np.broadcast_to(0.0, 4)), ValueError, "read-only"),
    (lambda c: c.allgather(X, out=np.ones(3)), ValueError, "exact dtype and shape"),
    (lambda c: c.broadcast(X, out=np.ones(3)), ValueError, "exact dtype and shape"),
    (lambda c: c.reduce(X, root=c.size), ValueError, "not a rank"),
    (lambda c: c.gather(X, root="0"), TypeError, "integer"),
    (lambda c: c.reduce_scatter(1.0), TypeError, "cannot be split"),
    (lambda c: c.reduce_scatter(X, counts=[9] * c.size), ValueError, "add up"),
    (lambda c: c.scatter("text"), TypeError, "cannot be split"),
    (lambda c: c.scatter([0] * (c.size + 1)), ValueError, "one item for each"),
    (lambda c: c.alltoall([0] * (c.size + 1)), ValueError, "one item for each"),
    (lambda c: c.alltoall({}), TypeError, "an array, or a list"),
    (lambda c: c.alltoall(np.array(1)), TypeError, "0-d"),
    (lambda c: c.alltoall(np.ma.ones(4)), TypeError, "a slice of it for each rank"),
    (lambda c: c.alltoall(X, counts=[9] * c.size), ValueError, "add up"),
    (lambda c: c.alltoall(X, counts=[5, -1, *[0] * (c.size - 2)]), ValueError, "negative"),
    (lambda c: c.alltoall(X, counts=[0.5] * c.size), TypeError, "integers"),
    (lambda c: c.alltoall([0] * c.size, counts=[1] * c.size), TypeError, "x is a list"),
    (lambda c: c.alltoall(X, out=np.ones(99)), ValueError, "exact dtype and shape"),
    (lambda c: c.alltoall(X, out=[0] * 4), TypeError, "list"),
    (lambda c: c.alltoall(X, compress="float16"), ValueError, "lossy"),
    (lambda c: c.allgather(X, out=np.ones((c.size, 3))), ValueError, r"is float64\[\d, 4\]"),
    (lambda c: c.scan(X, exclusive="no"), TypeError, "True or False"),
    (lambda c: c.broadcast(threading.Lock()), TypeError, "cannot be pickled"),
    (lambda c: c.allreduce({1: threading.Lock()}, "first"), TypeError, "cannot be pickled"),
    (lambda c: c.allgather(nested(201)), ValueError, "more than 200 levels"),
    (lambda c: c.split([]), TypeError, "list"),
    (lambda c: c.split(key(200)), ValueError, "more than 200 levels"),
    (lambda c: c.allreduce({key(200): 1}), ValueError, "more than 200 levels"),
    (lambda c: c.allreduce(({key(200): X},)), ValueError, "more than 200 levels"),
    (lambda c: c.scan({key(200): [1]}, "first"), ValueError, "more than 200 levels"),
    (lambda c: c.allreduce({1: {key(199): 1}}), ValueError, "more than 200 levels"),
    (lambda c: c.allreduce({(1, local_key()): 1}), TypeError, "cannot be pickled"),
    (lambda c: c.allreduce(Frozen(a=1)), TypeError, "frozen"),
    (lambda c: c.reduce_scatter(X, "concat", counts=[9] * c.size), ValueError, "add up"),
    (
        lambda c: c.reduce_scatter(np.array(["a"]), lambda a, b: a, counts=[2] * c.size),
        ValueError,
        "add up",
    ),
]


def test_a_refusal_on_every_rank_leaves_the_communicator_usable(comm):
    for call, error, text in REFUSALS:
        with pytest.raises(error, match=text):
            call(comm)
        assert comm.allreduce(1) == comm.size


def test_the_deepest_value_allowed(comm):
    deep = 1
    for _ in range(200):
        deep = {"in": deep}
    assert comm.allreduce(deep, "max") == comm.broadcast(deep) == deep
    for make in (dict, collections.Counter):
        for others in (0, 50):
            x = make(dict.fromkeys([key(199), *range(others)], 1))
            assert comm.allreduce(x, "max") == comm.scan(x, "max") == x


def raised_by(comm, call):
    """What ends a call and the next one on a new communicator, which must then refuse all calls."""
    if comm.size == 1:
        pytest.skip("it takes two ranks to disagree")
    with comm.split(0) as sub:
        with pytest.raises(pc.CollectiveError) as caught:
            call(sub, sub.rank == sub.size - 1)
            sub.barrier()
        with pytest.raises(pc.CollectiveError):
            sub.broadcast(1)
    assert comm.allreduce(1) == comm.size
    return caught.value


MISMATCHES = {
    "dtype": (
        lambda c, odd: c.allreduce(X.astype("i8") if odd else X),
        r"float64\[4\].*int64\[4\]",
    ),
    "shape": (lambda c, odd: c.allreduce(X.reshape(2, 2) if odd else X), r"\[4\].*\[2, 2\]"),
    "far sizes": (lambda c, odd: c.allreduce(np.ones(400_000 if odd else 1)), r"\[1\].*\[400000\]"),
    "op": (lambda c, odd: c.allreduce(X, "max" if odd else "sum"), "'sum'.*'max'"),
    "collective": (lambda c, odd: (c.allgather if odd else c.allreduce)(X), "allreduce.*allgather"),
    "two roots": (lambda c, odd: c.broadcast(X, root=c.rank * odd), "root=0.*root="),
    "no root": (lambda c, odd: c.broadcast(X, root=0 if odd else c.size - 1), "root=.*root=0"),
    "kind": (lambda c, odd: c.allreduce({} if odd else 1), "a number.*a dict"),
    "tuple": (lambda c, odd: c.allreduce((1, X[odd:])), r"\(a number, float64\[4\]\)"),
    "algorithm": (lambda c, odd: c.allreduce(X, algorithm="native" if odd else None), "'native'"),
    "compression": (lambda c, odd: c.allreduce(X, compress="lz4" if odd else None), "'lz4'"),
    "counts": (
        lambda c, odd: c.reduce_scatter(X, counts=np.eye(c.size, dtype=int)[0 + odd] * 4),
        "counts",
    ),
    "rows": (lambda c, odd: c.alltoall(X.reshape(2, 2) if odd else X), r"\[:\].*\[:, 2\]"),
    "rows or items": (lambda c, odd: c.alltoall([0] * c.size if odd else X), r"\[:\].*a list"),
    "exclusive": (lambda c, odd: c.scan(X, exclusive=odd), "exclusive=True"),
    "mean keys": (lambda c, odd: c.allreduce({"a": 1.0, odd: 1.0}, "mean"), "only some ranks have"),
    "per key": (lambda c, odd: c.allreduce({"a": X[odd:]}), r"under the key 'a'.*\[4\].*\[3\]"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_mismatch(comm, name):
    call, text = MISMATCHES[name]
    with pytest.raises(pc.MismatchError, match=text):
        raise raised_by(comm, call)


def test_ranks_that_need_nothing_raise_by_their_next_call(comm):
    def call(sub, odd):
        for _ in range(2):
            sub.broadcast(1, root=sub.rank)
        pytest.fail("the second call returned")

    assert isinstance(raised_by(comm, call), pc.MismatchError)


def test_one_rank_refuses(comm):
    def call(sub, odd):
        if odd:
            with pytest.raises(ValueError, match="unknown"):
                sub.allreduce(X, "bogus")
        else:
            sub.allreduce(X)

    error = raised_by(comm, call)
    assert isinstance(error, pc.PeerError) and error.ranks == [comm.size - 1]
    assert "ValueError: op='bogus' is unknown" in str(error)


def test_the_root_refuses(comm):
    def call(sub, odd):
        if odd:
            with pytest.raises(TypeError):
                sub.scatter(1.5, root=sub.rank)
        else:
            sub.scatter(None, root=sub.size - 1)

    assert "A number cannot be split" in str(raised_by(comm, call))


def test_an_op_raises(comm):
    def call(sub, odd):
        try:
            sub.allreduce([1], lambda a, b: 1 / 0)
        except ZeroDivisionError:
            sub.barrier()

    error = raised_by(comm, call)
    assert isinstance(error, pc.PeerError) and "ZeroDivisionError" in str(error)


@pytest.mark.parametrize("waiting_in", ["allreduce", "recv"])
def test_a_rank_leaves_early(comm, waiting_in):
    sub, last = comm.split(0), comm.size - 1
    if comm.rank != last:
        with pytest.raises(pc.PeerError, match=f"rank {last} closed its communicator") as caught:
            sub.allreduce(X) if waiting_in == "allreduce" else sub.recv(last)
        assert caught.value.ranks == [last]
    try:
        sub.close()
    except pc.PeerError:
        assert comm.rank == last
