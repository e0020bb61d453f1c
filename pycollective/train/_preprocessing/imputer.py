"""Fills missing values with a statistic of all ranks' rows."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import NDArray
from sklearn import impute
from sklearn.utils.validation import check_array, validate_data

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._preprocessing.base import Transformer, has_no_rows
from pycollective.train._stats.columns import canonical, histograms, moments, tally, value_counts

Mask = NDArray[np.bool_]


def _median(values: Floats, counts: Floats) -> float:
    ends = np.cumsum(counts)
    return float(
        values[np.searchsorted(ends, [(ends[-1] - 1) // 2, ends[-1] // 2], "right")].mean()
    )


def _mode(values: NDArray[Any], counts: NDArray[Any]) -> Any:
    """Returns the most frequent value; of several, the least."""
    tied = values[counts == counts.max()].tolist()
    try:
        return min(tied)
    except TypeError:
        return min(tied, key=lambda value: (str(type(value)), str(value)))


class SimpleImputer(Transformer, impute.SimpleImputer):  # type: ignore[misc]
    """scikit-learn's SimpleImputer, fitted to the rows of all ranks.

    `fit` is collective, and `transform` is local. Every statistic is exact. For a median, a mode or
    a function, the ranks share out the columns, and each receives its columns' distinct values.

    Parameters
    ----------
    missing_values : number, str, None or pd.NA, default=np.nan
        What stands for a missing value.
    strategy : {"mean", "median", "most_frequent", "constant"} or callable, default="mean"
        What takes its place. A function gets a column's other values, sorted.
    fill_value : number or str, default=None
        The constant. None means 0 for numbers, and "missing_value" for objects.
    copy : bool, default=True
        Whether `transform` leaves its input as it is.
    add_indicator : bool, default=False
        Whether to add a column of marks for each column that had a missing value on any rank.
    keep_empty_features : bool, default=False
        Whether to keep a column that had no value on any rank.
    comm : Communicator or None, default=None
        The ranks whose rows it is fitted to. None means only this process, even under a launcher.

    Attributes
    ----------
    statistics_ : ndarray of shape (n_features,)
        The value that fills each column.
    indicator_ : MissingIndicator or None
        What makes the marks.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if `X` had names that are all strings.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> X = [[1], [2], [None], [9]]
    >>> train.SimpleImputer(strategy="median", comm=comm).fit(X[comm.shard(4)]).statistics_.tolist()
    [2.0]
    """

    __module__ = "pycollective.train"
    _private_state = ("_dtype", "_has_values", "_has_gaps")
    statistics_: NDArray[Any]

    def __init__(
        self,
        *,
        missing_values: Any = np.nan,
        strategy: Literal["mean", "median", "most_frequent", "constant"]
        | Callable[[Floats], float] = "mean",
        fill_value: Any = None,
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        comm: pc.Communicator | None = None,
    ) -> None:
        super().__init__(
            missing_values=missing_values,
            strategy=strategy,
            fill_value=fill_value,
            copy=copy,
            add_indicator=add_indicator,
            keep_empty_features=keep_empty_features,
        )
        self.comm = comm

    def _is_missing(self, values: NDArray[Any]) -> Mask:
        marker = self.missing_values
        if marker is pd.NA:
            return np.asarray(pd.isna(values))
        return np.asarray(values != values if marker != marker else values == marker)

    def _rows(self, X: Any) -> tuple[Any, NDArray[np.intp]]:
        """Returns the checked rows, and the number of missing values in each column."""
        dtype: Any = [np.float64, np.float32, np.float16]
        if self.strategy in ("most_frequent", "constant"):
            text = isinstance(X, list) and any(isinstance(x, str) for row in X for x in row)
            dtype = object if text else None
        if has_no_rows(X) and not isinstance(X, list):
            validate_data(self, X, skip_check_array=True)
            return np.empty(X.shape), np.zeros(X.shape[1], np.intp)
        nan = self.missing_values is not None and pd.isna(self.missing_values)
        finite = "allow-nan" if nan else True
        X = validate_data(self, X, accept_sparse="csr", dtype=dtype, ensure_all_finite=finite)
        if X.dtype.kind not in "iufO":
            raise ValueError(f"SimpleImputer takes numbers or objects, not dtype {X.dtype}.")
        if not scipy.sparse.issparse(X):
            return X, self._is_missing(X).sum(axis=0)
        if self._is_missing(np.zeros(1))[0]:
            raise ValueError("A sparse matrix cannot have missing_values=0. Pass a dense array.")
        X = canonical(X)
        return X, np.bincount(X.indices[self._is_missing(X.data)], minlength=X.shape[1])

    def _learn(self, comm: pc.Communicator, X: Any) -> None:
        X, gaps = self._checked(comm, X, lambda: self._rows(X))
        rows, gaps = comm.allreduce((X.shape[0], gaps))
        own = (X.dtype.str, scipy.sparse.issparse(X)) if X.shape[0] else None
        dtypes, sparse = zip(*filter(None, comm.allgather(own)), strict=True)
        self._dtype = np.result_type(*dtypes)
        self._has_values, self._has_gaps = gaps < rows, gaps > 0
        self._fit_stand_in()
        if self.strategy != "constant":
            found = self._statistics(comm, X, any(sparse))
            self.statistics_[self._has_values] = found[self._has_values]
        elif any(sparse):
            self.statistics_ = self.statistics_.astype(np.float64)

    def _fit_stand_in(self) -> None:
        """Fits scikit-learn's imputer to two rows with the real rows' dtype and missing values."""
        marker = self.missing_values
        if self._dtype.kind != "O":
            if not (marker is pd.NA or isinstance(marker, int | float | np.number)):
                raise ValueError(f"X holds numbers, so missing_values={marker!r} must be one.")
            marker = np.nan if marker is pd.NA else marker
        table = np.full(
            (2, len(self._has_gaps)), int(self._is_missing(np.zeros(1))[0]), self._dtype
        )
        if self._has_gaps.any():
            table[0, self._has_gaps] = table[1, ~self._has_values] = marker
        plain = impute.SimpleImputer()
        plain.set_params(**{name: getattr(self, name) for name in plain.get_params()})
        plain.set_params(strategy="mean" if callable(self.strategy) else self.strategy).fit(table)
        self.__dict__.update(vars(plain), strategy=self.strategy)

    def _statistics(self, comm: pc.Communicator, X: Any, sparse: bool) -> NDArray[Any]:
        if self._dtype.kind == "O":
            columns = (X[:, i].astype(object) for i in range(X.shape[1]))
            counted = value_counts(comm, [tally(c[~self._is_missing(c)]) for c in columns])
            return np.fromiter((_mode(*pair) if len(pair[0]) else None for pair in counted), object)
        X, found = X.astype(np.float64), np.zeros(X.shape[1])
        values = X.data if scipy.sparse.issparse(X) else X
        values[self._is_missing(values)] = np.nan
        if self.strategy == "mean":
            return moments(comm, X, np.ones(X.shape[0])).mean

        def custom(values: Floats, counts: Floats) -> float:
            counts = counts * (values != 0) if sparse else counts  # as scikit-learn does
            return float(self.strategy(np.repeat(values, counts.astype(np.intp))))

        statistic: Any = {"median": _median, "most_frequent": _mode}.get(self.strategy, custom)
        own = histograms(comm, X)
        for column, value in all_or_raise(comm, lambda: [(i, statistic(v, n)) for i, v, n in own]):
            found[column] = value
        return np.asarray(comm.allreduce(found))

    def _transform_rows(self, X: Any) -> Any:
        if self._dtype.kind == "f" and self.strategy == "constant" and hasattr(X, "astype"):
            # A shard may hold integers only because it has no missing value.
            first = check_array(X[:1], True, dtype=None, ensure_all_finite=False)
            X = X.astype(self._dtype) if first.dtype.kind in "iu" else X
        return super()._transform_rows(X)

    def _stored(self) -> list[str]:
        return [name for name in super()._stored() if name != "indicator_"]

    def _restore(self) -> None:
        statistics = self.statistics_
        self._fit_stand_in()
        self.statistics_ = statistics
