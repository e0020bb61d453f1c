"""`pycollective train` and `predict` on tables with text, dates, gaps and identifiers."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.pipeline import make_pipeline

from pycollective import train
from pycollective._cli import train_models
from tests import processes
from tests.processes import CLI

N = 400
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "id": np.arange(N) + 1000,
        "name": [f"person {i}" for i in range(N)],
        "age": np.where(rng.random(N) < 0.1, np.nan, rng.integers(18, 80, N)),
        "city": rng.choice(["Oslo", "Rome", "Bern", None], N),
        "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(999, size=N), "D"),
        "member": rng.random(N) < 0.5,
    }
)
TABLE["label"] = ((TABLE.city == "Oslo") | (TABLE.joined.dt.year == 2022)).astype(int)


@pytest.fixture
def files(tmp_path):
    TABLE[:300].to_csv(tmp_path / "old.csv", index=False, date_format="%d/%m/%Y")
    TABLE[300:].to_parquet(tmp_path / "new.parquet")
    return tmp_path / "old.csv", tmp_path / "new.parquet", tmp_path / "model"


@pytest.mark.parametrize("model", train_models.MODELS)
def test_every_model_takes_the_table_as_it_is(files, tmp_path, here, model):
    data, test, saved = files
    report = here("train", data, "--model", model, "--test", test, "--output", saved, "--json")
    assert (report["left_out"], report["features"]) == (["id", "name"], 4)
    assert report["encoded"] == ("boosting" not in model)
    assert model == "kmeans" or report.get("auc", report.get("r2")) > 0.65
    expected = train.load(saved).predict(TABLE[300:].iloc[:, 2:6])
    np.testing.assert_allclose(np.loadtxt(here("predict", saved, test)), expected)

    # One row, whose date is ambiguous by itself, whose city is new, and which has no age.
    (tmp_path / "one").write_text("member,joined,city,age\nTRUE,02/01/2022,7,\n")
    row = {"age": [np.nan], "city": "7", "joined": pd.Timestamp("2022-01-02"), "member": 1.0}
    expected = train.load(saved).predict(pd.DataFrame(row))
    np.testing.assert_allclose(np.loadtxt(here("predict", saved, tmp_path / "one")), expected[0])


@pytest.mark.heavy
def test_ranks_without_rows_give_the_same_results(files, here):
    data, test, saved = files  # of which the test file has one row group
    words = ["train", data, "--test", test, "--output", saved, "--json"]
    done = processes.run([*CLI, *words, "-n", 2])
    assert done.stderr.count("'id' only identifies rows") == 1
    table = np.loadtxt(here("predict", saved, test, "--probability", "--id", "id"), delimiter=",")
    assert table[:, 0].tolist() == TABLE.id[300:].tolist()
    loss = metrics.log_loss(TABLE.label[300:], table[:, 1])
    assert json.loads(done.stdout)["log_loss"] == pytest.approx(loss)
    assert here(*words)["log_loss"] == pytest.approx(loss, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "values", "left_out"),
    [
        ("n", rng.permutation(4 * N)[:N], True),
        ("customerId", rng.integers(10**12, size=N), True),
        ("price", rng.choice(10**6, N, replace=False), False),
        ("year", np.arange(N) + 1600, False),
        ("shop_id", rng.integers(40, size=N), False),
        ("index", rng.normal(size=N) * 1000, False),
    ],
)
def test_only_identifiers_are_left_out(tmp_path, here, name, values, left_out):
    table = pd.DataFrame({"y": TABLE.label, name: values, "a": TABLE.label * 1000.5})
    table.to_csv(tmp_path / "data", index=False)
    words = ["train", tmp_path / "data", "--model", "ridge", "--json"]
    assert here(*words, "--output", tmp_path / "model")["left_out"] == [name] * left_out
    assert here(*words, "--columns", f"{name},a")["features"] == 2
    peer = train.Ridge().fit(table.to_numpy()[:, 1 + left_out :], table.y)
    np.testing.assert_allclose(train.load(tmp_path / "model").coef_, peer.coef_, atol=1e-12)


def test_a_table_without_a_header_keeps_its_positions(tmp_path, here):
    table, saved = TABLE[["label", "id", "city", "joined"]], tmp_path / "model"
    for start in range(3):
        table.iloc[:, start:].to_csv(tmp_path / str(start), header=False, index=False)
    assert here("train", tmp_path / "0", "--output", saved, "--json")["left_out"] == [1]
    found = [here("predict", saved, tmp_path / str(start)) for start in range(3)]
    assert found[0] == found[1] == found[2] and np.mean(np.loadtxt(found[0]) == table.label) > 0.9


def test_validation_data_stops_the_trees(files, tmp_path, here):
    TABLE.assign(label=1 - TABLE.label).to_csv(tmp_path / "drifted", index=False)
    words = ["train", files[0], "--model", "boosting", "--json", "--validation"]
    assert here(*words, tmp_path / "drifted")["iterations"] == 10
    assert here(*words, files[1], "--max-iter", 20)["iterations"] == 20


def test_a_gap_is_named_if_the_training_data_had_none(tmp_path, here):
    (tmp_path / "data").write_text("y,a\n0,1\n1,2\n")
    (tmp_path / "gap").write_text("y,a\n0,1\n1,\n")
    message = here("train", tmp_path / "data", "--test", tmp_path / "gap", status=2)
    assert "data row 2 has no value in column 'a'" in message


def test_text_stays_text_in_a_spreadsheet(tmp_path, here):
    ids = ["=1+1", "@a", "+1+1", "-1+1", "-7", "007", 'a,"b"', "12345678901234567890"]
    table = pd.DataFrame({"key": ids, "a": [0, 9] * 4, "label": ["=A1", "-"] * 4})
    table.to_csv(tmp_path / "data", index=False)
    here("train", tmp_path / "data", "--drop", "key", "--output", tmp_path / "model")
    rows = csv.reader(here("predict", tmp_path / "model", tmp_path / "data", "--id", "key"))
    expected = [f"'{text}" for text in ids[:4]] + ids[4:], ["'=A1", "-"] * 4
    assert [*map(tuple, rows)] == [*zip(*expected, strict=True)]


def test_predict_hashes_as_train_did(tmp_path, here):
    data, saved = tmp_path / "data", tmp_path / "model"
    data.write_text("".join(f"1###{i % 2}###kind{i % 2}:1,user{i}:99\n" for i in range(40)))
    words = ["--hash-bits", 4, "--min-count", 2, "--output", saved, "--json"]
    assert here("train", data, *words)["features"] == 16
    assert here("predict", saved, data) == ["0", "1"] * 20


@pytest.mark.parametrize("kind", ["trees", "pipeline", "array"])
def test_predict_takes_a_model_that_a_program_saved(tmp_path, here, kind):
    X = pd.DataFrame({"zip": np.where(TABLE.label, "02134", "10001"), "a": TABLE.id % 7})
    model = train.HistGradientBoostingClassifier(max_iter=3)
    if kind == "pipeline":
        model = make_pipeline(train.TableEncoder(), train.LogisticRegression())
    given = X.to_numpy(float) if kind == "array" else X
    train.save(model.fit(given, TABLE.label), tmp_path / "model")
    X.to_csv(tmp_path / "data", index=False)
    found = np.loadtxt(here("predict", tmp_path / "model", tmp_path / "data", "--probability"))
    np.testing.assert_allclose(found, model.predict_proba(given)[:, 1])


@pytest.mark.parametrize("encoded", [False, True])
def test_predict_knows_the_categories_as_a_program_had_them(tmp_path, here, encoded):
    job, code = rng.choice([" cook", " ?", "NA", None], N), rng.choice([7, 8, np.nan], N)
    X = pd.DataFrame({"job": job, "code": code}).astype({"code": "category"})
    model = train.HistGradientBoostingRegressor(max_iter=3)
    if encoded:
        model = make_pipeline(train.TableEncoder(), train.Ridge())
    train.save(model.fit(X, X.job.factorize()[0] + X.code.cat.codes), tmp_path / "model")
    X.assign(n=1).to_csv(tmp_path / "data", index=False)
    found = np.loadtxt(here("predict", tmp_path / "model", tmp_path / "data"))
    np.testing.assert_allclose(found, model.predict(X))


def test_a_test_files_labels_may_have_another_letter_case(tmp_path, here):
    (tmp_path / "data").write_text("y,a\nFALSE,0\nTRUE,9\n")
    (tmp_path / "test").write_text("y,a\nFalse,0\ntrue,9\n")
    assert here("train", tmp_path / "data", "--test", tmp_path / "test", "--json")["accuracy"] == 1


def test_a_loaded_model_takes_the_marks_of_gaps_that_pandas_leaves(tmp_path, here):
    TABLE[["city", "label"]].to_csv(tmp_path / "data", index=False, na_rep="?")
    here("train", tmp_path / "data", "--output", tmp_path / "model")
    model = train.load(tmp_path / "model")
    found = model.predict_proba(pd.read_csv(tmp_path / "data"))
    np.testing.assert_array_equal(found, model.predict_proba(TABLE))


@pytest.mark.heavy
@pytest.mark.parametrize(("model", "least"), [("boosting", 0.925), ("logistic", 0.905)])
def test_adult(here, model, least):
    data, test = (processes.shared_data(f"adult.{part}.csv.gz") for part in ("train", "test"))
    report = here("train", data, "--label", "income", "--model", model, "--test", test, "--json")
    assert report["converged"] and report["auc"] >= least
