"""The state of an elastic job, and its last committed copy."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pycollective._comm.communicator import Communicator
from pycollective._core import Engine


class State:
    """The items of the dict that was given to `elastic`, as attributes."""

    __slots__ = ("__commit", "__dict__")

    def __init__(self, commit: Callable[[], None]) -> None:
        self.__commit = commit

    def commit(self) -> None:
        """Keeps a copy of the state to go back to, and admits the newcomers that are waiting.

        Every rank must call it. If the ranks have changed it does not return, and `elastic` calls
        `work` again.
        """
        self.__commit()

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The state has no item {name!r}. It has {list(vars(self))}.")

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...


def check(items: object) -> None:
    if not isinstance(items, Mapping):
        raise TypeError(f"state must be a dict, such as {{'step': 0}}, not {type(items).__name__}.")
    for name in items:
        if not isinstance(name, str):
            raise TypeError(f"The keys of state must be strings, not {name!r}.")
        if hasattr(State, name):
            raise ValueError(f"state cannot have an item named {name!r}, as that is a method.")


def _copy(items: dict[str, Any]) -> dict[str, Any]:
    """A deep copy, which spares the usual small state most of copy.deepcopy's overhead."""
    memo: dict[int, Any] = {}
    return {
        name: value if type(value) in (int, float, str) else copy.deepcopy(value, memo)
        for name, value in items.items()
    }


class Commits:
    """One rank's last committed items. Commits are numbered from 0, which is the initial state."""

    def __init__(self, items: Mapping[str, Any] | None) -> None:
        """A newcomer has no items."""
        self.number, self._items = -1, dict[str, Any]()
        self._sendable: set[tuple[str, type]] = set()  # the names and types that were tried
        if items is not None:
            self.add(dict(items))

    def add(self, items: dict[str, Any]) -> None:
        self._items = _copy(items)
        self.number += 1

    def require_sendable(self, items: dict[str, Any], engine: Engine) -> None:
        """Tries an item whenever it has a new type. Otherwise one that cannot be sent would go
        unnoticed until the ranks change, perhaps hours later, and then end the job."""
        for name, value in items.items():
            if (name, type(value)) in self._sendable:
                continue
            try:
                engine.pack(value)
            except TypeError as error:
                raise TypeError(
                    f"state.{name} could not be given to a newcomer. {error}"
                ) from error
            self._sendable.add((name, type(value)))

    def share(self, comm: Communicator) -> bool:
        """Gives every rank the latest commit that any has. False if none has any. Collective.

        A rank adds a commit only once every rank has reached it, so that step is whole.
        """
        numbers = comm.allgather(self.number)
        if (latest := max(numbers)) < 0:
            return False
        holder = numbers.index(latest)
        self._items = comm.broadcast(self._items if comm.rank == holder else None, root=holder)
        self.number = latest
        return True

    def restore(self, state: State) -> None:
        vars(state).clear()
        vars(state).update(_copy(self._items))
