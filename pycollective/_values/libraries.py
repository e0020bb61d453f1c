"""Converts other libraries' arrays to and from NumPy's.

A library is imported only when a peer sends one of its arrays: a program that holds one has
imported it already.
"""

import functools
import importlib
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class ArrayLayout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Library:
    """The conversions for one array library, such as torch or CuPy."""

    code: int  # on the wire; NumPy's is 0

    def claims(self, cls: type) -> bool:
        raise NotImplementedError

    def is_plain(self, x: Any) -> bool:
        """Is `x` no more than its elements? If not, it can only be sent by pickle."""
        raise NotImplementedError

    def layout(self, x: Any) -> ArrayLayout:
        raise NotImplementedError

    def to_host(self, x: Any) -> Array:
        """Returns a NumPy view of `x` if there can be one, and else a copy."""
        raise NotImplementedError

    def from_host(self, array: Array, like: Any = None) -> Any:
        """Converts `array`, perhaps sharing it, on the device of `like` or else the current one."""
        raise NotImplementedError

    def compact(self, view: Any) -> Any:
        """Returns `view` in a form whose pickle holds only its own elements."""
        return view

    def check_out(self, out: Any) -> None:
        """Raises unless `out` can be written to."""

    def assign(self, out: Any, array: Array) -> None:
        raise NotImplementedError


LIBRARIES: dict[int, Library] = {}


def register(library: Library) -> None:
    LIBRARIES[library.code] = library


@functools.lru_cache(maxsize=256)
def library_for(cls: type) -> Library | None:
    return next((library for library in LIBRARIES.values() if library.claims(cls)), None)


def library_of(x: object) -> Library | None:
    cls: type = type(x)
    return library_for(cls)


def load(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {module}: pip install {package}", name=module
        ) from None


def layout(x: Any) -> ArrayLayout | Array:
    library = library_of(x)
    return x if library is None else library.layout(x)


def to_host(x: Any) -> Any:
    """Converts another library's array to NumPy's, and returns any other value as it is."""
    library = library_of(x)
    return x if library is None else library.to_host(x)


def like(x: Any, array: Any) -> Any:
    """Converts a NumPy array of our own to the library and the device of `x`."""
    library = library_of(x)
    return array if library is None else library.from_host(array, x)
