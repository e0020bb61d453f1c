"""What estimators and transformers share: a communicator, and a fit that all ranks agree on."""

import contextlib
import copy
import gc
import numbers
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

import pycollective as pc
from pycollective.train._base.consistency import require_same
from pycollective.train._base.pipelines import check_steps, column_transformers
from pycollective.train._base.serial import comm_or_serial

C = TypeVar("C", bound="Collective")


def plain(value: Any) -> Any:
    """Converts a parameter to a plain value that ranks can compare."""
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str | numbers.Real | None):
        return value if value == value else "nan"
    return getattr(value, "__name__", type(value).__name__)


def unit(x: Any) -> str:
    """Returns the unit of an array of quantities, which scikit-learn's conversion drops."""
    return str(getattr(x, "unit", getattr(x, "units", ""))) if isinstance(x, np.ndarray) else ""


def _is_a_rank() -> bool:
    """Whether this process has a communicator that it shares with others."""
    found = (x for x in gc.get_objects() if issubclass(type(x), pc.Communicator))
    return any(getattr(comm, "size", 1) > 1 for comm in found)


class Collective(BaseEstimator):  # type: ignore[misc]
    """A scikit-learn estimator with a `comm` parameter, whose `fit` is collective."""

    comm: pc.Communicator | None
    n_features_in_: int
    feature_names_in_: NDArray[np.object_]
    columns_: Any  # of a loaded model: how its training data was read
    _private_state: tuple[str, ...] = ()  # what a fit sets, beside the public attributes
    _lost_comm = False  # pickling or saving dropped a communicator of several ranks
    _is_template = False  # a fitted ColumnTransformer holds it, unfitted, beside its fitted clone

    @contextlib.contextmanager
    def _restored_on_error(self) -> Iterator[None]:
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _begin_fit(self) -> pc.Communicator:
        """Forgets what `load` said of the earlier fit's data, and returns the communicator."""
        if self.__dict__.pop("_lost_comm", False) and self.comm is None and _is_a_rank():
            raise ValueError(
                f"This {type(self).__name__} lost its communicator when it was pickled or "
                "saved, so each rank would go on with its own rows alone. Call "
                "set_params(comm=comm), or set_params(comm=None) to fit in this process only."
            )
        for name in ("columns_", "_data_layout"):
            self.__dict__.pop(name, None)
        for owner in column_transformers():
            for step in owner.get_params().values():
                if isinstance(step, Collective):
                    step._is_template = True
        return comm_or_serial(self.comm)

    def _settings(self) -> dict[str, Any]:
        """Returns the parameters that must be the same on every rank."""
        return {name: plain(value) for name, value in self.get_params(deep=False).items()}

    def _agree(self, comm: pc.Communicator, more: Mapping[str, Any]) -> None:
        """Raises on every rank if earlier steps, parameters, columns or `more` differ by rank."""
        caller, names = f"{type(self).__name__}.fit", getattr(self, "feature_names_in_", None)
        check_steps(comm, caller)
        settings = {
            "estimator": type(self).__name__,
            **self._settings(),
            "columns": getattr(self, "n_features_in_", None),
            "column names with checksum": names is not None
            and zlib.crc32(ascii([*names]).encode()),
        }
        require_same(comm, caller, {**settings, **more})

    def _own_columns(self, X: Any) -> Any:
        """Takes a loaded model's columns from a table that has more, as `predict` would."""
        if not isinstance(columns := vars(self).get("columns_"), list):
            return X
        if hasattr(X, "iloc") and set(columns) <= set(getattr(X, "columns", ())):
            was_array = isinstance(columns[0], str) and not hasattr(self, "feature_names_in_")
            return X[[*columns]].to_numpy() if was_array else X[[*columns]]
        whole = getattr(columns, "among", [])
        if isinstance(X, np.ndarray) and len(whole) > len(columns) and X.shape[1:] == (len(whole),):
            return X[:, [whole.index(name) for name in columns]]
        return X

    def _stored(self) -> list[str]:
        """Names the attributes that a model file holds."""
        public = [name for name in vars(self) if name.endswith("_") and name != "columns_"]
        return [*public, *self._private_state]

    def _restore(self) -> None:
        """Rebuilds whatever else a fit sets, after the stored attributes have been loaded."""

    def __getstate__(self) -> dict[str, Any]:
        """Drops the communicator of an estimator that is fitted, or is part of a fitted model.

        Any other keeps it, and so cannot be pickled: in another process it would silently fit one
        rank's rows.
        """
        state = dict(super().__getstate__())
        if not (self._is_template or any(name.endswith("_") for name in state)):
            return state
        if getattr(self.comm, "size", 1) > 1:
            state["_lost_comm"] = True
        return {**state, "comm": None}

    def set_params(self: C, **params: Any) -> C:
        """Set parameters, as in scikit-learn.

        A fitted model is pickled without its communicator. To fit it again, give it one here.

        Parameters
        ----------
        **params
            New values, by the names that the constructor takes.

        Returns
        -------
        self
            The estimator.

        Raises
        ------
        ValueError
            If a name is not a parameter.

        Examples
        --------
        >>> import pycollective as pc
        >>> from pycollective import train
        >>> comm = pc.init()
        >>> train.Ridge().set_params(alpha=2.0, comm=comm).alpha
        2.0
        """
        super().set_params(**params)
        if "comm" in params:
            self.__dict__.pop("_lost_comm", None)
        return self

    def __sklearn_clone__(self: C) -> C:
        other: C = super().__sklearn_clone__()
        if self._lost_comm:
            other._lost_comm = True
        return other

    def __copy__(self: C) -> C:
        other = type(self).__new__(type(self))
        other.__dict__.update(vars(self))
        return other

    def __deepcopy__(self: C, memo: dict[int, Any]) -> C:
        other = memo[id(self)] = copy.copy(self)
        other.__dict__.update(copy.deepcopy(vars(self), memo))
        return other
