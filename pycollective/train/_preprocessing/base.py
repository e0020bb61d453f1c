"""The base class of the transformers."""

from collections.abc import Callable, Sized
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

import pycollective as pc
from pycollective.train._base.collective import Collective, unit
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.pipelines import column_transformers

T = TypeVar("T", bound="Transformer")
R = TypeVar("R")


def row_count(X: Any) -> int:
    if hasattr(X, "shape"):
        return int(X.shape[0])
    return len(X if isinstance(X, Sized) else np.asarray(X))


def has_no_rows(X: Any) -> bool:
    """Whether `X` is a table without rows, which scikit-learn's transformers refuse."""
    return not X if isinstance(X, list) else len(getattr(X, "shape", ())) == 2 and not X.shape[0]


def with_columns(comm: pc.Communicator, X: Any) -> Any:
    """Gives an empty list as many columns as other ranks' lists of rows have. Collective."""
    first = X[0] if isinstance(X, list) and X else None
    width = comm.allreduce(len(first) if isinstance(first, list | tuple | np.ndarray) else 0, "max")
    return np.empty((0, width)) if width and isinstance(X, list) and not X else X


def empty_output(width: int, dtype: Any, sparse: bool) -> Any:
    """Returns a matrix without rows."""
    # ColumnTransformer.fit divides by the size of a sparse output, to find its density.
    if sparse and not column_transformers():
        return scipy.sparse.csr_matrix((0, width), dtype=dtype)
    return np.empty((0, width), dtype)


class Transformer(TransformerMixin, Collective):  # type: ignore[misc]
    """A subclass implements `_learn`, and `_transform_rows` unless it also derives from
    scikit-learn's transformer of the same name."""

    def _learn(self, comm: pc.Communicator, X: Any) -> None:
        """Sets the fitted attributes. It starts with `_checked`."""
        raise NotImplementedError

    def _checked(self, comm: pc.Communicator, X: Any, check: Callable[[], R]) -> R:
        """Checks the parameters, calls `check`, and compares the ranks. All raise, or none."""

        def local() -> R:
            if hasattr(self, "_parameter_constraints"):
                self._validate_params()
            return check()

        result = all_or_raise(comm, local)
        self._agree(comm, {"units of X": unit(X)})
        if not comm.allreduce(row_count(X)):
            raise ValueError(f"{type(self).__name__} has 0 samples: there are no rows on any rank.")
        return result

    def fit(self: T, X: Any, y: Any = None) -> T:
        """Fit the transformer to the rows of all ranks.

        Collective. An error is raised on every rank, and leaves the transformer as it was.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            This rank's rows. There may be none.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted transformer, which is the same on every rank.

        Raises
        ------
        ValueError
            If a parameter or any rank's data is invalid, or no rank has a row.
        MismatchError
            If the ranks differ in their parameters, their columns, or the fitted steps of a
            pipeline before this transformer.

        Examples
        --------
        >>> import pycollective as pc
        >>> from pycollective import train
        >>> comm = pc.init()
        >>> X = [["red"], ["blue"], ["red"], ["green"]]
        >>> train.OrdinalEncoder(comm=comm).fit(X[comm.shard(4)]).categories_[0].tolist()
        ['blue', 'green', 'red']
        """
        with self._restored_on_error():
            comm = self._begin_fit()
            self._learn(comm, with_columns(comm, X))
        return self

    def _transform_rows(self, X: Any) -> Any:
        return super().transform(X)

    def _transform_no_rows(self, X: Any) -> Any:
        sparse = getattr(self, "sparse_output", scipy.sparse.issparse(X))
        return empty_output(
            len(self.get_feature_names_out()), getattr(self, "dtype", float), sparse
        )

    def transform(self, X: Any) -> Any:
        """Transform rows.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows. There may be none.

        Returns
        -------
        ndarray, sparse matrix or DataFrame
            A row for each row of `X`. `set_output` asks for a DataFrame.

        Raises
        ------
        NotFittedError
            If the transformer has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that it cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> train.OrdinalEncoder().fit([["red"], ["blue"]]).transform([["red"]]).tolist()
        [[1.0]]
        """
        check_is_fitted(self)
        X = self._own_columns(X)
        return self._transform_no_rows(X) if has_no_rows(X) else self._transform_rows(X)
