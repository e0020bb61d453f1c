"""Compiles a schedule for the C executor, or runs it here on Python values."""

from collections.abc import Callable, Sequence
from typing import Any

from pycollective._core import Engine, PackedValue, Plan
from pycollective._core.codes import Action, Bundle
from pycollective._schedules.schedule import Schedule, slice_bytes


def compile_schedule(schedule: Schedule) -> Plan:
    # Sends go first: a receive may copy for a while, and the peer should be doing the same.
    rounds = [
        sorted(steps, key=lambda step: bool(step.action)) for steps in schedule.rounds if steps
    ]
    code: list[int] = []
    for steps in rounds:
        code.append(len(steps))
        for action, peer, blocks in steps:
            code += (action, peer, len(blocks), *blocks)
    return Plan(
        code,
        schedule.blocks,
        max(map(len, rounds), default=0),
        max((sum(1 + len(step.blocks) for step in steps) for steps in rounds), default=0),
        schedule.slice or slice_bytes(schedule.blocks),
        schedule.algorithm,
        schedule.owners,
        schedule.team_root,
        schedule.in_step,
    )


def run_on_values(
    engine: Engine, schedule: Schedule, held: dict[int, Any], combine: Callable[[Any, Any], Any]
) -> dict[int, Any]:
    """Runs a schedule on `held`, the values by block, and returns it updated. Every rank holds the
    same blocks, and the schedule's other blocks are left out. `combine` may change its operands."""
    engine.use_algorithm(schedule.algorithm)
    for steps in schedule.rounds:
        moves = [(step, [block for block in step.blocks if block in held]) for step in steps]
        sends = [
            (step.peer, _pack(engine, [held[block] for block in blocks]))
            for step, blocks in moves
            if blocks and step.action == Action.SEND
        ]
        receives = [(step, blocks) for step, blocks in moves if blocks and step.action]
        if not sends and not receives:
            continue
        packed_values = engine.exchange(sends, [step.peer for step, _ in receives])
        for (step, blocks), packed in zip(receives, packed_values, strict=True):
            values = engine.unpack(packed)
            for block, value in zip(blocks, values if len(blocks) > 1 else [values], strict=True):
                if step.action == Action.REDUCE_LEFT:
                    value = combine(value, held[block])
                elif step.action == Action.REDUCE_RIGHT:
                    value = combine(held[block], value)
                held[block] = value
    return held


def _pack(engine: Engine, values: list[Any]) -> PackedValue:
    return engine.pack(values[0] if len(values) == 1 else Bundle(values))


def transpose(engine: Engine, packed_values: Sequence[PackedValue]) -> list[PackedValue]:
    """Sends packed value i to rank i, and returns those that came here, by source."""
    rank, size = engine.rank, engine.size
    sends = [(peer % size, packed_values[peer % size]) for peer in range(rank + 1, rank + size)]
    received = engine.exchange(sends, [peer for peer in range(size) if peer != rank])
    received.insert(rank, packed_values[rank])
    return received


def alltoall(engine: Engine, items: Sequence[Any]) -> list[Any]:
    """As `transpose`, for values. This rank's own item is not copied."""
    own = engine.rank
    packed_values = [engine.pack(None if peer == own else item) for peer, item in enumerate(items)]
    values = [engine.unpack(packed) for packed in transpose(engine, packed_values)]
    values[own] = items[own]
    return values


def shift(engine: Engine, value: Any) -> Any:
    """Sends a value to the next rank, and returns that of the rank before, or None on rank 0."""
    rank = engine.rank
    sends = [(rank + 1, engine.pack(value))] if rank + 1 < engine.size else []
    received = engine.exchange(sends, [rank - 1] if rank else [])
    return engine.unpack(received[0]) if rank else None


def gather(engine: Engine, value: Any, root: int | None) -> list[Any]:
    """Returns every rank's value on `root`, or on all if that is None. Our own is not copied."""
    if root is None:
        return engine.allgather(value, keep_own=True)
    if engine.rank != root:
        return engine.exchange([(root, engine.pack(value))], [])
    sources = [peer for peer in range(engine.size) if peer != root]
    values = [engine.unpack(packed) for packed in engine.exchange([], sources)]
    values.insert(root, value)
    return values
