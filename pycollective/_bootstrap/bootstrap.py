"""The interface by which starting ranks exchange peer info, before they have a communicator."""

from typing import Any, Protocol


class Bootstrap(Protocol):
    def exchange(self, info: Any) -> list[Any]:
        """Allgathers `info`, which may hold only what msgpack can carry."""

    def addresses(self) -> list[str]:
        """Returns addresses at which other hosts may reach this one. Collective, if hosts are
        several."""


class Alone:
    """The bootstrap of a job of one."""

    def exchange(self, info: Any) -> list[Any]:
        return [info]

    def addresses(self) -> list[str]:
        return []
