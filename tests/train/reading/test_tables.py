"""read_shard on tables with text and dates: the same types and errors at every number of ranks."""

import io
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import pycollective as pc
from pycollective import train
from tests.train.reading.files import table, write

N = 60
rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "price": np.r_[rng.uniform(1, 900, 55), rng.uniform(1e3, 3e6, 5)].round(2),
        "code": [f"k{i % 7}" if i > 40 else str(i % 3) for i in range(N)],
        "city": [*["Oslo"] * 50, None, *["São Paulo", 'a "b", c', "=1"] * 3],
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(N) // 4, "D"),
        "member": rng.random(N) < 0.5,
        "label": np.arange(N) % 2,
    }
)
FRAME.loc[[3, 58], ["price", "day"]] = None
EXPECTED = FRAME.drop(columns="label").astype(
    {"code": "category", "city": "category", "day": "datetime64[us]", "member": float}
)


def csv(frame=FRAME, **options):
    return frame.to_csv(**{"index": False, **options})


def prices(separator, mark):
    marks = str.maketrans({",": separator, ".": mark})
    return FRAME.assign(price=FRAME.price.map(lambda x: f"{x:,.2f}".translate(marks), "ignore"))


def parquet(frame, **options):
    file = io.BytesIO()
    arrow = pa.Table.from_pandas(frame) if isinstance(frame, pd.DataFrame) else pa.table(frame)
    pyarrow.parquet.write_table(arrow, file, **{"row_group_size": 7, **options})
    return file.getvalue()


def column(*cells):
    """A table in which column `a` ends with these cells, after many like the first."""
    cells = [cells[0]] * (N - len(cells)) + list(cells)
    return table([["label", "a"], *([str(i % 2), f'"{c}"'] for i, c in enumerate(cells))])


R_STYLE = csv(sep=" ", index=True, index_label=False, na_rep="NA", quoting=2)
SAME = {
    "csv": csv(),
    "quoted": csv(quoting=1, na_rep="?"),
    "letter case": csv().replace("Oslo", "OSLO", 9).replace("Oslo", "oslo", 9),
    "padded": csv(sep="|", quoting=2).replace("|", " | "),
    "windows": ("Sales, 2024\n\n" + csv(sep="\t")).replace("\n", "\r\n").encode("cp1252"),
    "write.table": R_STYLE,
    "write.table's own escapes": R_STYLE.replace('""', '\\"'),
    "the same with tabs": csv(sep="\t", index=True, index_label=False).replace('""', '\\"'),
    "write.table with tabs": csv(sep="\t", index=True, index_label=False),
    "aligned": csv(sep="\t", na_rep="NA").expandtabs(20),
    "1,231.89": csv(prices(",", ".")),
    "1.231,89": csv(prices(".", ","), sep=";"),
    "1 231,89": csv(prices(" ", ","), sep=";"),
    "1 231,89 without breaks": csv(prices("\u202f", ",")),
    "1'231.89": csv(prices("'", "."), sep=";"),
    **{f: csv(date_format=f) for f in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%d-%b-%y")},
    **{f: csv(date_format=f) for f in ("%B %d, %Y", "%Y/%m/%d 12:00 AM", "%Y-%m-%dT01:30+01:30")},
    "parquet": parquet(FRAME),
    "parquet, strings": parquet(FRAME.assign(day=FRAME.day.dt.strftime("%d/%m/%Y"))),
    "parquet, other types": parquet(
        FRAME.astype({"city": "category", "label": "int8"})
        .assign(day=FRAME.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
        .set_index(np.arange(N) ** 2)
    ),
    "parquet, folder": {
        "part-2": parquet(FRAME[:20]),
        "part-3": parquet(FRAME[:0]),
        "part-10": parquet(FRAME[20:].iloc[:, ::-1]),
        "_SUCCESS": "",
    },
}
CASES = {name: (content, {}) for name, content in SAME.items()} | {
    "drop": (csv(FRAME.assign(fee="$1")), {"drop": ["fee"]}),
    "date_format": (csv(date_format="%Y%m%d"), {"date_format": "%Y%m%d"}),
    "two-digit years": (csv(date_format="%d/%m/%y"), {"date_format": "%d/%m/%y"}),
}
BAD = {
    "line 61: 'oops' in column 'a' is not a finite number. .* categorical=": column(1.5, "oops"),
    "line 32: 'unknown' in column 'a'": column(1.5, *["unknown"] * 30),
    r"line 2: '\$1231.89' in column 'a' is not": column("$1231.89", "$5"),
    "line 2: '1200円' in column 'a' is not": column("1200円"),
    "line 2: 'SEK 12' in column 'a' is not": column("SEK 12"),
    "line 2: '12 %' in column 'a' is not": column("12 %", "3,5 %"),
    "line 2: '1.231,89 €' in column 'a' is not": column("1.231,89 €"),
    "line 2: '1.5kWh' in column 'a' is not": column("1.5kWh"),
    "line 61: 'inf' in column 'a' is not": column(1, "inf"),
    "line 61: '1e999' in column 'a' is not": column(1, "1e999"),
    "line 61: '1,23,4' in column 'a' is not": column("1,231.89", "1,23,4"),
    "line 61: '1.231,89' has a comma, but .* '1,231.89' .* line 2": column("1,231.89", "1.231,89"),
    "line 2: '1,234' in column 'a' may have a decimal comma": column("1,234", "12,345"),
    "line 61: '01/02/2024' in column 'a' is an ambiguous date": column("03/03/2024", "01/02/2024"),
    "line 2: '13/02/24' in column 'a' is an ambiguous date": column("13/02/24"),
    "line 61: '02/13/2024' in column 'a' is not a date": column("13/02/2024", "02/13/2024"),
    "line 61: '2023-02-29' in column 'a' is not a date": column("2023-02-28", "2023-02-29"),
    "line 61: 'soon' in column 'a' is not a date": column("2023-02-28", "soon"),
    "line 62: text follows the quotes": column("x") + '1,"y\n0,"z"\n',
    "line 64: 'x' in column 'a'": "label,a,b\n" + "1,2,c\n" * 60 + '1,2,"c\nd"\n0,x,c\n',
    "line 32: 'z' in column 'b'": "y,a,b\n" + "1,2,3\n" * 30 + "1,2,z\n" + "1,2,3\n" * 30 + "1,x,3",
    "the header has 2 names, but the rows have 3": "label,a\n" + "0.5,1,2\n" * 9,
    "row 59: 'x' in column 'a'": parquet({"label": [0] * N, "a": [*"1" * 58, *"xy"]}),
    "row 60: inf in column 'a'": parquet({"label": [0] * N, "a": [*[1] * 59, np.inf]}),
    "row 60: the label is empty": parquet({"label": [*[0] * 59, None], "a": [1] * N}),
    "column 'a' holds list<.* drop=": parquet({"label": [0], "a": [[1]]}),
    "damaged or cut short": parquet(FRAME)[:-20],
    "is not a Parquet file, but other parts are": {"a": parquet(FRAME), "b": csv()},
}


def job(world, tasks):
    results = {name: [] for name in tasks}
    for size in (1, world.size):
        comm = world.split(0 if world.rank < size else None)
        for name, (path, options) in tasks.items() if comm else ():
            try:
                found = train.read_shard(path, comm, **options)
            except ValueError as error:
                found = str(error)
            results[name].append(comm.gather(found))
    return results


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """For each case, and each number of ranks, what each rank got."""
    folder = tmp_path_factory.mktemp("tables")
    cases = CASES | {name: (content, {}) for name, content in BAD.items()}
    tasks = {name: (write(folder / str(i), c), o) for i, (name, (c, o)) in enumerate(cases.items())}
    tasks["gzip"] = folder / "table.csv.gz", {}  # of which most ranks get no rows
    FRAME.to_csv(tasks["gzip"][0])
    return pc.init().run_threads(job, 4, args=(tasks,))[0]


@pytest.mark.parametrize("name", [*CASES, "gzip"])
def test_every_form_gives_the_same_frame(shards, name):
    for ranks in shards[name]:
        assert not isinstance(ranks[0], str), ranks[0]
        pd.testing.assert_frame_equal(pd.concat([r.X for r in ranks], ignore_index=True), EXPECTED)
        np.testing.assert_array_equal(np.concatenate([r.y for r in ranks]), FRAME.label)
        for shard in ranks:
            assert shard.X.city.cat.categories.equals(EXPECTED.city.cat.categories)
            assert (shard.columns, shard.columns.kinds) == ([*EXPECTED], ranks[0].columns.kinds)


def test_letter_case_parts_codes_but_not_words(read):
    shard = read("label,a,b\nYes,a,xY1\nYES,A,xy1\nYes,a,xy1\nno,a,xy1\n")
    assert shard.y.tolist() == ["Yes", "Yes", "Yes", "no"]
    assert shard.X.nunique().tolist() == [2, 2]


def test_row_groups_are_divided(shards):
    assert [len(shard.y) for shard in shards["parquet"][-1]] == [14, 14, 14, 18]


@pytest.mark.parametrize("message", BAD)
def test_a_bad_cell_is_the_same_error_on_every_rank(shards, message):
    assert all(isinstance(error, str) for ranks in shards[message] for error in ranks)
    (error,) = {error for ranks in shards[message] for error in ranks}
    assert re.search(message, error), error


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        return train.read_shard(write(tmp_path / "data", content), None, **options)

    return read


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["987", "1,230"], [987, 1230]),
        (["950.5", "1,234"], [950.5, 1234]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["−1 231", "12,34,567.5"], [-1231, 1234567.5]),
        (["TRUE", "false", " ?"], [1, 0, np.nan]),
    ],
)
def test_numbers_as_spreadsheets_save_them(read, cells, values):
    np.testing.assert_array_equal(read(column(*cells)).X[-len(cells) :, 0], values)


def test_a_late_decimal_comma_casts_doubt_on_other_columns(read):
    text = "y;a;b\n" + "1;987;1\n" * 60 + "0;1.234;0,5\n"
    assert read(text).X[-1].tolist() == [1234, 0.5]
    with pytest.raises(ValueError, match=r"'1.987' in column 'a' may have a decimal point"):
        read(text.replace("987", "1.987"))


@pytest.mark.parametrize(
    ("last", "values"),
    [("12.500;1", [12500, 1]), ("12.500;0.5", [12.5, 0.5]), ("12.501;1", [12.501, 1])],
)
def test_points_between_semicolons_may_separate_thousands(read, last, values):
    for rows in (1, 60):
        assert read("y;a;b\n" + "1;987;1\n" * rows + f"0;{last}\n").X[-1].tolist() == values


def test_a_backslash_is_text_in_a_csv(read):
    assert read('y,a\n0,"C:\\"\n1,"\\"""\n').X.a.tolist() == ["C:\\", '\\"']


def test_types_hold_across_blocks(read):
    rows = [f"{i % 2},{i}.5,0{i % 3}\n" for i in range(100_000)]
    late = [f"1,1 000,k{i % 9}\n" for i in range(30_000)]
    X = read("".join(["y,a,b\n", *rows, "\n", *late])).X
    assert X.a.tolist() == [i + 0.5 for i in range(100_000)] + [1000] * 30_000
    assert X.b[:3].tolist() == ["00", "01", "02"]
    with pytest.raises(ValueError, match="line 100002: 'x' in column 'a'"):
        read("".join(["y,a,b\n", *rows, "1,x,1\n"]))


def test_times_of_day(read):
    cells = ["2024-03-01T23:59:58.25Z", "2024-03-01 1:05 PM", "Fri, 1 Mar 2024 10:00:00 -0530"]
    expected = ["2024-03-01 23:59:58.25", "2024-03-01 13:05", "2024-03-01 15:30"]
    assert read(column(*cells)).X.a[-3:].tolist() == list(map(pd.Timestamp, expected))


def test_a_category_may_be_spelled_otherwise_in_a_test_file(read):
    columns = read("y,a\n0,Genève\n1,Gene\u0300ve\n1,Oslo\n").columns
    test = read("y,a\n0,GENÈVE\n1,oslo\n", columns=columns)
    assert test.X.a.tolist() == test.X.a.cat.categories.tolist() == ["Genève", "Oslo"]


def test_a_test_file_is_read_as_the_training_file_was(read):
    text = (
        "id;y;zip;size;day;land;sum\n1;0;7;S;13/01/2024;NA;1.234,5\n2;1;8.0;2;;US;1\n3;1;7;L;;US;1"
    )
    columns = read(text, drop=["id"], categorical=["zip"]).columns
    test = read("Y,ZIP,size,day,land,sum\n1,8,2,02/01/2024,NA,1.234\n0,5.0,2,,,2", columns=columns)
    assert test.X.iloc[0].tolist() == ["8", "2", pd.Timestamp("2024-01-02"), "NA", 1234]
    assert test.X.zip.cat.categories.tolist() == ["7", "8", "5"]
    with pytest.raises(ValueError, match="line 2: 'many' in column 'sum' is not"):
        read("y,zip,size,day,land,sum\n1,8,2,,,many\n", columns=columns)


@pytest.mark.parametrize(
    ("text", "options", "columns", "first"),
    [
        ("kind,cap,gill\np,x,s\ne,x,y\np,b,s\n", {"label": 0}, ["cap", "gill"], "p"),
        ("p,x,s\ne,x,y\np,b,s\n", {}, [1, 2], "p"),
        ("kind,city,age\np,Oslo,\ne,Rome,3\np,Bern,4\n", {"label": 0}, ["city", "age"], "p"),
        ("39, State-gov, <=50K\n50, Private, >50K\n", {"label": -1}, [0, 1], "<=50K"),
        ('"kind" "a"\n"1" "p" 2\n"2" "e" 3\n', {"label": "kind"}, ["a"], "p"),
        ('"V1" "V2"\n"1" 0 2.5\n"2" 1 3.5\n', {"label": "V1"}, ["V2"], 0),
        ("y,a,b,a\n1,2,3,4\n", {"drop": ["a"]}, ["b"], 1),
        ("u,v,w\nr1,5,2,3\nr2,6,2,3\n", {"label": 1}, ["v", "w"], 5),
        ("10%,2024-01-31\n1,2\n3,4\n", {"label": 0}, ["2024-01-31"], 1),
        ("  1   2.5  3\n 10  -4.0  5\n", {}, [1, 2], 1),
        ("# y a b\n1 2 3\n0 4 5\n", {}, ["a", "b"], 1),
        ("y a b\n1 2,5 3\n0 4,5 5\n", {}, ["a", "b"], 1),
        ("y,note\n1,room 1 2 3\n0,room 4 5 6\n", {}, ["note"], 1),
    ],
)
def test_the_first_row_is_found(read, text, options, columns, first):
    data = read(text, **options)
    assert (data.columns, data.y[0]) == (columns, first)


def test_parquet_keeps_codes_and_the_columns_in_folder_names(tmp_path):
    frame = pd.DataFrame(
        {"y": [0, 1], "zip": ["02134", "10001"], "land": ["A/B", "C"], "n": [1, 2]}
    )
    frame.to_parquet(tmp_path / "table", partition_cols=["land", "n"])
    X = train.read_shard(tmp_path / "table", None).X
    assert X.to_numpy().tolist() == [["02134", "A/B", 1], ["10001", "C", 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": ["b"]}, "drop names 'b', but the columns are label, a"),
        ({"drop": ["label"]}, "drop names the label"),
        ({"categorical": ["b"]}, "categorical names 'b'"),
        ({"date_format": "dd/mm/yyyy"}, "must be a format such as"),
        ({"date_format": "%d/%m/%Y"}, "line 61: '02/13/2024' in column 'a' does not fit"),
        ({"hash_bits": 10}, "hash_bits is only for ytk files"),
        ({"hash_bits": 40}, "at most 28"),
        ({"min_count": 0}, "min_count=0 must be"),
    ],
)
def test_bad_options_are_named(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(column("01/02/2024", "02/13/2024"), **options)
