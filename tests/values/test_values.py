"""Serialising, owners and dict building, in one process."""

import collections
import contextlib
import enum
import fractions
import gc
import operator
import pickle
import random
import sys
import types
import weakref

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import pycollective as pc
from pycollective._values import _columns, _keys, _wire
from tests.processes import free_address, run
from tests.serial import assert_same

Point = collections.namedtuple("Point", "x y")
Color = enum.IntEnum("Color", "RED")

ATOMS = [
    *(
        None,
        True,
        0,
        -1,
        2**63,
        -(2**200),
        0.5,
        float("nan"),
        1j,
        "",
        "é\ud800",
        b"",
        b"x" * 70_000,
    ),
    *(bytearray(b"ab"), range(3), slice(None, 2), frozenset({1, (2,)}), {3.5}),
    *(
        np.float16(1),
        np.int8(-1),
        np.True_,
        np.datetime64("2020-01-01"),
        np.str_("a"),
        ml_dtypes.bfloat16(2),
    ),
    *(
        np.empty((0, 2)),
        np.array(1),
        np.eye(3)[::2],
        np.ones(2, ">f4"),
        np.array([[1, "a"]], object),
    ),
    *(np.zeros(2, "i1,(2,)f8"), np.ones(2, ml_dtypes.float8_e4m3fn), pc.Sparse([2, 1], [1.0, 2.0])),
    *([f"word{i}" for i in range(150)], ["é", *"a" * 150], ["a" * 256] * 150),
]


def draw(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(ATOMS)
    items = [draw(rng, depth - 1) for _ in range(rng.randrange(4))]
    pairs = dict(zip([(1, "a"), None, 2.5], items, strict=False))
    mappings = [
        pairs,
        collections.OrderedDict(pairs),
        collections.Counter(pairs),
        collections.defaultdict(list, pairs),
    ]
    return rng.choice([items, tuple(items), *mappings])


def test_lists_of_numbers_keep_their_values_and_types():
    edges = [
        sign * 2**bits + step for bits in (7, 15, 31, 63) for sign in (1, -1) for step in (-1, 0)
    ]
    for odd in (*edges, True, None, 0.5, np.int64(1), Color.RED, -0.0, float("nan")):
        for x in ([1] * 50 + [odd], [odd] + [2.0] * 50, [odd] * 50):
            assert repr(_wire.decode(True, _wire.encode(True, x))) == repr(x)
    assert _wire.encode(False, list(range(1000))).size < 2100


def test_small_values_on_both_sides_of_their_limits():
    atoms = [None, True, False, 0, 255, 256, -1, 2**63 - 1, 2**63, -0.0, "", "é", "a\0"]
    values = [{atom: [atom, (atom,)], "b": {}} for atom in atoms]
    values += [[[] for _ in range(n)] for n in (7, 8)] + [(1,) * n for n in (16, 17, 256)]
    values += [["a" * 255, "b" * n, last] for n in range(240, 258) for last in (None, 1.5, "c")]
    for x in values:
        encoded = _wire.encode(False, x)
        assert repr(_wire.decode(False, encoded)) == repr(x)
        encoded[:8].view(np.uint64)[0] -= 1
        with pytest.raises(ValueError):
            _wire.decode(False, encoded[:-1])


def test_exact_types_without_pickle():
    rng = random.Random(0)
    for x in [*ATOMS, *(draw(rng, 4) for _ in range(300))]:
        assert_same(_wire.decode(False, _wire.encode(False, x)), x)


@pytest.mark.parametrize(
    "x", [Point(1, 2), Color.RED, [collections.deque([1])], np.ma.ones(2)], ids=repr
)
def test_the_rest_needs_pickle_at_both_ends(x, monkeypatch):
    encoded = _wire.encode(True, x)
    assert_same(_wire.decode(True, encoded), x)
    monkeypatch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("it was unpickled"))
    with pytest.raises(TypeError, match="allow_pickle=False"):
        _wire.encode(False, x)
    with pytest.raises(TypeError, match="allow_pickle=False"):
        _wire.decode(False, encoded)


def test_a_rank_without_pickle_refuses_a_peers():
    def rank(world, address):
        comm = pc.connect(address, 2, world.rank, "token", allow_pickle=world.rank == 0)
        with pytest.raises(
            pc.PeerError if comm.rank == 0 else TypeError, match="allow_pickle=False"
        ):
            comm.broadcast(collections.deque())
            comm.barrier()
        with contextlib.suppress(pc.PeerError):
            comm.close()

    pc.run(rank, 2, (free_address(),))


def test_what_needs_pickle_is_refused_before_the_call_begins():
    def rank(comm):
        for call in (
            lambda: comm.allreduce({Point(1, 2): 1}),
            lambda: comm.allreduce({(Color.RED,): np.ones(2)}),
            lambda: comm.reduce_scatter(dict.fromkeys([*range(50), Color.RED, Point(1, 2)], 1)),
            lambda: comm.allreduce(fractions.Fraction(1, 3)),
            lambda: comm.scan((1, fractions.Fraction(1, 3))),
            lambda: comm.split(Color.RED),
        ):
            with pytest.raises(TypeError, match="allow_pickle=False"):
                call()
            assert comm.allreduce(1) == 2

    pc.run(rank, 2, allow_pickle=False)


def round_trip(x, allow_pickle=True):
    return _wire.decode(allow_pickle, _wire.encode(allow_pickle, x))


def test_a_value_is_the_size_of_one_pickle():
    parent = types.SimpleNamespace(table=list(range(5000)))
    nodes = [types.SimpleNamespace(parent=parent, number=i) for i in range(1000)]
    for x in (nodes, dict(enumerate(nodes)), [(node,) for node in nodes]):
        assert len(_wire.encode(True, x)) < len(pickle.dumps(x, 5)) + 100


@pytest.mark.parametrize("extra", [None, Color.RED, lambda: 0], ids=["plain", "object", "lambda"])
def test_what_is_held_twice_arrives_once(extra):
    words = [f"word{i}" for i in range(150)]
    parts = [[1], {2: 3}, {4}, np.ones(9000), bytearray(9000), "é" * 9000, b"a" * 9000, words]
    parts += [collections.Counter("a"), pc.Sparse([1], [2]), np.array([[]] * 2 + [1], object)]
    x = [parts[:], {"again": tuple(parts)}, extra]
    first, again, _ = round_trip(x, extra is not None)
    assert_same(first, parts)
    assert all(map(operator.is_, first, again["again"]))
    assert len(_wire.encode(True, x)) < len(_wire.encode(True, [parts, extra])) + 200


def test_objects_share_with_the_containers_around_them():
    weights, nodes = np.ones((300, 300)).T, []
    weights.flags.writeable = False
    nodes.append(types.SimpleNamespace(siblings=nodes, weights=weights))
    encoded = _wire.encode(True, {"nodes": nodes, "weights": weights})
    x = _wire.decode(True, encoded)
    assert x["nodes"][0].siblings is x["nodes"] and x["nodes"][0].weights is x["weights"]
    assert np.shares_memory(x["weights"], encoded) and x["weights"].flags.writeable
    assert len(encoded) < weights.nbytes + 500


def test_a_lambda_does_not_make_its_neighbours_go_by_value():
    code = """
import pickle
from pycollective._values import _wire
class Node: pass
encoded = _wire.encode(True, [Node(), lambda: 7])
class Node: pass  # as on another rank
node, function = _wire.decode(True, encoded)
assert type(node) is Node and function() == 7
"""
    assert run([sys.executable, "-c", code]).returncode == 0


def test_threads_share_no_packer():
    code = """
import sys
import pycollective as pc
sys.setswitchinterval(1e-6)
def work(comm):
    with comm.split(comm.rank) as own:
        for i in range(300):
            x = [comm.rank, {"call": i}, *range(50)]
            assert own.broadcast(x) == x
pc.init().run_threads(work, 4)
"""
    assert run([sys.executable, "-c", code], {"MSGPACK_PUREPYTHON": "1"}).returncode == 0


def test_quantities_keep_their_units():
    pytest.importorskip("astropy")

    def rank(comm):
        from astropy import units

        x = np.ones(2) * (units.m if comm.rank else units.km)
        for value in (x, x[0], (1, x), {"distance": x}):
            with pytest.raises(TypeError, match=r"Quantity.*a function.*in a unit"):
                comm.allreduce(value)
        assert comm.allreduce({0: x}, operator.add)[0].to_value("m") == pytest.approx([1001] * 2)
        assert comm.scatter(x).to_value("m").tolist() == [1000]
        assert [one.unit for one in comm.allgather(x)] == [units.km, units.m]

    pc.run(rank, 2)


def test_a_pickles_large_buffers_are_not_copied_on_arrival():
    encoded = _wire.encode(True, Point(np.ones(100_000), 0))
    assert np.shares_memory(_wire.decode(True, encoded).x, encoded)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_damaged_bytes_are_an_error_or_a_value():
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        encoded = _wire.encode(False, draw(rng, 2))
        for _ in range(2):
            encoded[rng.randrange(min(len(encoded), 120))] = rng.randrange(256)
        try:
            _wire.decode(False, encoded[: rng.choice([None, None, 5, 20])])
        except Exception:
            refused += 1
    assert 1000 < refused < 3000


def test_nesting_is_limited():
    loop, deep = [], Point(0, 0)
    loop += [loop, loop]
    for _ in range(200_000):  # Python 3.14 pickles as deep as the stack allows
        deep = Point(deep, 0)
    tall = shared = [[[]]]
    for _ in range(197):
        tall = [tall]
    for x in (loop, deep, [shared, tall]):
        with pytest.raises(ValueError, match="nested"):
            _wire.encode(True, x)


@pytest.mark.parametrize(
    ("x", "hint"), [(pd.Series([1.0]), "to_numpy"), (scipy.sparse.eye_array(2), "toarray")]
)
def test_sums_that_could_be_read_two_ways_are_refused(x, hint):
    with pytest.raises(TypeError, match=hint):
        pc.init().allreduce(x)


def test_equal_keys_have_one_owner():
    for forms in [
        (
            1,
            1.0,
            True,
            np.int8(1),
            np.float16(1),
            np.True_,
            np.longdouble(1),
            np.complex64(1),
            Color.RED,
        ),
        (0, -0.0),
        (2**70, 2.0**70),
        (2**63, np.uint64(2**63)),
        (0.5, np.float32(0.5)),
        ("é", np.str_("é")),
        ((1, (b"a",)), Point(1.0, (np.bytes_(b"a"),))),
        (np.datetime64("2020-01-01"), np.datetime64("2020-01-01T00:00")),
    ]:
        assert len({_keys.owner(key, 1_000_003) for key in forms}) == 1, forms


def test_owners_are_spread_evenly():
    for keys in (range(0, 80_000, 8), map("key{}".format, range(10_000))):
        assert np.bincount([_keys.owner(key, 8) for key in keys]).min() > 1100


def test_results_do_not_depend_on_the_hash_seed():
    code = (
        "import pycollective as pc; print(pc.run(lambda c: (c.allreduce(x := {(f'k{i}', None): 1 "
        "for i in range(c.rank * 9, 60)}), c.reduce_scatter(x), c.owner(b'a')), 3))"
    )
    outputs = {
        run([sys.executable, "-c", code], {"PYTHONHASHSEED": seed}).stdout
        for seed in ("1", "random")
    }
    assert len(outputs) == 1


@pytest.mark.parametrize(
    "make", [str, int, lambda i: (i, i) if i % 1000 == 999 else str(i) if i % 2 else -i]
)
def test_large_dicts_are_built_soundly(make):
    keys = [make(i) for i in range(100_000)]
    expected = dict(zip(keys, range(100_000), strict=True))
    template = _columns.build(keys, [None] * len(keys))
    for built in (
        _columns.build(keys, np.arange(100_000)),
        _columns.build(keys, np.arange(100_000), template),
    ):
        assert expected == built and list(built) == keys
        assert all(built.pop(key) == expected[key] for key in keys[::3])
        built.update(expected)
        assert built == expected and "absent" not in built
    assert set(template.values()) == {None}


def test_cycles_through_a_built_dict_are_collected():
    keys = list(map(str, range(60_000)))
    for template in (None, dict.fromkeys(keys)):
        holder = collections.UserList()
        holder.append(_columns.build(keys, [*[1.0] * 59_999, holder], template))
        alive = weakref.ref(holder)
        del holder
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize(
    ("indices", "values", "error"),
    [
        ([0.5], [1], TypeError),
        ([1, 2], [1], ValueError),
        ([[1]], [[1]], ValueError),
        ([1], ["a"], TypeError),
        (np.array([2**63], "u8"), [1], ValueError),
    ],
)
def test_bad_sparse(indices, values, error):
    with pytest.raises(error):
        pc.Sparse(indices, values)
