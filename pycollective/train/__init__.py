"""Estimators, optimisers, metrics and readers for data that is divided among the ranks.

The estimators have scikit-learn's interface, and a `comm` parameter. Each rank passes its own rows,
and all get the same model. The estimators and `read_shard` need scikit-learn and SciPy.

Examples
--------
>>> import pycollective as pc
>>> from pycollective import train
>>> comm = pc.init()
>>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
>>> own = comm.shard(len(X))
>>> model = train.LogisticRegression(comm=comm).fit(X[own], y[own])
>>> model.score(X[own], y[own])
1.0
"""

import importlib
from typing import TYPE_CHECKING, Any

from pycollective.train._optimize.lbfgs import MinimizeResult, minimize
from pycollective.train._stats.metrics import confusion_matrix, log_loss, roc_auc
from pycollective.train._stats.quantiles import quantiles
from pycollective.train._stats.scorers import scorer
from pycollective.train._sync.averager import ParameterAverager
from pycollective.train._sync.server import ParameterServer

if TYPE_CHECKING:
    from pycollective.train._boosting import (
        HistGradientBoostingClassifier,
        HistGradientBoostingRegressor,
    )
    from pycollective.train._kmeans import KMeans
    from pycollective.train._linear.logistic import LogisticRegression
    from pycollective.train._linear.ridge import Ridge
    from pycollective.train._linear.sgd import SGDClassifier
    from pycollective.train._preprocessing.encoders import OneHotEncoder, OrdinalEncoder
    from pycollective.train._preprocessing.imputer import SimpleImputer
    from pycollective.train._preprocessing.sample import FitOnSample
    from pycollective.train._preprocessing.scaler import StandardScaler
    from pycollective.train._preprocessing.table import TableEncoder
    from pycollective.train._reading import read_shard
    from pycollective.train._reading.shard import Shard
    from pycollective.train._storage.saving import load, save

__all__ = [
    "FitOnSample",
    "HistGradientBoostingClassifier",
    "HistGradientBoostingRegressor",
    "KMeans",
    "LogisticRegression",
    "MinimizeResult",
    "OneHotEncoder",
    "OrdinalEncoder",
    "ParameterAverager",
    "ParameterServer",
    "Ridge",
    "SGDClassifier",
    "Shard",
    "SimpleImputer",
    "StandardScaler",
    "TableEncoder",
    "confusion_matrix",
    "load",
    "log_loss",
    "minimize",
    "quantiles",
    "read_shard",
    "roc_auc",
    "save",
    "scorer",
]

# These need SciPy or scikit-learn, so they are imported on first use.
_LAZY_MODULES = {
    "HistGradientBoostingClassifier": "_boosting",
    "HistGradientBoostingRegressor": "_boosting",
    "KMeans": "_kmeans",
    "LogisticRegression": "_linear.logistic",
    "Ridge": "_linear.ridge",
    "SGDClassifier": "_linear.sgd",
    "Shard": "_reading.shard",
    "read_shard": "_reading",
    "FitOnSample": "_preprocessing.sample",
    "OneHotEncoder": "_preprocessing.encoders",
    "OrdinalEncoder": "_preprocessing.encoders",
    "SimpleImputer": "_preprocessing.imputer",
    "StandardScaler": "_preprocessing.scaler",
    "TableEncoder": "_preprocessing.table",
    "load": "_storage.saving",
    "save": "_storage.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if (missing := (error.name or "").partition(".")[0]) not in ("pandas", "scipy", "sklearn"):
            raise
        raise ModuleNotFoundError(
            f"train.{name} needs {missing}: pip install scikit-learn scipy pandas", name=missing
        ) from error


def __dir__() -> list[str]:
    return __all__
