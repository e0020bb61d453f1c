"""Loss against time when one rank is slow: parameter averaging, and a parameter server's modes.

Every step takes a random time, and the last rank's take four times as long. Averaging and the
bulk-synchronous server wait for the slowest rank of each round; the stale-synchronous one only for
a rank that falls far behind; and the asynchronous one for nobody.

It needs scikit-learn and matplotlib: pip install scikit-learn matplotlib

pycollective run -n 4 examples/straggler.py [PLOT.png]
"""

import sys
import time

import numpy as np
from matplotlib.figure import Figure
from scipy.special import log_softmax
from sklearn.datasets import load_digits

import pycollective as pc
from pycollective import train

STEPS, BATCH, RATE, STEP_SECONDS, SLOWDOWN = 80, 32, 0.5, 0.0015, 4

comm = pc.init()
straggler = comm.rank == comm.size - 1
all_X, all_y = load_digits(return_X_y=True)
all_X = (all_X - all_X.mean(axis=0)) / 16
X, y = all_X[comm.rank :: comm.size], all_y[comm.rank :: comm.size]


def loss(w):
    return -log_softmax(all_X @ w, axis=1)[np.arange(len(all_y)), all_y].mean()


def update(w, rng):
    time.sleep(rng.exponential(STEP_SECONDS) * (SLOWDOWN if straggler else 1))
    batch = rng.integers(len(y), size=BATCH)
    errors = np.exp(log_softmax(X[batch] @ w, axis=1)) - np.eye(10)[y[batch]]
    return -RATE * X[batch].T @ errors / BATCH


def averaged(w, rng):
    averager = train.ParameterAverager([w], comm, every=4)
    for _ in range(STEPS):
        yield w.copy()
        w += update(w, rng)
        averager.step(BATCH)
    averager.finish()
    yield w


def served(w, rng, staleness):
    with train.ParameterServer(w, comm, staleness=staleness) as server:
        for _ in range(STEPS):
            yield (w := server.pull())
            server.push(update(w, rng) / comm.size)
            server.clock()
    yield server.close()


def curve(fit, *args):
    """Trains in one mode, and records the elapsed seconds and the loss of this rank's weights."""
    steps = fit(np.zeros((64, 10)), np.random.default_rng(comm.rank), *args)
    seen = [(time.perf_counter(), w) for w in steps]
    return np.array([(when - seen[0][0], loss(w)) for when, w in seen])


curves = {
    "averaging, every=4": curve(averaged),
    "bulk-synchronous": curve(served, 0),
    "stale-synchronous, staleness=10": curve(served, 10),
    "asynchronous": curve(served, None),
}

if straggler:  # the slow rank draws the plot, since it trains from start to end
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        seconds, losses = points.T
        assert losses[-1] < 0.6
        print(f"{name:32} below 1 after {seconds[losses < 1][0]:.2f} s; {losses[-1]:.2f} at last")
        axes.plot(seconds, losses, label=name)
    axes.set(xlabel="seconds", ylabel="log loss", title=f"{comm.size} ranks, one of them slow")
    axes.legend()
    figure.savefig(path := sys.argv[1] if len(sys.argv) > 1 else "straggler.png")
    print(f"wrote {path}")
