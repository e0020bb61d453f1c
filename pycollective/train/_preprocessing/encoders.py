"""Encodes categories by the values that all ranks' rows have.

The ranks count their values together, and scikit-learn's encoder is then fitted to each column's
distinct values, with those counts.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from sklearn import preprocessing
from sklearn.utils.validation import validate_data

import pycollective as pc
from pycollective.train._preprocessing.base import Transformer, has_no_rows, row_count
from pycollective.train._stats.columns import Counts, tally, value_counts


class _Distinct(NamedTuple):
    """Stands for a table in scikit-learn's fit. Its columns may differ in length."""

    values: list[NDArray[Any]]


def _keys(values: NDArray[Any]) -> list[Any]:
    """Returns the values as keys of a dict, which finds NaN only by its identity."""
    return [np.nan if isinstance(x, float) and x != x else x for x in values.tolist()]


class _Encoder(Transformer):
    _private_state = ("_counts", "_rows")
    categories_: list[NDArray[Any]]

    def _learn(self, comm: pc.Communicator, X: Any) -> None:
        def count() -> list[tuple[NDArray[Any], Counts]]:
            if has_no_rows(X) and not isinstance(X, list):
                columns = [np.empty(0)] * X.shape[1]
            else:
                columns = self._check_X(X, ensure_all_finite="allow-nan")[0]
            validate_data(self, X, skip_check_array=True)
            return [*map(tally, columns)]

        self.__dict__.pop("categories_", None)
        counted = value_counts(comm, self._checked(comm, X, count))
        self._rows = comm.allreduce(row_count(X))
        self._fit_distinct([values for values, _ in counted], [counts for _, counts in counted])

    def _fit_distinct(self, values: list[NDArray[Any]], counts: list[Counts]) -> None:
        names = {key: x for key, x in vars(self).items() if key == "feature_names_in_"}
        self._counts: list[Counts] = []  # of `categories_`, if rare ones are pooled
        self._tallies = values, counts
        super(Transformer, self).fit(_Distinct(values))
        del self._tallies
        self.__dict__.update(names)

    def _check_X(self, X: Any, **options: Any) -> tuple[list[NDArray[Any]], int, int]:
        if isinstance(X, _Distinct):
            return X.values, self._rows, len(X.values)
        columns, rows, width = super()._check_X(X, **options)
        for i, known in enumerate(getattr(self, "categories_", [])[:width]):
            # pandas gives floats for a column of text if all this shard's values are missing.
            if known.dtype.kind in "OU" and columns[i].dtype.kind in "biuf":
                columns[i] = columns[i].astype(object)
        return columns, rows, width

    def _fit_infrequent_category_mapping(self, rows: int, _: Any, missing: Any) -> None:
        for known, values, counts in zip(self.categories_, *self._tallies, strict=True):
            found = dict(zip(_keys(values), counts.tolist(), strict=True))
            self._counts.append(np.array([found.get(key, 0) for key in _keys(known)], np.int64))
        super()._fit_infrequent_category_mapping(rows, self._counts, missing)

    def _restore(self) -> None:
        self._fit_distinct(self.categories_, self._counts)


class OneHotEncoder(_Encoder, preprocessing.OneHotEncoder):  # type: ignore[misc]
    """scikit-learn's OneHotEncoder, fitted to the rows of all ranks.

    `fit` is collective, and `transform` is local.

    Parameters
    ----------
    categories : "auto" or list of array-like, default="auto"
        Each column's values. "auto" takes those of all ranks.
    drop : {"first", "if_binary"}, array-like or None, default=None
        Which category of each column gets no output column.
    sparse_output : bool, default=True
        Whether `transform` gives a CSR matrix.
    dtype : dtype, default=np.float64
        The output's dtype.
    handle_unknown : {"error", "ignore", "infrequent_if_exist", "warn"}, default="error"
        What `transform` does with a value that `fit` did not see.
    min_frequency : int, float or None, default=None
        Values that fewer rows of all ranks have, or a smaller share, get one column together.
    max_categories : int or None, default=None
        The most output columns for one input column. The least frequent values are pooled.
    feature_name_combiner : "concat" or callable, default="concat"
        Makes an output column's name from the input column's and the value.
    comm : Communicator or None, default=None
        The ranks whose rows it is fitted to. None means only this process, even under a launcher.

    Attributes
    ----------
    categories_ : list of ndarray
        Each column's values, sorted.
    drop_idx_ : ndarray of shape (n_features,) or None
        The index of each column's dropped category.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if `X` had names that are all strings.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> X = [["red"], ["blue"], ["red"], ["green"]]
    >>> encoder = train.OneHotEncoder(comm=comm).fit(X[comm.shard(4)])
    >>> encoder.transform([["green"]]).toarray().tolist()
    [[0.0, 1.0, 0.0]]
    """

    __module__ = "pycollective.train"

    def __init__(
        self,
        *,
        categories: Literal["auto"] | list[Any] = "auto",
        drop: Literal["first", "if_binary"] | ArrayLike | None = None,
        sparse_output: bool = True,
        dtype: DTypeLike = np.float64,
        handle_unknown: Literal["error", "ignore", "infrequent_if_exist", "warn"] = "error",
        min_frequency: float | None = None,
        max_categories: int | None = None,
        feature_name_combiner: Literal["concat"] | Callable[[str, Any], str] = "concat",
        comm: pc.Communicator | None = None,
    ) -> None:
        super().__init__(
            categories=categories,
            drop=drop,
            sparse_output=sparse_output,
            dtype=dtype,
            handle_unknown=handle_unknown,
            min_frequency=min_frequency,
            max_categories=max_categories,
            feature_name_combiner=feature_name_combiner,
        )
        self.comm = comm


class OrdinalEncoder(_Encoder, preprocessing.OrdinalEncoder):  # type: ignore[misc]
    """scikit-learn's OrdinalEncoder, fitted to the rows of all ranks.

    `fit` is collective, and `transform` is local.

    Parameters
    ----------
    categories : "auto" or list of array-like, default="auto"
        Each column's values, in the order of their numbers. "auto" sorts those of all ranks.
    dtype : dtype, default=np.float64
        The output's dtype.
    handle_unknown : {"error", "use_encoded_value"}, default="error"
        What `transform` does with a value that `fit` did not see.
    unknown_value : int, np.nan or None, default=None
        The number of such a value.
    encoded_missing_value : int or np.nan, default=np.nan
        The number of a missing value.
    min_frequency : int, float or None, default=None
        Values that fewer rows of all ranks have, or a smaller share, get one number together.
    max_categories : int or None, default=None
        The most numbers for one column. The least frequent values are pooled.
    comm : Communicator or None, default=None
        The ranks whose rows it is fitted to. None means only this process, even under a launcher.

    Attributes
    ----------
    categories_ : list of ndarray
        Each column's values.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if `X` had names that are all strings.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> X = [["S"], ["L"], ["S"], ["M"]]
    >>> train.OrdinalEncoder(comm=comm).fit(X[comm.shard(4)]).transform([["M"]]).tolist()
    [[1.0]]
    """

    __module__ = "pycollective.train"

    def __init__(
        self,
        *,
        categories: Literal["auto"] | list[Any] = "auto",
        dtype: DTypeLike = np.float64,
        handle_unknown: Literal["error", "use_encoded_value"] = "error",
        unknown_value: float | None = None,
        encoded_missing_value: float = np.nan,
        min_frequency: float | None = None,
        max_categories: int | None = None,
        comm: pc.Communicator | None = None,
    ) -> None:
        super().__init__(
            categories=categories,
            dtype=dtype,
            handle_unknown=handle_unknown,
            unknown_value=unknown_value,
            encoded_missing_value=encoded_missing_value,
            min_frequency=min_frequency,
            max_categories=max_categories,
        )
        self.comm = comm
