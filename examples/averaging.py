"""A small neural network trained by parameter averaging: accuracy against bytes sent.

pycollective run -n 4 examples/averaging.py [PLOT.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pycollective as pc
from pycollective import train

EPOCHS, BATCH, RATE = 20, 8, 0.2

comm = pc.init()
X, y = load_digits(return_X_y=True)
X, test_X, y, test_y = train_test_split(X / 16, y, random_state=0)
X, y = X[comm.shard(len(y))], y[comm.shard(len(y))]


def forward(params, X):
    w1, b1, w2, b2 = params
    hidden = np.maximum(X @ w1 + b1, 0)
    return hidden, hidden @ w2 + b2


def gradients(params, X, y):
    hidden, scores = forward(params, X)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    errors = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[y]) / BATCH
    back = (errors @ params[2].T) * (hidden > 0)
    return X.T @ back, back.sum(axis=0), hidden.T @ errors, errors.sum(axis=0)


def fit(every, compress=None):
    """Trains a network, and records this rank's megabytes sent and the test accuracy by epoch."""
    rng = np.random.default_rng(comm.rank)
    params = [rng.normal(0, 0.1, shape) for shape in ((64, 32), 32, (32, 10), 10)]
    # Every rank starts from rank 0's parameters.
    averager = train.ParameterAverager(params, comm, every=every, compress=compress)
    start = comm.stats().bytes_sent
    for _ in range(EPOCHS):
        order = rng.permutation(len(y))
        for at in range(0, len(y), BATCH):
            batch = order[at : at + BATCH]
            for param, gradient in zip(params, gradients(params, X[batch], y[batch]), strict=True):
                param -= RATE * gradient
            averager.step(len(batch))
        averager.finish()
        accuracy = np.mean(forward(params, test_X)[1].argmax(axis=1) == test_y)
        yield (comm.stats().bytes_sent - start) / 1e6, accuracy


curves = {f"every={every}": np.array(list(fit(every))) for every in (1, 4, 16, 64)}
curves["every=4, int8"] = np.array(list(fit(4, "int8")))

if comm.rank == 0:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        print(f"{label:14} accuracy {curve[-1, 1]:.1%} after {curve[-1, 0]:.1f} MB")
        assert curve[-1, 1] > 0.9
        axes.plot(*curve.T, ".-", label=label)
    axes.set(xlabel="MB sent by rank 0", ylabel="test accuracy")
    axes.set_xscale("log" if comm.size > 1 else "linear")
    axes.legend()
    figure.savefig(path := sys.argv[1] if len(sys.argv) > 1 else "averaging.png")
    print(f"wrote {path}")
