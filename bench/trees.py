"""Measures boosted trees against LightGBM in the same run, both with default settings.

python bench/trees.py [a9a] [adult] [large] --data FOLDER

It needs `pip install lightgbm pandas`. FOLDER holds the FILES and their test sets. The exit status
is 1 if a target is missed.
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
REPEATS = 5  # of a short fit, in each round
FILES = {"a9a": "a9a", "adult": "adult.train.csv.gz"}


def lightgbm(X, y):
    from lightgbm import LGBMClassifier

    return timed(None, lambda: LGBMClassifier(n_jobs=2, verbose=-1).fit(X, y))


def ours(comm, load):
    X, y = load()
    X, y = (a[comm.shard(len(y))].copy() for a in (X, y))
    model = train.HistGradientBoostingClassifier(comm=comm)
    return timed(comm, lambda: model.fit(X, y))


def short_fits(name, data, test, rounds, least_auc=0.0):
    def scores(model):
        return model.predict_proba(test[0])[:, 1]

    peer, models = [], []
    for _ in range(rounds):
        peer += [lightgbm(*data) for _ in range(REPEATS)]
        models += pc.run(lambda comm: [ours(comm, lambda: data) for _ in range(REPEATS)], 2)[0]
    times = [np.median([seconds for seconds, _ in fits]) for fits in (peer, models)]
    theirs, auc = (roc_auc_score(test[1], scores(fits[0][1])) for fits in (peer, models))
    print(f"{name}, LightGBM, 2 threads: {times[0]:.3f} s, test AUC {theirs:.4f}")
    print(f"{name}, 2 ranks: {times[1]:.3f} s, {models[0][1].n_iter_} trees, test AUC {auc:.4f}")
    least_auc = max(least_auc, theirs - 0.003)
    yield verdict(f"a test AUC of at least {least_auc:.4f}", auc >= least_auc)
    yield verdict(f"{times[1] / times[0]:.2f}× LightGBM's time (at most 1)", times[1] <= times[0])
    others = [pc.run(ours, size, (lambda: data,))[0] for size in (1, 3)]
    same = len({scores(model).tobytes() for _, model in [models[0], *others]}) == 1
    yield verdict("the same predictions at 1, 2 and 3 ranks", same)


def a9a(args):
    data = train.read_shard(args.data / "a9a", None)
    test = train.read_shard(args.data / "a9a.t", None, columns=data.columns)
    yield from short_fits("a9a", (data.X, data.y), (test.X, test.y), args.rounds)


def adult(args):
    import pandas as pd

    def read(part):
        table = pd.read_csv(args.data / f"adult.{part}.csv.gz", na_values="?")
        y = table.pop("income").to_numpy(str)
        return table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category")), y

    yield from short_fits("Adult", read("train"), read("test"), args.rounds, 0.925)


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
    cases = {case.__name__: case for case in (a9a, adult, large)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)} (default: all)")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    results = []
    for name in args.cases or cases:
        if name not in cases:
            parser.error(f"there is no case {name!r}")
        if not importlib.util.find_spec("lightgbm"):
            print(f"{name} is skipped: pip install lightgbm")
        elif name in FILES and not (args.data / FILES[name]).exists():
            print(f"{name} is skipped: there is no {args.data / FILES[name]}")
        else:
            results += cases[name](args)
    sys.exit(not all(results))
