"""Principal components of a tall matrix whose rows are spread over the ranks.

Each rank shrinks its rows to a small triangular matrix by QR, and allreduce merges those the same
way. Unlike a sum of covariance matrices, that does not square the condition number.

pycollective run -n 4 examples/pca.py
"""

import numpy as np

import pycollective as pc

BLOCKS, BLOCK, COLUMNS, KEPT = 40, 5000, 20, 5
MIXING = np.random.default_rng(0).normal(size=(COLUMNS, COLUMNS))


def read(blocks):
    """Simulates reading some blocks of rows."""
    rows = [np.random.default_rng([1, block]).normal(size=(BLOCK, COLUMNS)) for block in blocks]
    return np.reshape(rows, (-1, COLUMNS)) @ MIXING + 100


def merge(a, b):
    return np.linalg.qr(np.vstack([a, b]), mode="r")


comm = pc.init()
X = read(range(BLOCKS)[comm.shard(BLOCKS)])

count, sums = comm.allreduce((len(X), X.sum(axis=0)))
X -= sums / count
triangle = comm.allreduce(merge(np.zeros((COLUMNS, COLUMNS)), X), merge)
_, singular, directions = np.linalg.svd(triangle)
components, variances = directions[:KEPT], singular**2 / (count - 1)
scores = comm.reduce(X @ components.T, "concat")

if comm.rank == 0:
    from sklearn.decomposition import PCA

    serial = PCA(KEPT, svd_solver="full")
    expected = serial.fit_transform(read(range(BLOCKS)))
    signs = np.sign(np.sum(components * serial.components_, axis=1))  # either sign will do
    assert np.allclose(scores * signs, expected)
    assert np.allclose(variances[:KEPT], serial.explained_variance_)
    share = variances[:KEPT].sum() / variances.sum()
    print(f"{KEPT} components of {count:,} rows explain {share:.1%} of the variance")
