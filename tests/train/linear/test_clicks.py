"""The linear models on wide sparse rows: the compiled pass, the exchange, and the default tol."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn import linear_model

import pycollective as pc
from pycollective import train
from pycollective.train._linear import _losses, gradients

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def clicks(rows, sizes, width, sites=1):
    """Fields by Zipf's law, hashed. Each of `sites` runs of rows has values of its own, but for the
    first field's. A row's entries are unsorted, and may repeat a column."""
    random, site = np.random.default_rng(0), np.arange(rows) * sites // rows
    columns = []
    for size in sizes:
        chances = 1 / np.arange(1, size + 1)
        values = random.choice(size, rows, p=chances / chances.sum())
        columns.append(random.integers(width, size=(sites, size))[site * bool(columns), values])
    entries = np.ones(rows * len(sizes)), np.transpose(columns).ravel().astype(np.int32)
    starts = np.arange(rows + 1, dtype=np.int32) * len(sizes)
    X = scipy.sparse.csr_array((*entries, starts), (rows, width))
    return X, X @ random.normal(0, 0.5, width) + random.logistic(size=rows) - 1


X, VALUES = clicks(2400, [5, 40, 400, *[4000] * 5], 1 << 16, sites=3)
Y, WEIGHTS = VALUES > 0, np.random.default_rng(1).integers(0, 8, 2400) / 2
TIGHT = {"tol": 1e-9, "max_iter": 10_000}
CASES = {
    "l2": ("LogisticRegression", {}, X, Y),
    "float32": ("LogisticRegression", {"fit_intercept": False}, X.astype(np.float32), Y),
    "softmax": ("LogisticRegression", {"C": 0.1}, X, np.digitize(VALUES, [-2, 0])),
    "ridge": ("Ridge", {"alpha": 10}, X, np.column_stack([VALUES, Y])),
    "l1": ("LogisticRegression", {"l1_ratio": 1, "C": 0.3}, X, Y),
    "elastic net": ("LogisticRegression", {"l1_ratio": 0.1, "fit_intercept": False}, X, Y),
}


def job(comm, folder):
    own = slice(0) if comm.rank == 1 else slice(*np.array([0, 800]) + 800 * max(comm.rank - 1, 0))
    found = {}
    for name, (kind, options, x, y) in CASES.items():
        model = getattr(train, kind)(**options, **TIGHT, comm=comm)
        found[name] = model.fit(x[own], y[own], WEIGHTS[own])

    sent = []
    for count in (2, 12):
        model, before = train.LogisticRegression(max_iter=count, comm=comm), comm.stats().bytes_sent
        with pytest.warns(match="max_iter"):
            model.fit(X[own], Y[own], WEIGHTS[own])
        sent.append(comm.stats().bytes_sent - before)
    found["bytes an iteration"] = (sent[1] - sent[0]) / 10

    with pytest.warns(match="max_iter"):
        model.fit(X[own], Y[own], WEIGHTS[own], checkpoint=folder / "state")
    narrow = X[own][:, :3000]
    found["mixed"] = train.LogisticRegression(l1_ratio=0.5, **TIGHT, comm=comm).fit(
        narrow.toarray() if comm.rank == 2 else narrow, Y[own]
    )
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("clicks")


@pytest.fixture(scope="module")
def ranks(folder):
    return pc.run(job, 4, (folder,), timeout=120, transport="tcp")


def assert_optimal(model, x, y, weights):
    """Checks that the objective has a zero subgradient, in the columns that were left out too."""
    errors = weights * (model.predict_proba(x)[:, 1] - y) * model.C
    coef, l1 = model.coef_[0], model.l1_ratio
    slopes = errors @ x + (1 - l1) * coef
    np.testing.assert_allclose(slopes[coef != 0], -l1 * np.sign(coef[coef != 0]), atol=1e-4)
    assert abs(slopes[coef == 0]).max() <= l1 + 1e-4
    assert not model.fit_intercept or abs(errors.sum()) < 1e-4


@pytest.mark.parametrize("name", CASES)
def test_ranks_with_columns_of_their_own_reach_the_optimum(ranks, name):
    (kind, options, _, y), model = CASES[name], ranks[0][name]
    assert len({(f[name].coef_.tobytes(), f[name].intercept_.tobytes()) for f in ranks}) == 1
    if "l1_ratio" in options:
        assert 0 < np.count_nonzero(model.coef_) < len(np.unique(X.indices))
        assert_optimal(model, X, Y, WEIGHTS)
        return
    used, solver = np.unique(X.indices), "sparse_cg" if kind == "Ridge" else "newton-cg"
    peer = getattr(linear_model, kind)(**options, solver=solver, tol=1e-10)
    peer.fit(X[:, used], y, WEIGHTS)
    np.testing.assert_allclose(model.coef_[:, used], peer.coef_, atol=1e-5)
    np.testing.assert_allclose(model.intercept_, peer.intercept_, atol=1e-5)
    assert not np.delete(model.coef_, used, axis=1).any()


def test_a_rank_with_dense_rows_joins_sparse_ones(ranks):
    assert_optimal(ranks[0]["mixed"], X[:, :3000], Y, 1)


def test_only_the_columns_in_use_are_sent(ranks):
    """A rank's columns go each way, and three quarters of them are another rank's to own."""
    needed = sum(2 * 8 * len(np.unique(X[i : i + 800].indices)) for i in (0, 800, 1600))
    assert 0 < sum(found["bytes an iteration"] for found in ranks) < 1.2 * needed


def test_their_checkpoint_resumes_in_one_process(ranks, folder):
    model = train.LogisticRegression(**TIGHT).fit(X, Y, WEIGHTS, checkpoint=folder / "state")
    np.testing.assert_allclose(model.coef_, ranks[0]["l2"].coef_, atol=1e-5)


def test_a_warm_start_leaves_no_weight_on_a_rare_or_unused_column():
    model = train.LogisticRegression(warm_start=True, **TIGHT).fit(X, Y)
    model.set_params(l1_ratio=1, C=0.3).fit(X[:800], Y[:800])
    assert_optimal(model, X[:800], Y[:800], 1)


@pytest.mark.parametrize("x", [0 * X[:, :9], scipy.sparse.csr_array((2400, 9))])
def test_without_a_free_column_only_the_intercept_is_fitted(x):
    model = train.LogisticRegression().fit(x, Y)
    assert not model.coef_.any()
    assert model.intercept_ == pytest.approx(scipy.special.logit(Y.mean()), abs=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_rows_are_left_as_they_were(dtype):
    x = scipy.sparse.csr_array((np.arange(X.nnz, dtype=dtype) % 7, X.indices, X.indptr), X.shape)
    x.data[0] = 1e10
    before = [part.copy() for part in (x.data, x.indices, x.indptr)]
    train.LogisticRegression(tol=1e-2).fit(x, Y)
    assert all(map(np.array_equal, before, (x.data, x.indices, x.indptr)))


@pytest.mark.parametrize(
    ("kind", "outputs"),
    [(_losses.Logistic, 1), (_losses.Softmax, 3), (_losses.Squares, 1), (_losses.Squares, 2)],
)
def test_both_passes_give_numpys_loss_and_gradient(kind, outputs):
    random = np.random.default_rng(0)
    x = random.normal(size=(77, 9)) * (random.random((77, 9)) < 0.3)
    x[:2] *= 1e4  # scores whose exponentials overflow
    w, (weights, factors) = random.normal(size=(10, outputs)), random.random((2, 77))
    scores = (x @ w[:-1] + w[-1]) * factors[:, None]
    if kind is _losses.Squares:
        targets = random.normal(size=scores.shape)
        losses, slopes = ((scores - targets) ** 2).sum(axis=1), 2 * (scores - targets)
    else:
        scores = np.column_stack([0 * scores] * (outputs == 1) + [scores])
        truth = np.eye(scores.shape[1])[random.integers(scores.shape[1], size=77)]
        targets = truth.argmax(axis=1, keepdims=True).astype(float)
        losses = -(scipy.special.log_softmax(scores, axis=1) * truth).sum(axis=1)
        slopes = (scipy.special.softmax(scores, axis=1) - truth)[:, -outputs:]
    expected = np.column_stack([x, np.ones(77)]).T @ (slopes * (weights * factors)[:, None])
    loss = kind(targets, weights, outputs)
    for function in (
        gradients.dense_gradient(x, loss, factors),
        gradients.sparse_gradient(scipy.sparse.csr_array(x), loss, factors, np.arange(9)),
    ):
        value, gradient = function(w)
        assert value == pytest.approx(weights @ losses, rel=1e-13)
        np.testing.assert_allclose(gradient, expected, rtol=1e-9)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_the_default_tol_stops_when_the_predictions_have_settled(tmp_path, l1_ratio):
    x, values = clicks(20_000, np.geomspace(10, 10_000, 8).astype(int), 1 << 16)
    options, y = {"C": 0.1, "l1_ratio": l1_ratio}, values > 0
    tight = train.LogisticRegression(**options, tol=1e-6).fit(x, y)
    model = train.LogisticRegression(**options).fit(x, y, checkpoint=tmp_path / "state")
    assert model.n_iter_ < 0.7 * tight.n_iter_
    assert abs(model.predict_proba(x) - tight.predict_proba(x)).mean() < 1e-3
    again = train.LogisticRegression(**options).fit(x, y, checkpoint=tmp_path / "state")
    assert again.n_iter_ == model.n_iter_
    model.to_sklearn().fit(x[:50, :50], y[:50])  # with a tol that it accepts


def test_the_default_tol_does_not_stop_before_a_signal_in_a_difference():
    x, values = clicks(12_000, [3, 10, 30, 100, 2000], 5000)
    random = np.random.default_rng(2)
    start, length = random.uniform(0, 3e7, 12_000), random.uniform(0, 3600, 12_000)
    x = scipy.sparse.hstack([x, np.column_stack([start, start + length])], "csr")
    model = train.LogisticRegression().fit(x, values + (length - 1800) / 600 > 0)
    assert model.coef_[0, -1] == pytest.approx(1 / 600, rel=0.1)
