"""A stand-in for the little of CuPy that KMeans uses. NumPy does the arithmetic, but as with CuPy
an array neither turns into NumPy's unasked nor mixes with one. It shows nothing of a real GPU."""

import contextlib
import types

import numpy as np


def _inside(x):
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type numpy.ndarray")
    return tuple(map(_inside, x)) if isinstance(x, tuple) else getattr(x, "_array", x)


def _on_device(function):
    def call(*args, **options):
        result = function(*map(_inside, args), **options)
        return None if result is None else ndarray(result)

    return call


class ndarray:
    __array_ufunc__ = None
    device = contextlib.nullcontext()

    def __init__(self, array):
        self._array = array = np.asarray(array)
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __len__(self):
        return len(self._array)

    def __int__(self):
        return int(self._array)

    def __bool__(self):
        return bool(self._array)

    def get(self):
        return self._array.copy()

    T = property(lambda self: ndarray(self._array.T))


_OPERATORS = ("getitem", "setitem", "add", "iadd", "sub", "mul", "rmul", "matmul", "eq", "ne", "gt")
for _name in ("all", "argmin", "astype", "sum", *(f"__{name}__" for name in _OPERATORS)):
    setattr(ndarray, _name, _on_device(getattr(np.ndarray, _name)))


def module():
    cupy = types.ModuleType("cupy")
    cupy.ndarray = ndarray
    cupy.asarray = lambda x, dtype=None, blocking=False: ndarray(
        np.array(getattr(x, "_array", x), dtype)
    )
    for name in (
        "arange",
        "ascontiguousarray",
        "empty",
        "full",
        "isfinite",
        "maximum",
        "sqrt",
        "zeros",
    ):
        setattr(cupy, name, _on_device(getattr(np, name)))
    return cupy
