"""Scorers and the log loss, against scikit-learn's on all the rows."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import pycollective as pc
from pycollective import train

X, Y = make_classification(150, 6, flip_y=0.2, random_state=0)
X, Y = X[np.argsort(Y)], np.sort(Y)
SHARDS = [slice(0, 50), slice(0), slice(50, None)]
THREE, TARGETS = np.array([*"abc"])[Y + (X[:, 0] > 1)], X[:, :2] ** 2
WEIGHTS = np.arange(150) % 4 / 2
CASES = [
    *(
        (name, train.LogisticRegression, Y)
        for name in ("accuracy", "roc_auc", "neg_log_loss", "f1")
    ),
    *((name, train.LogisticRegression, THREE) for name in ("accuracy", "neg_log_loss")),
    ("f1", train.LogisticRegression, Y + 1),
    *(
        (name, train.Ridge, y)
        for name in ("r2", "neg_root_mean_squared_error", "neg_mean_absolute_error")
        for y in (TARGETS, TARGETS[:, 0])
    ),
]
GRID = {"logisticregression__C": [0.001, 0.03, 1]}


def searches(comm, own, scoring):
    fold = np.arange(150)[own] % 3
    cv = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(3)]
    model = make_pipeline(train.TableEncoder(comm=comm), train.LogisticRegression(comm=comm))
    options = {"scoring": scoring, "cv": cv, "error_score": "raise"}
    found = [cross_val_score(model, X[own], Y[own], **options)]
    for search in (
        GridSearchCV(model, GRID, **options),
        RandomizedSearchCV(model, GRID, n_iter=2, random_state=0, **options),
    ):
        search.fit(X[own], Y[own])
        found += [search.cv_results_["mean_test_score"], search.decision_function(X)]
    search = GridSearchCV(model[-1], {"C": [0.01, 1]}, **options)
    found.append(search.fit(X[own], Y[own], sample_weight=WEIGHTS[own]).best_score_)
    return found


def job(comm):
    own, scores = SHARDS[comm.rank], []
    for name, kind, y in CASES:
        model, score = kind().fit(X, y), train.scorer(name, comm)
        scores.append([score(model, X[own], y[own], w) for w in (None, WEIGHTS[own])])

    sure = [0.0, 1.0, 0.25][: 3 * bool(comm.rank)]
    loss = train.log_loss(["b", "b", "a"][: len(sure)], sure, comm)
    assert loss == pytest.approx(metrics.log_loss(["b", "b", "a"], [0, 1, 0.25]))
    assert train.log_loss([1], [[0.5, 0.25, 0.25]], comm, labels=[2, 1, 0]) == np.log(4)
    for y, probabilities, options, message in [
        ([0, 1], [0.5, 0.5 + comm.rank], {}, "from 0 to 1"),
        ([1], [[0.5, 0.5]], {}, "pass labels="),
        ([comm.rank], [0.5], {"labels": [0, 1]}, "class 2"),
        ([], [], {}, "no rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            train.log_loss(y, probabilities, comm, **options)
    with pytest.raises(ValueError, match="two classes"):
        train.scorer("roc_auc", comm)(train.LogisticRegression().fit(X, THREE), X[own], THREE[own])
    with pytest.raises(ValueError, match="predict_proba"):
        train.scorer("neg_log_loss", comm)(model, X, Y)
    with pytest.raises(ValueError, match="features"):
        train.scorer("r2", comm)(model, X[:, comm.rank :], X[:, 0])
    with pytest.warns(UserWarning, match="train.scorer"):
        cross_val_score(train.Ridge(comm=comm), X, Y, scoring="r2", cv=2)
    return scores, searches(comm, own, train.scorer("neg_log_loss", comm))


@pytest.fixture(scope="module")
def ranks():
    return pc.run(job, 3, timeout=120)


@pytest.mark.parametrize("case", range(len(CASES)))
def test_every_rank_gets_scikit_learns_score(ranks, case):
    name, kind, y = CASES[case]
    model, score = kind().fit(X, y), metrics.get_scorer(name)
    expected = [score(model, X, y, sample_weight=weights) for weights in (None, WEIGHTS)]
    for scores, _ in ranks:
        assert scores[case] == pytest.approx(expected, abs=1e-12)


def test_searches_choose_what_one_process_would(ranks):
    expected = searches(None, slice(None), "neg_log_loss")
    for _, found in ranks:
        np.testing.assert_equal(found, ranks[0][1])
        for ours, serial in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, serial, atol=1e-4)


def test_an_unknown_name_lists_the_others():
    with pytest.raises(ValueError, match="'neg_log_loss'"):
        train.scorer("auc", None)
