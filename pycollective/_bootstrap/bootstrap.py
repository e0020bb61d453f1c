"""What a way of starting must offer the ranks that join."""

from typing import Any, Protocol


class Meeting(Protocol):
    def exchange(self, card: Any) -> list[Any]:
        """Every rank's card, which holds only what msgpack carries."""

    def addresses(self) -> list[str]:
        """Where other hosts may reach this one. All ranks call it, if there are several hosts."""


class Alone:
    """The meeting of a job of one."""

    def exchange(self, card: Any) -> list[Any]:
        return [card]

    def addresses(self) -> list[str]:
        return []
