"""minimize, against closed forms, SciPy and scikit-learn."""

import functools
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import ElasticNet

import pycollective as pc
from pycollective import train
from pycollective.train._optimize import lbfgs
from tests import processes

rng = np.random.default_rng(0)
X = rng.normal(size=(90, 20)) + rng.normal(size=(90, 1))
Y = X[:, :3] @ [3, -2, 1] + rng.normal(size=90)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-1.npz"


def squares(comm, y=Y):
    """Of several ranks, the last has no rows."""
    rows = np.array_split(np.arange(90), max(comm.size - 1, 1)) if comm else [slice(None)]
    own = [*rows, slice(0)][comm.rank if comm else 0]
    return lambda w: (((X[own] @ w - y[own]) ** 2).sum() / 2, (X[own] @ w - y[own]) @ X[own])


FLIPS = np.where(np.isin(np.arange(20), [1, 2]), -1, 1)
PENALTIES = {"none": {}, "l2": {"l2": 2.0}, "l1": {"l1": 1.0}, "l1 that holds zero": {"l1": 20.0}}
MISTAKES = {
    "two signs": lambda w, loss, gradient: (loss, gradient * FLIPS),
    "a mean gradient": lambda w, loss, gradient: (loss, gradient / 90),
    "a mean loss": lambda w, loss, gradient: (loss / 90, gradient),
    "a term left out": lambda w, loss, gradient: (loss + 5 * w @ w, gradient),
    "two signs, in float32": lambda w, loss, gradient: (np.float32(loss), gradient * FLIPS),
    "two signs, and a constant": lambda w, loss, gradient: (loss + 1e9, gradient * FLIPS),
}


def job(comm, unsharded):
    lbfgs.UNSHARDED_COORDINATES = unsharded
    fun, zeros, calls, results = squares(comm), np.zeros(20), [], {}

    def counted(w):
        calls.append(comm.stats().calls)
        return fun(w)

    def barrier(w):  # infinite on one rank, beyond a wall that the first step crosses
        if comm.rank == 1 and w[0] >= 0.5:
            return np.inf, np.full(1, np.nan)
        return (-np.log(0.5 - w[0]), 1 / (0.5 - w)) if comm.rank == 1 else (-5 * w[0], [-5.0])

    results["ridge"] = train.minimize(counted, zeros, comm, l2=2.0, tol=1e-10)
    results["lasso"] = train.minimize(fun, zeros, comm, l1=20.0, tol=1e-10)
    results["net"] = train.minimize(fun, zeros + comm.rank, comm, l1=20.0, l2=5.0, tol=1e-10)
    results["barrier"] = train.minimize(barrier, [0.0], comm)
    results["nan"] = train.minimize(lambda w: (np.nan if comm.rank else 0, w), zeros, comm)
    results["wrong"] = train.minimize(lambda w: (w @ w, -w), zeros + 1, comm)
    for name in ("two signs", "a mean gradient"):
        mistaken = MISTAKES[name]
        results[name] = train.minimize(lambda w, f=mistaken: f(w, *fun(w)), zeros, comm, l1=1.0)
    results["short"] = train.minimize(fun, zeros, comm, max_iter=2)
    with pytest.raises(pc.MismatchError, match="rank 1 has max_iter=2"):
        train.minimize(fun, zeros, comm, max_iter=1 + comm.rank)
    with pytest.raises(ValueError, match="l1 must be finite and not negative"):
        train.minimize(fun, zeros, comm, l1=-comm.rank)
    return results, set(np.diff(calls))


@pytest.fixture(scope="module", params=[0, 20], ids=["sharded", "unsharded"])
def unsharded(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(unsharded):
    return pc.run(job, 3, (unsharded,), timeout=60)


def test_l2_gives_the_closed_form(ranks):
    result = ranks[0][0]["ridge"]
    assert result.success
    np.testing.assert_allclose(
        result.x, np.linalg.solve(X.T @ X + 2 * np.eye(20), Y @ X), atol=1e-6
    )


@pytest.mark.parametrize(("name", "l2"), [("lasso", 0), ("net", 5)])
def test_l1_gives_scikit_learns_weights_and_zeros(ranks, name, l2):
    peer = ElasticNet((20 + l2) / 90, l1_ratio=20 / (20 + l2), fit_intercept=False, tol=1e-12)
    expected, result = peer.fit(X, Y).coef_, ranks[0][0][name]
    assert result.success and (expected == 0).sum() > 5
    np.testing.assert_allclose(result.x, expected, atol=1e-6)
    np.testing.assert_array_equal(result.x == 0, expected == 0)


def test_ranks_get_the_same_bits_with_few_calls_a_point(ranks, unsharded):
    for results, calls in ranks:
        assert calls == {1 if unsharded else 3}
        for name, result in results.items():
            first = ranks[0][0][name]
            assert (result.x.tobytes(), result.nit) == (first.x.tobytes(), first.nit)


def test_it_backs_off_from_an_infinite_loss(ranks):
    assert ranks[0][0]["barrier"].x == pytest.approx([0.4], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nan", "not finite"),
        ("wrong", "is wrong"),
        ("short", "max_iter=2"),
        ("two signs", "is wrong"),
        ("a mean gradient", "is wrong"),
    ],
)
def test_it_says_why_it_failed(ranks, name, cause):
    assert not ranks[0][0][name].success and cause in ranks[0][0][name].message


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("name", MISTAKES)
def test_a_wrong_gradient_is_named(name, penalty):
    def fun(w):
        return MISTAKES[name](w, *squares(None)(w))

    options = PENALTIES[penalty]
    if name == "a mean loss" and "l1" in options:
        options = {"l1": options["l1"] / 90}
    result = train.minimize(fun, np.zeros(20), None, **options, max_iter=10**4)
    assert not result.success and result.message.startswith("The gradient is wrong")


def single(w):
    errors = X.astype(np.float32) @ w.astype(np.float32) - Y.astype(np.float32)
    return errors @ errors / 2, errors @ X.astype(np.float32)


ROUGH = {
    "float64": squares(None),
    "float32": single,
    "mixed": lambda w: (float(single(w)[0]) + w @ w, single(w)[1] + 2 * w),
    "a constant": lambda w: (squares(None)(w)[0] + 1e9, squares(None)(w)[1]),
    "kinks": lambda w: (abs(X @ w - Y).sum(), np.sign(X @ w - Y) @ X),
    "ripples": lambda w: (
        (w - 3) @ (w - 3) + np.sin(40 * w).sum(),
        2 * w - 6 + 40 * np.cos(40 * w),
    ),
}


@pytest.mark.parametrize("penalty", ["none", "l2", "l1"])
@pytest.mark.parametrize("name", ROUGH)
def test_rounding_is_not_taken_for_a_wrong_gradient(name, penalty):
    x = np.zeros(20)
    for _ in range(2):  # the second time from the optimum
        result = train.minimize(ROUGH[name], x, None, **PENALTIES[penalty], tol=0, max_iter=10**4)
        assert result.success and "rounding" in result.message
        x = result.x


def test_a_killed_run_resumes_on_another_number_of_ranks(tmp_path):
    solve = functools.partial(train.minimize, l1=1.0, tol=1e-10, checkpoint=tmp_path / "state")

    def doomed(comm):
        import os

        solve(squares(comm), np.zeros(20), comm, callback=lambda r: r.nit == 6 and os._exit(1))

    def resumed(comm):
        seen = []
        return solve(squares(comm), np.zeros(20), comm, callback=seen.append), seen[0].nit

    with pytest.raises(pc.PeerError):
        pc.run(doomed, 2, timeout=60)
    result, first = pc.run(resumed, 3, timeout=60)[0]
    whole = train.minimize(squares(None), np.zeros(20), None, l1=1.0, tol=1e-10)
    assert first == 7 and result.fun == pytest.approx(whole.fun, rel=1e-12)
    with pytest.raises(ValueError, match="another problem"):
        solve(squares(None, Y + 1), np.zeros(20), None)
    (tmp_path / "state").write_text("notes")
    with pytest.raises(ValueError, match="not a pycollective checkpoint"):
        solve(squares(None), np.zeros(20), None)
    assert (tmp_path / "state").read_text() == "notes"


def test_a_checkpoint_of_version_1_opens(tmp_path):
    def fun(w):
        return (w - 1) ** 2 @ [1, 10, 100], 2 * (w - 1) * [1, 10, 100]

    path, seen = shutil.copy(FIXTURE, tmp_path), []
    result = train.minimize(fun, np.zeros(3), None, checkpoint=path, callback=seen.append)
    assert seen[0].nit == 3 and result.x == pytest.approx([1, 1, 1], abs=1e-4)


def test_it_needs_no_extra():
    code = """if True:
        import sys
        sys.modules.update(scipy=None, sklearn=None, threadpoolctl=None)
        import numpy as np
        from pycollective import train
        print(train.minimize(lambda w: ((w - 2) @ (w - 2), 2 * (w - 2)), [0.0], None).x)
        train.ParameterAverager([np.zeros(1)], None).finish()
        train.Ridge
    """
    done = processes.run([sys.executable, "-c", code], check=False)
    assert done.stdout == "[2.]\n" and "pip install scikit-learn scipy" in done.stderr


def test_an_unbounded_objective_is_no_success():
    assert not train.minimize(lambda w: (-w.sum(), -np.ones(2)), np.zeros(2), None).success
