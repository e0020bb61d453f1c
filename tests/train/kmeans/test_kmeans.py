"""k-means, against scikit-learn's on all the rows."""

import importlib
import pickle
import sys
import time

import numpy as np
import pytest
import scipy.sparse
from sklearn import cluster
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

import pycollective as pc
from pycollective import train
from pycollective.train._base.arguments import on_host
from pycollective.train._kmeans import gpu, partition, points
from tests import gpus
from tests.train.kmeans import strict_cupy

ROWS, RNG = 900, np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 7)) * (RNG.random((ROWS, 7)) < 0.7)
WEIGHTS = RNG.integers(0, 4, ROWS) / 2
BLOBS, TRUTH = make_blobs(ROWS, 5, centers=20, cluster_std=0.05, shuffle=False, random_state=0)
START = X[:6]
FAR = np.vstack([X[:4], np.full((2, 7), 100.0)])  # whose last two clusters begin empty
CASES = {
    "dense": (X, START, None, {}),
    "weighted": (X, START, WEIGHTS, {"tol": 0}),
    "sparse": (scipy.sparse.csr_array(X), START, WEIGHTS, {"tol": 0}),
    "cut short": (X, START, None, {"max_iter": 3}),
    "loose": (X, START, None, {"tol": 0.01}),
    "far from the origin": (X + 1e8, START + 1e8, None, {}),
    "empty clusters": (X, FAR, None, {}),
}
PARTS = [slice(0, 200), slice(0, 0), slice(200, ROWS)]


def fit(comm, name, own=slice(None), place=lambda x: x, **more):
    x, start, weights, options = CASES[name]
    model = train.KMeans(6, init=start, comm=comm, **options, **more)
    return model.fit(place(x[own]), sample_weight=None if weights is None else place(weights[own]))


def check(name, centres, labels, inertia, iterations):
    x, start, weights, options = CASES[name]
    with threadpool_limits(1):
        peer = cluster.KMeans(6, init=start, **options).fit(x, sample_weight=weights)
    # Which of the farthest rows goes to which empty cluster is not defined.
    ours, theirs = (np.argsort(c[:, 0]) for c in (centres, peer.cluster_centers_))
    np.testing.assert_allclose(centres[ours], peer.cluster_centers_[theirs], 1e-14, 1e-12)
    np.testing.assert_array_equal(np.argsort(ours)[labels], np.argsort(theirs)[peer.labels_])
    assert inertia == pytest.approx(peer.inertia_, rel=1e-9) and iterations == peer.n_iter_


def results(model):
    return model.cluster_centers_, on_host(model.labels_), model.inertia_, model.n_iter_


def balanced(comm, name, place=lambda x: x):
    """On a clock by which rank 2 is slow at first, and then rank 1. Also gives the rows held."""
    held = []
    balance = partition.Partition.balance

    def timed(self, seconds, steps_left):
        assert sum(len(block.points) for block in self.blocks) == self.counts[comm.rank]
        held.append(self.counts.tolist())
        balance(self, self.counts * ([1, 1, 4] if len(held) < 3 else [1, 4, 1]), steps_left)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partition.Partition, "balance", timed)
        return results(fit(comm, name, PARTS[comm.rank], place, balance=True)), held


def refusals(comm):
    odd = comm.rank == 1
    with pytest.raises(pc.MismatchError, match="rank 1 has n_clusters=3"):
        train.KMeans(2 + odd, comm=comm).fit(X)
    with pytest.raises(pc.MismatchError, match="rank 1 has init="):
        train.KMeans(6, init=START + odd, comm=comm).fit(X)
    with pytest.raises(ValueError, match="NaN"):
        train.KMeans(comm=comm).fit(X * (np.nan if odd else 1))
    with pytest.raises(ValueError, match="n_samples=6 should be >= n_clusters=8"):
        train.KMeans(comm=comm).fit(X[:2])
    with pytest.raises(ValueError, match="init has shape"):
        train.KMeans(5, init=START, comm=comm).fit(X)
    with np.errstate(all="ignore"), pytest.raises(ValueError, match="overflow"):
        train.KMeans(comm=comm).fit(X * (1e200 if odd else 1))
    return comm.allreduce(1)


def job(comm):
    own, found = PARTS[comm.rank], {}
    for name in CASES:
        found[name] = results(fit(comm, name, own))
    for name in ("weighted", "sparse", "empty clusters"):
        found[name, "balanced"] = balanced(comm, name)
    calls = []
    for most in (3, 8):
        before = comm.stats().calls
        model = train.KMeans(6, init=START, max_iter=most, comm=comm).fit(X[own])
        calls.append(comm.stats().calls - before)
    found["calls"], found["score"] = calls[1] - calls[0], (model.score(X[own]), model.inertia_)
    assert pickle.loads(pickle.dumps(model)).comm is None
    for init in ("k-means||", "random"):
        found[init] = train.KMeans(20, init=init, random_state=1, comm=comm).fit(BLOBS[own])
    found["unseeded"] = train.KMeans(comm=comm).fit(X[own]).cluster_centers_
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy := strict_cupy.module())
        found["gpu"] = balanced(comm, "weighted", cupy.asarray if comm.rank else np.asarray)
    return {**found, "refusals": refusals(comm)}


@pytest.fixture(scope="module")
def ranks():
    return pc.run(job, 3, timeout=120)


def check_ranks(name, everyone):
    centres, _, inertia, iterations = everyone[0]
    check(name, centres, np.concatenate([theirs[1] for theirs in everyone]), inertia, iterations)
    assert len({(theirs[0].tobytes(), theirs[2]) for theirs in everyone}) == 1


@pytest.mark.parametrize("name", CASES)
def test_ranks_get_scikit_learns_clusters(ranks, name):
    check_ranks(name, [found[name] for found in ranks])


@pytest.mark.parametrize("name", ["weighted", "sparse", "empty clusters", "gpu"])
def test_rows_move_to_faster_ranks_and_their_labels_come_back(ranks, name):
    key = "gpu" if name == "gpu" else (name, "balanced")
    check_ranks("weighted" if name == "gpu" else name, [found[key][0] for found in ranks])
    held = ranks[0][key][1]
    assert held[0] == [200, 0, 700] and held[1][2] < 200 and held[-1] == [400, 100, 400]


def test_a_step_is_one_call_and_score_is_of_all_rows(ranks):
    assert [found["calls"] for found in ranks] == [5, 5, 5]
    score, inertia = ranks[1]["score"]
    assert score == pytest.approx(-inertia)


@pytest.mark.parametrize("init", ["k-means||", "random"])
def test_seeding_does_not_depend_on_the_ranks(ranks, init):
    alone = train.KMeans(20, init=init, random_state=1).fit(BLOBS)
    np.testing.assert_allclose(ranks[2][init].cluster_centers_, alone.cluster_centers_)
    assert len({found["unseeded"].tobytes() for found in ranks}) == 1


def test_bad_input_on_one_rank_raises_on_all_and_leaves_them_in_step(ranks):
    assert [found["refusals"] for found in ranks] == [3, 3, 3]


@pytest.mark.parametrize("seed", range(5))
def test_seeding_finds_every_blob_and_passes_over_rows_without_weight(seed):
    x, weights = np.vstack([BLOBS, 1000 * X[:50, :5]]), np.repeat([1, 0], [ROWS, 50])
    labels = train.KMeans(20, max_iter=1, random_state=seed).fit_predict(x, sample_weight=weights)
    assert len(set(zip(labels[:ROWS], TRUTH, strict=True))) == len(set(labels[:ROWS])) == 20


@pytest.mark.parametrize("init", ["k-means||", "random"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_fewer_distinct_rows_than_clusters(init, form):
    with pytest.warns(ConvergenceWarning, match="2 of the clusters are empty"):
        model = train.KMeans(5, init=init, random_state=0).fit(form(np.tile(X[:3], (7, 1))))
    assert model.inertia_ < 1e-12 and model.n_iter_ < 10


def test_float32_stays_float32_and_transform_gives_distances():
    x = (BLOBS + 1000).astype(np.float32)
    model = train.KMeans(20, random_state=0).fit(x)
    expected = np.linalg.norm(x[:, None] - model.cluster_centers_.astype(float), axis=2)
    assert model.cluster_centers_.dtype == model.transform(x).dtype == np.float32
    np.testing.assert_allclose(model.transform(x), expected, atol=1e-3)
    np.testing.assert_array_equal(model.predict(x), expected.argmin(axis=1))
    assert model.inertia_ == pytest.approx((expected.min(axis=1) ** 2).sum())


@pytest.mark.heavy
def test_a_rank_that_is_really_slow_gives_up_rows():
    def job(comm):
        assign, held = points.Points.assign, []

        def slowly(self, *args):
            held.append(len(self))
            time.sleep(len(self) * 1e-3 * comm.rank)
            return assign(self, *args)

        points.Points.assign = slowly
        return results(fit(comm, "dense", comm.shard(ROWS), balance=True)), held[-1]

    everyone = pc.run(job, 2, timeout=120)
    check_ranks("dense", [found for found, _ in everyone])
    assert everyone[1][1] < ROWS / 4


@pytest.fixture(params=["a stand-in", pytest.param("a real GPU", marks=gpus.MARKS)])
def cupy(request, monkeypatch):
    monkeypatch.setattr(gpu, "CHUNK_NUMBERS", 2000)
    if request.param == "a stand-in":
        monkeypatch.setitem(sys.modules, "cupy", strict_cupy.module())
        return sys.modules["cupy"]
    gpus.require_one()
    return importlib.import_module("cupy")


def test_cupy_input(cupy):
    for name in CASES.keys() - {"sparse"}:
        check(name, *results(fit(None, name, place=cupy.asarray)))
    for dtype in (np.float64, np.float32):
        x, there = BLOBS.astype(dtype), cupy.asarray(BLOBS, dtype)
        model, host = (train.KMeans(20, random_state=0).fit(rows) for rows in (there, x))
        np.testing.assert_allclose(model.cluster_centers_, host.cluster_centers_, 1e-5)
        assert model.cluster_centers_.dtype == host.cluster_centers_.dtype
        np.testing.assert_array_equal(model.predict(there).get(), model.labels_.get())
        np.testing.assert_allclose(model.transform(there).get(), host.transform(x), atol=0.01)
        assert model.score(there) == pytest.approx(host.score(x), rel=1e-5)
    assert train.KMeans(6, init=cupy.asarray(START)).fit(cupy.asarray(X)).n_iter_ > 3
    with pytest.raises(ValueError, match="NaN"):
        model.predict(cupy.asarray(BLOBS * np.nan))
    with pytest.raises(ValueError, match="has 7 features"):
        model.predict(cupy.asarray(X))


def beside_a_host(comm):
    cupy = gpus.use(comm, "shared")
    return balanced(comm, "weighted", cupy.asarray if comm.rank else np.asarray)[0]


@gpus.needed
def test_ranks_with_and_without_a_real_gpu():
    check_ranks("weighted", pc.run(beside_a_host, 3, timeout=120))


def unequal(estimator):
    """As for scikit-learn's own KMeans, a row of weight 2 is not drawn as two rows would be."""
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    return dict.fromkeys(names, "its seeding is random")


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([train.KMeans()], expected_failed_checks=unequal)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def offset_blobs(offset, share):
    """Four blobs, of which a `share` have `offset` in their first column, and the others 0."""
    truth = np.arange(400) % 4
    x = 0.3 * X[:400] + 4 * np.eye(7)[1:5][truth]
    x[:, 0] = (offset + x[:, 0]) * (truth < 4 * share)
    return x, truth


def check_distances(model, x, placed):
    expected = np.linalg.norm(x[:, None] - model.cluster_centers_.astype(float), axis=2)
    tolerance, inertia = 1e-9 if x.dtype == float else 1e-6, (expected.min(axis=1) ** 2).sum()
    np.testing.assert_allclose(on_host(model.transform(placed)), expected, tolerance)
    np.testing.assert_array_equal(on_host(model.predict(placed)), expected.argmin(axis=1))
    np.testing.assert_array_equal(on_host(model.labels_), expected.argmin(axis=1))
    assert [model.inertia_, -model.score(placed)] == pytest.approx([inertia] * 2, tolerance)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("offset", "share"), [(1.7e9, 1), (1.7e9, 0.5), (1.7e12, 0.75)])
def test_a_column_far_from_zero_drowns_no_other(form, dtype, offset, share):
    x, truth = offset_blobs(offset, share)
    x = x.astype(dtype)
    for seed in range(3):
        model = train.KMeans(4, random_state=seed).fit(form(x))
        check_distances(model, x, form(x))
        assert len(set(zip(model.labels_, truth, strict=True))) == len(set(model.labels_)) == 4
    assert model.transform(form(x[:0])).shape == (0, 4)


def test_nor_does_it_on_a_gpu(cupy):
    x, _ = offset_blobs(1.7e9, 0.5)
    check_distances(train.KMeans(4, init=x[:4]).fit(cupy.asarray(x)), x, cupy.asarray(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("count", "width"), [(2, 128), (7, 133), (16, 263), (17, 130)])
def test_long_rows_and_few_centres_give_scikit_learns_clusters(dtype, count, width):
    random = np.random.default_rng(0)
    middles = random.normal(size=(count, width))
    x = (middles[random.integers(count, size=403)] + random.normal(size=(403, width))).astype(dtype)
    x[:, -1] *= 20  # so that the column after the last whole vector decides some labels
    options = {"n_clusters": count, "init": x[:count], "n_init": 1}
    model, peer = train.KMeans(**options).fit(x), cluster.KMeans(**options).fit(x)
    np.testing.assert_array_equal(model.labels_, peer.labels_)
    assert model.inertia_ == pytest.approx(peer.inertia_, rel=1e-5)
