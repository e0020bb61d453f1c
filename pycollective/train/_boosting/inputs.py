"""Checks and converts what trees are given: tables of any columns, and rows to validate on."""

from collections.abc import Collection
from typing import Any

from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_X_y, column_or_1d
from sklearn.utils.validation import validate_data

import pycollective as pc
from pycollective.train._base.arguments import (
    row_weights,
    unpadded,
)
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.estimator import Estimator, FitResult, Monitor, Rows
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._boosting.features import Features, as_pandas


class TreeInputs(Estimator):
    _missing_values = True
    _features = Features().dumps()  # a model file of version 1 has none

    categorical_features: Any
    min_samples_leaf: int
    early_stopping: bool | str

    def _is_warm(self) -> bool:
        raise NotImplementedError

    def _known_features(self) -> Features:
        return Features.loads(str(self._features))

    def _check_parameters(self) -> None:
        given = self.categorical_features
        if (
            given != "from_dtype"
            if isinstance(given, str)
            else not isinstance(given, Collection | None)
        ):
            raise ValueError(
                f"categorical_features={given!r} must be 'from_dtype', None, or a list of names, "
                "indices or booleans."
            )

    def _check_and_solve(
        self, X: Any, y: Any, sample_weight: ArrayLike | None, monitor: Monitor
    ) -> FitResult:
        comm = comm_or_serial(self.comm)
        all_or_raise(comm, self._check_parameters)
        table = all_or_raise(comm, lambda: as_pandas(X))
        least = int(self.min_samples_leaf)
        found = Features.find(comm, table, sample_weight, self.categorical_features, least)
        self._features = all_or_raise(
            comm, lambda: self._known_features().extended(found) if self._is_warm() else found
        ).dumps()
        return super()._check_and_solve(table, y, sample_weight, monitor)

    def _validated(self, *data: Any, **options: Any) -> Any:
        features, (X, *y) = self._known_features(), data
        if not features.applies_to(X := as_pandas(X)):
            return super()._validated(X, *y, **options)
        validate_data(self, X, *y, skip_check_array=True, reset=options.pop("reset", True))
        options.update(accept_sparse="csr", ensure_all_finite=False, estimator=self)
        return (check_X_y if y else check_array)(features.matrix(X), *y, **options)

    def _own_validation(self, comm: pc.Communicator, monitor: Monitor) -> Rows | None:
        """Checks the rows that the caller gave to validate on. Collective."""
        given = monitor.validation
        require_same(comm, f"{type(self).__name__}.fit", {"X_val": given and "given"})
        if given is None:
            return None

        def check() -> Rows:
            X, y, weights = given
            if X is None or y is None:
                raise ValueError("To validate on rows of your own, give both X_val and y_val.")
            if not self.early_stopping:
                raise ValueError("X_val is for early stopping, but early_stopping is False.")
            try:
                X, y = self._matrix(X), column_or_1d(unpadded(y))
                if X.shape[0] != len(y):
                    raise ValueError(f"X has {X.shape[0]} rows, but y has {len(y)}.")
                return Rows(
                    X, self._check_targets(y) if len(y) else y, row_weights(weights, len(y))
                )
            except ValueError as error:
                raise ValueError(f"In X_val, y_val or sample_weight_val: {error}") from None

        return all_or_raise(comm, check)
