"""A network trained by local SGD while ranks are killed and replaced: its loss and size over time.

It needs matplotlib: pip install matplotlib

pycollective run -n 4 --respawn 3 examples/local_sgd.py [PLOT.png]
"""

import os
import signal
import sys
import time

import numpy as np

import pycollective as pc
from pycollective import train

ROUNDS, EVERY, BATCH, RATE = 200, 4, 16, 0.03
KILLS = (20, 80, 140)  # the rounds after which rank 0 is killed
ROUND_SECONDS = 0.02  # stands for the time that a large network would take

# Ten classes, of five clouds of points each.
rng = np.random.default_rng(0)
clouds = rng.integers(50, size=4000)
X, y = rng.normal(0, 0.5, (50, 64))[clouds] + rng.normal(0, 0.5, (4000, 64)), clouds % 10


def forward(params, X):
    w1, b1, w2, b2 = params
    hidden = np.maximum(X @ w1 + b1, 0)
    scores = hidden @ w2 + b2
    return hidden, scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)


def gradients(params, X, y):
    hidden, logs = forward(params, X)
    errors = (np.exp(logs) - np.eye(10)[y]) / len(y)
    back = (errors @ params[2].T) * (hidden > 0)
    return X.T @ back, back.sum(axis=0), hidden.T @ errors, errors.sum(axis=0)


def work(comm, state):
    """Starts again, from the last commit, whenever a rank is lost or added."""
    rng = np.random.default_rng([len(state.history), comm.rank])
    params = [rng.normal(0, 0.1, shape) for shape in ((64, 32), 32, (32, 10), 10)]
    averager = train.ParameterAverager(params, comm, every=EVERY, outer_lr=0.7, outer_momentum=0.9)
    if state.averager:
        averager.load_state_dict(state.averager)
    own = np.arange(len(y))[comm.shard(len(y))]
    while len(state.history) < ROUNDS:
        time.sleep(ROUND_SECONDS)
        for batch in rng.choice(own, (EVERY, BATCH)):
            for param, gradient in zip(params, gradients(params, X[batch], y[batch]), strict=True):
                param -= RATE * gradient
            averager.step(BATCH)
        loss = comm.allreduce(-forward(params, X[own])[1][range(len(own)), y[own]].sum()) / len(y)
        state.history.append((time.time(), float(loss), comm.size))
        state.averager = averager.state_dict()
        state.commit()
        if len(state.history) in KILLS and comm.rank == 0 and comm.size > 1:
            os.kill(os.getpid(), signal.SIGKILL)
    return comm.rank, params, np.array(state.history)


rank, params, history = pc.elastic(work, {"averager": None, "history": []})

if rank == 0:
    from matplotlib.figure import Figure

    (times, losses, sizes), figure = history.T, Figure(layout="constrained")
    accuracy = np.mean(forward(params, X)[1].argmax(axis=1) == y)
    assert accuracy > 0.95
    ranks = " → ".join(f"{size:.0f}" for size in sizes[np.diff(sizes, prepend=0) != 0])
    print(f"accuracy {accuracy:.1%} after {len(history)} rounds, on {ranks} ranks")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    top.semilogy(times - times[0], losses)
    top.set(ylabel="training loss")
    bottom.step(times - times[0], sizes, where="post")
    bottom.set(xlabel="seconds", ylabel="ranks", yticks=np.unique(sizes))
    figure.savefig(path := sys.argv[1] if len(sys.argv) > 1 else "local_sgd.png")
    print(f"wrote {path}")
