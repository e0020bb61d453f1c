"""Saves and loads a fitted model, with what is needed to read data for it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sklearn.pipeline import Pipeline

from pycollective.train._base.arguments import is_text, text_array
from pycollective.train._reading.names import Names
from pycollective.train._storage import archive
from pycollective.train._storage.stored_form import Reader, Unknown, Writer, our_class

VERSION = 2
DAMAGE = (AttributeError, ImportError, LookupError, RecursionError, TypeError, ValueError)


class Saved(NamedTuple):
    """What a model file holds. A field that a file lacks takes its default."""

    estimator: Any  # one of ours, or a Pipeline that ends in one
    columns: Sequence[Any] | None = None  # None: the model was fitted to an array without names
    label: str | int | None = None  # as it was given for the training data
    bare: bool = False  # the columns were the whole of a table, which had no label


def last_step(model: Any) -> Any:
    return last_step(model.steps[-1][1]) if isinstance(model, Pipeline) else model


def save(path: Path, saved: Saved) -> None:
    fields, writer = saved._asdict(), Writer()
    model = last = writer.form("", fields.pop("estimator"))
    while "steps" in last:
        last = last["steps"][-1][1]
    summary = {"estimator": last["class"], "parameters": last["parameters"]}  # for people to read
    header = {**summary, "model": model, **writer.each("", fields)}
    archive.write(path, "model", VERSION, header, writer.arrays)


def _version_1(header: dict[str, Any], arrays: archive.Arrays) -> Saved:
    estimator, described = our_class(header["estimator"])(**header["parameters"]), header["columns"]
    columns: Sequence[Any]
    if "packed" in described:
        columns = Names(arrays.pop("columns").tobytes())
    else:
        columns = range(*described["range"]) if "range" in described else described["list"]
    for attribute, array in arrays.items():
        if attribute in estimator._private_state:
            setattr(estimator, attribute, array)
        elif attribute.endswith("_") and not attribute.startswith("_"):
            setattr(estimator, attribute, array if array.ndim else array.item())
    if "classes_" in arrays and is_text(arrays["classes_"]):
        estimator.classes_ = text_array(arrays["classes_"].tolist())
    estimator._restore()
    return Saved(estimator, columns, header["label"], header.get("bare", False))


def load(path: Path) -> Saved:
    header, arrays = archive.read(path, "model", VERSION)
    try:
        if header["version"] == 1:
            saved = _version_1(header, arrays)
        else:
            forms = {name: header[name] for name in Saved._fields if name in header}
            saved = Saved(**Reader(arrays).each({**forms, "estimator": header["model"]}))
        last = last_step(saved.estimator)
        if absent := [name for name in last._private_state if not hasattr(last, name)]:
            raise KeyError(absent[0])
        return saved
    except Unknown as error:
        raise ValueError(
            f"{path} holds a {error}, which this pycollective lacks. Upgrade it."
        ) from None
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged, or from a later pycollective: {error}") from None
