"""What the compiled core calls back for: schedules, serialising, unusual values, error messages."""

import functools
from typing import Any

from pycollective._bootstrap import supervisor_link
from pycollective._bootstrap.job import Job
from pycollective._comm import faults
from pycollective._core import Plan
from pycollective._core.codes import COLLECTIVES, OPS
from pycollective._errors import CollectiveError
from pycollective._schedules import selection
from pycollective._schedules.executor import compile_schedule
from pycollective._values import _wire, devices, libraries, numbers, out, views
from pycollective._values.compression import lossless
from pycollective._values.kind import kind_of


class CoreCallbacks:
    report_wait = staticmethod(faults.report_wait)
    fill = staticmethod(out.fill)
    join = staticmethod(out.join)
    exchange_compressed = staticmethod(lossless.exchange)
    view = staticmethod(out.view)
    take_views = staticmethod(views.take)
    restore_views = staticmethod(views.restore)
    on_device = staticmethod(devices.is_array_type)
    library_for = staticmethod(libraries.library_for)
    libraries = libraries.LIBRARIES
    DeviceHeader = devices.DeviceHeader

    def __init__(self, selector: selection.Selector, job: Job, members: list[int]) -> None:
        self._selector, self._job, self._members = selector, job, members
        allow_pickle = job.settings.allow_pickle
        self.encode = functools.partial(_wire.encode, allow_pickle)
        self.decode = functools.partial(_wire.decode, allow_pickle)

    def explain(self, kind: str, *fault: Any) -> CollectiveError:
        error = faults.explain(kind, *fault)
        if kind == "silent" and self._job.supervised:  # the launcher must not wait for it for ever
            supervisor_link.report(supervisor_link.SILENT, *(self._members[r] for r in error.ranks))
        if renamed := [rank for rank in error.ranks if self._members[rank] != rank]:
            names = ", ".join(f"{rank} was {self._members[rank]}" for rank in renamed[:10])
            error.args = (f"{error} (These are this communicator's ranks: in the job, {names}.)",)
        return error

    def plan(self, collective: int, algorithm: int, root: int, size: int) -> Plan:
        name = selection.NAMES[algorithm]
        return compile_schedule(self._selector.schedule(COLLECTIVES[collective], name, root, size))

    def split(self, x: Any, counts: Any) -> list[Any]:
        return kind_of(x).split(x, self._selector.size, counts)

    def fold_numbers(self, values: list[Any], op: int) -> Any:
        return numbers.fold(values, OPS[op])
