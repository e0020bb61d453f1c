"""`train.save` and `train.load`: the model files of the commands, for a program."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from pycollective.train._base.collective import Collective
from pycollective.train._storage import archive, model_file
from pycollective.train._storage.model_file import Saved, last_step


def save(
    model: Any,
    path: str | os.PathLike[str],
    *,
    columns: Sequence[Any] | None = None,
    label: str | int | None = None,
) -> None:
    """Write a fitted model to a file that `load` and ``pycollective predict`` read.

    It does not communicate, so one rank may call it by itself. The file has no pickle in it, and
    is replaced atomically.

    Parameters
    ----------
    model : estimator or Pipeline
        A fitted estimator or transformer of this package, or a `Pipeline` that ends in one. The
        other steps may also be scikit-learn's, if they hold only arrays and plain values.
    path : str or path
        The file to write.
    columns : sequence, optional
        The `columns` of the training data's `Shard`, by which ``pycollective predict`` reads a
        file. The default is those of a loaded model, or else the names of a DataFrame's columns.
    label : str or int, optional
        The label's column in such a file, as for `read_shard`.

    Raises
    ------
    TypeError
        If the model has a part that the file cannot hold, such as a function. It is named.
    NotFittedError
        If the model has not been fitted.
    ValueError
        If `columns` are not as many as the model's.
    OSError
        If the file cannot be written.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from pycollective import train
    >>> model = train.Ridge(alpha=0).fit([[0], [1]], [0, 2])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     train.save(model, pathlib.Path(folder, "model.npz"))
    ...     train.load(pathlib.Path(folder, "model.npz")).predict([[3]]).round(6).tolist()
    [6.0]
    """
    if not isinstance(last := last_step(model), Collective):
        hint = " Save the search's best_estimator_." * hasattr(last, "best_estimator_")
        raise TypeError(
            "save takes an estimator of pycollective.train, or a Pipeline that ends in one, not "
            f"a {type(last).__module__}.{type(last).__name__}.{hint}"
        )
    check_is_fitted(last)
    names = getattr(model, "feature_names_in_", None)
    layout = getattr(last, "_data_layout", None) if hasattr(model, "columns_") else None
    saved = (layout or Saved(None, None if names is None else list(names)))._replace(
        estimator=model
    )
    if columns is not None:
        if len(columns) != (width := getattr(model, "n_features_in_", len(columns))):
            raise ValueError(f"The model has {width} columns, but `columns` has {len(columns)}.")
        plain = isinstance(columns, Sequence)
        saved = saved._replace(columns=columns if plain else np.asarray(columns).tolist())
    archive.check_writable(Path(path))
    model_file.save(Path(path), saved if label is None else saved._replace(label=label))


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `save` or ``pycollective train --output`` wrote.

    It does not communicate, and runs no code from the file.

    Parameters
    ----------
    path : str or path
        The file.

    Returns
    -------
    estimator or Pipeline
        The fitted model, with `comm=None`. Its `columns_` are for the `columns` of `read_shard`,
        which then reads a file as the training data was read.

    Raises
    ------
    ValueError
        If the file is not a model, is damaged, or is from a later version of pycollective.
    OSError
        If the file cannot be read.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from pycollective import train
    >>> model = train.Ridge().fit([[0], [1]], [0, 2])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     train.save(model, pathlib.Path(folder, "model.npz"), columns=["rooms"])
    ...     train.load(pathlib.Path(folder, "model.npz")).columns_
    ['rooms']
    """
    saved = model_file.load(Path(path))
    saved.estimator.columns_ = saved.columns
    first = saved.estimator
    while isinstance(first, Pipeline):
        first = first.steps[0][1]
    if isinstance(first, Collective):
        first.columns_ = saved.columns
    last_step(saved.estimator)._data_layout = saved._replace(estimator=None)
    return saved.estimator
