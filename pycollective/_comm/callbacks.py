"""Implements the interface of _core/callbacks.py, by which the compiled core calls Python."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pycollective._bootstrap import supervisor_link
from pycollective._bootstrap.job import Job
from pycollective._collectives import alltoall, dispatch
from pycollective._collectives.context import Context
from pycollective._comm import faults
from pycollective._comm.message_future import Notifier
from pycollective._comm.submit_queue import SubmitQueue
from pycollective._core import Plan
from pycollective._core.callbacks import Array, FaultRecord
from pycollective._core.codes import COLLECTIVES, OPS, Fault
from pycollective._diagnostics import report
from pycollective._schedules import selection
from pycollective._schedules.executor import compile_schedule
from pycollective._values import _wire, devices, libraries, numbers
from pycollective._values import out as outs
from pycollective._values.compression import lossless
from pycollective._values.kind import kind_of

if TYPE_CHECKING:
    from mpi4py import MPI


class CoreCallbacks:
    is_on_device = staticmethod(devices.is_array_type)
    exchange_compressed = staticmethod(lossless.exchange)

    def __init__(self, context: Context, job: Job, members: list[int], queue: SubmitQueue) -> None:
        self._context, self._job, self._members = context, job, members
        self.native_comm: MPI.Intracomm | None = None  # if MPI has these ranks and no others
        # Partial functions, which unlike methods cost no Python frame.
        self.reduce = functools.partial(dispatch.reduce, context)
        self.alltoall = functools.partial(alltoall.alltoall, context)
        self.move = functools.partial(dispatch.move, context)
        self.check_message = functools.partial(dispatch.check_message, context)
        self.encode = functools.partial(_wire.encode, job.settings.allow_pickle)
        self.decode = functools.partial(_wire.decode, job.settings.allow_pickle)
        self.watch, self.record_failure = Notifier(context.engine).watch, queue.record_failure

    def to_host(self, x: Any) -> tuple[int, Array] | None:
        library = libraries.library_of(x)
        return (library.code, library.to_host(x)) if library and library.is_plain(x) else None

    def from_host(self, library: int, array: Array) -> Any:
        return libraries.LIBRARIES[library].from_host(array)

    def split(self, x: Any, counts: Any) -> list[Any]:
        return kind_of(x).split(x, len(self._members), counts)

    def store(self, out: Any, result: Any, concatenate: bool) -> Any:
        return outs.join(out, result) if concatenate else outs.fill(out, result)

    def reduce_numbers(self, values: list[Any], op: int) -> Any:
        return numbers.fold(values, OPS[op])

    def plan(self, collective: int, algorithm: int, root: int, size: int) -> Plan:
        selector, name = self._context.selector, selection.NAMES[algorithm]
        return compile_schedule(selector.schedule(COLLECTIVES[collective], name, root, size))

    def start_native(
        self, collective: int, op: int, dtype: int, root: int, blocks: list[Any]
    ) -> Iterator[Any] | None:
        if self.native_comm is None:
            return None
        from pycollective._transports import mpi_native

        return mpi_native.requests(self.native_comm, collective, op, dtype, root, blocks)

    def explain(self, fault: FaultRecord) -> Exception:
        error, members = faults.explain(fault), self._members
        if fault.kind == Fault.SILENT and self._job.supervised:
            # The launcher must not wait for that rank for ever.
            silent = (self._job.names[members[rank]] for rank in error.ranks)
            supervisor_link.report(supervisor_link.SILENT, *silent)
        if renamed := [rank for rank in error.ranks if members[rank] != rank]:
            names = ", ".join(f"{rank} was {members[rank]}" for rank in renamed[:10])
            error.args = (f"{error} (These are this communicator's ranks: in the job, {names}.)",)
        return error

    def report_wait(self) -> bool:
        return report.report_wait(self._job)
