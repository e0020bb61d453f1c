"""Measures boosted trees against LightGBM in the same run, both with default settings.

python bench/trees.py [a9a] [large] --a9a FOLDER

It needs `pip install lightgbm`. FOLDER holds a9a and a9a.t. The exit status is 1 if a target is
missed.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from training import timed, verdict

import pycollective as pc
from pycollective import train

ROWS, TEST_ROWS, COLUMNS = 1_000_000, 100_000, 28


def lightgbm(X, y):
    from lightgbm import LGBMClassifier

    return timed(None, lambda: LGBMClassifier(n_jobs=2, verbose=-1).fit(X, y))


def ours(comm, load):
    X, y = load()
    X, y = (a[comm.shard(len(y))].copy() for a in (X, y))
    model = train.HistGradientBoostingClassifier(comm=comm)
    return timed(comm, lambda: model.fit(X, y))


def a9a(args):
    data = train.read_shard(args.a9a / "a9a", None)
    test = train.read_shard(args.a9a / "a9a.t", None, columns=data.columns)
    seconds, peer = lightgbm(data.X, data.y)
    theirs = roc_auc_score(test.y, peer.predict_proba(test.X)[:, 1])
    print(f"a9a, LightGBM: test AUC {theirs:.4f}, {seconds:.2f} s")
    predictions = []
    for size in (1, 2, 3):
        seconds, model = pc.run(ours, size, (lambda: (data.X, data.y),))[0]
        predictions.append(model.predict_proba(test.X)[:, 1])
        auc = roc_auc_score(test.y, predictions[-1])
        text = f"{size} ranks: test AUC {auc:.4f} (within 0.003), {seconds:.2f} s"
        yield verdict(text, abs(auc - theirs) <= 0.003)
    same = len({one.tobytes() for one in predictions}) == 1
    yield verdict("the same predictions at 1, 2 and 3 ranks", same)


def synthetic(rows=ROWS, seed=0):
    """Returns rows with noisy classes that depend on every column, and on products of pairs."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, COLUMNS))
    signal = X @ np.cos(np.arange(COLUMNS)) / 3 + np.sin(2 * X[:, 0])
    signal += (X[:, 1:5] * X[:, 5:9]).sum(axis=1) / 2
    return X, signal + rng.logistic(size=rows) > 0


def large(args):
    data, (X, y) = synthetic(), synthetic(TEST_ROWS, 1)
    rounds = [(lightgbm(*data), pc.run(ours, 2, (synthetic,))[0]) for _ in range(args.rounds)]
    times = np.median([[seconds for seconds, _ in one] for one in rounds], axis=0)
    names = "LightGBM, 2 threads", "2 ranks"
    for name, seconds, (_, model) in zip(names, times, rounds[-1], strict=True):
        auc = roc_auc_score(y, model.predict_proba(X)[:, 1])
        text = f"{seconds:.2f} s, {model.n_iter_} trees, test AUC {auc:.4f}"
        print(f"{ROWS:,} × {COLUMNS}, {name}: {text}")
    ratio = times[1] / times[0]
    yield verdict(f"{ratio:.2f}× LightGBM's time (at most 1.3)", ratio <= 1.3)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (a9a, large)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)} (default: all)")
    parser.add_argument("--a9a", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    results = []
    for name in args.cases or cases:
        if name not in cases:
            parser.error(f"there is no case {name!r}")
        if not importlib.util.find_spec("lightgbm"):
            print(f"{name} is skipped: pip install lightgbm")
        elif name == "a9a" and not (args.a9a / "a9a").exists():
            print(f"{name} is skipped: there is no {args.a9a / 'a9a'}")
        else:
            results += cases[name](args)
    sys.exit(not all(results))
