"""Dicts, which are merged by key."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from types import FunctionType
from typing import Any

from pycollective._core.codes import Op
from pycollective._errors import MismatchError
from pycollective._values import _columns, _keys, attributes, kind

Dict = dict[Any, Any]


def empty_like(x: Dict) -> Dict:
    """Returns an empty dict of the same type, with copies of its attributes."""
    if type(x) is dict:
        return {}
    if type(x) is defaultdict:
        return defaultdict(x.default_factory)
    if type(x) in (Counter, OrderedDict) and not vars(x):
        return type(x)()
    recipe: Any = x.__reduce_ex__(5)  # copy.copy would fill it while it shares our attributes
    empty: Dict = recipe[0](*recipe[1])
    attributes.carry_over(x, empty).clear()
    return empty


def filled(empty: Dict, items: Dict) -> Dict:
    if type(empty) is dict:
        return items
    if isinstance(type(empty).__setitem__, FunctionType):  # which dict.update would go past
        for key, value in items.items():
            empty[key] = value
    else:
        empty.update(items)
    return empty


def keys_differ(key: Any) -> MismatchError:
    return MismatchError(
        f"only some ranks have the key {key!r}. op='mean' needs the same keys on every rank; "
        "otherwise sum, and divide by what you mean."
    )


class Dicts(kind.Kind):
    label = "a dict"

    def claims(self, cls: type) -> bool:
        return issubclass(cls, dict)

    def check(self, x: Dict, op: str, depth: int) -> None:
        _keys.check(x)
        try:
            for key in x:
                kind.check(x[key], op, depth + 1)
        except TypeError as error:
            raise TypeError(f"Under the key {key!r}: {error}") from None

    def combine(self, a: Dict, b: Dict, op: Op) -> Dict:
        if op == "mean" and a.keys() != b.keys():
            raise keys_differ(next(key for key in (*a, *b) if key not in a or key not in b))
        return _columns.merge(a, b, op, kind.combine)

    def apply(self, x: Dict, function: Callable[[Any], Any]) -> Dict:
        for key, value in x.items():
            x[key] = kind.apply(value, function)
        return x

    def narrow(self, mean: Dict, x: Dict) -> Dict:
        for key, value in mean.items():
            if type(value) is not float and key in x:
                mean[key] = kind.narrow(value, x[key])
        return mean

    def split(self, x: Dict, size: int, counts: Any) -> list[Dict]:
        kind.refuse_counts(counts, self.label)
        keys, values, empty = list(x), list(x.values()), empty_like(x)
        return [
            filled(
                empty_like(empty),
                _columns.build(_columns.take(keys, share), _columns.take(values, share)),
            )
            for share in _keys.split_by_owner(keys, size)
        ]


DICTS = Dicts()
kind.register(DICTS)
