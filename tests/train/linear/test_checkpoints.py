"""Checkpoints on outliers and on columns of unlike scale: those of version 1, and today's.

Each fixture checkpoint-1-NAME.npz was written by release 66b2dfd, in a fit of CASES[NAME] by one
process.
"""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone

import pycollective as pc
from pycollective import train
from pycollective.train._base.estimator import Monitor

FIXTURES = Path(__file__).parents[1] / "fixtures"
RANDOM = np.random.RandomState(0)  # whose stream NumPy never changes
X = RANDOM.normal(size=(600, 4))
VALUES = X @ [2, -1, 1, 0.5] + RANDOM.logistic(size=600) / 2
Y = (VALUES > 0).astype(int)
OUTLIER, UNLIKE = X.copy(), X * [1e-1, 1e4, 1, 100] + [0, 0, 50, 0]
OUTLIER[0, 0] = 9999999999
FAR = X * [300, 1, 1, 1] + [1.7e9, 0, 0, 0]
SGD = train.SGDClassifier("log_loss", alpha=1e-3, random_state=0)
CASES = {
    "logistic": (train.LogisticRegression(max_iter=3), X, Y),
    "logistic-outlier": (train.LogisticRegression(), OUTLIER, Y),
    "ridge-outlier": (train.Ridge(solver="lbfgs", max_iter=2), OUTLIER, VALUES),
    "sgd-outlier": (SGD, OUTLIER, Y),
    "sgd-unlike": (SGD, UNLIKE, Y),
    "kmeans-far": (train.KMeans(2, init=FAR[:2], max_iter=1), scipy.sparse.csr_array(FAR), Y),
}


def fit(name, path, comm=None, max_iter=1000, rows=600):
    """Returns how the fit ended, and the numbers of the iterations that it ran."""
    (model, x, y), seen = CASES[name], []
    model = clone(model).set_params(comm=comm, max_iter=max_iter)
    own = comm.shard(rows) if comm else slice(rows)
    monitor = Monitor(lambda iteration, _: seen.append(iteration), path)
    return model._fit(x[own], y[own], None, monitor), seen


def resume_all(comm, folder):
    return {name: fit(name, folder / f"checkpoint-1-{name}.npz", comm) for name in CASES}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    serial, shared = (shutil.copytree(FIXTURES, tmp_path_factory.mktemp("c") / "f") for _ in "12")
    return resume_all(None, serial), pc.run(resume_all, 2, (shared,), timeout=60)[0]


@pytest.mark.parametrize("name", CASES)
def test_version_1_resumes_and_reaches_the_optimum(resumed, name):
    best = fit(name, None)[0].objective
    for outcome, seen in (results[name] for results in resumed):
        assert outcome.converged and seen[0] > 1
        assert outcome.objective == pytest.approx(best, rel=0.01 if "sgd" in name else 1e-7)


@pytest.mark.parametrize("name", CASES)
def test_version_1_is_refused_for_other_data(tmp_path, name):
    with pytest.raises(ValueError, match="another problem"):
        fit(name, shutil.copy(FIXTURES / f"checkpoint-1-{name}.npz", tmp_path), rows=300)


@pytest.mark.parametrize("stop", [2, 12, 25])
@pytest.mark.parametrize("name", ["logistic-outlier", "sgd-outlier", "sgd-unlike"])
def test_a_fit_that_stopped_at_any_stage_goes_on(tmp_path, name, stop):
    best = fit(name, None)[0].objective
    fit(name, tmp_path / "state", max_iter=stop)
    outcome, seen = fit(name, tmp_path / "state")
    again = fit(name, tmp_path / "state")[0]
    assert outcome.converged and again.converged and 1 not in seen
    assert outcome.objective == pytest.approx(best, rel=0.01 if "sgd" in name else 1e-7)
    assert again.objective == pytest.approx(outcome.objective)


PUBLIC = {
    "logistic": train.LogisticRegression(),
    "ridge": train.Ridge(solver="lbfgs"),
    "sgd": train.SGDClassifier(class_weight={0: 2}, random_state=0),
    "kmeans": train.KMeans(6, random_state=0),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_fit_takes_a_checkpoint(tmp_path, name):
    model, path = PUBLIC[name], tmp_path / "state"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it has not converged
        clone(model).set_params(max_iter=2).fit(X, Y, checkpoint=str(path))
    with pytest.raises(ValueError, match="more than max_iter=1"):
        clone(model).set_params(max_iter=1).fit(X, Y, checkpoint=path)
    with pytest.raises(ValueError, match="another problem"):
        clone(model).fit(X[:300], Y[:300], checkpoint=path)
    resumed, whole = clone(model).fit(X, Y, checkpoint=path), clone(model).fit(X, Y)
    weights = "cluster_centers_" if name == "kmeans" else "coef_"
    np.testing.assert_allclose(getattr(resumed, weights), getattr(whole, weights), atol=1e-4)
