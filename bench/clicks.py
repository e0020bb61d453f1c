"""Times logistic regression on a click log, against LIBLINEAR in the same run.

pip install liblinear-multicore    # from PyPI; it compiles, with a C++ compiler that has OpenMP
python bench/clicks.py [L2] [L1] [--rows N] [--intercept]

Each contender gets the loosest tolerance that brings it within 1e-4 of the least objective, and is
timed from rows in its own format to a model. The exit status is 1 if a target is missed.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.special
from liblinear import liblinearutil
from report import Targets
from threadpoolctl import threadpool_limits
from training import timed

import pycollective as pc
from pycollective import train

FIELDS, COLUMNS, ZIPF = 24, 1 << 20, 1.1
C, GAP, ROUNDS = 0.1, 1e-4, 3
CASES = {"L2": (0, "-s 0", 1.2), "L1": (1, "-s 6", 1)}  # l1_ratio, LIBLINEAR's solver, the target


def clicks(rows):
    """Makes categorical fields of 10 to a million values, hashed into columns, and clicks.

    A field's values are drawn by Zipf's law, and each adds its own term to the log odds of a click.
    """
    random = np.random.default_rng(0)
    columns, scores = np.empty((rows, FIELDS), np.int32), np.full(rows, -1.5)
    for field, count in enumerate(np.geomspace(10, 10**6, FIELDS).round().astype(int)):
        below = np.cumsum(np.arange(1.0, count + 1) ** -ZIPF)
        values = np.searchsorted(below, random.random(rows) * below[-1])
        columns[:, field] = random.integers(COLUMNS, size=count)[values]
        scores += random.normal(0, 0.3, count)[values]
    starts = np.arange(0, columns.size + 1, FIELDS)
    X = scipy.sparse.csr_matrix((np.ones(columns.size), columns.ravel(), starts), (rows, COLUMNS))
    X.sum_duplicates()
    return X, np.where(random.random(rows) < scipy.special.expit(scores), 1, -1)


def loss(X, y, coef, intercept):
    return np.logaddexp(0, -y * (X @ coef + intercept)).sum()


def penalty(l1, coef):
    return (np.abs(coef).sum() if l1 else coef @ coef / 2) / C


def loosest(fit, most):
    """Returns the loosest tolerance, to a quarter of a decade, that gets down to `most`."""
    for tol in 10.0 ** -np.arange(2, 9, 0.5):
        if fit(tol)[1] <= most:
            while tol < 1 and fit(tol * 10**0.25)[1] <= most:
                tol *= 10**0.25
            return tol
    raise SystemExit(f"No tolerance gives an objective of {most}.")


def ours(comm, folder, l1, intercept):
    """Returns the least objective, the tolerance, and the results of that and of the default."""
    y = np.load(folder / "y.npy")
    own = comm.shard(len(y))
    X, y = scipy.sparse.load_npz(folder / "X.npz")[own], y[own]

    def fit(tol):
        model = train.LogisticRegression(C=C, l1_ratio=l1, fit_intercept=intercept, tol=tol)
        seconds, _ = timed(comm, lambda: model.set_params(comm=comm).fit(X, y))
        value = comm.allreduce(loss(X, y, model.coef_[0], model.intercept_[0]))
        return seconds, value + penalty(l1, model.coef_[0]), model.n_iter_[0]

    with threadpool_limits(1):
        least = fit(1e-5)[1]
        tol = loosest(fit, least * (1 + GAP))
        return least, tol, *np.median([(fit(tol), fit("auto")) for _ in range(ROUNDS)], axis=0)


def compare(name, X, y, problem, folder, intercept, targets):
    l1, solver, target = CASES[name]

    @functools.cache  # it is timed once, since a run takes long
    def peer(tol):
        words = f"{solver} -c {C} -e {tol} -m 2 -q" + " -B 1 -R" * intercept
        seconds, model = timed(None, lambda: liblinearutil.train(problem, words))
        w = np.ctypeslib.as_array(model.w, (COLUMNS + intercept,)) * model.get_labels()[0]
        return seconds, loss(X, y, w[:COLUMNS], w[COLUMNS:].sum()) + penalty(l1, w[:COLUMNS])

    least, our_tol, tuned, default = pc.run(ours, 2, (folder, l1, intercept))[0]
    theirs = peer(their_tol := loosest(peer, least * (1 + GAP)))
    print(f"{name}: the least objective is {least:.2f}")
    for who, (seconds, value, *iterations) in {
        f"LIBLINEAR, 2 threads, -e {their_tol:.1e}": theirs,
        f"2 ranks, tol={our_tol:.1e}": tuned,
        "2 ranks, the default tol": default,
    }.items():
        counts = "".join(f", {count:.0f} iterations" for count in iterations)
        print(f"  {who}: {seconds:.2f} s, off by {value / least - 1:.0e}{counts}", flush=True)
    targets.at_least(f"{name}, times as fast as LIBLINEAR", theirs[0] / tuned[0], target)
    targets.at_most(f"{name}, the default tol's time over that", default[0] / tuned[0], 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--intercept", action="store_true", help="fit one; LIBLINEAR's -B 1 -R")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    X, y = clicks(args.rows)
    problem, targets = liblinearutil.problem(y, X), Targets()
    with tempfile.TemporaryDirectory() as folder:
        scipy.sparse.save_npz(Path(folder) / "X.npz", X, compressed=False)
        np.save(Path(folder) / "y.npy", y)
        for name in args.cases or CASES:
            compare(name, X, y, problem, Path(folder), args.intercept, targets)
    targets.finish()
