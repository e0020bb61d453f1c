"""Each transformer gives what scikit-learn's gives on all the rows, whatever the shards hold."""

import io
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import impute, preprocessing
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.pipeline import make_pipeline

import pycollective as pc
from pycollective import train

rng = np.random.default_rng(0)
N = 200
SHARDS = [slice(0), slice(0, 1), slice(1, 60), slice(60, N)]
FULL = np.sort(rng.normal(size=(N, 3)), axis=0) * [1e-3, 1, 50] + [0, 1.7e9, 0]
GAPS = np.column_stack([FULL, np.full(N, 0.1), np.full(N, np.nan), rng.integers(4, size=N)])
GAPS[:60, 0] = GAPS[rng.random(N) < 0.2, 2] = np.nan
SPARSE = scipy.sparse.csr_matrix(GAPS[:, [0, 2, 5]] * (rng.random((N, 3)) < [0.3, 0.9, 0.9]))
CODES = rng.integers(-1, 3, size=(N, 2))
WEIGHTS = rng.integers(3, size=N) / 2
Y = (FULL[:, 2] / 50 + rng.normal(size=N) > 0).astype(int)
WORDS = [f"{['bad', 'good'][y]} w{i // 20}" for i, y in enumerate(Y)]
TABLE = pd.DataFrame(
    {
        "job": np.sort(rng.zipf(1.6, N) % 12).astype(str).astype(object) + "x",
        "late": np.where(np.arange(N) < 60, None, rng.choice(["a", "b"], N)),
        "rooms": np.where(np.arange(N) > 190, np.nan, rng.integers(1, 5, N)),
    }
)


def as_read(table):
    """The table as pandas reads it, with dtypes that depend on the rows at hand."""
    return pd.read_csv(io.StringIO(table.to_csv(index=False, float_format="%g")))


GIVEN = [sorted({*TABLE["job"], "unused"}, reverse=True)]
UNKNOWN = {"handle_unknown": "use_encoded_value", "unknown_value": -1}
CASES = [
    *(("StandardScaler", {}, X) for X in (FULL, GAPS, CODES, FULL[:, :1].astype(np.float32))),
    *((name, {}, CODES.tolist()) for name in ("StandardScaler", "SimpleImputer", "OneHotEncoder")),
    ("StandardScaler", {"with_std": False}, GAPS),
    ("StandardScaler", {"with_mean": False, "with_std": False}, GAPS),
    ("StandardScaler", {"with_mean": False}, SPARSE),
    *(
        ("SimpleImputer", {"strategy": strategy, **options}, X)
        for strategy in ("mean", "median", "most_frequent", "constant", np.max)
        for options, X in [
            ({"add_indicator": True}, GAPS[:, [0, 1, 2, 3, 5] if strategy is np.max else ...]),
            ({"keep_empty_features": True}, GAPS[:, : 4 if strategy is np.max else None]),
            ({"missing_values": -1}, CODES),
            ({"missing_values": 0}, CODES),
            ({"add_indicator": True}, SPARSE),
            ({}, TABLE[["rooms"]]),
        ]
    ),
    ("SimpleImputer", {"strategy": "most_frequent", "add_indicator": True}, TABLE),
    ("SimpleImputer", {"strategy": "constant", "fill_value": "none"}, TABLE[["late"]]),
    *(
        (name, options, X)
        for name in ("OneHotEncoder", "OrdinalEncoder")
        for options, X in [
            ({}, TABLE),
            ({}, CODES),
            ({}, TABLE[["job"]].to_numpy(str)),
            ({"min_frequency": 10}, TABLE),
            ({"min_frequency": 0.1, "max_categories": 3}, TABLE),
            ({"categories": GIVEN, "min_frequency": 5}, TABLE[["job"]]),
        ]
    ),
    ("OneHotEncoder", {"drop": "first", "sparse_output": False, "dtype": np.int8}, TABLE),
    ("OrdinalEncoder", {**UNKNOWN, "encoded_missing_value": -2}, TABLE),
]
SAMPLED = [
    (PCA(2), FULL),
    (preprocessing.QuantileTransformer(n_quantiles=10), pd.DataFrame(FULL, columns=[*"abc"])),
    (preprocessing.MaxAbsScaler(), SPARSE),
    (TfidfVectorizer(), WORDS),
    (SelectKBest(k=1), CODES),
    (preprocessing.TargetEncoder(cv=3, random_state=0), CODES),
]


def dense(X):
    return X.toarray() if scipy.sparse.issparse(X) else np.asarray(X)


def assert_close(found, expected):
    found, expected = dense(found), dense(expected)
    assert found.shape == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=3e-6)
    else:
        assert all(a == b or a != a for a, b in zip(found.flat, expected.flat, strict=True))


def composite(module, imputers, last, **comm):
    columns = make_column_transformer(
        (module.OneHotEncoder(**comm), ["job", "late"]),
        (make_pipeline(imputers.SimpleImputer(**comm), module.StandardScaler(**comm)), ["rooms"]),
    )
    return make_pipeline(columns, last)


def models(**comm):
    return [
        train.LogisticRegression(tol=1e-10, **comm),
        train.Ridge(**comm),
        train.KMeans(2, random_state=0, **comm),
        train.HistGradientBoostingRegressor(max_iter=2, **comm),
    ]


def errors(comm):
    scaler, last = train.StandardScaler(comm=comm).fit(FULL), comm.rank == 3
    with pytest.raises(ValueError, match="infinity"):
        scaler.fit([[np.inf if last else 1]])
    assert scaler.mean_.shape == (3,)
    with pytest.raises(pc.MismatchError, match="columns"):
        scaler.fit(FULL[:, : 1 + last])
    with pytest.raises(pc.MismatchError, match="strategy"):
        train.SimpleImputer(strategy="median" if last else "mean", comm=comm).fit(FULL)
    with pytest.raises(pc.MismatchError, match="column names"):
        train.OneHotEncoder(comm=comm).fit(TABLE.iloc[:, ::-1] if last else TABLE)
    with pytest.raises(TypeError, match="uniformly strings or numbers"):
        train.OrdinalEncoder(comm=comm).fit([["a" if last else 1]])
    with pytest.raises(ValueError, match="unknown categories"):
        train.OneHotEncoder(categories=[[0]], comm=comm).fit([[int(last)]])
    with pytest.raises(ValueError, match="no rows on any rank"):
        train.TableEncoder(comm=comm).fit(TABLE[:0])
    with pytest.raises(ValueError, match="'x' mixes"):
        train.TableEncoder(comm=comm).fit(pd.DataFrame({"x": ["two" if last else 1]}))
    with pytest.raises(ValueError, match="n_components"):
        train.FitOnSample(PCA(9), comm=comm).fit(FULL)
    with pytest.raises(pc.MismatchError, match="transformer__n_components"):
        train.FitOnSample(PCA(1 + last), comm=comm).fit(FULL)
    with pytest.raises(pc.MismatchError, match="categories"):
        train.OneHotEncoder(categories=[pd.Index([0, 1 + last])], comm=comm).fit([[0]])
    with pytest.raises(ValueError, match="comm must be None"):
        train.FitOnSample(scaler, comm=comm).fit(FULL)
    with pytest.raises(ValueError, match=r"set_params\(comm=comm\)"):
        pickle.loads(pickle.dumps(scaler)).fit(FULL)
    for step, remedy in [
        (preprocessing.StandardScaler(), r"Use train.StandardScaler\(comm=comm\)"),
        (PCA(1), r"Use train.FitOnSample\(PCA"),
        (train.TableEncoder(), "Give the TableEncoder comm=comm"),
    ]:
        with pytest.raises(pc.MismatchError, match=remedy):
            make_pipeline(step, scaler).fit(FULL[comm.shard(N)])


def job(comm):
    warnings.simplefilter("ignore")
    own, found = SHARDS[comm.rank], {}
    for i, (name, options, X) in enumerate(CASES):
        ours = getattr(train, name)(**options, comm=comm)
        rows = as_read(X[own]) if isinstance(X, pd.DataFrame) and X.shape[1] > 1 else X[own]
        found[i] = ours, ours.fit_transform(rows)
    found["sampled"] = [
        [
            train.FitOnSample(inner, max_rows=n, comm=comm).fit_transform(X[own], Y[own])
            for n in (N, 50)
        ]
        for inner, X in SAMPLED
    ]
    found["weighted"] = train.StandardScaler(comm=comm).fit(GAPS[own], sample_weight=WEIGHTS[own])
    found["batches"] = train.StandardScaler(comm=comm).partial_fit(GAPS[own][:9])
    found["batches"].partial_fit(GAPS[own][9:])
    found["pipelines"] = [
        composite(train, train, last, comm=comm).fit(TABLE[own], Y[own]).predict(TABLE)
        for last in models(comm=comm)
    ]
    sgd = composite(train, train, train.SGDClassifier(random_state=0, comm=comm), comm=comm)
    assert sgd.fit(TABLE[own], Y[own]).score(TABLE[own], Y[own]) > 0.6
    assert (pickle.loads(pickle.dumps(sgd)).predict(TABLE) == sgd.predict(TABLE)).all()
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(clone(sgd[0]))
    found["table"] = train.TableEncoder(comm=comm).fit_transform(as_read(TABLE[own]))
    found["sparse table"] = train.TableEncoder(comm=comm).fit_transform(SPARSE[own])
    errors(comm)
    return found


@pytest.fixture(scope="module")
def ranks():
    return pc.run(job, 4, timeout=120)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", range(len(CASES)))
def test_it_is_scikit_learns_on_all_rows(ranks, case, tmp_path):
    name, options, X = CASES[case]
    X = as_read(X) if isinstance(X, pd.DataFrame) and X.shape[1] > 1 else X
    theirs = getattr(impute if "Imputer" in name else preprocessing, name)(**options)
    expected = theirs.fit_transform(X)
    for own, found in zip(SHARDS, ranks, strict=True):
        ours, output = found[case]
        assert_close(output, expected[own])
        assert scipy.sparse.issparse(output) == scipy.sparse.issparse(expected)
        assert [*ours.get_feature_names_out()] == [*theirs.get_feature_names_out()]
    for attribute in ("mean_", "var_", "scale_", "n_samples_seen_", "statistics_"):
        if hasattr(theirs, attribute):
            assert_close(getattr(ours, attribute), getattr(theirs, attribute))
    if not callable(options.get("strategy")):
        train.save(ours, tmp_path / "model")
        np.testing.assert_equal(
            *(str(dense(t.transform(X)).tolist()) for t in (ours, train.load(tmp_path / "model")))
        )


@pytest.mark.filterwarnings("ignore")
def test_weights_and_batches(ranks):
    for name, weights in (("weighted", WEIGHTS), ("batches", None)):
        theirs = preprocessing.StandardScaler().fit(GAPS, sample_weight=weights)
        for attribute in ("mean_", "scale_", "n_samples_seen_"):
            found, expected = getattr(ranks[0][name], attribute), getattr(theirs, attribute)
            np.testing.assert_allclose(found, expected, rtol=1e-7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", range(len(SAMPLED)))
def test_a_sample_is_the_same_at_any_rank_count(ranks, case):
    inner, X = SAMPLED[case]
    sampled = train.FitOnSample(inner, max_rows=50)
    expected = clone(inner).fit_transform(X, Y), sampled.fit_transform(X, Y)
    for own, found in zip(SHARDS, ranks, strict=True):
        for output, whole in zip(found["sampled"][case], expected, strict=True):
            assert_close(output, whole[own])
    if isinstance(inner, PCA):
        assert sampled.transformer_.n_samples_ == 50
        assert_close(expected[1], sampled.transform(X))


def test_pipelines_give_the_serial_model(ranks):
    for i, last in enumerate(models()):
        expected = composite(preprocessing, impute, last).fit(TABLE, Y).predict(TABLE)
        for found in ranks:
            np.testing.assert_allclose(found["pipelines"][i], expected, atol=1e-6)
    for name, X in (("table", TABLE), ("sparse table", SPARSE)):
        expected = train.TableEncoder().fit_transform(X)
        for own, found in zip(SHARDS, ranks, strict=True):
            np.testing.assert_allclose(dense(found[name]), dense(expected[own]), atol=1e-12)


@pytest.mark.parametrize(
    "step",
    [
        train.StandardScaler(),
        train.SimpleImputer(),
        train.OneHotEncoder(sparse_output=False),
        train.OrdinalEncoder(),
        train.TableEncoder(),
        train.FitOnSample(preprocessing.MinMaxScaler(), max_rows=9),
    ],
)
def test_pandas_output_keeps_the_index(step):
    X = TABLE[["rooms"]].set_axis(np.arange(N)[::-1])
    output = step.set_output(transform="pandas").fit_transform(X)
    assert output.index.equals(X.index) and [*output] == [*step.get_feature_names_out()]
    assert [*step.transform(X[:0])] == [*output]
