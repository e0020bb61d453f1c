"""Checks that every rank's rows reach an estimator through the same fitted transformers.

scikit-learn tells an estimator nothing of the pipeline that fits it, so the pipelines are found on
the call stack. Their steps are compared by their attributes, as plain values that need no pickle.
"""

import inspect
import numbers
import re
import sys
import warnings
import zlib
from collections.abc import Iterator, Mapping, Set
from itertools import zip_longest
from types import FrameType
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.consistency import all_or_raise

Leaf = str | NDArray[Any]
Step = tuple[str, str, dict[str, Leaf]]  # its name and class, the remedy, and its attributes

FITS = ("fit", "_fit", "fit_transform", "fit_predict")
# These say how a fit was run or what it saw, and have no part in `transform`.
INCIDENTAL = re.compile(
    r"_?n_(samples|rows|iter|steps|jobs)(_\w*)?|random_state|verbose|copy|memory|comm"
    r"|_stop_words_id|sparse_output_|_fi(t|ll)_dtype"
)
# The attributes that hold a composite's steps. A ColumnTransformer's fitted ones come first.
MEMBERS = ("steps", "transformer_list", "transformers_", "transformers")
COLLECTIVE = ("StandardScaler", "SimpleImputer", "OneHotEncoder", "OrdinalEncoder")


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def column_transformers() -> list[Any]:
    """Returns the ColumnTransformers that are fitting the caller."""
    owners = (f.f_locals.get("self") for f in _frames() if f.f_code.co_name == "fit_transform")
    return [owner for owner in owners if _is(owner, "sklearn.compose", "ColumnTransformer")]


def _warn_of_local_scoring() -> None:
    """Warns if a search or a cross-validation will score the caller by a scikit-learn metric."""
    for frame in _frames():
        scorer = frame.f_locals.get("scorer") if frame.f_code.co_name == "_fit_and_score" else None
        for one in getattr(scorer, "_scorers", {"": scorer}).values():
            metric = getattr(one, "_score_func", None)
            if (getattr(metric, "__module__", None) or "").startswith("sklearn."):
                warnings.warn(
                    f"scoring={one!r} sees only this rank's rows, so each rank gets its own score "
                    "and a search picks different winners. Pass scoring=train.scorer(name, comm).",
                    stacklevel=2,
                )


def _upstream() -> list[tuple[str, Any]] | None:
    """Returns the steps that the caller's rows have been through, or None outside a pipeline."""
    found: dict[int, list[tuple[str, Any]]] = {}
    for frame in _frames():
        owner = frame.f_locals.get("self") if frame.f_code.co_name in FITS else None
        if _is(owner, "sklearn.pipeline", "Pipeline"):
            # Pipeline._fit loops over all but the last step, and this is its loop variable.
            found.setdefault(id(owner), vars(owner)["steps"][: frame.f_locals.get("step_idx", -1)])
        elif _is(owner, "sklearn.compose", "TransformedTargetRegressor"):
            found[id(owner)] = [("transformer", vars(owner).get("transformer_"))]
    return [step for steps in reversed(found.values()) for step in steps] if found else None


def _checksum(value: Any) -> str:
    return f"{zlib.crc32(ascii(value).encode()):x}"


def _leaves(path: str, value: Any, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Leaf]]:
    """Flattens `value` into named arrays and strings, which are the same in any process."""
    if id(value) in above or isinstance(value, pc.Communicator):
        return
    above = (*above, id(value))
    parts: Mapping[Any, Any] = {}
    if isinstance(value, str | bytes | None):
        yield path, ascii(value)
    elif isinstance(value, type) or inspect.isroutine(value) or isinstance(value, np.ufunc):
        yield path, getattr(value, "__qualname__", value.__name__)
        if inspect.ismethod(value):
            parts = {"self": value.__self__}
        elif inspect.isfunction(value):
            parts = {**inspect.getclosurevars(value).nonlocals, "defaults": value.__defaults__}
    elif isinstance(value, np.ndarray | np.generic | int | float):
        if (array := np.asarray(value)).dtype.kind in "biufc":
            yield path, array
        elif array.dtype.names:
            parts = {name: array[name] for name in array.dtype.names}
        elif isinstance(value, int):
            yield path, str(value)
        else:
            parts = {"values": array.ravel().tolist()}
    elif isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):
            yield path, _checksum(list(map(str, value)))
        elif all(isinstance(item, numbers.Real) for item in value):
            array = np.array(value)
            yield path, _checksum(value) if array.dtype.hasobject else array
        else:
            parts = dict(enumerate(value))
    elif isinstance(value, Set):
        parts = {"members": sorted(value, key=str)}
    elif isinstance(value, Mapping):
        keys = sorted(value, key=str)
        parts = {"keys": keys, "values": [value[key] for key in keys]}
    elif scipy.sparse.issparse(value):
        matrix = value.tocsr().sorted_indices()
        parts = {name: getattr(matrix, name) for name in ("shape", "indptr", "indices", "data")}
    elif _is(value, "pandas", "Series") or _is(value, "pandas", "DataFrame"):
        parts = {"axes": [axis.tolist() for axis in value.axes], "values": value.to_numpy()}
    elif _is(value, "torch", "Tensor"):  # its pickle holds an address
        yield path, value.detach().cpu().double().numpy()
    elif hasattr(value, "get_params"):
        yield path, type(value).__name__
        parts = _learned(value)
    else:
        yield path, type(value).__name__
        parts = dict(enumerate(_pickled_parts(value)))
    for name, part in parts.items():
        yield from _leaves(f"{path}.{name}", part, above)


def _pickled_parts(value: Any) -> list[Any]:
    try:
        _, *parts = value.__reduce_ex__(4)
    except Exception:  # such as a lock or a file, which is not learned from rows
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _learned(step: Any) -> dict[str, Any]:
    """Returns the attributes that decide how a step transforms a row."""
    held = getattr(step, "__dict__", {})
    if "best_estimator_" in held:
        return {"best_estimator_": step.best_estimator_}
    if _is(step, "sklearn.feature_selection", "SelectorMixin") and "n_features_in_" in held:
        return {"get_support()": step.get_support()}  # the scores may differ
    unused = [*MEMBERS] if _members(step) else []
    if "cluster_centers_" in held:
        unused += ["labels_", "inertia_"]
    if _is(step, "sklearn.decomposition", "PCA") and not step.whiten:
        unused += ["explained_variance_", "singular_values_", "noise_variance_"]
    learned = {k: v for k, v in held.items() if k not in unused and not INCIDENTAL.fullmatch(k)}
    return {**{f"step {name}": member for name, member in _members(step)}, **learned}


def _members(step: Any) -> list[tuple[str, Any]]:
    """Returns the named steps of a Pipeline, a FeatureUnion or a ColumnTransformer."""
    kinds = [
        ("pipeline", "Pipeline"),
        ("pipeline", "FeatureUnion"),
        ("compose", "ColumnTransformer"),
    ]
    if not any(_is(step, f"sklearn.{module}", name) for module, name in kinds):
        return []
    entries = next(vars(step)[name] for name in MEMBERS if name in vars(step))
    return [(name, member) for name, member, *_ in entries]


def _remedy(step: Any) -> str:
    """Says what to use in place of a step that learned from one rank's rows."""
    name, package = type(step).__name__, type(step).__module__.partition(".")[0]
    if package == "pycollective":
        return f"Give the {name} comm=comm."
    if package == "sklearn" and name in COLLECTIVE:
        use = f"train.{name}(comm=comm), which is fitted to all ranks' rows"
    else:
        use = f"train.FitOnSample({name}(...), comm=comm), which fits it to a sample of all ranks"
    return f"Use {use}; or fit it once, broadcast it, and wrap it in a FrozenEstimator."


def _describe(comm: pc.Communicator, name: str, step: Any) -> Iterator[Step]:
    """Flattens a step. Its inner steps come first, so that an error names the innermost."""
    while _is(step, "sklearn.frozen", "FrozenEstimator"):
        step = step.estimator
    if hasattr(step, "fit_resample"):  # imbalanced-learn's samplers only choose rows
        return
    alike = type(step).__module__.startswith("pycollective.") and step.comm is comm
    learned = {} if alike else _learned(step)  # its own fit compared the ranks
    for inner, member in _members(step):
        yield from _describe(comm, f"{name}__{inner}", member)
        del learned[f"step {inner}"]
    kind = step if isinstance(step, str | None) else type(step).__name__
    leaves = (leaf for key, value in learned.items() for leaf in _leaves(key, value, (id(step),)))
    yield f"{name!r} ({kind})", _remedy(step), dict(leaves)


def _same(first: Leaf | None, other: Leaf | None, least: float) -> bool:
    """Compares two leaves. Non-integers may differ by rounding, as reordered sums do.

    The tolerance is relative to each element of a vector, which often has one for each column, and
    to the greatest element of each row of a matrix; or to `least`, if that is greater.
    """
    if not (isinstance(first, np.ndarray) and isinstance(other, np.ndarray)):
        return type(first) is type(other) and first == other
    if first.shape != other.shape:
        return False
    if np.array_equal(first, other, equal_nan=True):
        return True
    inexact = [x for x in (first, other) if x.dtype.kind in "fc" and (x.round() != x)[x == x].any()]
    if not inexact:
        return False
    share = max(float(np.finfo(x.dtype).eps) for x in inexact) ** 0.75
    size = np.where(np.isfinite(first), np.abs(first), 0)
    size = size.max(axis=-1, keepdims=True) if size.ndim > 1 else size
    return bool(np.isclose(first, other, 0, share * np.maximum(size, least), equal_nan=True).all())


def _difference(first: list[Step], own: list[Step], ranks: str) -> str | None:
    absent: Step = ("no step", "", {})
    for (title, remedy, theirs), (own_title, _, ours) in zip_longest(first, own, fillvalue=absent):
        if title != own_title:
            return f"{ranks} have different pipelines, with {title} and {own_title} in one place."
        for path in sorted({*theirs, *ours}, key=lambda path: (path[0] == "_", path)):
            # The mean of centred columns is nothing but rounding.
            if not _same(theirs.get(path), ours.get(path), least=float(path == "mean_")):
                return (
                    f"the pipeline's step {title} has a different {path.partition('.')[0]} on "
                    f"{ranks}. Each rank fitted it to its own rows, so a column would not mean the "
                    f"same on all. {remedy}"
                )
    return None


def check_steps(comm: pc.Communicator, caller: str) -> None:
    """Raises on every rank if the pipeline steps before the calling estimator differ.

    A rank that calls the estimator without a pipeline, as one without rows may, is not compared.
    """
    if comm.size == 1:
        return
    _warn_of_local_scoring()
    upstream = _upstream()
    inside = comm.allgather(upstream is not None)
    if sum(inside) < 2:
        return
    root = inside.index(True)
    own = all_or_raise(
        comm, lambda: [one for step in upstream or () for one in _describe(comm, *step)]
    )
    first = comm.broadcast(own if comm.rank == root else [], root=root)
    ranks = f"ranks {root} and {comm.rank}"
    difference = None if upstream is None else _difference(first, own, ranks)
    for rank, found in enumerate(comm.allgather(difference)):
        if found:
            raise pc.MismatchError(f"{caller}: {found}", [root, rank])
