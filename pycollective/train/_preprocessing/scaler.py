"""Standardises columns by the mean and variance of all ranks' rows."""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn import preprocessing
from sklearn.utils.validation import validate_data

import pycollective as pc
from pycollective.train._base.arguments import Floats, row_weights
from pycollective.train._preprocessing.base import Transformer, has_no_rows, with_columns
from pycollective.train._stats.columns import Moments, moments


class StandardScaler(Transformer, preprocessing.StandardScaler):  # type: ignore[misc]
    """scikit-learn's StandardScaler, fitted to the rows of all ranks.

    `fit` and `partial_fit` are collective, and `transform` is local. NaN is left out of the
    statistics, and stays NaN.

    Parameters
    ----------
    copy : bool, default=True
        Whether `transform` leaves its input as it is.
    with_mean : bool, default=True
        Whether to subtract the mean. It must be False for a sparse matrix.
    with_std : bool, default=True
        Whether to divide by the standard deviation.
    comm : Communicator or None, default=None
        The ranks whose rows it is fitted to. None means only this process, even under a launcher.

    Attributes
    ----------
    mean_, var_, scale_ : ndarray of shape (n_features,) or None
        Each column's mean, variance and divisor, which is 1 for a constant column.
    n_samples_seen_ : number or ndarray of shape (n_features,)
        The count or weight of all ranks' rows; for each column, if some have missing values.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if `X` had names that are all strings.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> X = [[0], [0], [4], [4]]
    >>> train.StandardScaler(comm=comm).fit(X[comm.shard(4)]).transform([[6]]).tolist()
    [[2.0]]
    """

    __module__ = "pycollective.train"
    mean_: Any
    var_: Any
    scale_: Any
    n_samples_seen_: Any

    def __init__(
        self,
        *,
        copy: bool = True,
        with_mean: bool = True,
        with_std: bool = True,
        comm: pc.Communicator | None = None,
    ) -> None:
        super().__init__(copy=copy, with_mean=with_mean, with_std=with_std)
        self.comm = comm

    def fit(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> "StandardScaler":
        """Find the mean and variance of the rows of all ranks.

        Collective. An error is raised on every rank, and leaves the scaler as it was.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            This rank's rows. There may be none.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 0 or more for each of this rank's rows. The default is 1.

        Returns
        -------
        self
            The fitted scaler, which is the same on every rank.

        Raises
        ------
        ValueError
            If a parameter or any rank's data is invalid, or no rank has a row of positive weight.
        MismatchError
            If the ranks differ in their parameters or their columns.

        Examples
        --------
        >>> from pycollective import train
        >>> train.StandardScaler().fit([[0], [4]], sample_weight=[3, 1]).mean_.tolist()
        [1.0]
        """
        with self._restored_on_error():
            self.__dict__.pop("n_samples_seen_", None)
            return self.partial_fit(X, y, sample_weight)

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> "StandardScaler":
        """Add a batch of rows from each rank to the statistics.

        Collective, so a rank that has run out of batches passes an empty one.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            This rank's batch.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            The weights of the batch's rows.

        Returns
        -------
        self
            The scaler, fitted to all batches so far.

        Raises
        ------
        ValueError, MismatchError
            As for `fit`.

        Examples
        --------
        >>> from pycollective import train
        >>> train.StandardScaler().partial_fit([[0]]).partial_fit([[4]]).var_.tolist()
        [4.0]
        """
        first = not hasattr(self, "n_samples_seen_")

        def check() -> tuple[Any, Floats]:
            options = {"ensure_all_finite": "allow-nan", "ensure_min_samples": 0, "reset": first}
            rows = validate_data(self, X, accept_sparse="csr", dtype=[float, np.float32], **options)
            if self.with_mean and scipy.sparse.issparse(rows):
                raise ValueError("Cannot center sparse matrices: pass with_mean=False.")
            return rows, row_weights(sample_weight, rows.shape[0])

        with self._restored_on_error():
            comm = self._begin_fit()
            X = with_columns(comm, X)
            rows, weights = self._checked(comm, X, check)
            total, weighted = comm.allreduce((float(weights.sum()), int(sample_weight is not None)))
            if not total:
                raise ValueError("Every sample weight is zero, on all ranks.")
            found = moments(comm, rows, weights)
            if not first:
                earlier = (0 if x is None else np.nan_to_num(x) for x in (self.mean_, self.var_))
                found = Moments(self.n_samples_seen_, *earlier).joined(found)  # type: ignore[arg-type]
                weighted += self.n_samples_seen_.dtype.kind == "f"
            self._keep(found, bool(weighted))
        return self

    def _keep(self, found: Moments, weighted: bool) -> None:
        seen = found.weight if weighted else found.weight.round().astype(np.int64)
        self.n_samples_seen_ = seen[0] if np.allclose(seen, seen[0], 1e-12, 0) else seen
        mean, variance, scale = np.where(seen, [found.mean, found.variance, found.scale()], np.nan)
        self.mean_ = mean if self.with_mean or self.with_std else None
        self.var_, self.scale_ = (variance, scale) if self.with_std else (None, None)

    def transform(self, X: Any, copy: bool | None = None) -> Any:
        """Centre and scale rows.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows. There may be none.
        copy : bool, optional
            Overrides the scaler's `copy`.

        Returns
        -------
        ndarray or sparse matrix of shape (n_samples, n_features)
            The standardised rows.

        Raises
        ------
        NotFittedError
            If the scaler has not been fitted.
        ValueError
            If `X` has other columns than the training data.

        Examples
        --------
        >>> from pycollective import train
        >>> train.StandardScaler().fit([[0], [4]]).transform([[0], [2]]).tolist()
        [[-1.0], [0.0]]
        """
        if has_no_rows(X):
            return super().transform(X)
        return preprocessing.StandardScaler.transform(self, self._own_columns(X), copy)
