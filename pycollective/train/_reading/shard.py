"""The options and the result of `read_shard`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pycollective.train._base.arguments import Floats

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class ReadOptions(NamedTuple):
    """The arguments of `read_shard`, and those that only the command line uses."""

    format: str | None = None
    label: str | int | None = None
    columns: Sequence[Any] | None = None
    header: bool | None = None
    drop: Sequence[Any] = ()
    categorical: Sequence[Any] = ()
    date_format: str | None = None
    hash_bits: int | None = None
    min_count: int = 1
    labelled: bool = True  # False: the labels are not wanted, and need not be there
    text_labels: bool = False  # True: a table's labels stay text even if all look like numbers
    identifier: str | None = None  # unless `labelled`, the column whose text to return as `y`
    # These two are for `columns` without labels, where a table's are matched by position.
    has_label: bool = False  # True: `label` refers to this file, not to the training file
    bare: bool = False  # True: `columns` were the whole of a table, which had no label


@dataclass(frozen=True)
class Shard:
    r"""One rank's rows of a data set, as `read_shard` returns them.

    Attributes
    ----------
    X : ndarray, DataFrame or scipy.sparse.csr_matrix of shape (n_samples, n_features)
        The features. A table of numbers gives a float64 array, with NaN for a missing value. A
        table with text or dates gives a pandas DataFrame, whose `category` columns have the same
        categories on every rank. A sparse format gives a CSR matrix.
    y : ndarray of shape (n_samples,)
        The labels, as float64 or as text.
    weight : ndarray of shape (n_samples,)
        The row weights of ytk-learn's format, and else ones.
    columns : sequence
        The file's name, position or index for each column of `X`. It is the same on every rank.
        It also records how the columns were read, so that `columns=` reads another file alike.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from pycollective import train
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "flowers.csv")
    ...     _ = path.write_text("length,class\n1.4,setosa\n4.7,versicolor\n")
    ...     data = train.read_shard(path, None)
    >>> data.X.tolist(), data.y.tolist()
    ([[1.4], [4.7]], ['setosa', 'versicolor'])
    """

    __module__ = "pycollective.train"

    X: Any
    y: NDArray[Any]
    weight: Floats
    columns: Sequence[Any]
