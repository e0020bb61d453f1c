"""A model's parameters as one flat vector: on the GPU for CuPy's arrays, and else on the host."""

import contextlib
import itertools
import math
import sys
from collections.abc import Collection, Iterable, ValuesView
from typing import Any

import numpy as np

from pycollective._values.subclasses import require_bare
from pycollective.train._base.arguments import is_cupy

OUR_REFERENCES = 2  # to an array: from our list, and as the argument of sys.getrefcount


def _is_tensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def _dtype_name(param: Any) -> str:
    return str(param.dtype if _is_tensor(param) else param.dtype.name).removeprefix("torch.")


def _check(name: str, param: Any) -> None:
    known = isinstance(param, np.ndarray) or is_cupy(param) or _is_tensor(param)
    if not known or not _dtype_name(param).startswith(("float", "bfloat")):
        given = param.dtype if known else type(param).__name__
        raise TypeError(f"{name} must be a NumPy, CuPy or torch array of floats, not {given}.")
    require_bare(param, f"Averaging {name}")
    if isinstance(param, np.ndarray) and not param.flags.writeable:
        raise ValueError(f"{name} is read-only, but it is to be averaged in place.")
    if _is_tensor(param) and (param.is_meta or str(param.layout) != "torch.strided"):
        raise TypeError(f"{name} must be a dense tensor that holds its values.")


class Parameters:
    """Copies a list of arrays to and from one flat vector."""

    def __init__(self, params: Iterable[Any]) -> None:
        if hasattr(params, "shape"):
            raise TypeError("params must be a list of arrays. For one, pass [array].")
        if hasattr(params, "parameters"):
            raise TypeError("params must be a list of arrays. For a model, pass its parameters().")
        self._params = list(params)
        self._given: Collection[Any] = params if isinstance(params, list | ValuesView) else ()
        if not self._params:
            raise ValueError("params is empty.")
        for i, param in enumerate(self._params):
            _check(f"params[{i}]", param)
        if len({param.device.id if is_cupy(param) else None for param in self._params}) > 1:
            raise ValueError("If any of params is a CuPy array, all must be, on one device.")
        on_gpu = is_cupy(self._params[0])
        self._library: Any = sys.modules["cupy"] if on_gpu else np
        self.device = self._params[0].device if on_gpu else contextlib.nullcontext()

        ends = [0, *itertools.accumulate(math.prod(param.shape) for param in self._params)]
        self._places = list(itertools.starmap(slice, itertools.pairwise(ends)))
        names = self._names = list(map(_dtype_name, self._params))
        self._dtype = np.result_type(np.float32, *{"float64", "float128"}.intersection(names))
        self.shapes = np.array([n for param in self._params for n in (param.ndim, *param.shape)])
        self.description = {
            "CuPy arrays": on_gpu,
            "len(params)": len(names),
            **{f"params[{i}]": f"{names[i]}{list(p.shape)}" for i, p in enumerate(self._params)},
        }

    def track_references(self) -> None:
        """Records which arrays `abandoned` is to check.

        Those are the NumPy arrays that own their memory, and that the caller refers to outside the
        list that it passed. A view or a tensor may be our only handle on memory that is still in
        use.
        """
        self._tracked = [
            i
            for i in range(len(self._params))
            if type(self._params[i]) is np.ndarray
            and self._params[i].base is None
            and sys.getrefcount(self._params[i]) > OUR_REFERENCES + 1
        ]

    def abandoned(self, change: Any) -> list[int]:
        """Returns the arrays that are unchanged in the flat `change`, and that the caller has
        dropped (`w = w - step`) or replaced in what it passed (`p[0] = p[0] - step`)."""
        if type(self._given) is list and sys.getrefcount(self._given) <= OUR_REFERENCES:
            self._given = ()  # it was a temporary, and must not keep the arrays alive
        lost = {i for i in self._tracked if sys.getrefcount(self._params[i]) <= OUR_REFERENCES}
        if len(self._given) == len(self._params):
            given = set(map(id, self._given))
            lost.update(i for i, param in enumerate(self._params) if id(param) not in given)
        return [i for i in sorted(lost) if not change[self._places[i]].any()]

    def zeros(self) -> Any:
        return self._library.zeros(self._places[-1].stop, self._dtype)

    def from_host(self, flat: Any) -> Any:
        return self._library.asarray(flat)

    def read(self, flat: Any) -> Any:
        for param, place in zip(self._params, self._places, strict=True):
            part, values = _pair(flat[place], param)
            part[...] = values
        return flat

    def write(self, flat: Any) -> None:
        """Copies `flat` to the arrays, and rounds it alike so that rounding is no change."""
        for param, place, name in zip(self._params, self._places, self._names, strict=True):
            part, values = _pair(flat[place], param)
            values[...] = part
            if name != self._dtype.name:
                part[...] = values


def _pair(part: Any, param: Any) -> tuple[Any, Any]:
    """Returns both as arrays of one library and shape. torch copies across devices and dtypes."""
    part = part.reshape(tuple(param.shape))
    if _is_tensor(param):
        return sys.modules["torch"].from_numpy(part), param.detach()
    return part, param
