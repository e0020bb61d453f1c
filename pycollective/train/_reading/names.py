"""Stores millions of feature names without a Python object for each."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def decode(text: bytes) -> str:
    """Decodes a name or a line as UTF-8, or as Windows-1252 if it is not valid UTF-8.

    A cell is too short for charset-normalizer, which misreads ones such as "°C" and "£5".
    """
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252", "backslashreplace")


class Names(Sequence[str]):
    """A read-only list of strings. `packed` has a NUL after each."""

    def __init__(self, packed: bytes) -> None:
        self.packed, self._count = packed, packed.count(0)

    @classmethod
    def of(cls, names: Iterable[Any]) -> "Names":
        if isinstance(names, cls):
            return names
        return cls("".join(f"{name}\0" for name in names).encode())

    @functools.cached_property
    def _ends(self) -> NDArray[np.intp]:
        return np.flatnonzero(np.frombuffer(self.packed, np.uint8) == 0)

    def where(self, mask: NDArray[np.bool_]) -> "Names":
        kept = np.repeat(mask, np.diff(self._ends, prepend=-1))
        return Names(np.frombuffer(self.packed, np.uint8)[kept].tobytes())

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        place = range(self._count)[index]
        if isinstance(place, range):
            return [self[i] for i in place]
        return decode(self.packed[self._ends[place - 1] + 1 if place else 0 : self._ends[place]])

    def __iter__(self) -> Iterator[str]:
        start = 0
        while (end := self.packed.find(0, start)) >= 0:
            yield decode(self.packed[start:end])
            start = end + 1

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Names):
            return self.packed == other.packed
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __repr__(self) -> str:
        first = ", ".join(map(repr, self[:5]))
        return f"<{self._count:,} names: {first}{', ...' * (self._count > 5)}>"
