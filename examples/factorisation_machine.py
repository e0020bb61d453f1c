"""A factorisation machine for clicks, fitted by distributed L-BFGS.

Whether a user clicks an item depends on the pair, which a linear model cannot express. The machine
gives each column a short vector, and adds the dot products of a row's pairs to the linear score
(Rendle, 2010). That takes time in proportion to the row's entries, and not to its pairs.

pycollective run -n 4 examples/factorisation_machine.py
"""

import numpy as np
import scipy.sparse
import scipy.special

import pycollective as pc
from pycollective import train

USERS, ITEMS, HOURS, FACTORS = 200, 100, 24, 4
COLUMNS = USERS + ITEMS + HOURS
TASTES = np.random.default_rng(0).normal(size=(COLUMNS, 3))


def read(count, seed):
    """Simulates a log of a user, an item and an hour in each row, one-hot encoded."""
    random = np.random.default_rng(seed)
    columns = random.integers(
        [0, USERS, USERS + ITEMS], [USERS, USERS + ITEMS, COLUMNS], (count, 3)
    )
    user, item, hour = TASTES[columns.T]
    odds = (user * item).sum(axis=1) + hour[:, 0] / 2 - 1
    entries = np.ones(columns.size), columns.ravel(), np.arange(0, columns.size + 1, 3)
    X = scipy.sparse.csr_array(entries, (count, COLUMNS))
    return X, random.random(count) < scipy.special.expit(odds)


# w has a row for each column: its linear weight, then its vector. w[-1, 0] is the intercept.
def scores(w, X):
    """Returns each row's score, and the sum of its columns' vectors."""
    vectors = w[:-1, 1:]
    sums = X @ vectors
    pairs = ((sums**2).sum(axis=1) - X.power(2) @ (vectors**2).sum(axis=1)) / 2
    return w[-1, 0] + X @ w[:-1, 0] + pairs, sums


def loss_and_gradient(w, X, y):
    score, sums = scores(w, X)
    errors, gradient = scipy.special.expit(score) - y, np.zeros_like(w)
    gradient[-1, 0], gradient[:-1, 0] = errors.sum(), errors @ X
    gradient[:-1, 1:] = X.T @ (errors[:, None] * sums) - (errors @ X.power(2))[:, None] * w[:-1, 1:]
    return (np.logaddexp(0, score) - y * score).sum(), gradient


def fit(X, y, factors, comm):
    w0 = np.random.default_rng(0).normal(0, 0.1, (COLUMNS + 1, 1 + factors))  # 0 is a saddle point
    l2 = np.full(w0.shape, 3.0)
    l2[-1, 0] = 0
    result = train.minimize(lambda w: loss_and_gradient(w, X, y), w0, comm, l2=l2, tol=1e-3)
    assert result.success, result.message
    return result


comm = pc.init()
whole, test = read(30_000, seed=1), read(10_000, seed=2)
X, y = (part[comm.shard(30_000)] for part in whole)  # each rank keeps its share of the rows
X_test, y_test = (part[comm.shard(10_000)] for part in test)

linear, machine = (fit(X, y, factors, comm) for factors in (0, FACTORS))
before, after = (train.roc_auc(y_test, scores(r.x, X_test)[0], comm) for r in (linear, machine))

if comm.rank == 0:
    assert np.isclose(machine.fun, fit(*whole, FACTORS, None).fun, rtol=1e-2)
    assert after > before + 0.1
    print(f"test AUC {before:.3f} with no factors, and {after:.3f} with {FACTORS}")
    print(f"{machine.nit} iterations on {comm.size} ranks, objective {machine.fun:.1f}")
