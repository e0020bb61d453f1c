"""The examples check themselves, and the manual's code runs."""

import re

import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from tests.processes import ROOT, launcher, run, shared_data

EXAMPLES = ROOT / "examples"


def objective(command, env=None):
    return float(run(command, env).stdout.split()[-1])


@pytest.mark.parametrize(
    ("size", "transport"),
    [
        (2, "shm"),
        *(
            pytest.param(*job, marks=pytest.mark.heavy)
            for job in [(1, "auto"), (3, "tcp"), (4, "mpi")]
        ),
    ],
)
def test_the_main_job(size, transport):
    command = [*launcher("mpirun", size), EXAMPLES / "train.py", shared_data("a9a")]
    assert objective(command, {"PYCOLLECTIVE_TRANSPORT": transport}) == pytest.approx(
        10528.572, rel=1e-6
    )


@pytest.mark.heavy
def test_the_main_job_on_digits():
    X, y = load_digits(return_X_y=True)
    model = LogisticRegression(tol=1e-10, max_iter=5000).fit(X / 16, y)
    expected = (
        log_loss(y, model.predict_proba(X / 16), normalize=False) + (model.coef_**2).sum() / 2
    )
    assert objective([*launcher("mpirun", 2), EXAMPLES / "train.py"]) == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize(
    ("name", "how", "text"),
    [
        ("pi", "python", "3.14159265359"),
        ("pi", "mpirun", "3.14159265359"),
        ("in_mpi_program", "mpirun", "flat"),
        ("word_count", "run", " the"),
        ("vocabulary", "run", "kept"),
        ("embedding", "run", "sent"),
        ("top_k", "run", "within"),
        ("threads", "mpirun", "samples"),
        ("transpose", "run", "transformed"),
        ("overlap", "run", "overlapped"),
    ],
)
def test_example(name, how, text):
    assert (
        text in run([*launcher(how, 3), EXAMPLES / f"{name}.py"], {"OMP_NUM_THREADS": "1"}).stdout
    )


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if blocks(page) and page.name != "tutorial.md"  # test_tutorial.py runs that one
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page)))
    run([*launcher("mpirun", 2), "page.py"], cwd=tmp_path)


def test_the_manual_lists_every_example():
    listed = re.findall(r"\(\.\./examples/(.+?)\)", (ROOT / "docs" / "examples.md").read_text())
    assert sorted(listed) == sorted(path.name for path in EXAMPLES.glob("*.py"))
