"""What the collectives of one communicator work with, and keep between calls."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pycollective._collectives import calls
from pycollective._collectives.calls import Call
from pycollective._core import Engine
from pycollective._core.codes import COLLECTIVES, REDUCTIONS, Description
from pycollective._schedules.selection import Selector
from pycollective._transports.nccl import Nccl
from pycollective._values import _aliases, _wire

T = TypeVar("T")


@dataclass
class Context:
    engine: Engine
    selector: Selector
    leaders_only: bool  # the ranks are threads, of which one for each process talks to the others
    nccl: Nccl
    plans: dict[int, Any] = field(default_factory=dict)  # of dicts, least recently used first
    plans_made: int = 0
    # While this is a list, a lossy sum appends what this rank's roundings left out. Over all ranks,
    # those add up to the exact sum less the result.
    rounding_errors: list[Any] | None = None
    _parsed: dict[tuple[Any, ...], tuple[Call, tuple[int, ...]]] = field(default_factory=dict)

    def parse(
        self, collective: int, op: Any, root: Any, options: tuple[Any, Any]
    ) -> tuple[Call, tuple[int, ...]]:
        """Checks a call's op, root, `compress` and `algorithm`. Returns a Call and its codes."""
        compress, algorithm = options
        plain = type(op) is str and type(root) is int and algorithm is compress is None
        if plain and (known := self._parsed.get((collective, op, root))):
            return known
        name = COLLECTIVES[collective]
        op_name = calls.op_name(op) if name in REDUCTIONS else ""
        call = calls.parse(name, op_name, root, algorithm, compress, self.engine.size)
        codes = call.codes()
        if plain:
            self._parsed[collective, op, root] = call, codes
        elif not call.lossy:  # next time the compiled core takes these options by itself
            self.engine.known_options[collective, call.algorithm, call.compress] = codes[3:5]
        return call, codes

    def or_refuse(self, local: Callable[[], T]) -> T:
        """Runs a part of a call that needs no other rank. If that raises, the failure counts as
        a call, so that the ranks stay in step if they all raise, and hear of it otherwise."""
        self.engine.catch_up()
        try:
            return local()
        except Exception as error:
            self.engine.refuse(error)
            raise

    def run(
        self, codes: tuple[int, ...], description: Description | None, body: Callable[[], T]
    ) -> T:
        """Runs `body` as one numbered call. If that raises, the communicator fails."""
        engine = self.engine
        engine.begin(codes, description)
        try:
            result = body()
        except BaseException as error:
            engine.abort(error)
            raise
        engine.end()
        return result

    def clone(self, x: Any) -> Any:
        """A deep copy, made as a peer would receive it; so this also proves that it can be sent."""
        return self.engine.unpack(self.engine.pack(x))

    def operands(self, values: Collection[Any], op: str, depth: int) -> tuple[list[Any], bool]:
        """Returns copies that `op` may change in place, and whether they might share any object."""
        callbacks: Any = self.engine.callbacks
        encoded = callbacks.encode(values, depth)
        clones, entangled = callbacks.decode(encoded), _wire.is_entangled(encoded)
        return _aliases.separate(clones, op, self.clone) if entangled else clones, entangled

    def keeps_result(self, call: Call) -> bool:
        if call.exclusive:
            return self.engine.rank > 0
        return call.collective != "reduce" or call.root == self.engine.rank

    def contributors(self, call: Call) -> int:
        if call.collective != "scan":
            return self.engine.size
        return self.engine.rank if call.exclusive else self.engine.rank + 1

    def needs_schedule(self, call: Call, short: bool = False) -> bool:
        """Should keys and indices go by a schedule, rather than straight to their owners? All ranks
        must agree on `short`, which says that the network's latency costs more than the merging."""
        if call.forced or call.collective == "scan" or self.leaders_only:
            return True
        selector = self.selector
        return (
            short
            and call.collective == "allreduce"
            and selector.transport == "network"
            and selector.teams_for(in_order=True) == selector.teams
        )

    def collector(self, call: Call) -> int | None:
        """Returns the rank that gets the result, or None if all do."""
        return call.root if call.collective == "reduce" else None
