"""Writes a call's signature as a user would write the call."""

from typing import NamedTuple

from pycollective._collectives.calls import Call, describe_op
from pycollective._core.callbacks import Refusal, SignedCall
from pycollective._core.codes import ROOTED

Record = SignedCall | Refusal | None


class Signature(NamedTuple):
    call: Call
    value: str

    def __str__(self) -> str:
        call, parts = self.call, [self.value] if self.value else []
        if call.collective == "grow":
            return "grow() or state.commit()"
        parts += [describe_op(call.op)] if call.op else []
        parts += [f"root={call.root}"] if call.collective in ROOTED else []
        parts += ["exclusive=True"] if call.exclusive else []
        parts += [f"algorithm={call.algorithm!r}"] if call.algorithm else []
        parts += [f"compress={call.compress!r}"] if call.compress else []
        return f"{call.collective}({', '.join(parts)})"


def read(record: Record) -> Signature | None:
    if not isinstance(record, SignedCall):
        return None
    try:
        return Signature(Call.from_codes(record.codes), record.value)
    except IndexError:  # it is garbled
        return None
