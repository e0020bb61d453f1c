"""The estimators, against scikit-learn's on all the rows."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pycollective as pc
from pycollective import train
from tests import processes
from tests.train.oracles import SKLEARN, linear_peer

X, Y = make_classification(300, 8, n_informative=5, n_classes=3, random_state=0)
X, Y = np.where(abs(X) > 0.5, X, 0)[np.argsort(Y)], np.sort(Y)  # so that each rank lacks a class
WEIGHTS = np.random.default_rng(0).integers(0, 4, 300) / 2
TEXT, VALUES = np.array(["ant", "bee", "cricket"])[Y], X @ np.arange(8) + 3 * Y + 100
CSR, TIGHT = scipy.sparse.csr_matrix(X), {"tol": 1e-10, "max_iter": 100_000}
CASES = {
    "binary": ("LogisticRegression", {"C": 0.3}, X, Y > 0),
    "text, sparse": ("LogisticRegression", {}, CSR, TEXT),
    "float32": ("LogisticRegression", {"fit_intercept": False}, X.astype(np.float32), Y),
    "balanced": ("LogisticRegression", {"class_weight": "balanced"}, X, Y > 0),
    "class weights": ("LogisticRegression", {"class_weight": {"bee": 3}}, X, TEXT),
    "l1": ("LogisticRegression", {"l1_ratio": 1, "C": 0.05}, X, Y > 0),
    "elastic net": ("LogisticRegression", {"l1_ratio": 0.5, "C": 0.05}, X, Y),
    "ridge": ("Ridge", {"alpha": 3}, X, VALUES),
    "ridge, sparse": ("Ridge", {}, CSR, np.column_stack([VALUES, Y])),
    "ridge, no intercept": ("Ridge", {"fit_intercept": False}, CSR, VALUES),
    "ridge, lbfgs": ("Ridge", {"solver": "lbfgs"}, CSR, np.column_stack([VALUES, Y])),
}
SGD_CASES = [
    {"loss": "log_loss"},
    {"loss": "hinge", "compress": "float16"},
    {"loss": "log_loss", "penalty": "elasticnet"},
    {"loss": "log_loss", "sync": "async", "every": 75},
    {"loss": "hinge", "sync": "stale", "staleness": 1, "every": 50},
]


def fits(comm):
    own = [slice(0, 90), slice(0, 0), slice(90, 300)][comm.rank]
    results = {}
    for name, (kind, options, x, y) in CASES.items():
        model = getattr(train, kind)(**options, **TIGHT, comm=comm).fit(
            x[own], y[own], WEIGHTS[own]
        )
        results[name] = model, model.score(x[own], y[own], WEIGHTS[own])
    mixed = slice(comm.rank, None, 2) if comm.rank < 2 else slice(0)
    results["sgd"] = [
        train.SGDClassifier(alpha=0.05, max_iter=300, tol=None, every=20, comm=comm)
        .set_params(**options)
        .fit(X[mixed], TEXT[mixed])
        for options in SGD_CASES
    ]
    options = {"loss": "log_loss", "alpha": 0.05, "every": 50, "random_state": 0, "staleness": 0}
    results["in step"] = [
        train.SGDClassifier(**options, sync=sync, comm=comm).fit(X[mixed], Y[mixed]).coef_
        for sync in ("average", "stale")
    ]
    return results


def refusals(comm):
    model, odd = train.LogisticRegression(comm=comm), comm.rank == 1
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X * (np.nan if odd else 1), Y)
    with pytest.raises(ValueError, match="only one class"):
        model.fit(X, 0 * Y)
    with pytest.raises(ValueError, match="text and others are numbers"):
        model.fit(X, TEXT if odd else Y)
    with pytest.raises(ValueError, match="no rows on any rank"):
        model.fit(X[:0], Y[:0])
    with pytest.raises(pc.MismatchError, match="rank 1 has columns=7"):
        model.fit(X[:, odd:], Y)
    with pytest.raises(pc.MismatchError, match="column names"):
        model.fit(pd.DataFrame(X, columns=list("bacdefgh" if odd else "abcdefgh")), Y)
    with pytest.raises(pc.MismatchError, match="rank 1 has C=2"):
        clone(model).set_params(C=1 + odd).fit(X, Y)
    with pytest.raises(pc.MismatchError, match="rank 1 has a checkpoint=True"):
        model.fit(X, Y, checkpoint="state" if odd else None)
    with pytest.raises(TypeError, match="must be a path"):
        model.fit(X, Y, checkpoint=True if odd else "state")
    for options, text in [
        ({"sync": "stale", "staleness": -odd}, "staleness=-1 must be"),
        ({"sync": "async", "compress": "lz4"}, "needs sync='average'"),
        ({"sync": "async", "penalty": None, "alpha": 1e-300}, "overflowed"),
    ]:
        with pytest.raises(ValueError, match=text):
            train.SGDClassifier(**options, comm=comm).fit(X * 1e200, Y)
    with pytest.raises(MemoryError, match="Is a feature index wrong"):
        model.fit(scipy.sparse.csr_matrix((300, 10**12)), Y)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(clone(model))
    model.fit(X[:0], []) if odd else model.fit(X, Y)
    assert copy.deepcopy(model).comm is comm and pickle.loads(pickle.dumps(model)).comm is None
    return comm.allreduce(1)


@pytest.fixture(scope="module")
def ranks():
    return pc.run(lambda comm: (fits(comm), refusals(comm)), 3, timeout=60)


@pytest.mark.parametrize("name", CASES)
def test_ranks_get_scikit_learns_model(ranks, name):
    if name == "balanced" and SKLEARN < (1, 7):
        pytest.skip("this scikit-learn balances the classes without the rows' weights")
    kind, options, x, y = CASES[name]
    solver = "cholesky" if kind == "Ridge" else "saga" if "l1_ratio" in options else "newton-cg"
    peer = linear_peer(kind, **{**options, "solver": solver}, **TIGHT).fit(X, y, WEIGHTS)
    model, score = ranks[0][0][name]
    np.testing.assert_allclose(model.coef_, peer.coef_, atol=1e-5)
    assert model.coef_.shape == peer.coef_.shape
    np.testing.assert_array_equal(model.coef_ == 0, peer.coef_ == 0)
    assert model.coef_.dtype == x.dtype and score == pytest.approx(peer.score(X, y, WEIGHTS))
    method = "predict" if kind == "Ridge" else "predict_proba"
    np.testing.assert_allclose(getattr(model, method)(x), getattr(peer, method)(X), atol=1e-4)
    assert {results[name][0].coef_.tobytes() for results, _ in ranks} == {model.coef_.tobytes()}


@pytest.mark.parametrize("case", range(len(SGD_CASES)))
def test_sgd_comes_near_scikit_learns(ranks, case):
    options = {key: value for key, value in SGD_CASES[case].items() if key in ("loss", "penalty")}
    peer = linear_model.SGDClassifier(**options, alpha=0.05, tol=None, random_state=0).fit(X, TEXT)
    models = [results["sgd"][case] for results, _ in ranks]
    np.testing.assert_allclose(models[0].coef_, peer.coef_, atol=0.05)
    assert len({model.coef_.tobytes() for model in models}) == 1


def test_sgd_without_staleness_is_averaging(ranks):
    np.testing.assert_allclose(*ranks[0][0]["in step"], rtol=1e-9)


def test_bad_input_on_one_rank_raises_on_all_and_leaves_them_in_step(ranks):
    assert [count for _, count in ranks] == [3, 3, 3]


def unequal(estimator):
    """As for scikit-learn's own SGD, two steps on a row are not one of twice the length."""
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    return dict.fromkeys(names if hasattr(estimator, "sync") else (), "it is stochastic")


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [train.LogisticRegression(), train.Ridge(), train.SGDClassifier()],
    expected_failed_checks=unequal,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("steps", [[], [StandardScaler()]], ids=["raw units", "scaled"])
def test_a_pipeline_with_defaults_gives_the_optimum(steps):
    x, y = load_breast_cancer(return_X_y=True)
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    ours, theirs = (make_pipeline(*steps, m).fit(x, y) for m in (train.LogisticRegression(), peer))
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-3)


@pytest.mark.heavy
def test_a9a_reaches_its_references_on_four_ranks():
    path = processes.shared_data("a9a")

    def job(comm):
        data = train.read_shard(path, comm)
        test = train.read_shard(f"{path}.t", comm, columns=data.columns)
        values = []
        for l1 in (0, 1):
            options = {"l1_ratio": l1, "fit_intercept": not l1, "tol": 1e-8, "max_iter": 5000}
            model = train.LogisticRegression(**options, comm=comm).fit(data.X, data.y)
            loss = np.logaddexp(0, -data.y * model.decision_function(data.X)).sum()
            penalty = abs(model.coef_).sum() if l1 else (model.coef_**2).sum() / 2
            values.append(comm.allreduce(loss) + penalty)
        models = [train.SGDClassifier("log_loss", random_state=s, comm=comm) for s in range(5)]
        return *values, np.median([m.fit(data.X, data.y).score(test.X, test.y) for m in models])

    l2, l1, accuracy = pc.run(job, 4, timeout=60)[0]
    assert l2 == pytest.approx(10528.5724, rel=1e-6) and l1 == pytest.approx(10558.7234, rel=1e-5)
    assert accuracy == pytest.approx(0.8498, abs=0.005)


@pytest.mark.heavy
def test_a9a_reaches_its_accuracy_in_every_mode():
    path = processes.shared_data("a9a")

    def job(comm):
        data = train.read_shard(path, comm)
        test = train.read_shard(f"{path}.t", comm, columns=data.columns)

        def median(**options):
            options = {**options, "loss": "log_loss", "comm": comm}
            models = [train.SGDClassifier(**options, random_state=seed) for seed in range(5)]
            return np.median([m.fit(data.X, data.y).score(test.X, test.y) for m in models])

        modes = [{"sync": sync} for sync in ("average", "async", "stale")]
        return [median(**mode) for mode in (*modes, {"sync": "stale", "staleness": 0})]

    assert pc.run(job, 3, timeout=60)[0] == pytest.approx([0.8498] * 4, abs=0.005)


def test_ranks_under_mpirun_share_the_cores(tmp_path):
    code = """
        from threadpoolctl import threadpool_info
        from pycollective import train
        def fun(w):
            threads.append(max(pool["num_threads"] for pool in threadpool_info()))
            return 0, 0 * w
        comm, threads = pc.init(), []
        train.minimize(fun, [0.0], comm)
        assert comm.allreduce(threads[0]) <= max(os.cpu_count(), 2)
        print(len(threads), end="")
    """
    command = [*processes.launcher("mpirun", 2), processes.script(tmp_path, code)]
    assert processes.run(command).stdout == "11"


def test_sparse_ridge_with_a_mean_far_above_the_spread():
    dense = np.random.default_rng(0).normal(size=(200, 3))
    dense[20:, 2] = 0
    target = dense @ [1, 2, 3]
    expected = train.Ridge().fit(dense, target).coef_
    dense[:, 0] += 1e9
    assert np.allclose(train.Ridge().fit(scipy.sparse.csr_matrix(dense), target).coef_, expected)


@pytest.mark.parametrize(
    "name", ["LogisticRegression", "Ridge", "HistGradientBoostingClassifier", "KMeans"]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_failed_fit_leaves_the_estimator_as_it_was(name):
    model = getattr(train, name)(max_iter=2)
    with pytest.raises(ValueError, match="weight is zero"):
        model.fit(X, Y, np.zeros(len(Y)))
    with pytest.raises(NotFittedError):
        model.predict(X)
    expected = model.fit(X, Y).predict(X)
    with pytest.raises(ValueError, match="weight is zero"):
        model.fit(X[:, :3], Y + 5, np.zeros(len(Y)))
    np.testing.assert_array_equal(model.predict(X), expected)


def test_sgd_may_start_at_its_optimum():
    assert not train.SGDClassifier(fit_intercept=False).fit(0 * X, Y).coef_.any()


def test_l1_gives_exact_zeros_through_the_server():
    def job(comm):
        own = slice(comm.rank, None, comm.size)
        options = {"penalty": "l1", "alpha": 0.05, "random_state": 0, "every": 20, "staleness": 0}
        model = train.SGDClassifier("log_loss", sync="stale", comm=comm, **options)
        return model.fit(X[own], Y[own]).coef_

    coef = pc.run(job, 2, timeout=60)[0]
    assert (coef == 0).sum() == (abs(coef) < 1e-12).sum() > 3
    assert train.SGDClassifier(sync="async", random_state=0).fit(X, Y).coef_.any()
