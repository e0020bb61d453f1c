"""What the reductions of one communicator work with, and keep between calls."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from pycollective._collectives.calls import Call
from pycollective._core import Engine
from pycollective._schedules.selection import Selector
from pycollective._transports.nccl import Nccl
from pycollective._values import _aliases, _wire


@dataclass
class Context:
    engine: Engine
    selector: Selector
    leaders_only: bool  # the ranks are threads, of which one for each process talks to the others
    nccl: Nccl
    plans: dict[int, Any] = field(default_factory=dict)  # of dicts, least recently used first
    plans_made: int = 0

    def clone(self, x: Any) -> Any:
        """A deep copy, made as a peer would receive it; so this also proves that it can be sent."""
        return self.engine.unpack(self.engine.pack(x))

    def operands(self, values: Collection[Any], op: str, depth: int) -> tuple[list[Any], bool]:
        """Clones, of which `op` may change each in place; and whether they might share anything."""
        callbacks: Any = self.engine.callbacks
        encoded = callbacks.encode(values, depth)
        clones, entangled = callbacks.decode(encoded), _wire.is_entangled(encoded)
        return _aliases.separate(clones, op, self.clone) if entangled else clones, entangled

    def keeps_result(self, call: Call) -> bool:
        return call.collective != "reduce" or call.root == self.engine.rank

    def contributors(self, call: Call) -> int:
        return self.engine.rank + 1 if call.collective == "scan" else self.engine.size

    def needs_schedule(self, call: Call) -> bool:
        """Must keys and indices go by a schedule, rather than straight to their owners?"""
        return call.forced or call.collective == "scan" or self.leaders_only

    def collector(self, call: Call) -> int | None:
        """The rank that gets the result, or None for all."""
        return call.root if call.collective == "reduce" else None
