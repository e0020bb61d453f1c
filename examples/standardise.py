"""Standardising columns over all ranks' rows by allreduce, as train.StandardScaler does.

pycollective run -n 4 examples/standardise.py
"""

import numpy as np
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import pycollective as pc
from pycollective import train

comm = pc.init()

all_X, all_y = load_breast_cancer(return_X_y=True)
rows = np.argsort(all_y)[comm.shard(len(all_y))]  # sorted by class, as files often are
X, y = all_X[rows], all_y[rows]

count, sums = comm.allreduce((len(X), X.sum(axis=0)))
mean = sums / count
deviation = np.sqrt(comm.allreduce(((X - mean) ** 2).sum(axis=0)) / count)
X = (X - mean) / np.where(deviation > 0, deviation, 1)

model = train.LogisticRegression(comm=comm).fit(X, y)
accuracy = model.score(X, y)

if comm.rank == 0:
    serial = linear_model.LogisticRegression(tol=1e-10, max_iter=1000).fit(scale(all_X), all_y)
    assert np.allclose(model.coef_, serial.coef_, atol=1e-3)
    print(f"accuracy {accuracy:.2%} on {comm.size} ranks, with the same weights as scikit-learn")
