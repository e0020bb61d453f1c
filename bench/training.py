"""Measures the trainers and the reader, each against scikit-learn or Arrow in the same run.

python bench/training.py [optimum] [softmax] [sgd] [read] [tables] --a9a FOLDER

FOLDER holds a9a, HIGGS and Adult. Fashion-MNIST comes from Debian's dataset-fashion-mnist. The exit
status is 1 if a target is missed.
"""

import argparse
import functools
import gzip
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow.csv
from sklearn import linear_model
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from threadpoolctl import threadpool_limits

import pycollective as pc
from pycollective import train

ROUNDS = 3
L2_OPTIMUM, L1_OPTIMUM, ACCURACY = 10528.5724, 10558.7234, 0.8498


def timed(comm, work):
    """Returns the slowest rank's time for a call, and the call's result."""
    if comm:
        comm.barrier()
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # 50 iterations do not converge
        result = work()
    seconds = time.perf_counter() - start
    return comm.allreduce(seconds, "max") if comm else seconds, result


def verdict(text, met):
    print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)
    return met


def objective(model, X, y, l1=False):
    logarithms = model.predict_log_proba(X)[np.arange(len(y)), np.searchsorted(model.classes_, y)]
    return (np.abs(model.coef_).sum() if l1 else (model.coef_**2).sum() / 2) - logarithms.sum()


def optimum(args):
    X, y = load_svmlight_file(str(args.a9a / "a9a"))
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)

    def fit(comm, options):
        rows = comm.shard(len(y))
        model = train.LogisticRegression(tol=1e-8, max_iter=5000, comm=comm, **options)
        return timed(comm, lambda: model.fit(X[rows], y[rows]))

    lasso = {"l1_ratio": 1, "fit_intercept": False}
    for name, options, solver, reference, bound in (
        ("L2", {}, {"tol": 1e-8}, L2_OPTIMUM, 1e-6),
        ("L1", lasso, {"solver": "liblinear", "tol": 1e-4}, L1_OPTIMUM, 1e-5),
    ):
        peer = linear_model.LogisticRegression(max_iter=5000, **options, **solver)
        seconds, _ = timed(None, lambda peer=peer: peer.fit(X, y))
        print(
            f"a9a {name}, scikit-learn: {objective(peer, X, y, bool(options)):.4f}, {seconds:.2f} s"
        )
        for size in (1, 2, 3, 4):
            seconds, model = pc.run(fit, size, (options,))[0]
            value = objective(model, X, y, bool(options))
            error = abs(value / reference - 1)
            yield verdict(
                f"{size} ranks: {value:.4f}, off by {error:.0e} (at most {bound:.0e}), "
                f"{model.n_iter_[0]} iterations, {seconds:.2f} s",
                error <= bound,
            )


def fashion(folder, rows=slice(None)):
    def read(name, header):
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    X = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return X[rows] / 255, read("train-labels-idx1-ubyte.gz", 8)[rows]


def softmax(args):
    X, y = fashion(args.fashion)

    def ours(comm):
        own = fashion(args.fashion, comm.shard(60000))
        model = train.LogisticRegression(max_iter=50, comm=comm)
        with threadpool_limits(1):
            return timed(comm, lambda: model.fit(*own))

    def peer():
        with threadpool_limits(2):
            return timed(None, lambda: linear_model.LogisticRegression(max_iter=50).fit(X, y))

    contenders = {
        "scikit-learn, 2 threads": peer,
        "1 rank, 1 thread": lambda: pc.run(ours, 1)[0],
        "2 ranks": lambda: pc.run(ours, 2)[0],
    }
    rounds = [[run() for run in contenders.values()] for _ in range(ROUNDS)]
    times = np.median([[seconds for seconds, _ in one] for one in rounds], axis=0)
    values = [objective(model, X, y) for _, model in rounds[-1]]
    for name, seconds, value in zip(contenders, times, values, strict=True):
        print(f"Fashion-MNIST softmax, {name}: {seconds:.2f} s, objective {value:.1f}")
    yield verdict(f"{times[0] / times[2]:.2f}× scikit-learn (1.6)", times[0] / times[2] >= 1.6)
    yield verdict(f"{times[1] / times[2]:.2f}× one rank (1.7)", times[1] / times[2] >= 1.7)
    yield verdict(
        f"{values[2] / values[0]:.3f} of its objective (1.01)", values[2] <= 1.01 * values[0]
    )


def sgd(args):
    def accuracies(comm, kind, /, **options):
        data = train.read_shard(args.a9a / "a9a", comm)
        test = train.read_shard(args.a9a / "a9a.t", comm, columns=data.columns)
        models = [kind(loss="log_loss", random_state=seed, **options) for seed in range(5)]
        return [model.fit(data.X, data.y).score(test.X, test.y) for model in models]

    theirs = statistics.median(accuracies(None, linear_model.SGDClassifier))
    ours = pc.run(lambda comm: accuracies(comm, train.SGDClassifier, comm=comm), 4)[0]
    print(f"a9a SGD, median accuracy of 5 seeds, scikit-learn: {theirs:.4f}")
    median = statistics.median(ours)
    yield verdict(f"4 ranks: {median:.4f} ({ACCURACY} ± 0.005)", abs(median - ACCURACY) <= 0.005)


def read(args):
    def ours(comm, path):
        reader = train.read_shard  # imports SciPy before the timing starts
        seconds, data = timed(comm, lambda: reader(path, comm))
        return seconds, comm.allreduce((data.X.shape[0], data.X.nnz, float(data.X.sum())))

    with tempfile.TemporaryDirectory() as folder:
        path, rng = Path(folder) / "data.libsvm", np.random.default_rng(0)
        X = rng.normal(size=(2000, 500)) * (rng.random((2000, 500)) < 0.1)
        dump_svmlight_file(X, rng.integers(2, size=2000), str(path))
        samples = {"a9a's rows": (args.a9a / "a9a").read_bytes(), "16 digits": path.read_bytes()}
        for name, text in samples.items():
            path.write_bytes(text * -(-(10**8) // len(text)))
            times = []
            for _ in range(ROUNDS):
                theirs, (X, _) = timed(None, lambda: load_svmlight_file(str(path)))
                seconds, totals = pc.run(ours, 2, (path,))[0]
                assert np.allclose(totals, (X.shape[0], X.nnz, X.sum()), rtol=1e-9)
                times.append((theirs, seconds))
            theirs, seconds = np.median(times, axis=0)
            print(f"100 MB of {name}: scikit-learn {theirs:.2f} s, 2 ranks {seconds:.2f} s")
            yield verdict(f"{theirs / seconds:.1f}× scikit-learn (4)", theirs / seconds >= 4)


def tables(args):
    """Times one rank against Arrow's CSV reader on one thread, which gives only an Arrow table."""
    higgs = (args.a9a / "higgs.train.tsv").read_bytes().replace(b"\t", b",")
    header, adult = gzip.decompress((args.a9a / "adult.train.csv.gz").read_bytes()).split(b"\n", 1)
    samples = {"HIGGS": (b"", higgs, 0), "Adult": (header + b"\n", adult, "income")}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.csv"
        for name, (top, rows, label) in samples.items():
            path.write_bytes(top + rows * -(-(10**8) // len(rows)))
            options = pyarrow.csv.ReadOptions(use_threads=False, autogenerate_column_names=not top)
            times = []
            for _ in range(ROUNDS):
                theirs, table = timed(None, functools.partial(pyarrow.csv.read_csv, path, options))
                ours, data = timed(
                    None, functools.partial(train.read_shard, path, None, label=label)
                )
                assert data.X.shape == (table.num_rows, table.num_columns - 1)
                times.append((theirs, ours))
            theirs, ours = np.median(times, axis=0)
            print(f"100 MB of {name}'s rows: Arrow {theirs:.2f} s, 1 rank {ours:.2f} s")
            yield verdict(f"{ours / theirs:.2f} of Arrow's time (1.5)", ours <= 1.5 * theirs)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (optimum, softmax, sgd, read, tables)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)} (default: all)")
    parser.add_argument("--a9a", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    args = parser.parse_args()
    results = []
    for name in args.cases or cases:
        if name not in cases:
            parser.error(f"there is no case {name!r}")
        if not (needed := args.fashion if name == "softmax" else args.a9a / "a9a").exists():
            print(f"{name} is skipped: there is no {needed}")
            continue
        results += cases[name](args)
    sys.exit(not all(results))
