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
    labelled: bool = True  # False: the labels are not wanted, and need not be there
    text_labels: bool = False  # True: a table's labels stay text even if all look like numbers
    header: bool | None = None
    # These two are for `columns` without labels, where a table's are matched by position.
    has_label: bool = False  # True: `label` refers to this file, not to the training file
    bare: bool = False  # True: `columns` were the whole of a table, which had no label


@dataclass(frozen=True)
class Shard:
    """One rank's rows."""

    X: Any  # float64: an array from a table, else a CSR matrix
    y: NDArray[Any]  # float64, or text
    weight: Floats  # ones, where the format has no weights
    columns: Sequence[Any]  # what each column of X is called in the file; the same on every rank
