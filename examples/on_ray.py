"""Logistic regression on shards that are in Ray's object store.

python examples/on_ray.py      (RAY_ADDRESS chooses a running cluster)
"""

import numpy as np
import ray
from sklearn.linear_model import LogisticRegression

import pycollective.ray
from pycollective import train


@ray.remote
def make_shard(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(10_000, 3))
    scores = X @ [2, -1, 0]
    return X, scores > random.logistic(size=len(X))


def fit(comm, shards):
    X, y = ray.get(shards[comm.rank])
    return train.LogisticRegression(comm=comm).fit(X, y)


ray.init()
ranks = min(int(ray.cluster_resources()["CPU"]), 2)
shards = [make_shard.remote(seed) for seed in range(ranks)]
ray.wait(shards, num_returns=ranks, fetch_local=False)  # before the ranks take every CPU
model = pycollective.ray.run(fit, ranks, args=(shards,))[0]  # every rank returns the same model

X, y = map(np.concatenate, zip(*ray.get(shards), strict=True))
serial = LogisticRegression(tol=1e-10).fit(X, y)
np.testing.assert_allclose(model.coef_, serial.coef_, atol=1e-4)
print(f"{ranks} ranks found the weights {model.coef_[0].round(3)}, the same as scikit-learn's")
