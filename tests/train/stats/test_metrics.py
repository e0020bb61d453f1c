"""The metrics, against scikit-learn and NumPy on all the rows."""

import numpy as np
import pytest
from sklearn import metrics

import pycollective as pc
from pycollective import train

rng = np.random.default_rng(0)
Y = np.sort(rng.integers(2, size=2000))
SCORES = {"smooth": rng.normal(Y), "tied": rng.normal(Y).round(), "constant": np.zeros(2000)}
WEIGHTS = rng.integers(4, size=2000) / 4
NAMES = np.array(["no", "yes", "perhaps"])
GUESS = NAMES[rng.integers(3, size=2000)]
TABLE = np.column_stack(
    [*SCORES.values(), rng.normal(size=2000) * 10.0 ** rng.integers(-300, 300, 2000)]
)
LEVELS = [0, 0.001, 0.25, 0.5, 0.9, 1]


def job(comm):
    own, results = [slice(0, 700), slice(0), slice(700, None)][comm.rank], {}
    for weighted in (False, True):
        weights = {"sample_weight": WEIGHTS[own] if weighted else None}
        results[weighted] = (
            [train.roc_auc(NAMES[Y[own]], s[own], comm, **weights) for s in SCORES.values()],
            train.confusion_matrix(NAMES[Y[own]].tolist(), GUESS[own].tolist(), comm, **weights),
            train.quantiles(TABLE[own], LEVELS, comm, **weights),
        )
    assert train.quantiles([comm.rank], 0.25, comm) == 0.5
    assert train.quantiles([np.inf, -np.inf, 1], [0, 0.5, 1], comm).tolist() == [-np.inf, 1, np.inf]
    with pytest.raises(ValueError, match="NaN"):
        train.roc_auc([0, 1], [0, np.nan if comm.rank else 1], comm)
    with pytest.raises(ValueError, match="two classes"):
        train.roc_auc([comm.rank], [0], comm)
    with pytest.raises(ValueError, match="no rows"):
        train.quantiles([], 0.5, comm)
    with pytest.raises(pc.MismatchError, match="q="):
        train.quantiles([1], comm.rank / 4, comm)
    return results


@pytest.fixture(scope="module")
def ranks():
    return pc.run(job, 3, timeout=60)


@pytest.mark.parametrize("weighted", [False, True])
def test_every_rank_gets_the_serial_answers(ranks, weighted):
    weights = WEIGHTS if weighted else None
    rows = TABLE.repeat((4 * WEIGHTS).astype(int), axis=0) if weighted else TABLE
    expected = np.quantile(rows, LEVELS, axis=0, method="inverted_cdf" if weighted else "linear")
    areas = [metrics.roc_auc_score(Y, score, sample_weight=weights) for score in SCORES.values()]
    matrix = metrics.confusion_matrix(NAMES[Y], GUESS, sample_weight=weights)
    for results in ranks:
        assert results[weighted][0] == pytest.approx(areas, abs=1e-14)
        np.testing.assert_array_equal(results[weighted][1], matrix, strict=True)
        np.testing.assert_allclose(results[weighted][2], expected, rtol=1e-12)
