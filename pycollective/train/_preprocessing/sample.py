"""Fits any transformer to one sample of all ranks' rows."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.utils import _safe_indexing, get_tags, indexable
from sklearn.utils.validation import validate_data

import pycollective as pc
from pycollective.train._base.arguments import check_integer, row_weights
from pycollective.train._base.collective import plain
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.pipelines import column_transformers
from pycollective.train._base.row_sampler import RowSampler
from pycollective.train._preprocessing.base import Transformer, row_count, with_columns


def _take(X: Any, rows: NDArray[np.intp]) -> Any:
    return _safe_indexing(indexable(X)[0], rows)


def _stack(parts: Sequence[Any]) -> Any:
    """Joins tables, matrices or lists by rows. One without rows does not affect the dtypes."""
    parts = [part for part in parts if row_count(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if any(map(scipy.sparse.issparse, parts)):
        return scipy.sparse.vstack([*map(scipy.sparse.csr_matrix, parts)], "csr")
    if all(isinstance(part, pd.DataFrame | pd.Series) for part in parts):
        return pd.concat(parts)
    if all(isinstance(part, list) for part in parts):
        return [row for part in parts for row in part]
    return np.concatenate(parts)


class FitOnSample(Transformer):
    """Any scikit-learn transformer, fitted to one sample of the rows of all ranks.

    `fit` is collective: rank 0 gathers the sample, fits a copy of the transformer, and broadcasts
    it as a pickle. The sample is uniform, keeps the rows' order, and is the same at any rank count.
    `transform` is local. `inverse_transform` and `get_feature_names_out` are the transformer's.

    Parameters
    ----------
    transformer : transformer
        Such as `PCA()` or `TfidfVectorizer()`. It is not changed.
    max_rows : int, default=200_000
        The size of the sample. If all ranks have no more rows than this, it is all of them.
    comm : Communicator or None, default=None
        The ranks whose rows it is fitted to. None means only this process, even under a launcher.

    Attributes
    ----------
    transformer_ : transformer
        The fitted copy.
    n_features_in_ : int
        The number of columns seen in `fit`, if `X` had columns.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if `X` had names that are all strings.

    Examples
    --------
    >>> from sklearn.preprocessing import MinMaxScaler
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> X = [[0], [1], [3], [4]]
    >>> scaler = train.FitOnSample(MinMaxScaler(), comm=comm).fit(X[comm.shard(4)])
    >>> scaler.transform([[1]]).tolist()
    [[0.25]]
    """

    __module__ = "pycollective.train"
    _private_state = ("_no_rows",)
    transformer_: Any
    _no_rows: Any

    def __init__(
        self, transformer: Any, *, max_rows: int = 200_000, comm: pc.Communicator | None = None
    ) -> None:
        self.transformer = transformer
        self.max_rows = max_rows
        self.comm = comm

    def _check(self, X: Any, y: Any, sample_weight: ArrayLike | None) -> list[Any]:
        check_integer("max_rows", self.max_rows, 1)
        if not all(hasattr(self.transformer, name) for name in ("get_params", "fit", "transform")):
            raise TypeError(f"FitOnSample needs a transformer, not {self.transformer!r}.")
        for name, value in self.transformer.get_params().items():
            if isinstance(value, pc.Communicator):
                raise ValueError(
                    f"FitOnSample fits its transformer on one rank, so {name} must be None."
                )
        if not isinstance(X, list) or X:
            validate_data(self, X, skip_check_array=True)
        if y is not None and row_count(y) != row_count(X):
            raise ValueError(f"X has {row_count(X)} rows, but y has {row_count(y)}.")
        return [X, y, None if sample_weight is None else row_weights(sample_weight, row_count(X))]

    def _settings(self) -> dict[str, Any]:
        return {name: plain(value) for name, value in self.get_params().items()}

    def _fit_sample(self, parts: list[list[Any]], transforms: bool) -> tuple[Any, Any, list[Any]]:
        """Returns the fitted copy, its output for no rows, and its output for each rank's part."""
        X, y, weights = (
            None if all(x is None for x in column) else _stack([x for x in column if x is not None])
            for column in zip(*parts, strict=True)
        )
        fitted, outputs = clone(self.transformer), [None] * len(parts)
        options = {} if weights is None else {"sample_weight": weights}
        if transforms and hasattr(fitted, "fit_transform"):
            output = fitted.fit_transform(X, y, **options)
            ends = np.cumsum([row_count(part[0]) for part in parts])
            outputs = [_take(output, rows) for rows in np.split(np.arange(ends[-1]), ends[:-1])]
        else:
            output = fitted.fit(X, y, **options).transform(_take(X, np.arange(1)))
        return fitted, _take(output, np.arange(0)), outputs

    def _fit(
        self, X: Any, y: Any, sample_weight: ArrayLike | None, transforms: bool
    ) -> tuple[NDArray[np.bool_], Any]:
        """Returns which of this rank's rows are in the sample, and perhaps their output."""
        with self._restored_on_error():
            comm = self._begin_fit()
            X = with_columns(comm, X)
            data = self._checked(comm, X, lambda: self._check(X, y, sample_weight))
            rows = np.arange(row_count(X))
            chosen = RowSampler(comm, len(rows), 0).draw(rows, self.max_rows)
            own = all_or_raise(
                comm, lambda: [None if x is None else _take(x, rows[chosen]) for x in data]
            )
            parts = comm.gather(own) if comm.size > 1 else [own]
            fitted, empty, outputs = all_or_raise(
                comm, lambda: self._fit_sample(parts, transforms) if parts else (None, None, [])
            )
            self.transformer_, self._no_rows = comm.broadcast((fitted, empty))
            return chosen, comm.scatter(outputs) if comm.size > 1 else outputs[0]

    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> "FitOnSample":
        """Fit a copy of the transformer to a sample of the rows of all ranks.

        Collective. An error is raised on every rank, and leaves this transformer as it was.

        Parameters
        ----------
        X : array-like, sparse matrix, DataFrame or list
            This rank's rows, in a form that the transformer takes. There may be none.
        y : array-like of shape (n_samples,), optional
            Their labels, for a transformer that uses them.
        sample_weight : array-like of shape (n_samples,), optional
            Their weights, for a transformer that takes them. They do not affect the sampling.

        Returns
        -------
        self
            The fitted transformer, which is the same on every rank.

        Raises
        ------
        ValueError
            If no rank has a row, or the transformer refuses the sample.
        MismatchError
            If the ranks differ in their parameters or their columns.

        Examples
        --------
        >>> from sklearn.feature_extraction.text import CountVectorizer
        >>> from pycollective import train
        >>> train.FitOnSample(CountVectorizer()).fit(["to be"]).transformer_.vocabulary_
        {'to': 1, 'be': 0}
        """
        self._fit(X, y, sample_weight, transforms=False)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Any:
        """Fit as `fit` does, and transform this rank's rows.

        Collective. Rows in the sample get the output of the transformer's own `fit_transform`,
        which in a `TargetEncoder` keeps a row's label out of its encoding.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        ndarray, sparse matrix or DataFrame
            A row for each row of `X`.

        Raises
        ------
        ValueError, MismatchError
            As for `fit`.

        Examples
        --------
        >>> from sklearn.preprocessing import MaxAbsScaler
        >>> from pycollective import train
        >>> train.FitOnSample(MaxAbsScaler()).fit_transform([[1], [4]]).tolist()
        [[0.25], [1.0]]
        """
        chosen, output = self._fit(X, y, sample_weight, transforms=True)
        if output is None or not chosen.any():
            return self._transform_rows(X)
        if chosen.all():
            return output
        output = _stack([output, self.transformer_.transform(_take(X, np.flatnonzero(~chosen)))])
        return _take(output, np.argsort(np.argsort(~chosen, kind="stable")))

    def _transform_rows(self, X: Any) -> Any:
        return self.transformer_.transform(X) if row_count(X) else self._transform_no_rows(X)

    def _transform_no_rows(self, X: Any) -> Any:
        if scipy.sparse.issparse(self._no_rows) and column_transformers():
            return self._no_rows.toarray()
        return copy.copy(self._no_rows)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.transformer).input_tags
        return tags

    def __getattr__(self, name: str) -> Any:
        if name in ("inverse_transform", "get_feature_names_out"):
            return getattr(vars(self).get("transformer_", vars(self).get("transformer")), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
