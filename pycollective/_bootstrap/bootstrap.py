"""What a way of starting must offer the ranks that join."""

from typing import Any, Protocol


class Bootstrap(Protocol):
    def exchange(self, info: Any) -> list[Any]:
        """Every rank's info, which holds only what msgpack carries."""

    def addresses(self) -> list[str]:
        """Where other hosts may reach this one. All ranks call it, if there are several hosts."""


class Alone:
    """The bootstrap of a job of one."""

    def exchange(self, info: Any) -> list[Any]:
        return [info]

    def addresses(self) -> list[str]:
        return []
