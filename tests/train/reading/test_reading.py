"""read_shard: every form of a file gives the same rows, at every number of ranks."""

import bz2
import gzip
import io
import lzma
import re
import zipfile

import numpy as np
import pyarrow
import pytest
import scipy.sparse
from sklearn.feature_extraction import FeatureHasher

import pycollective as pc
from pycollective import train
from tests.train.reading.files import table, write

rng = np.random.default_rng(0)
X = (rng.normal(size=(23, 3)) * (rng.random((23, 3)) < 0.7)).round(2) + 0.0
Y = rng.integers(2, size=23)
ROWS = [[str(y), *map(str, x)] for x, y in zip(X.tolist(), Y, strict=True)]
HEADER = ["label", "a", "b", "c"]


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def pairs(row, names, delimiter=" "):
    return delimiter.join(f"{name}:{x}" for name, x in zip(names, row, strict=True))


CSV, PLAIN = table([HEADER, *ROWS]), table(ROWS)
LIBSVM = "".join(f"{y} {pairs(x, '123')}\n" for y, *x in ROWS)
YTK = "".join(f"2###{y}###{pairs(x, ['größe', 'a:b', '007'], ',')}\n" for y, *x in ROWS)
NOTES = [[*row, f'"{i}\n1,2,3,4,x\n""q"",\n"'] for i, row in enumerate(ROWS)]
SAVED = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
    "zip": lambda text: zipped({"a/data": text, "__MACOSX/a/._data": "x"}),
}
KINDS = {"csv": CSV, "headerless": PLAIN, "libsvm": LIBSVM, "ytk": YTK}
LINES = CSV.splitlines(keepends=True)
GOOD = {
    **{f"{k}, {how}": (save(text), {}) for k, text in KINDS.items() for how, save in SAVED.items()},
    "tabs": (table(ROWS, "\t"), {}),
    "decimal commas": (table([HEADER, *ROWS], ";").replace(".", ","), {}),
    "quoted": (table([[f'"{c.replace(".", ",")}"' for c in row] for row in [HEADER, *ROWS]]), {}),
    "title": ("Results, 2024\nBy site,,,\n,,,\n" + CSV + ",,,\n", {}),
    "trailing commas": (CSV.replace("\n", ",\n"), {}),
    "row numbers": (table([[str(i or ""), *row] for i, row in enumerate([HEADER, *ROWS])]), {}),
    "label last": (table([[*r[1:], r[0]] for r in [["Class", "a", "b", "c"], *ROWS]]), {}),
    "label by name": (CSV.replace("label", "sick"), {"label": "sick"}),
    "label by position": (table([[*r[1:], r[0]] for r in ROWS]), {"label": -1}),
    "reordered": (table([r[::-1] for r in [HEADER, *ROWS]]), {"columns": ["a", "b", "c"]}),
    "lines in quotes": (table([[*HEADER, "note"], *NOTES]), {"columns": ["a", "b", "c"]}),
    "zero-based, unsorted, qid": (
        "# a comment\n" + "".join(f"{y} qid:4 {pairs(x[::-1], '210')} # 9:9\n" for y, *x in ROWS),
        {},
    ),
    "unknown index": (LIBSVM.replace("\n", " 9:1 0:5\n"), {"columns": range(1, 4)}),
    "listed indices": (LIBSVM.replace(" 1:", " 8:"), {"columns": [8, 2, 3]}),
    "unknown name": (YTK.replace("\n", ",new:1\n"), {"columns": ["größe", "a:b", "007"]}),
    "one-hot": (YTK.replace("###0#", "###1,0#").replace("###1#", "###0, 1#"), {}),
    "initial scores": (YTK.replace("\n", "###0.5,-1\n"), {}),
    "dropped name": (YTK.replace("\n", ",id:1\n"), {"drop": ["id"]}),
    "rare name": (YTK.replace("\n", ",rare:1\n", 2), {"min_count": 3}),
    "aligned": (table([[c.rjust(7) for c in row] for row in [HEADER, *ROWS]], ""), {}),
    "spaces": (table(ROWS, " "), {}),
    "write.table": (table([HEADER, *([f'"{i}"', *r] for i, r in enumerate(ROWS))], " "), {}),
    "zip of parts": (zipped({"10": "".join(LINES[9:]), "2": "".join(LINES[:9])}), {}),
    "parts": (
        {
            "part-2": "".join(LINES[:9]),
            "part-3": "",
            "part-10.gz": gzip.compress("".join(LINES[:1] + LINES[9:15]).encode()),
            "part-11": "".join(LINES[15:]),
            "_SUCCESS": "x",
        },
        {},
    ),
}
BAD = {
    r"line 24: the value in '2:x' is not a finite": LIBSVM + "1 2:x\n" + LIBSVM + "1 y\n",
    r"line 47: index 2 appears twice": LIBSVM.replace("\n", "\r\n\r\n") + "1 2:1 1:1 2:1",
    r"line 24: the label 'yes' is not": LIBSVM + "yes 1:1\n",
    r"line 24: the feature index '99999999999' is above": LIBSVM + "1 99999999999:1\n",
    r"line 24: '-1:1' is not index:value": gzip.compress((LIBSVM + "1 -1:1\n").encode()),
    r"line 24: the weight -1.0 is negative": YTK + "-1###1###a:1\n",
    r"line 24: the label '0,1' has length 2, but the first": YTK + "1###0,1###a:1\n",
    r"line 2: the label '0.5,0.5' is not one-hot": "1###0,1###a:1\n1###0.5,0.5###a:1\n",
    r"line 24: the fourth field, at 'b:1'": YTK + "1###0###a:1###b:1\n",
    r"line 25: it has 3 fields, but the table has 4": CSV + "1,2,3\n" + PLAIN,
    r"line 25: 'Oslo' in column 'b' is not": (CSV + "1,2,Oslo,4\n").encode("utf-16"),
    r"line 1: 'x' in column 2 is not": "1,2,x,4\n" + PLAIN,
    r"line 25: a quote is opened and never closed": CSV + '1,"2,3,4\n' + PLAIN,
    r"line 25: the label 'NA' is not a number": CSV + "NA,1,2,3\n",
    r"line 25: '1,234' has a comma, but .* line 2": CSV + '1,"1,234",2,3\n',
    r"line 2: '1,234' in column 'a' may have a decimal comma": "y\ta\n1\t1,234\n",
    r"no column is named label, .* label=": CSV.replace("label", "sick"),
    r"could be any of \['label', 'Y'\]": CSV.replace(",a,", ",Y,"),
    r"has no rows": "label,a\n",
    r"is empty": "",
    r"cut short": gzip.compress(LIBSVM.encode())[:-9],
    r"is damaged or cut short: Trunc": SAVED["zstd"](CSV)[:-9],
    r"is damaged or cut short: Compressed": SAVED["xz"](CSV)[:-30],
    r"is a spreadsheet": zipped({"[Content_Types].xml": "<>"}),
    r"is packed twice": zipped({"data.gz": SAVED["gzip"](CSV)}),
    r"a zip archive": b"PK\x03\x04...",
    r"is binary": np.arange(99.0).tobytes(),
}


def job(world, tasks, folder):
    results = {name: {} for name in tasks}
    for size in range(1, world.size + 1):
        comm = world.split(0 if world.rank < size else None)
        for name, (path, options) in tasks.items() if comm else ():
            try:
                results[name][size] = train.read_shard(path, comm, **options)
            except ValueError as error:
                results[name][size] = str(error)
    odd = world.rank == 2
    own = write(folder / f"own{world.rank}", LIBSVM.replace("1:", "7:", odd))
    with pytest.raises(pc.MismatchError, match="differs from rank 2's"):
        train.read_shard(own, world)
    with pytest.raises(FileNotFoundError, match=r"no file .*absent"):
        train.read_shard(folder / "absent" if odd else own, world)
    return results


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """For each case, and each number of ranks, what each rank got."""
    folder = tmp_path_factory.mktemp("data")
    cases = {**GOOD, **{name: (content, {}) for name, content in BAD.items()}}
    tasks = {name: (write(folder / str(i), c), o) for i, (name, (c, o)) in enumerate(cases.items())}
    tasks["glob"] = f"{tasks['parts'][0]}/part-*", {}
    ranks = pc.run(job, 5, (tasks, folder), timeout=60)
    return {name: [[r[name][n] for r in ranks[:n]] for n in range(1, 6)] for name in tasks}


@pytest.mark.parametrize("name", [*GOOD, "glob"])
def test_every_row_is_read_once(shards, name):
    for ranks in shards[name]:
        assert not isinstance(ranks[0], str), ranks[0]
        found = scipy.sparse.vstack([scipy.sparse.csr_matrix(shard.X) for shard in ranks])
        np.testing.assert_array_equal(found.toarray(), X)
        np.testing.assert_array_equal(np.concatenate([shard.y for shard in ranks]), Y)
        assert all(shard.columns == shards[name][0][0].columns for shard in ranks)


def test_columns_weights_and_balance(shards):
    csv, plain, libsvm, ytk = (shards[f"{kind}, utf-16"][-1] for kind in KINDS)
    assert (csv[0].columns, plain[0].columns) == (["a", "b", "c"], [1, 2, 3])
    assert (libsvm[0].columns, ytk[0].columns) == (range(1, 4), ["größe", "a:b", "007"])
    assert set(ytk[1].weight) == {2} and set(csv[1].weight) == {1}
    assert all(3 <= len(shard.y) <= 6 for shard in csv + libsvm + ytk)


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_the_same_error_on_every_rank(shards, message):
    (error,) = {error for ranks in shards[message] for error in ranks}
    assert re.search(message, error), error


@pytest.mark.parametrize("least", [1, 3])
def test_hashing_is_scikit_learns(tmp_path, least):
    rows = [{f"é{n}": i + 1 for n in rng.zipf(1.5, 6)} for i in range(60)]
    lines = [f"1###0###{pairs(row.values(), row, ',')}\n" for row in rows]
    data, test = (
        write(tmp_path / "a", "".join(lines[:40])),
        write(tmp_path / "b", "".join(lines[40:])),
    )

    def read(comm):
        first = train.read_shard(data, comm, hash_bits=4, min_count=least)
        return first.X, train.read_shard(test, comm, columns=first.columns).X

    found = scipy.sparse.vstack(
        [X for part in zip(*pc.init().run_threads(read, 3), strict=True) for X in part]
    )
    common = [
        {n: x for n, x in row.items() if least == 1 or sum(n in r for r in rows[:40]) >= least}
        for row in rows
    ]
    np.testing.assert_array_equal(found.toarray(), FeatureHasher(16).transform(common).toarray())


@pytest.mark.parametrize("labels", [["007", "7"], ["NA", "US"], ["Y", "N"], ['a "b", c', "é"]])
def test_text_labels_stay_text(tmp_path, labels):
    rows = [['"{}"'.format(label.replace('"', '""')), "1", ""] for label in labels * 2]
    data = train.read_shard(write(tmp_path / "t", table([["y", "a", "b"], *rows])), None)
    assert data.y.tolist() == labels * 2 and np.isnan(data.X[:, 1]).all()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("label", ["é", "°C", "£5", "€", "😀😀😀"])
def test_short_names_are_decoded_rightly(tmp_path, label, encoding):
    label = label.encode(encoding, "replace").decode(encoding)
    for name in (label + "x" * i for i in range(4)):  # which moves the end of the sample
        text = f"{name},label\n" + f"1,{label}\n" * 300
        data = train.read_shard(write(tmp_path / "t", text.encode(encoding)), None)
        assert data.columns == [name] and data.y.tolist() == [label] * 300


def test_numbers_are_rounded_as_python_does_across_blocks(tmp_path):
    values = rng.normal(size=30_000) * 10.0 ** rng.integers(-30, 30, 30_000)
    words = [f"{x:.{digits}g}" for x in values for digits in (7, 17, 19)]
    words += ["9007199254740993", "5e-324", "1.e3", "+.5", "0." + "0" * 30 + "1", "1" * 40]
    data = train.read_shard(write(tmp_path / "t", "".join(f"{w} 1:{w}\r\n" for w in words)), None)
    assert data.y.tolist() == data.X.toarray()[:, 0].tolist() == list(map(float, words))


def test_many_names_are_kept_compactly(tmp_path):
    text = "".join(f"1###0###user{i}:1,shared:{i}\n" for i in range(100_000))
    data = train.read_shard(write(tmp_path / "t", text), None)
    assert len(data.columns) == 100_001 and data.columns[-1] == "user99999"
    assert data.X[99_999, data.columns.index("shared")] == 99_999
    assert len(data.columns.packed) < 10 * len(data.columns)


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("target,1.5,2\nnontarget,3,4\ntarget,5,6\n", {}, ["target", "nontarget", "target"]),
        ("Y,1,2\nA,3,4\nB,5,6\n", {}, ["Y", "A", "B"]),
        ("species,400,410\noak,0.1,0.2\n", {"header": True, "label": 0}, ["oak"]),
        ("elm,400,410\noak,0.1,0.2\n", {"header": False}, ["elm", "oak"]),
        ("species,400,410\noak,0.1,0.2\n", {}, "may begin a header or a row"),
        ("a,y\n1,yes\n2,NA\n3,no\n", {}, "line 3: the label 'NA' marks a missing value"),
    ],
)
def test_first_rows_and_labels_that_could_be_misread(tmp_path, text, options, labels):
    (path := tmp_path / "data.csv").write_text(text)
    if isinstance(labels, str):
        with pytest.raises(ValueError, match=labels):
            train.read_shard(path, None, **options)
    else:
        assert train.read_shard(path, None, **options).y.tolist() == labels


def test_columns_by_position_under_a_header(tmp_path):
    (path := tmp_path / "data.csv").write_text("y,a,b\n0,10,20\n")
    assert train.read_shard(path, None, columns=[2, 1]).X.tolist() == [[20, 10]]
