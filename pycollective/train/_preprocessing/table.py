"""Turns a table of numbers, categories and dates into a matrix for a linear model."""

from collections import Counter
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn import get_config
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils.validation import check_is_fitted, validate_data

import pycollective as pc
from pycollective.train._base.arguments import Floats, check_choice, check_integer
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._preprocessing import table_columns
from pycollective.train._preprocessing.base import Transformer, empty_output
from pycollective.train._preprocessing.table_columns import Coded
from pycollective.train._reading.spellings import MISSING
from pycollective.train._stats.columns import Counts, canonical, moments, value_counts

DATE_PARTS = {"month": "month", "weekday": "day_of_week", "hour": "hour"}  # and pandas' names
FEW_ROWS = 5
GAPS = MISSING - {"none"}  # what `read_shard` takes for missing among words
# Output is dense if it is this narrow, or if this share of its cells can be nonzero.
NARROW, DENSE = 100, 0.1


def _tally(coded: Coded) -> tuple[NDArray[Any], Counts]:
    codes, names = coded
    totals: Counter[str | None] = Counter()
    for name, count in zip(names, np.bincount(codes, minlength=len(names)).tolist(), strict=True):
        totals[name] += count
    totals = +totals
    return np.array([*totals], object), np.array([*totals.values()], np.int64)


class TableEncoder(Transformer):
    """Turn a table of numbers, text and dates into numbers for a linear model or k-means.

    - A number, a boolean or a duration is standardised. A missing one becomes the mean, and a
      column that had any in `fit` gets a second column that marks them.
    - Text or a `category` gets a column of 0 and 1 for each value, of which "missing" is one. Rare
      values share a column. A value that `fit` did not see goes there too, or else gives zeros.
    - A date becomes its time, which is a number; and its month, weekday and hour, which are
      categories. Text such as 2024-03-31 is a date. A time with a zone is taken in UTC.

    `fit` is collective, and `transform` is local. It takes a DataFrame's columns by name, and
    ignores any others. A sparse matrix is imputed and scaled, but not centred.

    Parameters
    ----------
    min_frequency : int or "auto", default="auto"
        A value is rare if fewer rows of all ranks have it. "auto" is 5, or 1% of the rows if that
        is less.
    max_categories : int or None, default=None
        The most output columns for one column of categories. The least frequent values are pooled.
    sparse_output : bool or "auto", default="auto"
        Whether `transform` gives a CSR matrix. "auto" does if the input is sparse, or the output
        has over 100 columns and is nine tenths zeros.
    comm : Communicator or None, default=None
        The ranks whose rows it is fitted to. None means only this process, even under a launcher.

    Attributes
    ----------
    kinds_ : list of str
        For each input column: "number", "category", "date", or "empty" if it had no values and is
        left out.
    mean_, scale_ : ndarray
        What is subtracted from each number and date, and what it is then divided by. Dates are in
        days since 1970.
    categories_ : list of ndarray
        The values that have a column of their own, as text or None, for each column of categories
        and each part of a date.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if `X` had names that are all strings.

    Examples
    --------
    >>> import pandas as pd
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> table = pd.DataFrame({"age": [20, None, 40], "job": ["cook", "pilot", "cook"]})
    >>> encoder = train.TableEncoder(comm=comm).fit(table[comm.shard(3)])
    >>> encoder.get_feature_names_out().tolist()
    ['age', 'age_missing', 'job_cook', 'job_pilot']
    >>> encoder.transform(table).tolist()
    [[-1.0, 0.0, 1.0, 0.0], [0.0, 1.0, 0.0, 1.0], [1.0, 0.0, 1.0, 0.0]]
    """

    __module__ = "pycollective.train"
    _private_state = ("_centred", "_marked", "_pooled")

    def __init__(
        self,
        *,
        min_frequency: int | Literal["auto"] = "auto",
        max_categories: int | None = None,
        sparse_output: bool | Literal["auto"] = "auto",
        comm: pc.Communicator | None = None,
    ) -> None:
        self.min_frequency = min_frequency
        self.max_categories = max_categories
        self.sparse_output = sparse_output
        self.comm = comm

    def _table(self, X: Any, reset: bool) -> Any:
        """Returns `X` as a DataFrame or a CSR matrix, with the columns of the fit."""
        if scipy.sparse.issparse(X):
            options = {"ensure_all_finite": "allow-nan", "ensure_min_samples": 0}
            X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=float, **options)
            return canonical(X)
        table = table_columns.as_frame(X)
        if not reset and hasattr(self, "feature_names_in_") and hasattr(X, "columns"):
            if absent := [name for name in self.feature_names_in_ if name not in table.columns]:
                raise ValueError(f"X has no column {absent[0]!r}, which the training data had.")
            table = table[self.feature_names_in_]
        if not table.shape[1]:
            raise ValueError(f"X has 0 feature(s) (shape={table.shape}): it needs a column.")
        return validate_data(self, table, reset=reset, skip_check_array=True)

    def _split(self, table: Any) -> tuple[Any, list[Coded]]:
        """Returns a matrix of the numbers and times, and the columns of categories."""
        if scipy.sparse.issparse(table):
            if set(self.kinds_) == {"number"}:
                return table, []
            table = pd.DataFrame(table.toarray())
        numbers, categories = [], []
        for kind, (_, column) in zip(self.kinds_, table.items(), strict=True):
            if kind == "number":
                numbers.append(table_columns.as_numbers(column))
            elif kind == "category":
                categories.append(table_columns.as_categories(column))
            elif kind == "date":
                dates = table_columns.as_dates(column)
                times = dates.to_numpy().astype("datetime64[ms]") - np.datetime64(0, "ms")
                numbers.append(times / np.timedelta64(1, "D"))
                parts = (getattr(dates, name) for name in DATE_PARTS.values())
                categories += map(table_columns.as_categories, parts)
        return np.array(numbers).reshape(len(numbers), len(table)).T, categories

    def _learn(self, comm: pc.Communicator, X: Any) -> None:
        def check() -> tuple[Any, list[str]]:
            if self.min_frequency != "auto":
                check_integer("min_frequency", self.min_frequency, 1)
            if self.max_categories is not None:
                check_integer("max_categories", self.max_categories, 1)
            check_choice("sparse_output", self.sparse_output, "auto", True, False)
            if scipy.sparse.issparse(table := self._table(X, reset=True)):
                return table, []
            return table, [table_columns.held(column) for _, column in table.items()]

        table, held = self._checked(comm, X, check)
        everyone, rows = comm.allgather(held), comm.allreduce(table.shape[0])
        self._centred = all(everyone)
        self.kinds_ = ["number"] * self.n_features_in_
        if self._centred:
            columns = zip(table.columns, *everyone, strict=True)
            self.kinds_ = [table_columns.common_kind(name, {*found}) for name, *found in columns]
        numbers, categories = all_or_raise(comm, lambda: self._split(table))

        found = moments(comm, numbers, np.ones(table.shape[0]))
        self.mean_, self.scale_ = found.mean, found.scale()
        self._marked = np.flatnonzero(found.weight < rows)
        self.categories_: list[NDArray[Any]] = []
        self._pooled: list[bool] = []
        counted = value_counts(comm, [*map(_tally, categories)])
        for (_, part), (values, counts) in zip(self._sources(), counted, strict=True):
            own = self._frequent(values, counts, rows, bool(part))
            self.categories_.append(np.array(sorted(own, key=lambda v: (v is None, v)), object))
            self._pooled.append(not part and len(own) < len(values))

    def _sources(self) -> list[tuple[int, str]]:
        """Returns, for each of `categories_`, its input column and which part of a date it is."""
        parts = {"category": ("",), "date": tuple(DATE_PARTS)}
        return [(i, part) for i, kind in enumerate(self.kinds_) for part in parts.get(kind, ())]

    def _frequent(self, values: NDArray[Any], counts: Counts, rows: int, date: bool) -> list[Any]:
        """Returns the values that get a column of their own."""
        if date:  # a missing date is marked beside its time
            present = [value for value in values if value is not None]
            return present if len(present) > 1 else []
        least = min(FEW_ROWS, rows / 100) if self.min_frequency == "auto" else self.min_frequency
        pairs = zip(counts.tolist(), values, strict=True)
        ranked = sorted((-count, v is None, v) for count, v in pairs if count >= least)
        most = self.max_categories
        if most is not None and len(ranked) + (len(ranked) < len(values)) > most:
            ranked = ranked[: most - 1]
        return [value for *_, value in ranked]

    def _scaled(self, numbers: Any) -> tuple[Any, Any]:
        """Returns the numbers imputed and scaled, and the marks of those that were missing."""
        if scipy.sparse.issparse(numbers) and not self._centred:
            scaled, marks = numbers.copy(), numbers.copy()
            marks.data, columns = np.isnan(numbers.data).astype(float), numbers.indices
            scaled.data = np.where(marks.data, self.mean_[columns], numbers.data)
            scaled.data /= self.scale_[columns]
            marks.eliminate_zeros()
            return scaled, marks[:, self._marked]
        values: Floats = numbers.toarray() if scipy.sparse.issparse(numbers) else numbers
        missing = np.isnan(values)
        values = np.where(missing, self.mean_, values) - self.mean_ * self._centred
        return values / self.scale_, missing[:, self._marked].astype(float)

    def _one_hot(self, index: int, coded: Coded) -> Any:
        (codes, names), own, pooled = coded, self.categories_[index], self._pooled[index]
        known = {name: place for place, name in enumerate(own)}
        for name, place in [*known.items()]:  # pandas and spreadsheets read 02134 as 2134
            if name and name[0] == "0" and name.isdecimal():
                known.setdefault(name.lstrip("0") or "0", place)
        if None in known and hasattr(self, "columns_"):  # pandas leaves a file's ? as text
            known = {n: known[None] for n in names if str(n).lower() in GAPS} | known
        places = np.array([known.get(name, len(own)) for name in names])[codes]
        hot = places < len(own) + pooled
        arrays = np.ones(hot.sum()), places[hot], np.append(0, np.cumsum(hot))
        return scipy.sparse.csr_matrix(arrays, (len(codes), len(own) + pooled))

    def _width(self) -> int:
        hot = sum(map(len, self.categories_)) + sum(self._pooled)
        return len(self.mean_) + len(self._marked) + hot

    def _is_sparse(self) -> bool:
        if self.sparse_output != "auto":
            return bool(self.sparse_output)
        config = getattr(self, "_sklearn_output_config", {})
        if config.get("transform", get_config()["transform_output"]) != "default":
            return False
        nonzero = len(self.mean_) + len(self.categories_)
        return not self._centred or self._width() > max(NARROW, nonzero / DENSE)

    def _transform_rows(self, X: Any) -> Any:
        numbers, categories = self._split(self._table(X, reset=False))
        blocks = [*self._scaled(numbers), *(self._one_hot(*pair) for pair in enumerate(categories))]
        if self._is_sparse():
            return scipy.sparse.hstack([*map(scipy.sparse.csr_matrix, blocks)], "csr")
        return np.hstack([b.toarray() if scipy.sparse.issparse(b) else b for b in blocks])

    def _transform_no_rows(self, X: Any) -> Any:
        return empty_output(self._width(), float, self._is_sparse())

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return the names of the output columns: numbers, marks of missing ones, and categories.

        Parameters
        ----------
        input_features : array-like of str, optional
            The input columns' names. The default is `feature_names_in_`, or else x0, x1 and so on.

        Returns
        -------
        ndarray of str
            Such as "age", "age_missing", "job_cook", "job_infrequent" and "hired_month_3".

        Raises
        ------
        NotFittedError
            If the encoder has not been fitted.
        ValueError
            If `input_features` are not the columns of the training data.

        Examples
        --------
        >>> from pycollective import train
        >>> train.TableEncoder().fit([[1, "a"], [2, "b"]]).get_feature_names_out().tolist()
        ['x0', 'x1_a', 'x1_b']
        """
        check_is_fitted(self)
        inputs = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        names = [*inputs[np.isin(self.kinds_, ("number", "date"))]]
        names += [f"{names[i]}_missing" for i in self._marked]
        for (i, part), own, pooled in zip(
            self._sources(), self.categories_, self._pooled, strict=True
        ):
            values = ["missing" if v is None else v for v in own] + ["infrequent"] * pooled
            names += [f"{inputs[i]}_{part}{'_' * bool(part)}{value}" for value in values]
        taken: set[str] = set()
        for i, name in enumerate(names):  # a real value may be spelled "missing"
            while name in taken:
                names[i] = name = f"{name}_"
            taken.add(name)
        return np.array(names, object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.sparse = inputs.categorical = inputs.string = True
        return tags
