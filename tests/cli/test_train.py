"""`pycollective train` and `predict`, and the examples."""

import contextlib
import json
import os
import pty
import resource
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import cluster, linear_model, metrics
from sklearn.datasets import load_iris

from pycollective import train
from pycollective._cli import main
from tests import processes
from tests.processes import CLI

FIXTURES = Path(__file__).parents[1] / "train" / "fixtures"
X, Y = load_iris(return_X_y=True)
NAMES = np.array(["007", "iris, blue", "None"])[Y]


@pytest.fixture
def iris(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(kind=NAMES)
    frame.to_csv(tmp_path / "iris.csv", sep=";", decimal=",", index=False)
    frame[list("dcba")].to_csv(tmp_path / "new.csv", index=False)
    return tmp_path / "iris.csv"


def test_train_on_two_ranks_then_predict(iris, tmp_path, here):
    model, plot = tmp_path / "model", tmp_path / "loss.png"
    options = ["--label", "kind", "--test", iris, "--output", model, "--plot", plot, "--json"]
    done = processes.run([*CLI, "train", iris, "-n", 2, *options])
    peer = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(X, NAMES)
    loss = metrics.log_loss(NAMES, peer.predict_proba(X), normalize=False)
    report = json.loads(done.stdout)
    assert report["objective"] == pytest.approx(loss + (peer.coef_**2).sum() / 2)
    assert (report["accuracy"], report["ranks"]) == (peer.score(X, NAMES), 2)
    assert "iteration    1" in done.stderr and plot.read_bytes().startswith(b"\x89PNG")
    for data in (iris, tmp_path / "new.csv"):
        assert here("predict", model, data) == peer.predict(X).tolist()
    found = np.loadtxt(here("predict", model, iris, "--probability"))
    np.testing.assert_allclose(found, peer.predict_proba(X), atol=1e-4)


def test_a_terminal_gets_a_bar(iris):
    ours, theirs = pty.openpty()
    command = [*CLI, "train", iris, "--label", "kind", "-n", 2]
    processes.run(command, {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):
        while text := terminal.read(4096):
            shown += text
    assert "░ iteration    1" in shown.decode() and "█ iteration" in shown.decode()


def test_a_run_resumes_under_mpirun(iris, tmp_path, here):
    words = ["train", iris, "--label", "kind", "--json"]
    resumable = [*words, "--checkpoint", tmp_path / "state"]
    assert not here(*resumable, "--max-iter", 5)["converged"]
    done = processes.run([*processes.launcher("mpirun", 3), "-m", "pycollective", *resumable])
    assert "resumed from the checkpoint, after iteration 5" in done.stderr
    assert json.loads(done.stdout)["objective"] == pytest.approx(here(*words)["objective"])
    assert "another problem" in here(*resumable, "-C", 2, status=2)


def test_sgd_resumes_on_its_path(iris, tmp_path, here):
    words = ["train", iris, "--label", "kind", "--json", "--model", "sgd"]
    here(*words, "--checkpoint", tmp_path / "state", "--max-iter", 3)
    resumed, whole = here(*words, "--checkpoint", tmp_path / "state"), here(*words)
    assert resumed["objective"] == pytest.approx(whole["objective"]) and whole["iterations"] > 3


@pytest.mark.parametrize("sync", [["async"], ["stale", "--staleness", 1]])
def test_sgd_with_a_parameter_server(iris, tmp_path, here, sync):
    words = ["--label", "kind", "--model", "sgd", "--output", tmp_path / "model", "--json"]
    assert here("train", iris, *words, "--sync", *sync, "--test", iris)["accuracy"] > 0.6
    parameters = train.load(tmp_path / "model").get_params()
    assert [parameters["sync"], "--staleness", parameters["staleness"]][: len(sync)] == sync
    assert len(here("predict", tmp_path / "model", iris)) == 150


def test_trees_train_with_missing_values_then_predict(tmp_path, here):
    x = np.where(np.arange(600).reshape(150, 4) % 7, X, np.nan)
    data, model = tmp_path / "data.csv", tmp_path / "model"
    pd.DataFrame(x, columns=list("abcd")).assign(label=NAMES).to_csv(data, index=False)
    words = ["--model", "boosting", "--max-iter", 12, "--max-depth", 2, "--output", model]
    report = here("train", data, *words, "--test", data, "--json")
    peer = train.HistGradientBoostingClassifier(max_iter=12, max_depth=2).fit(x, NAMES)
    assert report["objective"] == pytest.approx(metrics.log_loss(NAMES, peer.predict_proba(x)))
    assert here("predict", model, data) == peer.predict(x).tolist()
    found = np.loadtxt(here("predict", model, data, "--probability"))
    np.testing.assert_array_equal(found, peer.predict_proba(x))

    with np.load(model) as members:
        nodes = members["_nodes"]
        nodes["left"][0] = 1000
        np.savez(tmp_path / "damaged.npz", **{**members, "_nodes": nodes})
    assert "trees are damaged" in here("predict", tmp_path / "damaged.npz", data, status=2)


@pytest.mark.parametrize(
    ("header", "options", "columns"),
    [
        (["x", "y", "z", "w"], [], [0, 1, 2, 3]),
        (["x", "y", "Class", "w"], [], [0, 1, 3]),
        (["x", "y", "z", "w"], ["--label", "y"], [0, 2, 3]),
        (["x", "y", "z", "w"], ["--columns", "w,x"], [3, 0]),
        (False, [], [0, 1, 2, 3]),
        (False, ["--label", 1], [0, 2, 3]),
        (False, ["--columns", "0,2"], [0, 2]),
    ],
)
def test_k_means_needs_no_label(tmp_path, here, header, options, columns):
    data, model = tmp_path / "data.csv", tmp_path / "model"
    pd.DataFrame(X).to_csv(data, header=header, index=False)
    words = ["--model", "kmeans", "-k", 2, "--test", data, "--output", model, "--json"]
    report = here("train", data, *words, *options)
    peer = cluster.KMeans(2, n_init=3, random_state=0).fit(X[:, columns])
    assert report["features"] == len(columns)
    assert [report["objective"], report["inertia"]] == pytest.approx([peer.inertia_] * 2, rel=0.01)
    labels = list(map(int, here("predict", model, data)))
    assert metrics.adjusted_rand_score(labels, peer.labels_) > 0.9


def test_tables_without_a_header_are_matched_by_position(tmp_path, here):
    def table(name, values):
        np.savetxt(tmp_path / name, values, delimiter=",")
        return tmp_path / name

    bare, narrow, model = table("bare", X), table("narrow", X[:, :2]), tmp_path / "model"
    first, last = table("first", np.c_[9 * Y, X]), table("last", np.c_[X, 9 * Y])
    for data in ([first, "--label", 0], [bare]):
        here("train", *data, "--model", "kmeans", "--output", model)
        expected = here("predict", model, bare)
        assert here("predict", model, first, "--label", 0) == expected
        assert here("predict", model, last, "--label", -1) == expected
        assert "too few columns: 2, for 4" in here("predict", model, narrow, status=2)
        here("predict", model, bare, "--label", 0, status=2)
    for words in (["predict", model], ["train", bare, "--model", "kmeans", "--test"]):
        assert "5 feature columns, but the model has 4" in here(*words, first, status=2)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("kmeans", [["--seed", 1], ["--tol", 0.5], ["--init", "random", "--n-init", 1]]),
        ("sgd", [["--seed", 1], ["--tol", 0.5]]),
        ("boosting", [["--seed", 1]]),
        ("logistic", []),
    ],
)
def test_a_checkpoint_overrides_no_option(iris, tmp_path, here, capsys, model, changes):
    words = ["train", iris, "--label", "kind", "--model", model, "--checkpoint", tmp_path / "state"]
    here(*words, "--max-iter", 3)
    for change in changes:
        assert "another problem: it has" in here(*words, *change, status=2)
    assert "more than max_iter=1" in here(*words, "--max-iter", 1, status=2)
    assert main([*map(str, words), "-n", "1", "--max-iter", "3"]) == 0
    assert capsys.readouterr().err.count("resumed from the checkpoint") == 1


def labelled(folder, labels, last=None):
    """A table without a header, whose first column is `labels`."""
    noise = np.random.default_rng(0).normal(size=(2, len(labels)))
    frame = pd.DataFrame([labels, noise[0], noise[1] if last is None else last]).T
    frame.to_csv(folder / "data", header=False, index=False)
    return ["train", folder / "data", "--max-iter", 1, "--json"]


RANDOM = np.random.default_rng(0)
QUANTITIES = {
    "row numbers": np.arange(150),
    "prices": RANDOM.lognormal(4, 1, 200).round(),
    "ages": RANDOM.normal(45, 9, 5000).round(),
    "names": [f"customer{i}" for i in range(100)],
}
CLASSES = {
    "numbered": np.arange(750) % 150,
    "three rows each": np.arange(120) % 40,
    "codes": RANDOM.choice(RANDOM.choice(9000, 40), 800),
    "long tail": np.repeat(np.arange(60), 300 // np.arange(1, 61) - 4),
    "words": [f"kind{i % 50}" for i in range(300)],
}


@pytest.mark.parametrize("name", QUANTITIES)
def test_a_quantity_is_not_classified_unless_asked(tmp_path, here, name):
    words = labelled(tmp_path, QUANTITIES[name])
    message = here(*words, status=2)
    assert "--model ridge" in message and "--label" in message
    assert len(here(*words, "--model", "logistic")["classes"]) == len(set(QUANTITIES[name]))


@pytest.mark.parametrize("name", CLASSES)
def test_many_classes_are_classified(tmp_path, here, name):
    assert here(*labelled(tmp_path, CLASSES[name]))["classes"] == sorted(set(CLASSES[name]))


@pytest.mark.parametrize(
    "first", [QUANTITIES["prices"], RANDOM.poisson(4, 2000), np.arange(2000) % 47 + 18]
)
def test_a_label_in_the_last_column_is_asked_for(tmp_path, here, first):
    words = labelled(tmp_path, first, np.arange(len(first)) % 3)
    for model in ([], ["--model", "boosting"]):
        assert "--label -1" in here(*words, *model, status=2)
    assert here(*words, "--label", -1)["classes"] == [0, 1, 2]
    assert here(*words, "--label", 0, "--model", "logistic")["classes"] == sorted(set(first))


def test_the_ranks_judge_their_labels_together(tmp_path):
    data = tmp_path / "data"
    data.write_text("".join(f"{price} 1:1\n" for price in np.sort(QUANTITIES["prices"])))
    done = processes.run([*CLI, "train", data, "-n", 2], check=False)
    found = f"{len(set(QUANTITIES['prices']))} different values in 200 rows"
    assert done.returncode == 2 and done.stderr.count(found) == 1


def test_the_public_quantity_is_refused(here):
    message = here("train", processes.shared_data("machine.train.libsvm"), status=2)
    assert "look like a quantity" in message and "--label" in message


@pytest.mark.parametrize("option", ["--output", "--checkpoint", "--plot"])
def test_a_file_that_cannot_grow_is_named(iris, tmp_path, here, option):
    import matplotlib.figure  # noqa: F401  (it may write its cache of fonts)

    path, before = tmp_path / "result.svg", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
    try:
        message = here("train", iris, "--label", "kind", option, path, status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert f"File too large: '{path}'" in message and not list(tmp_path.glob(".*"))


def test_a_full_standard_output_is_named(tmp_path):
    (tmp_path / "new").write_text("size,age\n1,9\n")
    with open("/dev/full", "w") as full:
        command = [*CLI, "predict", FIXTURES / "model-1.npz", tmp_path / "new"]
        done = processes.run(command, stdout=full, check=False)
    assert done.returncode == 2
    assert done.stderr.endswith("No space left on device: 'standard output'\n")


@pytest.mark.footprint
@pytest.mark.parametrize("model", ["logistic", "sgd", "boosting"])
def test_one_long_label_takes_no_room_in_other_rows(tmp_path, here, model):
    data, saved, long = tmp_path / "data", tmp_path / "model", "z" * 1000
    data.write_text("label,a\n" + "no,0\n" * 10_000 + f"{long},1\n" * 100)
    words = ["--model", model, "--test", data, "--output", saved, "--json"]
    here("train", data, *words, "--max-iter", 1)  # for the imports
    tracemalloc.start()
    try:
        report, lines = here("train", data, *words), here("predict", saved, data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report["accuracy"] == 1 and lines == ["no"] * 10_000 + [long] * 100
    assert peak < 10e6  # padded, the labels alone take 40 MB


RESUMABLE = [
    ["boosting", "--early-stopping", "--max-features", 0.5, "--tol", 0.2],
    ["kmeans", "-k", 9, "--balance"],
]


@pytest.mark.parametrize("model", RESUMABLE, ids=["boosting", "kmeans"])
@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.heavy)])
def test_trees_and_k_means_resume_on_their_paths(iris, tmp_path, here, model, ranks):
    words = ["train", iris, "--label", "kind", "--json", "--model", *model]
    resumable = [*words, "--checkpoint", tmp_path / "state"]
    here(*resumable, "--max-iter", 2)
    if ranks > 1:
        done = processes.run([*CLI, *resumable, "-n", ranks])
        assert "after iteration 2" in done.stderr and "iteration    3" in done.stderr
    resumed, whole = here(*resumable), here(*words)
    assert resumed["objective"] == pytest.approx(whole["objective"], rel=1e-12)
    assert resumed["iterations"] == whole["iterations"] > 2
    assert "another problem" in here(*resumable, "--columns", "b,a,d", status=2)
    iris.write_text(iris.read_text().replace("1,4", "4,4"))
    assert "data or the settings differ" in here(*resumable, status=2)
    other = ["--max-depth", 2] if model[0] == "boosting" else ["-k", 3]
    assert "another problem" in here(*resumable, *other, status=2)


def test_a_bad_line_is_told_once_without_a_traceback(tmp_path):
    (tmp_path / "data").write_text("1 1:1\n" * 50 + "0 1:oops\n")
    done = processes.run([*CLI, "train", tmp_path / "data", "-n", 2], check=False)
    assert done.returncode == 2 and done.stderr.count("line 51") == 1
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("y,a\n0,1\n1,2\n", ["--validation", "data"], "logistic has no --validation"),
        ("y,a\n0.5,1\n1,2\n", [], "--model ridge"),
        ("y,a\nx,1\nz,2\n", ["--model", "ridge"], "needs numbers"),
        ("y,a\n0,1\n1,2\n", ["--alpha", "1"], "logistic has no --alpha"),
        ("y,a\n0,1\n1,2\n", ["--model", "sgd", "--staleness", "1"], "needs --sync stale"),
        ("y,a\n0,1\n1,2\n", ["--model", "sgd", "--loss", "gamma"], "must be one of"),
        ("y,a\n0,1\n1,2\n", ["--model", "kmeans"], "should be >= n_clusters=8"),
        ("y,a\n0,1\n", ["--model", "boosting-regressor", "--loss", "quantile"], "needs --quantile"),
        ("0,1\n1,2\n", ["--model", "kmeans", "--columns", "0,5"], "no column 5"),
        ("y,a\n0,1\n1,2\n", ["-C", "0"], "C=0.0 must be"),
        ("y,a\n0,1\n1,2\n", ["--output", "absent/model"], "no folder absent"),
        ("y,a\n0,1\n1,2\n", ["--output", "data"], "would overwrite"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, here, text, options, message):
    monkeypatch.chdir(tmp_path)
    Path("data").write_text(text)
    assert message in here("train", "data", *options, status=2)


@pytest.mark.parametrize(
    ("name", "model", "metric", "least"),
    [
        ("higgs.{}.tsv", "logistic", "auc", 0.69),
        ("agaricus.{}.libsvm", "sgd", "accuracy", 0.99),
        ("agaricus.{}.ytk", "logistic", "accuracy", 0.99),
        ("dermatology.{}.libsvm", "logistic", "accuracy", 0.94),
        ("machine.{}.libsvm", "ridge", "r2", 0.5),
        ("machine.{}.libsvm", "boosting-regressor", "r2", 0.5),
        pytest.param("agaricus.{}.ytk", "boosting", "accuracy", 0.99, marks=pytest.mark.heavy),
        pytest.param("higgs.{}.tsv", "boosting", "auc", 0.8, marks=pytest.mark.heavy),
        ("dermatology.{}.libsvm", "kmeans", "inertia", 1),
    ],
)
def test_public_data_trains_as_it_is(tmp_path, here, name, model, metric, least):
    data, test = (processes.shared_data(name.format(part)) for part in ("train", "test"))
    saved = tmp_path / "model"
    report = here("train", data, "--test", test, "--model", model, "--output", saved, "--json")
    assert report["converged"] and report[metric] >= least
    assert len(here("predict", saved, test)) == report["test_rows"]


def test_a_model_of_version_1_opens_and_others_do_not(tmp_path, here):
    data, model = tmp_path / "new", FIXTURES / "model-1.npz"
    data.write_text("size,age\n1,9\n9,1\n")
    assert here("predict", model, data) == ["small", "large"]
    assert "is not a pycollective model" in here("predict", data, data, status=2)
    assert "checkpoint, not a model" in here(
        "predict", FIXTURES / "checkpoint-1.npz", data, status=2
    )
    with np.load(model) as members:
        header = json.dumps({**json.loads(str(members["header"])), "version": 3})
        np.savez(tmp_path / "later.npz", **{**members, "header": header})
    assert "format version 3" in here("predict", tmp_path / "later.npz", data, status=2)


def test_trees_and_centres_of_version_1_open(tmp_path, here):
    data = tmp_path / "new"
    data.write_text("size,age\n1,9\n9,1\n")
    assert here("predict", FIXTURES / "trees-1.npz", data) == ["small", "large"]
    assert sorted(here("predict", FIXTURES / "centres-1.npz", data)) == ["0", "1"]


def test_the_command_line_starts_without_the_trainers():
    code = (
        "import sys, pycollective._cli; print({'sklearn', 'pycollective.train'} & {*sys.modules})"
    )
    assert processes.run([sys.executable, "-c", code]).stdout == "set()\n"


@pytest.mark.parametrize(
    ("name", "last"), [("standardise.py", "as scikit-learn"), ("averaging.py", "averaging.png")]
)
def test_examples_check_themselves(tmp_path, name, last):
    command = [*processes.launcher("run", 2), processes.ROOT / "examples" / name]
    assert last in processes.run(command, cwd=tmp_path).stdout.splitlines()[-1]
