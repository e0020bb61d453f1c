"""What differs between the versions of scikit-learn that the trainers are compared with."""

import sklearn
from sklearn import linear_model

SKLEARN = tuple(map(int, sklearn.__version__.split(".")[:2]))


def linear_peer(kind, **options):
    if SKLEARN < (1, 8) and options.get("l1_ratio"):  # it would be ignored
        options["penalty"] = "elasticnet"
    return getattr(linear_model, kind)(**options)
