"""What a rank does as its process ends: it closes its groups, and ends the job if it has failed."""

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
import time
import traceback
from types import ModuleType, TracebackType

from pycollective import _core
from pycollective._bootstrap import supervisor_link
from pycollective._comm import lifecycle
from pycollective._comm.group import Group
from pycollective._core.polling import ticks
from pycollective._errors import Blame
from pycollective._transports import mpi

# Under mpirun, how long a failing rank waits for the others to take its messages, and then again
# for them to raise or exit, since its own end makes mpirun kill them.
LINGER_SECONDS = 2

_under_mpi = _crashed = _close_failed = False


def install() -> None:
    """Hooks into this process's exit. It must come before a group is opened."""
    _install_in(os.getpid())


def load_mpi() -> ModuleType:
    install()
    return mpi.load()


def use_mpi(size: int) -> None:
    """Prepares for the exit of one of `size` ranks that MPI has started."""
    global _under_mpi
    if size > 1:
        _under_mpi = True
        _core.watch_exit_status()
    mpi.cooperate(_before_finalize)


def crash(error: BaseException) -> None:
    """Tells the other ranks that this process is about to end with `error`."""
    global _crashed
    if _crashed or hasattr(sys, "ps1") or sys.flags.inspect:
        return
    _crashed = True
    _report_if_secondary(error)
    for group in lifecycle.open_groups():
        group.engine.fail(error)


def _is_mpi_in_use_elsewhere() -> bool:
    return any(
        group.mpi_comm is not None and thread.is_alive() and thread != threading.current_thread()
        for group, thread in lifecycle.closing_groups().items()
    )


def _close_and_report(groups: list[Group]) -> None:
    """MPI_Finalize comes next, so it also waits for what other threads have begun to close."""
    global _close_failed
    try:
        lifecycle.close(groups, exiting=True)
        for _ in ticks(math.inf):
            if _crashed or not _is_mpi_in_use_elsewhere():
                break
    except (Exception, KeyboardInterrupt) as error:
        _close_failed = True
        _report_if_secondary(error)
        sys.stderr.write("At exit: " + "".join(traceback.format_exception_only(error)))


def _before_finalize() -> None:
    _close_and_report([group for group in lifecycle.open_groups() if group.mpi_comm is not None])


def _report_if_secondary(error: BaseException) -> None:
    if Blame.of(error) == Blame.SECONDARY:
        supervisor_link.report(supervisor_link.SECONDARY)


def _give_up_at(deadline: float, status: int) -> None:
    """Ends the waits of a process that is exiting with a failure, and tells the other ranks."""
    global _crashed
    if time.monotonic() > deadline:
        _crashed = True
        for group in [*lifecycle.open_groups(), *lifecycle.closing_groups()]:
            group.engine.fail(SystemExit(status))


def _at_exit(pid: int) -> bool:
    """False if closing failed, so that the process should end with a failure."""
    if os.getpid() != pid:
        return True
    for stream in (sys.stdout, sys.stderr):  # the launcher may kill us while we wait below
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    # The program may have replaced our excepthook. Only an exception that reached the top counts.
    last, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    top = trace.tb_frame if trace and trace.tb_frame.f_back is None else None
    if last is not None and top and top.f_code.co_name in ("<module>", "_run_module_as_main"):
        crash(last)
    if status := _core.exit_status():
        seconds = LINGER_SECONDS if _under_mpi else supervisor_link.GRACE_SECONDS
        _core.IDLE_HOOKS.append(functools.partial(_give_up_at, time.monotonic() + seconds, status))
    _close_and_report(lifecycle.open_groups())
    if _under_mpi and mpi.is_usable() and (status or _crashed or _close_failed):
        finalize = 0 if _crashed or _close_failed else mpi.function_address("MPI_Finalize")
        _core.fail_at_exit(status or 1, LINGER_SECONDS, finalize)
    elif _close_failed:
        _core.fail_at_exit(status or 1, 0, 0)
    else:
        mpi.finalize()
    return not _close_failed


@functools.cache
def _install_in(pid: int) -> None:
    previous = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        previous(kind, error, trace)  # first, so that the cause is printed before other ranks raise
        if os.getpid() == pid:
            crash(error)

    sys.excepthook = excepthook
    atexit.register(_at_exit, pid)
    if "multiprocessing" in sys.modules:
        import multiprocessing.util

        # Its children leave by os._exit, which skips atexit.
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(
                None, lambda: _at_exit(pid) or os._exit(1), exitpriority=0
            )
