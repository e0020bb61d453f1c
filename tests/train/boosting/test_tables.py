"""Boosted trees on tables of categories and dates, and as LightGBM's models."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import ensemble, metrics
from threadpoolctl import threadpool_limits

import pycollective as pc
from pycollective import train
from tests import processes
from tests.train.boosting.test_boosting import Classifier, Regressor, bits

ROWS, RNG = 6000, np.random.default_rng(1)
SHOPS, TOWNS, SIZES = (
    RNG.integers(300, size=ROWS),
    RNG.integers(9, size=ROWS),
    RNG.integers(5, size=ROWS),
)
TABLE = pd.DataFrame(
    {
        "shop": [f"shop {i}" for i in SHOPS],
        "price in €": np.where(RNG.random(ROWS) < 0.1, np.nan, RNG.normal(size=ROWS)),
        "town": pd.Categorical.from_codes(TOWNS - 1, [*"hgfe", "", "ü", "a b", 'c"\n']),
        "size": pd.Categorical(SIZES * 10 - 20),
        "member": pd.array(RNG.choice([True, False, None], ROWS), "boolean"),
    }
)
VALUES = RNG.normal(size=300)[SHOPS] + TOWNS % 3 + SIZES % 2 + RNG.normal(size=ROWS) / 3
VALUES += TABLE["price in €"].fillna(2).to_numpy() + TABLE["member"].fillna(False).to_numpy(float)
DAYS = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(2000, size=ROWS), "D"))
CODES = np.column_stack([SHOPS * 7, TABLE["price in €"], TOWNS - 1])
FEW = {"max_iter": 5, "max_leaf_nodes": 12}


def as_a_rank_reads_it(table, rank):
    """With its own categories, in its own order or dtype."""
    town = table["town"].cat.remove_unused_categories()
    town = [town, town.astype(object), town.cat.reorder_categories(town.cat.categories[::-1])][rank]
    return table.assign(town=town, size=table["size"].astype(float if rank else "category"))


def fits(comm, cuts, checkpoint=None):
    rank = comm.rank if comm else 0
    own = np.argsort(TOWNS, kind="stable")[cuts[rank] : cuts[rank + 1]]
    x, y = as_a_rank_reads_it(TABLE.assign(day=DAYS).iloc[own], rank), VALUES[own]
    held = slice(500 * (cuts[rank + 1] == ROWS))
    validation = {"X_val": TABLE.assign(day=DAYS)[held], "y_val": VALUES[held] > 2}
    weighted = Classifier(**FEW, class_weight={False: 1, True: 2}, comm=comm)
    codes = scipy.sparse.csr_array(CODES[own]) if rank else CODES[own]
    many = np.arange(30_000)[comm.shard(30_000) if comm else slice(None), None] % 6000
    models = [
        Regressor(**FEW, monotonic_cst={"price in €": 1}, early_stopping=True, comm=comm).fit(x, y),
        weighted.fit(x, y > 2, **validation, checkpoint=checkpoint),
        Regressor(**FEW, categorical_features=[0, 2], comm=comm).fit(codes, y),
        Regressor(max_iter=2, categorical_features=[0], comm=comm).fit(many, VALUES[many[:, 0]]),
    ]
    return [*map(bits, models)]


def job(comm, checkpoint):
    x, odd = TABLE[:100], comm.rank == 1
    with pytest.raises(ValueError, match=r"'shop' mixes text such as 'shop.* with numbers"):
        Regressor(comm=comm).fit(x.assign(shop=1) if odd else x, VALUES[:100])
    with pytest.raises(pc.MismatchError, match="column names"):
        Regressor(comm=comm).fit(x.iloc[:, ::-1] if odd else x, VALUES[:100])
    with pytest.raises(pc.MismatchError, match="categorical_features"):
        Regressor(categorical_features=[2 * odd], comm=comm).fit(CODES, VALUES)
    with pytest.raises(pc.MismatchError, match="X_val"):
        Regressor(comm=comm).fit(
            CODES, VALUES, **({"X_val": CODES, "y_val": VALUES} if odd else {})
        )
    # In the first division, rank 1 has no town at all.
    return fits(comm, [0, 100, 300, ROWS]), fits(comm, [0, 2500, 2500, ROWS], checkpoint)


def test_the_trees_are_the_same_whatever_categories_each_rank_has(tmp_path, monkeypatch):
    alone = fits(None, [0, ROWS])
    with monkeypatch.context() as patch:
        patch.setitem(FEW, "max_iter", 2)
        fits(None, [0, ROWS], tmp_path / "state")
    for results in pc.run(job, 3, (tmp_path / "state",), timeout=120):
        assert results[0] == results[1] == alone
    with pytest.raises(ValueError, match="another problem"):
        Classifier(**FEW).fit(TABLE, VALUES > 2, checkpoint=tmp_path / "state")


@pytest.mark.parametrize(("kind", "y"), [(Regressor, VALUES), (Classifier, VALUES > 2)])
def test_it_splits_categories_as_scikit_learn_does(kind, y):
    x = TABLE.assign(shop=pd.Categorical(SHOPS // 2), member=TABLE["member"].astype(float))
    x["price in €"] = x["price in €"].round(1)
    ours = kind(**FEW).fit(x, y)
    with threadpool_limits(1):
        peer = getattr(ensemble, kind.__name__)(**FEW).fit(x, y)
        method = "predict" if kind is Regressor else "predict_proba"
        np.testing.assert_allclose(getattr(ours, method)(x), getattr(peer, method)(x), atol=1e-6)
    np.testing.assert_array_equal(ours.is_categorical_, peer.is_categorical_)


def test_one_split_parts_thousands_of_categories():
    codes = RNG.permutation(60_000) % 5000
    y = RNG.integers(2, size=5000)[codes]
    model = Regressor(max_iter=1, max_leaf_nodes=2, learning_rate=1, early_stopping=False)
    model.set_params(categorical_features=[0]).fit(codes[:, None], y)
    np.testing.assert_allclose(model.predict(codes[:, None]), y, atol=1e-9)


def test_many_categories_without_meaning_are_not_split_on():
    x = pd.DataFrame({"signal": SIZES, "noise": SHOPS.astype(str), "id": map(str, range(ROWS))})
    model = Regressor(max_iter=30).fit(x, SIZES / 4 + RNG.normal(size=ROWS))
    assert model.feature_importances_[0] > 0.95 and model.feature_importances_[2] == 0


def test_an_unseen_category_is_missing():
    weights = SHOPS != 7
    model = Regressor(**FEW).fit(TABLE, VALUES, weights)
    for column, unseen in [("shop", "new"), ("shop", "shop 7"), ("town", "new"), ("size", 5)]:
        found = model.predict(TABLE.assign(**{column: unseen}))
        np.testing.assert_array_equal(found, model.predict(TABLE.assign(**{column: np.nan})))
        assert (found != model.predict(TABLE)).any()


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_every_spelling_of_a_table_gives_the_same_trees():
    x = TABLE.iloc[:, :4].assign(member=TOWNS > 4)
    expected = Regressor(**FEW).fit(x, VALUES).predict(x)
    plain = x.astype(object).where(x.notna(), None)
    for declared, same in [
        (["shop", "town", "size"], plain),
        ([True, False, True, True, False], plain.to_numpy()),
        (np.array([0, 2, 3]), plain.to_numpy().tolist()),
        ("from_dtype", x.convert_dtypes()),
        ("from_dtype", x.assign(member=x["member"].astype(object))),
    ]:
        model = Regressor(**FEW, categorical_features=declared).fit(same, VALUES)
        np.testing.assert_array_equal(model.predict(same), expected)
        np.testing.assert_array_equal(model.predict(x), expected)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_a_text_column_may_be_empty_in_fit(dtype):
    blank = TABLE.assign(shop=pd.Series([None] * ROWS, dtype=dtype))
    model = Regressor(**FEW).fit(blank, VALUES)
    np.testing.assert_array_equal(model.predict(TABLE), model.predict(blank))


def test_dates_count_by_their_time_and_by_the_calendar():
    y = (DAYS.dt.day_of_week > 4) + 2.0 * (DAYS.dt.month == 12) + (DAYS > "2023-03-09")
    x = DAYS.where(SHOPS > 0).to_frame("day")
    model = Regressor(max_iter=10, learning_rate=0.5).fit(x, y)
    assert model.score(x, y) > 0.98 and model.feature_importances_.tolist() == [1]
    day = x["day"]
    for same in day.dt.date, day.dt.as_unit("s"), day.dt.tz_localize("UTC").dt.tz_convert("CET"):
        np.testing.assert_array_equal(model.predict(same.to_frame()), model.predict(x))
    model.set_params(monotonic_cst=[1]).fit(x, y)
    assert (np.diff(model.predict(x.dropna().sort_values("day"))) >= 0).all()
    with pytest.raises(ValueError, match=r"'day' holds .*, where dates"):
        model.predict(x.astype(str))


def test_a_warm_start_learns_new_categories_and_keeps_the_old_trees():
    old = SHOPS >= 100
    model = Regressor(**FEW, warm_start=True).fit(TABLE[old], VALUES[old])
    before, score = model.predict(TABLE), model.score(TABLE[~old], VALUES[~old])
    model.set_params(max_iter=30).fit(TABLE, VALUES)
    np.testing.assert_array_equal([*model.staged_predict(TABLE)][4], before)
    assert model.score(TABLE[~old], VALUES[~old]) > max(score, 0.85)
    with pytest.raises(ValueError, match="column 1 must hold what it held"):
        model.fit(TABLE.assign(**{"price in €": "free"}), VALUES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categorical_features": ["shops"]}, "'shops', but X has no such column"),
        ({"categorical_features": [5]}, "5, which is neither"),
        ({"categorical_features": [True]}, "mask of 1 columns"),
        ({"categorical_features": ["town"]}, "Column 'shop' must hold numbers"),
        ({"categorical_features": None}, "Column 'shop' must hold numbers"),
        ({"monotonic_cst": {"town": 1}}, "'town', which is categorical"),
        ({"monotonic_cst": {"price": 1}}, "'price', but X has no column"),
    ],
)
def test_columns_that_do_not_fit_the_parameters_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Regressor(**options).fit(TABLE, VALUES)


def test_a_column_of_another_type_than_in_fit_is_refused():
    model = Regressor(max_iter=1).fit(TABLE, VALUES)
    for column, value in [("shop", 3), ("size", "10"), ("member", "yes"), ("member", DAYS)]:
        with pytest.raises(ValueError, match=f"olumn '{column}'"):
            model.predict(TABLE.assign(**{column: value}))


def assert_lightgbm_agrees(model, x, for_lightgbm=None):
    booster = pytest.importorskip("lightgbm").Booster(model_str=model.to_lightgbm())
    ours = getattr(model, "predict_proba", model.predict)(x)
    ours = ours[:, 1] if ours.shape[1:] == (2,) else ours
    theirs = booster.predict(x if for_lightgbm is None else for_lightgbm, num_threads=1)
    np.testing.assert_allclose(theirs, ours, rtol=1e-12)
    return booster


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (Classifier(**FEW), VALUES > 2),
        (Classifier(**FEW), np.digitize(VALUES, [1, 2, 3])),
        (Regressor(**FEW, min_samples_leaf=ROWS), VALUES),
        *(
            (Regressor(loss, quantile=0.3, **FEW), np.exp(VALUES / 3))
            for loss in ("squared_error", "absolute_error", "quantile", "poisson", "gamma")
        ),
    ],
)
def test_lightgbm_predicts_the_same(model, y):
    seen = (SHOPS > 9) & (TOWNS != 3)
    x = TABLE.astype({"shop": "category"})
    booster = assert_lightgbm_agrees(model.fit(TABLE[seen], y[seen]), TABLE, x)
    gains = booster.feature_importance("gain")
    np.testing.assert_allclose(gains / (gains.sum() or 1), model.feature_importances_, atol=1e-6)
    shares, scores = (
        booster.predict(x[:20], num_threads=1, **{kind: True})
        for kind in ("pred_contrib", "raw_score")
    )
    np.testing.assert_allclose(shares.reshape(*scores.shape, 6).sum(axis=-1), scores)
    assert booster.dump_model()["feature_names"][:2] == ["shop", "price_in_€"]


def test_lightgbm_takes_codes_infinities_sparse_rows_and_dates():
    x = np.column_stack([CODES, np.array([-np.inf, 0, 1e-30, np.inf, np.nan])[SIZES]])
    y = VALUES + np.array([3, 0, 0, 6, -6])[SIZES]
    model = Regressor(max_iter=9, categorical_features=[0, 2]).fit(x[SHOPS > 9], y[SHOPS > 9])
    x[::9, 0], x[1::9, 3], x[2::9, 3] = 1e6, 1.5e308, -1.5e308
    assert_lightgbm_agrees(model, x)
    assert_lightgbm_agrees(model, scipy.sparse.csr_matrix(x))

    x = pd.DataFrame({"day": DAYS, "town": TOWNS, "size": TABLE["size"]})
    model.set_params(categorical_features=["town", "size"]).fit(x, VALUES + DAYS.dt.day_of_week)
    calendar = {part: getattr(DAYS.dt, part) for part in ("month", "day_of_week", "hour")}
    seconds = (DAYS - pd.Timestamp(0)).dt.total_seconds()
    assert_lightgbm_agrees(model, x, x.assign(day=seconds, **calendar))


@pytest.mark.parametrize("column", [SIZES / 2, SIZES - 3, SIZES * 10**9, pd.cut(SIZES, 3)])
def test_categories_that_lightgbm_would_misread_are_refused(column):
    model = Regressor(max_iter=1, categorical_features=["a"])
    with pytest.raises(ValueError, match=r"olumn 'a'.*before fit"):
        model.fit(pd.DataFrame({"a": column}), VALUES).to_lightgbm()


@pytest.mark.heavy
def test_adult_comes_out_as_in_scikit_learn():
    paths = (processes.shared_data(f"adult.{part}.csv.gz") for part in ("train", "test"))
    x, test = (pd.read_csv(path, na_values="?") for path in paths)
    y, truth = x.pop("income"), test.pop("income")
    model = train.HistGradientBoostingClassifier().fit(x, y)
    assert metrics.roc_auc_score(truth, model.predict_proba(test)[:, 1]) > 0.925


def test_a_pickle_without_the_parameters_for_columns_gets_their_defaults():
    X, y = [[0], [1], [4], [5]], [0, 1, 4, 5]
    model = train.HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=1).fit(X, y)
    expected, parameters = model.predict(X), model.get_params()
    del model.categorical_features, model.monotonic_cst, model._features, model._sets
    model = pickle.loads(pickle.dumps(model))
    assert model.get_params() == parameters
    np.testing.assert_array_equal(model.predict(X), expected)
