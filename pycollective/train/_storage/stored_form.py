"""Converts a fitted model to JSON and arrays, and back, without pickle.

None, booleans, numbers, text and lists stand for themselves. Any other value is an object whose
"is" says what it is. Loading calls no function that the file names: it makes only this package's
estimators and records, and scikit-learn's transformers, and gives them plain attributes.
"""

import builtins
import importlib
import re
import sys
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_selector
from sklearn.pipeline import Pipeline

from pycollective import train
from pycollective.train._base.collective import Collective
from pycollective.train._reading.names import Names
from pycollective.train._storage.archive import Arrays

PLAIN = (type(None), bool, int, float, str)
BUILT_IN_DTYPES = ("bool", "float", "int", "object", "str")
SPARSE = ("csr_matrix", "csr_array", "csc_matrix", "csc_array")
SKLEARN_MODULE = re.compile(r"sklearn\.[a-z][a-z_]*(\.text)?")
# Their named tuples are stored by fields, and their other classes by attributes and any list items.
RECORD_MODULES = ("pycollective.train._reading.columns",)
OUTPUT_CONFIG = "_sklearn_output_config"  # where set_output keeps its choice


class Unknown(ValueError):
    """The file names something that this installation lacks."""


def our_class(name: Any) -> Any:
    kind = getattr(train, name) if name in train.__all__ else None
    if not (isinstance(kind, type) and issubclass(kind, Collective)):
        raise Unknown(name)
    return kind


def _is_sklearn_transformer(kind: Any) -> bool:
    if not isinstance(kind, type) or not kind.__module__.startswith("sklearn."):
        return False
    transforms = hasattr(kind, "transform") or kind.__name__ == "FrozenEstimator"
    return kind is make_column_selector or (issubclass(kind, BaseEstimator) and transforms)


def _record_class(name: str) -> Any:
    for module in RECORD_MODULES:
        kind = getattr(importlib.import_module(module), name, None)
        if isinstance(kind, type) and kind.__module__ == module:
            return kind
    raise Unknown(name)


def _record(kind: Any, fields: dict[str, Any], items: list[Any] | None) -> Any:
    if issubclass(kind, tuple):
        return kind(**fields)
    made = kind.__new__(kind)
    vars(made).update(fields)
    if items:
        made.extend(items)
    return made


class Writer:
    """Describes values as JSON, and collects their arrays by the path to each."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}

    def each(self, path: str, named: dict[str, Any]) -> dict[str, Any]:
        return {key: self.form(f"{path}.{key}".lstrip("."), item) for key, item in named.items()}

    def _items(self, path: str, items: Any) -> list[Any]:
        return [x if type(x) in PLAIN else self.form(f"{path}.{i}", x) for i, x in enumerate(items)]

    def _member(self, path: str, array: Any) -> str:
        while path in self.arrays or path in ("", "header", "file", "allow_pickle"):
            path += "+"
        self.arrays[path] = array
        return path

    def form(self, path: str, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return value
        if kind is list:
            return self._items(path, value)
        if kind is tuple or kind is set or kind is frozenset:
            return {"is": kind.__name__, "items": self._items(path, value)}
        if kind is dict:
            keys, values = self._items(f"{path}.keys", value), self._items(path, value.values())
            return {"is": "dict", "keys": keys, "items": values}
        if kind is range or kind is slice:
            bounds = value.start, value.stop, value.step
            return {"is": kind.__name__, "items": self._items(path, bounds)}
        if kind is bytes or kind is Names:
            packed = np.frombuffer(value if kind is bytes else value.packed, np.uint8)
            return {"is": kind.__name__.lower(), "member": self._member(path, packed)}
        if kind.__module__ in RECORD_MODULES:
            fields = self.each(path, value._asdict() if hasattr(kind, "_fields") else vars(value))
            items = self._items(path, value) if isinstance(value, list) else None
            return {"is": "record", "class": kind.__name__, "fields": fields, "items": items}
        if form := self._numeric(path, value) or self._estimator(path, value):
            return form
        raise TypeError(
            f"A model file cannot hold {path or 'the model'}, which is a {kind.__name__}. It holds "
            "pycollective's estimators and transformers, and pipelines of them with those of "
            "scikit-learn's transformers that are only arrays and plain values. Use pickle for "
            "others."
        )

    def _numeric(self, path: str, value: Any) -> dict[str, Any] | None:
        pandas = sys.modules.get("pandas")
        if isinstance(value, np.generic) and value.dtype.kind in "biufU" and value.itemsize:
            return {"is": "scalar", "dtype": value.dtype.str, "value": value.item()}
        if type(value) is np.ndarray and value.dtype == object:
            return {"is": "objects", "shape": value.shape, "items": self._items(path, value.flat)}
        if (
            type(value) is np.ndarray or isinstance(value, np.generic)
        ) and not value.dtype.hasobject:
            return {"is": "array", "member": self._member(path, np.asarray(value))}
        if scipy.sparse.issparse(value) and type(value).__name__ in SPARSE:
            arrays = self._items(path, (value.data, value.indices, value.indptr))
            return {"is": type(value).__name__, "shape": [*map(int, value.shape)], "items": arrays}
        if isinstance(value, np.dtype) and not value.names:
            return {"is": "dtype", "value": value.str}
        if isinstance(value, type) and (
            value.__module__ == "numpy" or value.__name__ in BUILT_IN_DTYPES
        ):
            return {"is": "type", "module": value.__module__, "value": value.__name__}
        if isinstance(value, np.random.RandomState):
            return {"is": "RandomState", "items": self._items(path, value.get_state())}
        if pandas and value is pandas.NA:
            return {"is": "NA"}
        if pandas and isinstance(value, pandas.Index):
            return {"is": "Index", "items": self.form(path, value.to_numpy())}
        return None

    def _estimator(self, path: str, value: Any) -> dict[str, Any] | None:
        kind = type(value)
        if kind is Pipeline:
            steps = [[name, self.form(f"{path}.{name}".lstrip("."), s)] for name, s in value.steps]
            return {"is": "pipeline", "steps": steps}
        if isinstance(value, Collective) and getattr(train, kind.__name__, None) is kind:
            parameters = value.get_params(deep=False)
            del parameters["comm"]
            state = {
                n: vars(value)[n] for n in (*value._stored(), OUTPUT_CONFIG) if n in vars(value)
            }
            return {
                "is": "estimator",
                "class": kind.__name__,
                "parameters": self.each(path, parameters),
                "attributes": self.each(path, state),
                "collective": value._lost_comm or getattr(value.comm, "size", 1) > 1,
            }
        if _is_sklearn_transformer(kind) and (module := SKLEARN_MODULE.match(kind.__module__)):
            state = value.__getstate__() if isinstance(value, BaseEstimator) else vars(value)
            where = {"module": module[0], "class": kind.__name__}
            return {"is": "sklearn", **where, "attributes": self.each(path, state)}
        return None


class Reader:
    """Makes values from what `Writer` described."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def each(self, forms: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(form) for name, form in forms.items()}

    def value(self, form: Any) -> Any:
        if type(form) in PLAIN:
            return form
        if isinstance(form, list):
            return [self.value(item) for item in form]
        items, kind = self.value(form.get("items")), form["is"]
        match kind:
            case "tuple" | "set" | "frozenset":
                return getattr(builtins, kind)(items)
            case "range" | "slice":
                return getattr(builtins, kind)(*items)
            case "dict":
                return dict(zip(self.value(form["keys"]), items, strict=True))
            case "bytes" | "names":
                packed = self._arrays[form["member"]].tobytes()
                return Names(packed) if kind == "names" else packed
            case "scalar":
                return np.dtype(form["dtype"]).type(form["value"])
            case "objects":
                return np.fromiter(items, object, len(items)).reshape(form["shape"])
            case "array":
                array = self._arrays[form["member"]]
                return array if array.ndim else array[()]
            case _ if kind in SPARSE:
                matrix = getattr(scipy.sparse, kind)(tuple(items), tuple(form["shape"]))
                matrix.check_format()
                return matrix
            case "dtype":
                return np.dtype(form["value"])
            case "type" if form["module"] == "numpy":
                if issubclass(found := getattr(np, form["value"]), np.generic):
                    return found
            case "type" if form["value"] in BUILT_IN_DTYPES:
                return getattr(builtins, form["value"])
            case "RandomState":
                generator = np.random.RandomState()
                generator.set_state(tuple(items))
                return generator
            case "NA":
                return importlib.import_module("pandas").NA
            case "Index":
                return importlib.import_module("pandas").Index(items)
            case "pipeline":
                return Pipeline([(name, self.value(step)) for name, step in form["steps"]])
            case "record":
                return _record(_record_class(form["class"]), self.each(form["fields"]), items)
            case "estimator" | "sklearn":
                return self._instance(form)
        raise Unknown(kind)

    def _instance(self, form: dict[str, Any]) -> Any:
        name, state = form["class"], self.each(form.get("attributes", {}))
        if form["is"] == "estimator":
            made = our_class(name)(**self.each(form["parameters"]))
            public = [key for key in state if key.endswith("_") and key[0] != "_"]
            stored = [*public, *made._private_state, OUTPUT_CONFIG]
            vars(made).update({key: state[key] for key in stored if key in state})
            if public:  # else it is unfitted, as are the steps given to a ColumnTransformer
                made._restore()
            if form.get("collective"):
                made._lost_comm = True
            return made
        allowed = SKLEARN_MODULE.fullmatch(form["module"])
        kind: Any = allowed and getattr(importlib.import_module(form["module"]), name, None)
        if not kind or not _is_sklearn_transformer(kind):
            raise Unknown(name)
        made = object.__new__(kind)
        # This warns if the file is from another version of scikit-learn.
        made.__setstate__(state) if isinstance(made, BaseEstimator) else vars(made).update(state)
        return made
