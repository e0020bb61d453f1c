"""Converts a fitted model to scikit-learn's own class, for a process without pycollective."""

import copy
import importlib
from typing import Any

import numpy as np
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads
from sklearn.utils.validation import check_is_fitted

MODULES = {
    "LogisticRegression": "linear_model",
    "Ridge": "linear_model",
    "SGDClassifier": "linear_model",
    "KMeans": "cluster",
}
ATTRIBUTES = (
    *("n_features_in_", "feature_names_in_", "n_iter_"),
    *("classes_", "coef_", "intercept_", "t_"),
    *("cluster_centers_", "inertia_", "labels_"),
)


def _parameters(model: Any, name: str, accepted: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters with which scikit-learn would minimise the same objective."""
    own = {key: value for key, value in model.get_params(deep=False).items() if key in accepted}
    if name == "LogisticRegression":
        own["solver"] = "saga" if model.l1_ratio else "lbfgs"
        if model.tol == "auto":
            del own["tol"]
        if accepted.get("penalty") == "l2":  # before scikit-learn 1.8
            own.update({"penalty": "elasticnet"} if model.l1_ratio else {"l1_ratio": None})
    elif name == "Ridge" and model.solver == "lbfgs":  # theirs is for positive weights only
        own["solver"] = "auto"
    elif name == "KMeans" and isinstance(model.init, str) and model.init == "k-means||":
        own["init"] = "k-means++"
    return own


def to_sklearn(self: Any) -> Any:
    """Return a fitted copy that is scikit-learn's own estimator of the same name.

    It predicts what this model does, and its pickle opens without pycollective. This does not
    communicate, so any rank may call it by itself.

    Returns
    -------
    estimator
        scikit-learn's estimator, with this model's weights and those of its parameters that
        scikit-learn has.

    Raises
    ------
    NotFittedError
        If the model has not been fitted.

    Examples
    --------
    >>> from pycollective import train
    >>> model = train.Ridge(alpha=0).fit([[0], [1]], [0, 2]).to_sklearn()
    >>> type(model).__module__.split(".")[0], model.predict([[3]]).round(6).tolist()
    ('sklearn', [6.0])
    """
    check_is_fitted(self)
    name = next(kind.__name__ for kind in type(self).__mro__ if kind.__name__ in MODULES)
    other = getattr(importlib.import_module(f"sklearn.{MODULES[name]}"), name)()
    other.set_params(**copy.deepcopy(_parameters(self, name, other.get_params())))
    for attribute in ATTRIBUTES:
        if isinstance(value := vars(self).get(attribute), np.ndarray | np.generic | int | float):
            setattr(other, attribute, copy.copy(value))
    if name == "KMeans":
        other._n_features_out = len(other.cluster_centers_)
        other._n_threads = _openmp_effective_n_threads()
    return other
