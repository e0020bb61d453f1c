"""The linear models on columns of unlike scale, collinear columns, outliers and sorted rows."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import log_loss

import pycollective as pc
from pycollective import train
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._linear.columns import Columns
from tests import processes
from tests.train.oracles import linear_peer

ROWS, HUGE, RNG = 1200, 9999999999, np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 5))
WEIGHTS = np.append(np.ones(20), RNG.integers(0, 4, ROWS - 20) / 2)
PARTS = [slice(0, 0), slice(0, 500), slice(500, 600), slice(600, ROWS)]
FORMS = {"dense": np.asarray, "sparse": scipy.sparse.csr_array}
pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def classes(count):
    """A high first column speaks for the last class, which is row 0's. Row 1's is the first."""
    slopes = np.outer([1.5, 1, -1, 0.5, 0], np.linspace(-1, 1, count))
    y = (X @ slopes + RNG.gumbel(size=(ROWS, count))).argmax(axis=1)
    return np.append([count - 1, 0], y[2:])


Y, THREE = classes(2), classes(3)


def spoilt(*cells, value=HUGE):
    x = X.copy()
    for cell in cells:
        x[cell] = value
    return x


# Outliers that the model of the other rows fits with certainty, so that it is the optimum.
AGREEING = {
    "one cell": (spoilt((0, 0)), Y, {}),
    "sparse": (scipy.sparse.csr_array(spoilt((0, 0))), Y, {}),
    "float32": (spoilt((0, 0), value=3e38).astype(np.float32), Y, {}),
    "negative": (spoilt((1, 0), value=-HUGE), Y, {"fit_intercept": False}),
    "l1": (spoilt((0, 0)), Y, {"l1_ratio": 1, "C": 0.05}),
    "elastic net": (spoilt((0, 0)), THREE, {"l1_ratio": 0.5, "C": 0.1}),
    "a whole row": (spoilt(0), THREE, {}),
}
START, LENGTH = 1.7e9 + RNG.integers(0, 3e7, ROWS), RNG.integers(1, 3600, ROWS)
TIMES = np.column_stack([START, START + LENGTH, LENGTH, X[:, 0]])
VALUES = LENGTH / 3600 + X[:, 0] + 0.03 * X[:, 1]
COLLINEAR = {
    "seconds": (TIMES, {}),
    "nanoseconds": (TIMES * [1e9, 1e9, 1e9, 1], {}),
    "no intercept": (TIMES, {"fit_intercept": False}),
    "only a difference": (np.column_stack([START, START + LENGTH // 900, X[:, 0]]), {}),
    "no penalty": (np.column_stack([TIMES, np.eye(3)[THREE], np.full(ROWS, 0.1)]), {"alpha": 0}),
    "a huge row": (spoilt((0, slice(2))), {}),
}
UNLIKE = X * [1, 1e4, 0.5, 100, 0] + [0, 0, 5, 1.7e9, 3]
SGD_CASES = {
    "average": {},
    "hinge": {"loss": "hinge", "compress": "float16"},
    "async": {"sync": "async", "every": 100},
    "stale": {"sync": "stale", "every": 100, "penalty": "elasticnet"},
}
PENALTIES = {"l2": 0, "elasticnet": 0.15, "l1": 1}
MODERATE = X * [1, 30, 0.2, 5, 1] + [0, 0, 5, 100, 0]


def job(comm):
    own, found = PARTS[comm.rank], {}
    for name, (x, y, options) in AGREEING.items():
        model = train.LogisticRegression(**options, comm=comm)
        found[name] = model.fit(x[own], y[own], WEIGHTS[own])
    for form, make in FORMS.items():
        for name, (x, options) in COLLINEAR.items():
            model = train.Ridge(**options, comm=comm)
            found[name, form] = model.fit(make(x[own]), VALUES[own], WEIGHTS[own])
    own = np.argsort(Y)[own]
    make = np.asarray if comm.rank == 2 else scipy.sparse.csr_array
    for name, options in SGD_CASES.items():
        model = train.SGDClassifier("log_loss", alpha=1e-3, random_state=0, comm=comm)
        found["sgd", name] = model.set_params(**options).fit(make(UNLIKE[own]), Y[own])
    for penalty in PENALTIES:
        options = {"penalty": penalty, "alpha": 0.03, "tol": None, "max_iter": 60, "every": 100}
        model = train.SGDClassifier("log_loss", **options, random_state=0, comm=comm)
        found["penalty", penalty] = model.fit(make(MODERATE[own]), Y[own], WEIGHTS[own])
    return found


@pytest.fixture(scope="module")
def ranks():
    return pc.run(job, 4, timeout=120)


def test_ranks_get_the_same_bits(ranks):
    for name in ranks[0]:
        assert len({(f[name].coef_.tobytes(), f[name].intercept_.tobytes()) for f in ranks}) == 1


def optimum(x, y, weights=None, **options):
    solver = "saga" if options.get("l1_ratio") else "newton-cholesky"
    model = linear_peer("LogisticRegression", **options, solver=solver, tol=1e-10, max_iter=10**5)
    return model.fit(x, y, weights)


@pytest.mark.parametrize("name", AGREEING)
def test_an_outlier_does_not_hide_its_column(ranks, name):
    _, y, options = AGREEING[name]
    rest = np.arange(ROWS) != (name == "negative")
    peer = optimum(X[rest], y[rest], WEIGHTS[rest], **options)
    np.testing.assert_allclose(ranks[0][name].coef_, peer.coef_, atol=1e-4)
    np.testing.assert_allclose(ranks[0][name].intercept_, peer.intercept_, atol=1e-4)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_outlier_of_the_other_class_holds_only_its_own_column_at_zero(form):
    x = spoilt((0, 0), (1, 1))
    model, peer = train.LogisticRegression().fit(form(x), Y), optimum(X[2:, [0, 2, 3, 4]], Y[2:])
    np.testing.assert_allclose(model.coef_[0], np.insert(peer.coef_, 1, 0), atol=1e-4)
    assert (model.predict_proba(x[:2])[[0, 1], Y[:2]] > 0.999).all()


def test_a_zero_is_an_outlier_among_timestamps():
    x = X + 1.7e9 * np.eye(5)[0]
    x[1, 0] = 0
    model = train.LogisticRegression().fit(scipy.sparse.csr_array(x), Y)
    np.testing.assert_allclose(model.coef_, optimum(X[2:], Y[2:]).coef_, atol=0.01)


def exact_ridge(x, alpha=1, fit_intercept=True):
    """By Gauss-Jordan elimination on fractions. Without a penalty, the shortest solution."""
    table = np.frompyfunc(Fraction, 1, 1)(np.column_stack([x, VALUES, WEIGHTS]))
    table, weights = table[:, :-1], table[:, -1]
    sums = weights @ table * fit_intercept
    rows = (table.T * weights @ table - np.outer(sums, sums) / weights.sum())[:-1]
    rows[np.diag_indices(len(rows))] += Fraction(alpha or 1e-60)
    for i in range(len(rows)):
        pivot = rows[i] / rows[i, i]
        rows -= np.outer(rows[:, i], pivot)
        rows[i] = pivot
    means = sums / weights.sum()
    return rows[:, -1].astype(float), float(means[-1] - means[:-1] @ rows[:, -1])


@pytest.mark.parametrize("name", COLLINEAR)
def test_ridge_on_collinear_columns_is_exact(ranks, name):
    x, options = COLLINEAR[name]
    coef, intercept = exact_ridge(x, **options)
    for model in (ranks[0][name, form] for form in FORMS):
        np.testing.assert_allclose(model.coef_, coef, atol=1e-6)
        np.testing.assert_allclose(model.predict(x), x @ coef + intercept, atol=1e-5)


@pytest.mark.parametrize("name", ["seconds", "nanoseconds", "a huge row"])
def test_ridge_by_lbfgs_fits_them_too(name):
    x = COLLINEAR[name][0]
    coef, intercept = exact_ridge(x)
    model = train.Ridge(solver="lbfgs").fit(x, VALUES, WEIGHTS)
    np.testing.assert_allclose(model.predict(x), x @ coef + intercept, atol=1e-3)


@pytest.mark.parametrize("name", SGD_CASES)
def test_sgd_on_sorted_rows_of_unlike_columns_reaches_the_optimums_accuracy(ranks, name):
    assert ranks[0]["sgd", name].score(UNLIKE, Y) > optimum(X, Y).score(X, Y) - 0.015


@pytest.mark.parametrize("penalty", PENALTIES)
def test_sgd_keeps_the_penalty_of_the_original_columns(ranks, penalty):
    options = {"C": 1 / (0.03 * ROWS), "l1_ratio": PENALTIES[penalty], "tol": 1e-9}
    expected = train.LogisticRegression(**options).fit(MODERATE, Y, WEIGHTS).coef_
    found, spreads = ranks[0]["penalty", penalty].coef_, MODERATE.std(axis=0)
    np.testing.assert_allclose(found * spreads, expected * spreads, atol=0.03)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("intercept", [True, False])
def test_sgd_learns_from_columns_with_outliers(form, intercept):
    x = spoilt((0, 0), (1, 1)).astype(np.float32)
    model = train.SGDClassifier("log_loss", fit_intercept=intercept, random_state=0).fit(form(x), Y)
    assert model.score(x, Y) > optimum(X, Y).score(X, Y) - 0.01
    assert model.coef_.dtype == np.float32 and model.intercept_.any() == intercept


def uneven_columns():
    """Each case's rows, labels and least accuracy on the half that is held out."""
    random = np.random.default_rng(0)
    z, u = random.normal(size=(4000, 5)), random.random((4000, 1))
    cases = {
        f"{share:.0%} are {code}": (np.where(u < [share, 0, 0, 0, 0], code, z), z[:, 1] > -1, 0.985)
        for share in (0.02, 0.1, 0.3)
        for code in (-999, 99999)
    }
    cases["log-normal"] = np.exp(2.5 * z), z[:, 0] > z[:, 1], 0.95
    noise = 0.05 * random.normal(size=(4000, 300))
    cases["tiny noise"] = np.column_stack([3 * z[:, :2], noise]), z[:, 0] > -z[:, 1], 0.99
    return cases


UNEVEN = uneven_columns()


@pytest.mark.parametrize("loss", ["hinge", "log_loss"])
@pytest.mark.parametrize("name", UNEVEN)
def test_sgd_fits_missing_codes_long_tails_and_tiny_columns(name, loss):
    x, y, least = UNEVEN[name]
    model = train.SGDClassifier(loss, random_state=0).fit(x[::2], y[::2])
    assert model.score(x[1::2], y[1::2]) > least


def test_sgd_on_sparse_counts_comes_near_the_optimums_accuracy():
    random = np.random.default_rng(0)
    x = scipy.sparse.random(4000, 3000, 0.005, "csr", random_state=random)
    x.data[:] = random.zipf(2, x.nnz).clip(1, 300)
    y = x @ random.normal(size=3000) > 0
    peer = linear_model.LogisticRegression(solver="newton-cg")
    models = train.SGDClassifier("log_loss", random_state=0), peer
    found, best = (model.fit(x[::2], y[::2]).score(x[1::2], y[1::2]) for model in models)
    assert found > best - 0.03


@pytest.mark.parametrize(
    "sync", ["average", *(pytest.param(m, marks=pytest.mark.heavy) for m in ("async", "stale"))]
)
def test_sgd_on_a9a_sorted_by_label(sync):
    path = processes.shared_data("a9a")

    def sorted_job(comm):
        x, y = load_svmlight_file(str(path))
        own = np.argsort(y, kind="stable")[comm.shard(len(y))]
        model = train.SGDClassifier(sync=sync, random_state=0, comm=comm)
        return model.fit(x[own], y[own]).score(x[own], y[own])

    assert pc.run(sorted_job, 4, timeout=120)[0] == pytest.approx(0.849, abs=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_sgd_on_few_rows_ends_near_the_least_loss(seed):
    x, y = UNLIKE[:150], Y[:150]
    model = train.SGDClassifier("log_loss", random_state=seed).fit(x, y)
    least = log_loss(y, optimum(X[:150, :4], y, C=1e4).predict_proba(X[:150, :4]))
    assert log_loss(y, model.predict_proba(x)) < least + 0.02


def test_centred_zeros_make_no_outliers_of_the_other_cells():
    ones = np.random.default_rng(0).random((20_000, 8)) < 0.08
    x, weights, comm = (ones - ones.mean(axis=0)) / 0.27, np.ones(20_000), comm_or_serial(None)
    columns = Columns.of(comm, x, weights)
    assert columns.trimmed(comm, x, weights) is columns
