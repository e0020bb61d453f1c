"""Saves and loads a fitted estimator, with what is needed to read data for it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pycollective import train
from pycollective.train._base.arguments import is_text, text_array
from pycollective.train._reading.names import Names
from pycollective.train._storage import archive

VERSION = 1


class Saved(NamedTuple):
    estimator: Any
    columns: Sequence[Any]
    label: str | int | None  # as it was given for the training data
    bare: bool  # the columns were the whole of a table, which had no label


def save(path: Path, saved: Saved) -> None:
    estimator, columns = saved.estimator, saved.columns
    arrays = {name: np.asarray(getattr(estimator, name)) for name in estimator._stored()}
    if "classes_" in arrays and arrays["classes_"].dtype.hasobject:
        arrays["classes_"] = arrays["classes_"].astype(str)
    described: dict[str, Any]
    if isinstance(columns, Names):
        described, arrays["columns"] = {"packed": True}, np.frombuffer(columns.packed, np.uint8)
    elif isinstance(columns, range):
        described = {"range": [columns.start, columns.stop, columns.step]}
    else:
        described = {"list": list(columns)}
    parameters = estimator.get_params(deep=False)
    del parameters["comm"]
    header = {
        "estimator": type(estimator).__name__,
        "parameters": parameters,
        "columns": described,
        "label": saved.label,
        "bare": saved.bare,
    }
    archive.write(path, "model", VERSION, header, arrays)


def load(path: Path) -> Saved:
    header, arrays = archive.read(path, "model", VERSION)
    name = header.get("estimator")
    if name not in train.__all__ or not hasattr(getattr(train, name), "predict"):
        raise ValueError(f"{path} holds a {name}, which this pycollective lacks. Upgrade it.")
    try:
        estimator, described = getattr(train, name)(**header["parameters"]), header["columns"]
        columns: Sequence[Any]
        if "packed" in described:
            columns = Names(arrays.pop("columns").tobytes())
        else:
            columns = range(*described["range"]) if "range" in described else described["list"]
        for attribute, array in arrays.items():
            if attribute.endswith("_") and not attribute.startswith("_"):
                setattr(estimator, attribute, array if array.ndim else array.item())
        if "classes_" in arrays and is_text(arrays["classes_"]):
            estimator.classes_ = text_array(arrays["classes_"].tolist())
        for attribute in estimator._private_state:
            if attribute in arrays or not hasattr(estimator, attribute):
                setattr(estimator, attribute, arrays[attribute])
        return Saved(estimator, columns, header["label"], header.get("bare", False))
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or from a later pycollective: {error}") from None
