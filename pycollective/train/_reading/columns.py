"""The values of `Shard.columns` that record how to read another file in the same way."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pycollective.train._reading.names import Names


class Kind(NamedTuple):
    """What a table's column holds, and what was learned about how it is written.

    The `spelling` of a number is its decimal mark, if it has separators of thousands. That of a
    date is a `strptime` format, or an order such as "dmy". That of a category is "whole" if 7.0
    is 7, or "codes" if NA is a category.
    """

    type: str  # "number", "category" or "date"
    spelling: str = ""


NUMBER = Kind("number")


class TableColumns(list[Any]):
    """The names or positions of a table's features.

    `kinds` has those that are not plain numbers, and `categories` an Index for each of that kind.
    `among` lists the features with any that were left out, to match a table by position.
    """

    def __init__(
        self,
        names: Iterable[Any] = (),
        kinds: Mapping[Any, Kind] | None = None,
        among: Iterable[Any] = (),
        categories: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__(names)
        self.kinds, self.categories = dict(kinds or {}), dict(categories or {})
        self.among = list(among)

    def without(self, names: Sequence[Any]) -> "TableColumns":
        kept = [name for name in self if name not in names]
        kinds = {name: kind for name, kind in self.kinds.items() if name not in names}
        categories = {name: found for name, found in self.categories.items() if name in kinds}
        return TableColumns(kept, kinds, self.among or self, categories)


class HashedColumns(Sequence[int]):
    """The numbers of 2**bits columns. Only the features in `kept` are hashed, unless it is None."""

    def __init__(self, bits: int, kept: Names | None) -> None:
        self.bits, self.kept = bits, kept

    def __len__(self) -> int:
        return 1 << self.bits

    def __getitem__(self, index: Any) -> Any:
        return range(len(self))[index]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, HashedColumns):
            return (self.bits, self.kept) == (other.bits, other.kept)
        return range(len(self)) == other

    def __repr__(self) -> str:
        return f"<{len(self):,} hashed columns>"
