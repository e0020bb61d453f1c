"""What the linear models share: the check of memory, the result's dtype, and prediction."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.estimator import Classifier, Matrix, MatrixLike
from pycollective.train._storage import export


def check_memory(comm: pc.Communicator, width: int, outputs: int, copies: float) -> None:
    """Raises MemoryError on every rank if `copies` arrays like the model would not fit."""

    def check() -> None:
        needed = 8 * width * outputs * copies * comm.local_size
        if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise MemoryError(
                f"A model of {outputs:,} × {width:,} weights needs about {needed / 2**30:,.0f} GiB "
                f"to train, but this host has {present / 2**30:,.0f}. Is a feature index wrong?"
            )

    all_or_raise(comm, check)


def result_dtype(comm: pc.Communicator, X: Matrix) -> type:
    """Returns float32 if every rank's rows are float32, and else float64. Collective."""
    wide = comm.allreduce(int(X.dtype != np.float32 and X.shape[0] > 0))
    return np.float64 if wide else np.float32


class LinearClassifier(Classifier):
    """Prediction from `coef_` and `intercept_`."""

    coef_: NDArray[Any]
    intercept_: NDArray[Any]

    to_sklearn = export.to_sklearn

    def decision_function(self, X: MatrixLike) -> NDArray[Any]:
        """Return each row's score for each class.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes there is one score, which is positive for the second.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.LogisticRegression().fit(X, y)
        >>> (model.decision_function([[0], [5]]) > 0).tolist()
        [False, True]
        """
        scores: NDArray[Any] = self._matrix(X) @ self.coef_.T + self.intercept_
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Return the class with the highest score for each row.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples,)
            One of `classes_` for each row.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.LogisticRegression().fit(X, y)
        >>> model.predict([[0], [5]]).tolist()
        ['a', 'b']
        """
        scores = self.decision_function(X)
        best = (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)
        classes: NDArray[Any] = self.classes_[best]
        return classes
