"""Pipelines, pickles and long labels: the ranks get the serial model, or all raise."""

import copy
import pickle
import tempfile
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomTreesEmbedding
from sklearn.feature_extraction import text
from sklearn.feature_selection import SelectKBest, VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import RBFSampler
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union

import pycollective as pc
from pycollective import train

X, Y = make_classification(120, 5, random_state=0)
SHARDS = [slice(0, 30), slice(30, 70), slice(70, 120)]
GRADES = np.column_stack([np.arange(120) % 3, Y])  # every shard has each value
FRAME = pd.DataFrame({"grade": np.array(list("abc"))[GRADES[:, 0]], "size": X[:, 0]})
WORDS = [f"{['bad', 'good'][y]} {['ant', 'bee', 'cat'][g]}" for g, y in GRADES]
ESTIMATORS = [name for name in train.__all__ if hasattr(getattr(train, name), "predict")]


class Centre(TransformerMixin, BaseEstimator):
    def __init__(self, keep=None):
        self.keep = keep

    def fit(self, X, y=None):
        self.n_rows_, self.kept = len(X), self.keep(X)
        return self

    def transform(self, X):
        return X


def closure(X):
    mean = X.mean()
    return lambda x: x - mean


def columns(numbers):
    return make_column_transformer((pre.OneHotEncoder(), ["grade"]), remainder=numbers)


# The steps, the rows, and the step to be named.
DIFFERENT = {
    "pca": ([pre.Normalizer(), PCA(3)], X, "'pca' (PCA)"),
    "scaler, then more": ([pre.StandardScaler(), pre.Normalizer()], X, "'standardscaler'"),
    "timestamps": ([pre.StandardScaler(with_std=False)], X + 1.7e9, "'standardscaler'"),
    "imputer": ([SimpleImputer()], X, "'simpleimputer'"),
    "other widths": ([pre.OneHotEncoder()], X[:, :1], "'onehotencoder'"),
    "identifiers": ([pre.OrdinalEncoder()], 10**17 + np.arange(120)[:, None] // 30, "'ordinal"),
    "vocabulary": ([text.CountVectorizer(max_features=3)], [f"w{i}" for i in range(120)], "'count"),
    "idf": ([text.TfidfVectorizer()], WORDS, "'tfidfvectorizer'"),
    "unseeded": ([RBFSampler()], X, "'rbfsampler'"),
    "trees": ([RandomTreesEmbedding(2, max_depth=1, random_state=0)], X, "'randomtreesembedding'"),
    "selector": ([SelectKBest(lambda X, y: X[0], k=1)], X, "'selectkbest'"),
    "nested": ([make_pipeline(pre.MaxAbsScaler())], X, "'pipeline__maxabsscaler'"),
    "union": ([make_union(pre.Normalizer(), PCA(2))], X, "'featureunion__pca'"),
    "columns": ([columns(pre.RobustScaler())], FRAME, "'columntransformer__remainder' (Robust"),
    "own, a series": ([Centre(lambda X: pd.DataFrame(X).mean())], X, "'centre' (Centre)"),
    "own, a closure": ([Centre(closure)], X, "'centre' (Centre)"),
}
SAME = {
    "nothing": ([pre.Normalizer(), "passthrough", pre.PolynomialFeatures()], X),
    "function": ([pre.FunctionTransformer(lambda x: x / 2), pre.FunctionTransformer(np.tanh)], X),
    "ranges": ([pre.MinMaxScaler(), pre.MaxAbsScaler(), pre.SplineTransformer()], GRADES),
    "categories": ([columns("passthrough")], FRAME),
    "vocabulary": ([text.CountVectorizer(), text.TfidfTransformer(use_idf=False)], WORDS),
    "hashing": ([text.HashingVectorizer(n_features=16)], WORDS),
    "selector": ([VarianceThreshold(), SimpleImputer(strategy="constant")], X),
    "seeded": ([make_union(RBFSampler(n_components=5, random_state=0), pre.Binarizer())], X),
    "frozen": ([FrozenEstimator(make_pipeline(pre.StandardScaler(), PCA(3)).fit(X))], X),
    "own": ([Centre(lambda X: {"width": X.shape[1], "names": {"a", "b", "c"}})], X),
}


def error_of(model, *data):
    try:
        model.fit(*data)
    except (pc.MismatchError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def classifier(steps, comm, **options):
    last = train.LogisticRegression(tol=1e-10, comm=comm)
    return make_pipeline(*clone(steps, safe=False), last, **options)


def pipelines(comm):
    own, scaler = SHARDS[comm.rank], pre.StandardScaler
    x, y, ridge = X[own], Y[own], train.Ridge(comm=comm)
    clusters = train.KMeans(3, init=X[:3], comm=comm)
    errors = {
        name: error_of(classifier(steps, comm), rows[own], y)
        for name, (steps, rows, _) in DIFFERENT.items()
    }
    with tempfile.TemporaryDirectory() as cache:
        scaled = [
            *(make_pipeline(scaler(), getattr(train, name)(comm=comm)) for name in ESTIMATORS),
            *(classifier([scaler()], comm, memory=cache) for _ in ("cold", "cached")),
            make_pipeline(scaler(), make_pipeline(scaler(with_mean=False, with_std=False), ridge)),
            make_pipeline(scaler(), clusters, pre.Normalizer()),
            make_pipeline(scaler(), GridSearchCV(ridge, {"alpha": [1]}, cv=2)),
            GridSearchCV(make_pipeline(scaler(), ridge), {"ridge__alpha": [1]}, cv=2),
            TransformedTargetRegressor(ridge, transformer=scaler()),
        ]
        errors["scaled"] = [error_of(model, x, y) for model in scaled]
    errors["parameter"] = error_of(classifier([pre.Binarizer(threshold=comm.rank)], comm), x, y)
    errors["shape"] = error_of(classifier([pre.Normalizer()] if comm.rank else [], comm), x, y)

    models = {
        name: classifier(steps, comm).fit(rows[own], y) for name, (steps, rows) in SAME.items()
    }
    found = {name: model.decision_function(SAME[name][1]) for name, model in models.items()}
    found["clusters"] = make_pipeline(clusters, ridge).fit(x, y).predict(X)
    later = make_pipeline(clusters, scaler()).fit(x)
    found["a later step"] = later.fit(x)[0].cluster_centers_
    repeats = np.tile(X, (comm.rank + 1, 1)), np.tile(Y, comm.rank + 1)
    found["repeats"] = classifier([scaler(), PCA(2)], comm).fit(*repeats).decision_function(X)
    model = make_pipeline(pre.Normalizer(), ridge)
    model.fit(x, y) if comm.rank else ridge.fit(x[:0], y[:0])
    found["a rank without rows"] = ridge.coef_
    return errors, found


def pickles(comm):
    x, y, errors = X[SHARDS[comm.rank]], Y[SHARDS[comm.rank]], []
    for name in ESTIMATORS:
        loaded = pickle.loads(pickle.dumps(getattr(train, name)(max_iter=2, comm=comm).fit(x, y)))
        twins = [way(loaded) for way in (copy.copy, copy.deepcopy, clone, pickle.dumps)]
        twins[-1] = pickle.loads(twins[-1])
        errors += [error_of(model, x, y) for model in (loaded, loaded, *twins)]
        loaded.set_params(comm=None).fit(x, y)
    with tempfile.TemporaryDirectory() as folder:
        train.save(train.Ridge(comm=comm).fit(x, y), f"{folder}/model")
        errors.append(error_of(train.load(f"{folder}/model"), x, y))
    trees = train.HistGradientBoostingRegressor(max_iter=2, warm_start=True, comm=comm).fit(x, y)
    warm = pickle.loads(pickle.dumps(trees)).set_params(max_iter=4, comm=comm).fit(x, y)
    return errors, warm.predict(X), trees


def long_labels(comm):
    """Only the last rank has the long one."""
    rows = np.arange(5000.0)[:, None] % 2 + 9 * (comm.rank == 2)
    names = ["z" * 1000] * 5000 if comm.rank == 2 else ["no", "yes"] * 2500
    tracemalloc.start()
    model = train.LogisticRegression(comm=comm).fit(rows, names)
    matrix = train.confusion_matrix(pd.Series(names, dtype=object), model.predict(rows), comm)
    score = model.score(rows, names)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return matrix, score, peak


@pytest.fixture(scope="module")
def ranks():
    def job(comm):
        warnings.simplefilter("ignore")
        return pipelines(comm), pickles(comm), long_labels(comm)

    return pc.run(job, 3, timeout=60)


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_step_that_each_rank_fits_differently_is_named(ranks, name):
    (message,) = {errors[name] for (errors, _), *_ in ranks}
    assert message.startswith("MismatchError") and "FrozenEstimator" in message
    assert f"step {DIFFERENT[name][2]}" in message


def test_every_estimator_checks_however_it_is_wrapped(ranks):
    assert len(ESTIMATORS) == 6
    for (errors, _), *_ in ranks:
        assert all("(StandardScaler) has a different mean_" in error for error in errors["scaled"])
        assert "(Binarizer) has a different threshold" in errors["parameter"]
        assert "no step and 'normalizer'" in errors["shape"]


def test_steps_that_learn_the_same_give_the_serial_model(ranks):
    clusters, repeats = train.KMeans(3, init=X[:3]), (np.tile(X, (6, 1)), np.tile(Y, 6))
    expected = {
        **{k: classifier(s, None).fit(x, Y).decision_function(x) for k, (s, x) in SAME.items()},
        "clusters": make_pipeline(clusters, train.Ridge()).fit(X, Y).predict(X),
        "a later step": clusters.cluster_centers_,
        "repeats": classifier([pre.StandardScaler(), PCA(2)], None)
        .fit(*repeats)
        .decision_function(X),
        "a rank without rows": train.Ridge().fit(pre.normalize(X[30:]), Y[30:]).coef_,
    }
    for (_, found), *_ in ranks:
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, atol=1e-5, err_msg=name)


def test_an_unpickled_model_needs_its_communicator_to_go_on(ranks):
    serial = train.HistGradientBoostingRegressor(max_iter=4).fit(X, Y).predict(X)
    for _, (errors, predictions, _), _ in ranks:
        assert len(errors) == 37 and all("set_params(comm=comm)" in error for error in errors)
        np.testing.assert_array_equal(predictions, serial)
    here = ranks[0][1][2].set_params(max_iter=4).fit(X, Y)  # this process is no rank
    np.testing.assert_array_equal(here.predict(X), serial)


@pytest.mark.footprint
def test_long_labels_are_not_padded(ranks):
    for *_, (matrix, score, peak) in ranks:
        assert (matrix == 5000 * np.eye(3)).all() and score == 1
        assert peak < 5e6  # padded, the labels alone take 20 MB


def test_a_huge_column_hides_no_difference_and_units_must_agree():
    def rank(comm):
        from astropy import units

        rows = np.column_stack([X[:, 0] + comm.rank, np.full(len(X), 1e10)]).astype(np.float32)
        with pytest.raises(pc.MismatchError, match="maxabsscaler"):
            make_pipeline(pre.MaxAbsScaler(), train.Ridge(comm=comm)).fit(rows, Y)
        with pytest.raises(pc.MismatchError, match="units of X"):
            train.Ridge(comm=comm).fit(X * (units.km if comm.rank else units.m), Y)
        return train.Ridge(comm=comm).fit(X * units.m, Y).coef_

    serial = train.Ridge().fit(np.tile(X, (2, 1)), np.tile(Y, 2))
    np.testing.assert_allclose(pc.run(rank, 2)[0], serial.coef_)
