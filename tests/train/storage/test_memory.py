"""A fit that is cut short again and again, and resumes from memory on other numbers of ranks."""

import copy
import time

import numpy as np
import pytest
from sklearn.datasets import make_classification

import pycollective as pc
from pycollective import train
from pycollective.train._base.estimator import Monitor
from pycollective.train._storage.memory import TIME_SHARE, Memory

X, Y = make_classification(600, 12, n_informative=6, n_classes=3, random_state=0)
MODELS = {
    "logistic": train.LogisticRegression(tol=1e-9),
    "lasso": train.LogisticRegression(l1_ratio=1, C=0.1, tol=1e-9),
    "ridge": train.Ridge(solver="lbfgs", tol=1e-9),
    "sgd": train.SGDClassifier("log_loss", alpha=0.01, random_state=0),
    "trees": train.HistGradientBoostingClassifier(
        max_iter=40, max_features=0.5, max_leaf_nodes=8, early_stopping=True, n_iter_no_change=3
    ),
    "kmeans": train.KMeans(5, random_state=0),
    "kmeans runs": train.KMeans(5, init="random", n_init=4, random_state=0),
}


class Changed(BaseException):
    pass


def fit(name, comm, monitor, X=X):
    own = comm.shard(len(Y)) if comm else slice(None)
    model = copy.copy(MODELS[name]).set_params(comm=comm)
    return model, model._fit(X[own], Y[own], None, monitor)


def interrupted(name, comms):
    """The ranks change at each of the first twelve commits."""
    kept = []

    def commit(packed):
        if len(kept) < 12:
            kept.append(copy.deepcopy(packed))
            raise Changed

    while True:
        kept[:] = comms[0].broadcast(kept)
        comm = comms[len(kept) % 2]
        try:
            memory = Memory(comm, kept[-1] if kept else None, commit)
            return *fit(name, comm, Monitor(memory=memory)), kept
        except Changed:
            pass


def job(comm):
    comms = comm, comm.split(comm.rank)
    return {name: interrupted(name, comms) for name in MODELS}


@pytest.fixture(scope="module")
def healed():
    return pc.run(job, 2, timeout=90)[0]


@pytest.mark.parametrize("name", MODELS)
def test_it_ends_where_an_undisturbed_fit_does(healed, name):
    (model, outcome, kept), (expected, whole) = healed[name], fit(name, None, Monitor())
    assert len(kept) == 12
    tolerance = {"sgd": 1e-2, "trees": 0}.get(name, 1e-9)
    assert outcome.objective == pytest.approx(whole.objective, rel=tolerance, abs=0)
    if name == "trees":
        assert np.array_equal(model.decision_function(X), expected.decision_function(X))
    if name.startswith(("trees", "kmeans")):
        assert outcome.iterations == whole.iterations


@pytest.mark.parametrize("name", ["logistic", "sgd", "trees", "kmeans"])
def test_other_data_is_refused(healed, name):
    other = X * np.linspace(1, 2, len(Y))[:, None]
    memory = Memory(None, healed[name][2][-1], None)
    with pytest.raises(ValueError, match="read the data again, and it is not the same"):
        fit(name, None, Monitor(memory=memory), other)


def test_commits_keep_to_their_share_of_the_time(monkeypatch):
    class Alone:
        def allreduce(self, x, op):
            return x

    clock = {"iterations": 0.0, "commits": 0.0}
    monkeypatch.setattr(time, "monotonic", lambda: sum(clock.values()))
    memory = Memory(Alone(), None, lambda _: clock.update(commits=clock["commits"] + 3))
    for _ in range(20_000):
        clock["iterations"] += 1
        memory.save(lambda: ({}, np.zeros(1)), last=False)
    assert clock["commits"] / clock["iterations"] == pytest.approx(TIME_SHARE, rel=0.1)
