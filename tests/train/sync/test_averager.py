"""ParameterAverager, against the same rounds worked out in one process."""

import numpy as np
import pytest

import pycollective as pc
from pycollective import train

STEPS = (7, 0, 4)
CASES = {
    "mean": {},
    "nesterov": {"outer_lr": 0.7, "outer_momentum": 0.9},
    "float16": {"compress": "float16"},
}


def update(w, rank):
    w -= 0.1 * (w - 1000 - np.arange(w.size).reshape(w.shape) / 100 - rank)


def job(comm):
    results = {}
    for name, options in CASES.items():
        params = [np.full((300, 2), 1000.0 + comm.rank).T, np.full(3, 1000, np.float32)]
        averager = train.ParameterAverager(params, comm, every=3, **options)
        before = comm.stats()
        for _ in range(2):
            for _ in range(STEPS[comm.rank]):
                update(params[0], comm.rank)
                update(params[1], comm.rank)
                averager.step(comm.rank + 1)
            averager.finish()
        after = comm.stats()
        results[name] = params, after.calls - before.calls, after.bytes_sent - before.bytes_sent
    with pytest.raises(pc.MismatchError, match=r"params\[0\]='float64\[2, 3\]'"):
        train.ParameterAverager([np.zeros((3, 2) if comm.rank else (2, 3))], comm)
    with pytest.raises(TypeError, match="array of floats"):
        train.ParameterAverager([np.zeros(2, int if comm.rank else float)], comm)
    results["small beside large"] = small_beside_large(comm)
    results["rebinding"] = {name: outcome(comm, loop) for name, loop in LOOPS.items()}
    results["restored"] = {kind: restored(comm, kind) for kind in (None, "int8")}
    return results


def restored(comm, compress):
    """Returns the weights of an unbroken run, and of one that is saved and loaded halfway."""

    def rounds(state, count):
        w = np.full((300, 2), 0.0 if state else 1000.0)
        options = {"every": 2, "compress": compress, **CASES["nesterov"]}
        averager = train.ParameterAverager([w], comm, **options)
        if state:
            averager.load_state_dict(state)
        for _ in range(2 * count):
            update(w, comm.rank)
            averager.step()
        saved = averager.state_dict()
        update(w, comm.rank)
        with pytest.raises(ValueError, match="what state_dict returned"):
            averager.load_state_dict({} if comm.rank else saved)
        averager.finish()  # which must not show in what was saved
        return saved

    return rounds(None, 6)["parameters"], rounds(rounds(None, 3), 3)["parameters"]


def small_beside_large(comm):
    """Each round's change of the odd values is far less than half a step of int8."""
    w = np.zeros(1000)
    averager = train.ParameterAverager([w], comm, compress="int8")
    for _ in range(200):
        w += np.resize([1, 0.001], 1000)
        averager.step(comm.rank + 1)
    return w


def rebinds(comm, steps=5, on=(0, 1, 2)):
    w, b = np.zeros(2), np.zeros(1)
    averager = train.ParameterAverager([b, w], comm, every=2)
    for _ in range(steps):
        b -= 1
        w -= 1
        w = w.clip(-9, 9) if comm.rank in on else w
        averager.step()
    averager.finish()
    return w[0]


def never_changes(comm, steps, finish):
    params = [np.zeros(2)]
    averager, w = train.ParameterAverager(params, comm, every=2), params[0]
    for _ in range(steps):
        w = w - 1
        averager.step()
    if finish:
        averager.finish()


def replaces(comm, params, given, key):
    averager = train.ParameterAverager(given, comm, every=2)
    for _ in range(4):
        params[0] -= 1
        params[key] = params[key] - 1
        averager.step()


def hands_over(comm):
    """The arrays are dropped after their last update, and before `finish`."""

    def work():
        w = np.zeros(2)
        averager = train.ParameterAverager([w], comm, every=2)
        w -= 1
        averager.step()
        return averager

    return work().finish()


def pauses(comm):
    """A warm-up, a rank with no rows, frozen arrays, a view, and an epoch without a change."""
    w, frozen = np.zeros(2), np.ones(2)
    averager = train.ParameterAverager([frozen, w[:1], np.ones(1)], comm)
    averager.finish()
    for rates in ([0] * 20 + [1], [0] * 200):
        for rate in rates if comm.rank else ():
            w -= rate
            averager.step()
        averager.finish()
    return w[0]


LOOPS = {
    "one array": rebinds,
    "one rank": lambda comm: rebinds(comm, on=[2]),
    "no rank": lambda comm: rebinds(comm, on=[]),
    "short": lambda comm: never_changes(comm, STEPS[comm.rank], finish=True),
    "endless": lambda comm: never_changes(comm, 1000, finish=False),
    "list": lambda comm: replaces(comm, p := [np.zeros(1), np.zeros(2)], p, 1),
    "dict": lambda comm: replaces(comm, p := {0: np.zeros(1), "w": np.zeros(2)}, p.values(), "w"),
    "hands over": hands_over,
    "pauses": pauses,
}


def outcome(comm, loop):
    try:
        return loop(comm)
    except ValueError as error:
        return str(error).partition(". An update must change the arrays in place")[0]


def serial(shape, outer_lr=1, outer_momentum=0, compress=None):
    w, velocity = np.full(shape, 1000.0), 0
    for done in (0, 3, 6) * 2:
        steps = np.clip(np.array(STEPS) - done, 0, 3)
        copies = [w.copy() for _ in STEPS]
        for rank in np.repeat(range(3), steps):
            update(copies[rank], rank)
        change = np.average(copies, axis=0, weights=steps * [1, 2, 3]) - w
        velocity = outer_momentum * velocity + change
        w = w + outer_lr * (change + outer_momentum * velocity)
    return w


@pytest.fixture(scope="module")
def ranks():
    return pc.run(job, 3, timeout=60)


@pytest.mark.parametrize("name", CASES)
def test_uneven_ranks_get_the_weighted_mean_in_one_call_a_round(ranks, name):
    wide, narrow = ranks[0][name][0]
    bound = 0.01 if name == "float16" else 1e-9
    np.testing.assert_allclose(wide, serial((2, 300), **CASES[name]), rtol=0, atol=bound)
    np.testing.assert_allclose(narrow, serial(3, **CASES[name]), rtol=0, atol=0.01)
    for results in ranks:
        params, calls, _ = results[name]
        assert calls == 6 and (params[0] == wide).all() and (params[1] == narrow).all()


def test_a_loop_that_rebinds_its_arrays_raises_on_every_rank(ranks):
    expected = {
        "one array": "ParameterAverager: rank 0 no longer holds params[1]",
        "one rank": "ParameterAverager: rank 2 no longer holds params[1]",
        "no rank": -5,
        "short": "ParameterAverager: no step has changed any of params",
        "endless": "ParameterAverager: no step has changed any of params",
        "list": "ParameterAverager: rank 0 no longer holds params[1]",
        "dict": "ParameterAverager: rank 0 no longer holds params[1]",
        "hands over": None,
        "pauses": -1,
    }
    assert [results["rebinding"] for results in ranks] == [expected] * 3


def test_compression_sends_less(ranks):
    assert ranks[0]["float16"][2] < ranks[0]["mean"][2]


def test_int8_carries_its_rounding_error_over(ranks):
    w = ranks[0]["small beside large"]
    np.testing.assert_allclose(w, np.resize([200, 0.2], 1000), atol=0.03)
    assert all(np.array_equal(results["small beside large"], w) for results in ranks)


@pytest.mark.parametrize("compress", [None, "int8"])
def test_a_loaded_state_goes_on_to_the_same_bits(ranks, compress):
    for rank in ranks:
        assert np.array_equal(*rank["restored"][compress])


def test_a_state_is_loaded_from_a_file_and_only_where_it_fits(tmp_path):
    w = np.zeros((2, 3))
    averager = train.ParameterAverager([w], None, outer_momentum=0.5)
    w += 1
    averager.step()
    np.savez(tmp_path / "state.npz", **averager.state_dict())
    with np.load(tmp_path / "state.npz") as state:
        other = np.zeros((2, 3))
        with pytest.raises(ValueError, match="other shapes"):
            train.ParameterAverager([other.T], None, outer_momentum=0.5).load_state_dict(state)
        with pytest.raises(ValueError, match="outer_momentum=0 would drop"):
            train.ParameterAverager([other], None).load_state_dict(state)
        assert not other.any()
        train.ParameterAverager([other], None, outer_momentum=0.5).load_state_dict(state)
    assert (other == 1.5).all()
