"""Models that are saved and loaded, or handed to scikit-learn, predict what they did."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from pycollective import train

FIXTURES = Path(__file__).parents[1] / "fixtures"
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(90, 3)), columns=["a", "b", "header"])
THREE = (X["a"] > 0).astype(int) + (X["b"] > 0)
LONG = np.array(["no", "yes" * 20], object)[(X["a"] > 0).astype(int)]
TABLE = X.assign(
    town=rng.choice(["Århus", "a\0b", None], 90),
    day=pd.date_range("2024-01-01", periods=90),
    note=rng.choice(["red fox", "blue fox"], 90),
)
EXPORTED = [
    (train.LogisticRegression(class_weight={0: 2, 1: 1, 2: 1}), X, THREE),
    (train.LogisticRegression(l1_ratio=0.5, C=np.float64(2)), X.to_numpy(np.float32), LONG),
    (train.SGDClassifier("log_loss", random_state=np.random.RandomState(0)), X, THREE),
    (train.SGDClassifier(random_state=0), X, X["a"] > 0),
    (train.Ridge(), X, THREE),
    (train.Ridge(solver="lbfgs"), X, X[["a", "b"]]),
    (train.KMeans(3, random_state=0), X, None),
    (train.KMeans(2, init=np.eye(2, 3)), X.to_numpy(np.float32), None),
]
COLUMNS = make_column_transformer(
    (train.OneHotEncoder(min_frequency=2), ["town"]),
    (train.FitOnSample(TfidfVectorizer()), "note"),
    (train.SimpleImputer(add_indicator=True), make_column_selector(dtype_include=np.number)),
    ("passthrough", slice(0, 1)),
)
TREES = train.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=5)
MODELS = [
    *EXPORTED,
    (TREES, X, LONG),
    (TREES, TABLE, TABLE["town"].isna() ^ (TABLE["note"] == "red fox")),
    (train.HistGradientBoostingRegressor(max_iter=3), X, THREE),
    (make_pipeline(train.TableEncoder(), train.LogisticRegression()), TABLE, LONG),
    (
        make_pipeline(train.TableEncoder(), "passthrough", TREES).set_output(transform="pandas"),
        TABLE,
        THREE,
    ),
    (make_pipeline(COLUMNS, train.Ridge()), TABLE, THREE),
    (make_pipeline(clone(COLUMNS), train.Ridge()).set_output(transform="default"), TABLE, THREE),
    (make_pipeline(train.FitOnSample(PCA(2)), train.KMeans(2, random_state=0)), X, None),
    (make_pipeline(FrozenEstimator(PCA(2).fit(X)), train.Ridge()), X, THREE),
]
METHODS = ("predict", "predict_proba", "decision_function", "transform")


def outputs(model, rows):
    return {name: getattr(model, name)(rows) for name in METHODS if hasattr(model, name)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("model", "rows", "y"), MODELS)
def test_a_loaded_model_predicts_the_same_bits(model, rows, y, tmp_path):
    model = clone(model).fit(rows, y)
    train.save(model, tmp_path / "model")
    train.save(train.load(str(tmp_path / "model")), tmp_path / "again")
    loaded = train.load(tmp_path / "again")
    assert type(loaded) is type(model) and loaded.columns_ == (
        [*rows] if hasattr(rows, "iloc") else None
    )
    np.testing.assert_equal(outputs(loaded, rows), outputs(model, rows))
    loaded.fit(rows, y)
    with np.load(tmp_path / "model", allow_pickle=False) as members:
        assert json.loads(str(dict(members)["header"]))["version"] == 2


@pytest.mark.filterwarnings("error", "ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("model", "rows", "y"), EXPORTED)
def test_to_sklearn_needs_no_pycollective(model, rows, y):
    with pytest.raises(NotFittedError):
        model.to_sklearn()
    model = clone(model).fit(rows, y)
    pickled = pickle.dumps(model.to_sklearn())
    assert b"pycollective" not in pickled
    other = pickle.loads(pickled)
    assert type(other).__name__ == type(model).__name__
    for name, expected in outputs(model, rows).items():
        found = getattr(other, name)(rows)
        assert found == pytest.approx(expected, abs=1e-5), name
    other.fit(rows, y)  # its parameters are ones that scikit-learn takes


@pytest.mark.parametrize("steps", [[], [train.TableEncoder()]])
@pytest.mark.parametrize("text", [[], ["note"]])
def test_a_loaded_model_reads_files_as_it_was_trained(steps, text, tmp_path):
    path, table = tmp_path / "rows.csv", TABLE[["a", *text, "b"]].assign(y=THREE)
    table.to_csv(path, index_label="id")
    data = train.read_shard(path, None, label="y", drop=["id"])
    model = clone(make_pipeline(*steps, TREES)).fit(data.X, data.y)
    train.save(model, tmp_path / "model", columns=data.columns, label="y")
    loaded = train.load(tmp_path / "model")
    for columns in (loaded.columns_, None):
        rows = train.read_shard(path, None, label="y", columns=columns).X
        np.testing.assert_array_equal(loaded.predict_proba(rows), model.predict_proba(data.X))


def test_hashed_columns_are_stored(tmp_path):
    (path := tmp_path / "rows.ytk").write_text("1###0###a:1,c:1\n1###1###b:1\n1###1###a:2,b:1\n")
    data = train.read_shard(path, None, hash_bits=4, min_count=2)
    train.save(train.Ridge().fit(data.X, data.y), tmp_path / "model", columns=data.columns)
    again = train.read_shard(path, None, columns=train.load(tmp_path / "model").columns_)
    assert (again.X != data.X).nnz == 0 and again.X.nnz == 4


def test_what_a_file_cannot_hold_is_named(tmp_path):
    path, ridge = tmp_path / "model", train.Ridge()
    for model, message in [
        (make_pipeline(preprocessing.FunctionTransformer(np.tanh), ridge), "transformer.func, "),
        (make_pipeline(train.StandardScaler(), Ridge()), "not a sklearn"),
        (GridSearchCV(ridge, {"alpha": [1]}), "best_estimator_"),
    ]:
        with pytest.raises(TypeError, match=message):
            train.save(model.fit(X, THREE), path)
    with pytest.raises(NotFittedError):
        train.save(train.Ridge(), path)
    with pytest.raises(ValueError, match="has 3 columns"):
        train.save(ridge, path, columns=["a"])
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"is": "estimator", "class": "Forest", "parameters": {}}, "holds a Forest"),
        ({"is": "sklearn", "module": "pathlib", "class": "Path"}, "holds a Path"),
        ({"is": "sklearn", "module": "sklearn.base", "class": "clone"}, "holds a clone"),
        ({"is": "record", "class": "Names", "fields": {}}, "holds a Names"),
        ({"is": "array", "member": "absent"}, "damaged"),
        ([1], "damaged"),
    ],
)
def test_a_file_that_holds_no_model_is_refused(form, message, tmp_path):
    header = {"format": "pycollective model", "version": 2, "model": form}
    np.savez(tmp_path / "model.npz", header=json.dumps(header))
    with pytest.raises(ValueError, match=message):
        train.load(tmp_path / "model.npz")


@pytest.mark.parametrize("name", ["model-1.npz", "trees-1.npz"])
def test_version_1_opens_and_is_saved_again(name, tmp_path):
    train.save(train.load(FIXTURES / name), tmp_path / "model")
    (tmp_path / "new.csv").write_text("age,size,class\n9,1,small\n1,9,large\n")
    for model in map(train.load, (FIXTURES / name, tmp_path / "model")):
        data = train.read_shard(tmp_path / "new.csv", None, columns=model.columns_)
        assert model.predict(data.X).tolist() == ["small", "large"]
    train.save(model.fit(X, THREE), tmp_path / "model")
    assert train.load(tmp_path / "model").columns_ == [*X]
