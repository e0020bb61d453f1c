"""TableEncoder on the columns that tables have, against scikit-learn's steps put together."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from pycollective import train
from tests.processes import shared_data


def encoded(column, **options):
    encoder = train.TableEncoder(**options).set_output(transform="pandas")
    return encoder.fit_transform(pd.DataFrame({"c": column}))


def test_it_imputes_scales_and_pools():
    rng = np.random.default_rng(0)
    age = np.where(rng.random(600) < 0.1, np.nan, rng.normal(40, 9, 600))
    table = pd.DataFrame({"age": age, "town": [f"t{i}" for i in rng.zipf(1.5, 600)]})
    towns = OneHotEncoder(min_frequency=5, handle_unknown="infrequent_if_exist").fit(
        table[["town"]]
    )
    numbers = make_pipeline(StandardScaler(), SimpleImputer(add_indicator=True)).fit(table[["age"]])
    new = pd.concat([table, pd.DataFrame({"age": [1.0], "town": ["unseen"]})])
    expected = np.hstack(
        [numbers.transform(new[["age"]]), towns.transform(new[["town"]]).toarray()]
    )
    encoder = train.TableEncoder().fit(table)
    np.testing.assert_allclose(encoder.transform(new), expected, atol=1e-12)
    shuffled = new[["town", "age"]].astype({"town": "category"}).assign(id=1)
    np.testing.assert_array_equal(encoder.transform(shuffled), encoder.transform(new))
    assert encoded(table["town"], max_categories=3).columns.tolist() == [
        "c_t1",
        "c_t2",
        "c_infrequent",
    ]


DATES = pd.Series(pd.to_datetime(["2024-03-30 23:00", None, "2023-12-04 01:00"]))
SAME = [
    [
        [1, None, 0],
        [True, None, False],
        pd.array([1, None, 0], "Int64"),
        pd.array([True, None, False], "boolean"),
        np.array([1, pd.NA, 0.0], object),
        [decimal.Decimal(1), None, decimal.Decimal(0)],
        pd.to_timedelta([1, None, 0], "D"),
    ],
    [
        DATES,
        DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo").astype(object),
        DATES.astype(object),
        DATES.dt.to_period("h"),
        ["2024-03-31T00:00:00+01:00", None, "2023-12-04 01:00"],
    ],
    [DATES.dt.normalize(), [datetime.date(2024, 3, 30), None, datetime.date(2023, 12, 4)]],
    [
        ["7", None, "8"],
        pd.array(["7", None, "8"], "string"),
        pd.Categorical([7.0, None, 8.0]),
        pd.Categorical([7, None, 8], [9, 8, 7]),
    ],
]


@pytest.mark.parametrize("columns", SAME)
def test_a_columns_dtype_does_not_matter(columns):
    for column in columns[1:]:
        pd.testing.assert_frame_equal(encoded(column), encoded(columns[0]))


def test_names_of_the_output():
    assert encoded(DATES).iloc[0].to_dict() == {
        "c": pytest.approx(1),
        "c_missing": 0,
        "c_month_12": 0,
        "c_month_3": 1,
        "c_weekday_0": 0,
        "c_weekday_5": 1,
        "c_hour_1": 0,
        "c_hour_23": 1,
    }
    assert encoded(["missing", None]).columns.tolist() == ["c_missing", "c_missing_"]


def test_wide_output_is_sparse():
    table = pd.DataFrame({"user": np.arange(5000) % 1000, "none": np.nan}).astype({"user": str})
    output = train.TableEncoder().fit_transform(table)
    assert scipy.sparse.issparse(output) and (output.shape, output.nnz) == ((5000, 1000), 5000)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"n": ["x"], "d": DATES[:1]}, "'n' must hold numbers"),
        ({"n": [np.inf], "d": DATES[:1]}, "'n' holds infinity"),
        ({"n": DATES[:1], "d": DATES[:1]}, "'n' must hold numbers"),
        ({"n": [1], "d": ["03/04/2024"]}, "'d' must hold dates, not '03/04/2024'"),
        ({"n": [1]}, "no column 'd'"),
    ],
)
def test_a_column_of_another_kind_is_named(new, message):
    encoder = train.TableEncoder().fit(pd.DataFrame({"n": [1, 2, 3], "d": DATES}))
    with pytest.raises(ValueError, match=message):
        encoder.transform(pd.DataFrame(new))


@pytest.mark.heavy
def test_adult():
    rows, test = (pd.read_csv(shared_data(f"adult.{part}.csv.gz")) for part in ("train", "test"))
    model = make_pipeline(train.TableEncoder(), train.LogisticRegression())
    model.fit(rows.drop(columns="income"), rows["income"])
    assert roc_auc_score(test["income"], model.decision_function(test)) > 0.905


def test_codes_that_lost_their_leading_zeros_are_known():
    codes = pd.DataFrame({"zip": ["02134", "10001", "00", "07", "7"]})
    encoder = train.TableEncoder().fit(codes)
    expected = encoder.transform(codes)[[0, 1, 2, 4, 4]]
    np.testing.assert_array_equal(encoder.transform(codes.astype(int)), expected)


@pytest.mark.parametrize("model", [train.Ridge(), train.KMeans(1)])
@pytest.mark.parametrize(
    "values", [["x", "y"], pd.Categorical(["x", "y"]), pd.date_range("2024", periods=2)]
)
def test_a_model_that_needs_it_says_so(model, values):
    with pytest.raises(ValueError, match=r"put train.TableEncoder\(comm=comm\) before it"):
        model.fit(pd.DataFrame({"a": [1, 2], "b": values}), [0, 1])
