"""Boosted trees: against scikit-learn's, and against themselves at other rank counts."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn import ensemble, metrics
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

import pycollective as pc
from pycollective import train
from pycollective.train._base.estimator import Monitor
from pycollective.train._boosting import _trees, bins
from tests import processes
from tests.train.oracles import SKLEARN

Classifier, Regressor = train.HistGradientBoostingClassifier, train.HistGradientBoostingRegressor
ROWS, RNG = 1500, np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 6))
VALUES = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + RNG.normal(size=ROWS) / 3
X, VALUES = X[np.argsort(VALUES)], np.sort(VALUES)  # so that no two ranks' rows are alike
CLASSES = np.array(["ant", "bee", "cricket"])[np.digitize(VALUES, [-0.5, 0.5])]
WEIGHTS = RNG.lognormal(size=ROWS)
GAPS = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
MESSY = np.where(RNG.random(X.shape) < 0.5, 0, GAPS)
MESSY[::50, 0], MESSY[::70, 0], MESSY[:, 5] = np.inf, -np.inf, 7
MONOTONIC = [1, -1, 1, 0, 0, 0]
CASES = {
    "two classes": (Classifier, {}, VALUES > 0),
    "three classes": (Classifier, {"class_weight": "balanced", "max_features": 0.5}, CLASSES),
    "stopping": (Classifier, {"learning_rate": 1, "n_iter_no_change": 2}, VALUES > 0),
    "squares": (Regressor, {"random_state": 3, "max_bins": 16}, VALUES + 1e6),
    "quantile": (Regressor, {"loss": "quantile", "quantile": 0.8}, VALUES),
    "monotonic": (Regressor, {"loss": "absolute_error", "monotonic_cst": MONOTONIC}, VALUES),
    "poisson": (Regressor, {"loss": "poisson"}, np.floor(np.exp(VALUES / 2))),
}


def fits(comm, own=slice(None), sparse=False):
    """With a binning sample and a validation set, both smaller than the data."""
    x, weights = MESSY[own], (WEIGHTS * (np.arange(ROWS) % 9 > 0))[own]
    x = scipy.sparse.csr_array(x) if sparse else x
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bins, "SAMPLE_ROWS", 1000)
        return {
            name: kind(**options, max_iter=8, max_leaf_nodes=8, early_stopping=True, comm=comm).fit(
                x, y[own], weights
            )
            for name, (kind, options, y) in CASES.items()
        }


def refusals(comm):
    odd, y = comm.rank == 1, VALUES > 0
    with pytest.raises(pc.MismatchError, match="rank 1 has max_bins=9"):
        Classifier(max_bins=8 + odd, comm=comm).fit(X, y)
    with pytest.raises(pc.MismatchError, match="rank 1 has columns=5"):
        Classifier(comm=comm).fit(X[:, odd:], y)
    with pytest.raises(ValueError, match="no y below 0"):
        Regressor("poisson", comm=comm).fit(X, VALUES if odd else abs(VALUES))
    with pytest.raises(ValueError, match="overflowed"):
        Regressor(comm=comm).fit(X, VALUES * (1e200 if odd else 1))
    warm = Classifier(max_iter=1, warm_start=True).fit(X[odd:], y[odd:]).set_params(comm=comm)
    with pytest.raises(pc.MismatchError, match="earlier trees"):
        warm.fit(X, y)
    lone = Classifier(max_iter=2, comm=comm).fit(X[:, 2:3], y)  # fewer features than ranks
    assert pickle.loads(pickle.dumps(lone)).comm is None
    return lone.score(X[:, 2:3], y)


def job(comm):
    pair = comm.split(0 if comm.rank < 2 else None)
    results = {"2": fits(pair, pair.shard(ROWS))} if pair else {}
    own = [slice(0, 200), slice(0, 0), slice(200, ROWS)][comm.rank]
    results["3, one without rows"] = fits(comm, own)
    results["3, two of them sparse"] = fits(comm, comm.shard(ROWS), sparse=comm.rank > 0)
    return results, refusals(comm)


@pytest.fixture(scope="module")
def ranks():
    return pc.run(job, 3, timeout=120)


def bits(model):
    stored = (getattr(model, name) for name in model._stored() if name != "feature_names_in_")
    return [np.asarray(value).tobytes() for value in stored]


def test_the_trees_are_the_same_at_any_rank_count(ranks):
    alone = fits(None)
    assert alone["stopping"].n_iter_ < 8 and all(len(m._nodes) > 40 for m in alone.values())
    for results, _ in ranks:
        for division, models in results.items():
            for name, model in models.items():
                assert bits(model) == bits(alone[name]), (division, name)


def test_bad_input_on_one_rank_raises_on_all_and_leaves_them_in_step(ranks):
    assert len({score for _, score in ranks}) == 1 and ranks[0][1] > 0.6


@pytest.mark.parametrize(
    ("kind", "options", "x", "y", "weights"),
    [
        (Regressor, {}, X, VALUES, None),
        (Regressor, {"l2_regularization": 5, "max_depth": 3}, GAPS, VALUES, None),
        (Regressor, {"max_leaf_nodes": None}, X.round(0), VALUES, WEIGHTS),
        (Regressor, {"loss": "poisson"}, X, np.exp(VALUES), None),
        (Regressor, {"monotonic_cst": MONOTONIC, "max_leaf_nodes": 8}, X, VALUES, None),
        (Classifier, {"monotonic_cst": MONOTONIC, "max_leaf_nodes": 6}, X, VALUES > 0, None),
        (Regressor, {"categorical_features": [0, 2]}, abs(4 * GAPS).round(0), VALUES, None),
        (Regressor, {"loss": "gamma"}, X, np.exp(VALUES), None),
        (Classifier, {"max_leaf_nodes": 6}, GAPS.round(1), VALUES > 0, WEIGHTS),
        (Classifier, {"max_leaf_nodes": 4}, X.round(1), CLASSES, WEIGHTS),
    ],
)
def test_it_grows_scikit_learns_trees(kind, options, x, y, weights):
    if SKLEARN < (1, 9):  # it puts edges elsewhere, unless each value has a bin of its own
        x = x.round(1)
    # With 255 bins, scikit-learn's rounding of the percentiles moves some edges by a row.
    options = {"max_iter": 6, "max_bins": 128, **options}
    options.update(early_stopping=True, validation_fraction=None)
    ours = kind(**options).fit(x, y, weights)
    with threadpool_limits(1):
        peer = getattr(ensemble, kind.__name__)(**options).fit(x, y, weights)
        method = "staged_predict" if kind is Regressor else "staged_predict_proba"
        found, expected = ([*getattr(model, method)(x)] for model in (ours, peer))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(getattr(ours, method[7:])(x), found[-1])
    if weights is None:
        np.testing.assert_allclose(ours.train_score_, peer.train_score_, rtol=1e-5)


@pytest.mark.parametrize(("loss", "level"), [("absolute_error", 0.5), ("quantile", 0.85)])
def test_a_quantile_losss_leaves_hold_the_weighted_quantiles(loss, level):
    weights = RNG.integers(0, 4, ROWS)
    model = Regressor(loss, quantile=level, learning_rate=1, max_iter=1).fit(X, VALUES, weights)
    found = model.predict(X)
    assert len(set(found)) > 10
    for value in set(found):
        same = np.repeat(VALUES[found == value], weights[found == value])
        assert value == pytest.approx(np.quantile(same, level, method="inverted_cdf"))


def test_the_logistic_loss_is_exact_to_rounding_wherever_a_row_stands():
    def differentiate(scores, y):
        losses, gradients, hessians = found = np.empty((3, 1, len(y)))
        rows = scores[None], y, np.ones(len(y)), losses[0], gradients, hessians
        assert _trees.differentiate("binomial", 0, *rows) == tuple(abs(found).max(axis=(1, 2)))
        return found[:, 0]

    scores = np.r_[np.linspace(-40, 40, 10_001), 1e-300, 699, -699, 1e300, -1e300]
    y = np.arange(len(scores)) % 2 * 1.0
    wrong, found = scores * (1 - 2 * y), differentiate(scores, y)
    p, q = scipy.special.expit([wrong, -wrong])
    expected = np.logaddexp(0, wrong), (1 - 2 * y) * p, p * q
    np.testing.assert_allclose(found, expected, rtol=2e-15, atol=1e-303)
    np.testing.assert_array_equal(differentiate(scores[1:], y[1:]), found[:, 1:])


def test_many_rows_in_one_bin_overflow_nothing():
    x = (np.arange(100_000) % 10 == 0)[:, None] * 1.0
    model = Regressor(learning_rate=1, max_iter=1, early_stopping=False).fit(x, 1e30 * x[:, 0])
    np.testing.assert_allclose(model.predict([[0], [1]]) / 1e30, [0, 1], atol=1e-9)


def test_missing_values_are_learnt_or_follow_the_most_rows():
    x, y = np.repeat([[1.0], [np.nan]], [60, 30], axis=0), np.repeat([0, 1], [60, 30])
    assert Classifier().fit(x, y).predict([[np.nan], [1], [np.inf]]).tolist() == [1, 0, 0]
    for other in (0, 2):
        assert Classifier().fit(np.nan_to_num(x, nan=other), y).predict([[np.nan]]) == [0]


def test_a_column_that_is_mostly_zero_keeps_its_bins():
    x = np.append(np.zeros(200_000), np.arange(1, 501))[:, None]
    y = x[:, 0] > 250
    model = Regressor(max_iter=1, learning_rate=1, early_stopping=False)
    assert model.fit(scipy.sparse.csr_array(x), y).score(x, y) > 0.98


def test_sparse_rows_may_be_wide_unsorted_and_repeated():
    columns = np.tile([5_000_000, 3, 3], ROWS)
    values = np.column_stack([X[:, 0], X[:, 1] / 2, X[:, 1] / 2]).ravel()
    wide = scipy.sparse.csr_array((values, columns, np.arange(ROWS + 1) * 3))
    model, dense = (Regressor(max_iter=3).fit(x, VALUES) for x in (wide, X[:, 1::-1]))
    np.testing.assert_array_equal(model.predict(wide), dense.predict(X[:, 1::-1]))
    assert wide.nnz == 3 * ROWS


def test_rows_without_weight_and_the_scale_of_weights_do_not_count():
    live = np.arange(ROWS) % 3 > 0
    expected = Regressor(max_iter=4).fit(X[live], VALUES[live]).predict(X)
    found = Regressor(max_iter=4).fit(X, np.where(live, VALUES, 1e300), live * 2.0**-40).predict(X)
    np.testing.assert_array_equal(found, expected)


def test_weights_that_are_lost_to_rounding_get_a_warning():
    with pytest.warns(UserWarning, match="1,499 of the 1,500 rows weigh less") as caught:
        Regressor(max_iter=1).fit(X, VALUES, np.r_[1e12, np.ones(ROWS - 1)])
    assert caught[0].filename == __file__


def test_early_stopping_holds_out_rows_by_the_seed():
    def fit(**options):
        return Regressor(early_stopping=True, learning_rate=0.5, **options).fit(X, VALUES)

    model = fit()
    scores = model.validation_score_
    assert len(scores) == len(model.train_score_) == model.n_iter_ + 1 < 100
    assert scores.argmax() == model.n_iter_ - 10 and scores[-1] < 2 * model.train_score_[-1]
    assert bits(fit(random_state=0)) == bits(model) == bits(fit(validation_fraction=150))
    assert bits(fit(random_state=1)) != bits(model)
    assert not Regressor(max_iter=1).fit(X, VALUES).do_early_stopping_


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "quantile", "poisson"])
def test_predictions_keep_their_monotonic_constraints(loss):
    model = Regressor(loss, quantile=0.9, max_iter=15, learning_rate=0.5, monotonic_cst=MONOTONIC)
    model.fit(GAPS, np.exp(VALUES))
    for column, direction in enumerate(MONOTONIC[:4]):
        grid = np.repeat(GAPS[::15], 40, axis=0)
        grid[:, column] = np.tile(np.linspace(-3, 3, 40), 100)
        rises = np.diff(model.predict(grid).reshape(100, 40))
        assert (direction * rises >= 0).all() and rises.any()
        assert ((rises > 0).any() and (rises < 0).any()) == (direction == 0)
    with pytest.raises(ValueError, match="is for two classes"):
        Classifier(monotonic_cst=MONOTONIC).fit(X, CLASSES)


def test_importances_are_the_shares_of_the_fall_in_squared_error():
    x = (X[:, :3] > 0) * 1.0
    y = x @ [3, 0, 1]
    model = Regressor(max_iter=1).fit(x, y)
    within = sum(y[side].var() * side.mean() for side in (x[:, 0] == 0, x[:, 0] == 1)) / y.var()
    np.testing.assert_allclose(model.feature_importances_, [1 - within, 0, within], atol=1e-9)
    assert not Regressor(max_iter=1).fit(x, 0 * y).feature_importances_.any()


@pytest.mark.skipif(SKLEARN < (1, 7), reason="this scikit-learn has no X_val")
@pytest.mark.parametrize(("kind", "y"), [(Regressor, VALUES), (Classifier, CLASSES)])
def test_it_stops_on_the_callers_rows_as_scikit_learn_does(kind, y):
    x, options = X.round(1), {"max_leaf_nodes": 4, "learning_rate": 0.5, "n_iter_no_change": 2}
    drifted = {"X_val": x[::5] * [-1, 1, 1, 1, 1, 1], "y_val": y[::5]}
    drifted["sample_weight_val"] = WEIGHTS[::5]
    ours = kind(**options).fit(x, y, **drifted)
    with threadpool_limits(1):
        peer = getattr(ensemble, kind.__name__)(**options, early_stopping=True)
        peer.fit(x, y, **drifted)
    assert ours.n_iter_ == peer.n_iter_ < 20
    np.testing.assert_allclose(ours.validation_score_, peer.validation_score_, rtol=1e-5)
    np.testing.assert_allclose(ours.train_score_, peer.train_score_, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (Classifier(), {"y_val": None}, "both X_val and y_val"),
        (Classifier(), {"y_val": [0, 2]}, "y_val has the label 2"),
        (Classifier(), {"y_val": ["0", "1"]}, "y_val has the label '0'"),
        (Classifier(), {"y_val": [0]}, "X_val.*2 rows, but y has 1"),
        (Classifier(), {"X_val": X[:2, 1:]}, "X_val.*5 features"),
        (Classifier(), {"sample_weight_val": [0, 0]}, "X_val has no rows"),
        (Classifier(early_stopping=False), {}, "early_stopping is False"),
        (Regressor(), {"y_val": [0, np.nan]}, "y_val.*NaN"),
        (Regressor("poisson"), {"y_val": [0, -1]}, "no y_val below 0"),
    ],
)
def test_bad_validation_rows_are_named(model, given, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, (VALUES > 0) * 1, **{"X_val": X[:2], "y_val": [0, 1], **given})


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    """Release 66b2dfd wrote the fixture, with max_iter=3 and max_leaf_nodes=4."""
    x = np.random.RandomState(0).normal(size=(200, 3))  # a stream that NumPy never changes
    y, seen = x[:, 0] * x[:, 1] > 0, []
    path = shutil.copy(Path(__file__).parents[1] / "fixtures/checkpoint-1-trees.npz", tmp_path)
    resumed, fresh = (Classifier(max_iter=5, max_leaf_nodes=4) for _ in range(2))
    resumed._fit(x, y, None, Monitor(lambda iteration, _: seen.append(iteration), path))
    assert seen == [4, 5]
    np.testing.assert_allclose(resumed.predict_proba(x), fresh.fit(x, y).predict_proba(x))


def test_a_warm_start_goes_on_as_one_fit_would(capsys):
    options = {"early_stopping": True, "max_features": 0.5}
    warm = Classifier(max_iter=2, warm_start=True, **options).fit(GAPS, CLASSES)
    warm.set_params(max_iter=4, verbose=1).fit(GAPS, CLASSES)
    assert capsys.readouterr().out.startswith("iteration 3: loss")
    assert bits(warm) == bits(Classifier(max_iter=4, **options).fit(GAPS, CLASSES))
    with pytest.raises(ValueError, match="must have the classes"):
        warm.fit(GAPS, VALUES > 0)
    with pytest.raises(ValueError, match="at least the 4 iterations"):
        warm.set_params(max_iter=3).fit(GAPS, CLASSES)


@pytest.mark.parametrize(
    "options",
    [
        {"max_bins": 256},
        {"max_leaf_nodes": 1},
        {"learning_rate": 0},
        {"loss": "hinge"},
        {"scoring": "r2"},
        {"categorical_features": "auto"},
        {"categorical_features": 1},
        {"monotonic_cst": [1]},
        {"monotonic_cst": [2] * 6},
        {"quantile": None, "loss": "quantile"},
        {"validation_fraction": ROWS, "early_stopping": True},
    ],
)
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        Regressor(**options).fit(X, VALUES)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([Classifier(max_iter=20), Regressor(max_iter=20)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.heavy
def test_a9a_comes_out_as_in_lightgbm_and_the_same_on_three_ranks():
    lightgbm, path = pytest.importorskip("lightgbm"), processes.shared_data("a9a")

    def fit(comm):
        data = train.read_shard(path, comm)
        return Classifier(comm=comm).fit(data.X, data.y)

    data = train.read_shard(path, None)
    test = train.read_shard(f"{path}.t", None, columns=data.columns)
    peer = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1).fit(data.X, data.y)
    model = pc.run(fit, 3, timeout=120, transport="tcp")[2]
    ours, theirs = (
        metrics.roc_auc_score(test.y, m.predict_proba(test.X)[:, 1]) for m in (model, peer)
    )
    assert ours == pytest.approx(theirs, abs=0.003) and bits(model) == bits(fit(None))
