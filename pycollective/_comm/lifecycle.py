"""How groups end: by close(), by being forgotten, at exit, or with an uncaught exception."""

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import ModuleType, TracebackType

from pycollective import _core
from pycollective._bootstrap import supervisor_link
from pycollective._comm import exit_status
from pycollective._comm.group import Group
from pycollective._core.polling import ticks
from pycollective._errors import CollectiveError, PeerError
from pycollective._transports import mpi

# How long a failing rank waits for the others to take its messages. Under mpirun it then waits as
# long again for them to raise or exit, since its own end makes mpirun kill them.
LINGER_SECONDS = 2

_open: dict[Group, int] = {}  # to the process that made it
_closing: dict[Group, threading.Thread] = {}
_forgotten: list[Group] = []
_claiming = threading.RLock()
_under_mpi = False
_crashed = _closed_badly = False


def register(group: Group) -> None:
    """From now on the group is sure to be closed."""
    install()
    _reap()
    _open[group] = os.getpid()


@contextlib.contextmanager
def opening(group: Group) -> Iterator[None]:
    """Surrounds the setting up of a group, which is closed if that fails."""
    register(group)
    try:
        yield
    except BaseException as error:
        close([group], error)
        raise


def load_mpi() -> ModuleType:
    install()
    return mpi.load()


def use_mpi(size: int) -> None:
    global _under_mpi
    if size > 1:
        _under_mpi = True
        exit_status.watch()
    mpi.cooperate(_before_finalize, _pump)


def _ours() -> list[Group]:
    """A forked child must not speak for its parent."""
    return [group for group, pid in list(_open.items()) if pid == os.getpid()]


def close(groups: list[Group], cause: BaseException | None = None, exiting: bool = False) -> None:
    """Delivers pending messages, and compares last calls with the other ranks; it does not wait for
    them to close too. With a `cause`, it tells them of that instead."""
    with _claiming:
        groups = [group for group in groups if is_open(group)]
        for group in groups:
            del _open[group]
            _closing[group] = threading.current_thread()
    try:
        _close(groups, cause, exiting)
    finally:
        for group in groups:
            del _closing[group]


def _close(groups: list[Group], cause: BaseException | None, exiting: bool) -> None:
    errors: list[BaseException] = []
    try:
        for group in groups if cause is None else ():
            if group.engine.submit_queue is not None:
                group.submit_queue.wait(but_receives=exiting)
    except BaseException as error:
        errors.append(cause := error)
    unseen = [
        one for group in groups if not group.engine.failed for one in group.submit_queue.unseen()
    ]
    for group in groups:  # all say goodbye first, since ranks may close theirs in another order
        engine = group.engine
        engine.closed = True
        if cause is not None:
            engine.fail(cause)
        elif engine.busy and not engine.failed:
            engine.fail(RuntimeError("the communicator was closed during a call"))
        elif not engine.failed:
            engine.leave()
    for group in groups:
        try:
            _settle(group, exiting)
        except BaseException as error:
            errors.append(error)
            for other in [group] if isinstance(error, CollectiveError) else groups:
                other.engine.fail(error)
        if group.engine.users:
            group.engine.stop()  # for a thread that is still in recv
        if any(not group.engine.users for _ in ticks(time.monotonic() + 2)):
            group.release()
    if errors:
        raise errors[0]
    if unseen and cause is None:
        unseen[0].result()


def is_open(group: Group) -> bool:
    return _open.get(group) == os.getpid()


def descendants(ancestor: Group) -> list[Group]:
    return [group for group in _ours() if ancestor.identity in group.ancestors]


def of_endpoint(endpoint: _core.Endpoint) -> list[Group]:
    """One rank's groups, in a process that may hold other ranks and other jobs."""
    return [group for group in _ours() if group.job.endpoint is endpoint]


def close_all() -> None:
    close(_ours(), exiting=True)


def _awaited(group: Group) -> int:
    return -1 if group.engine.failed else max(group.engine.leave(), group.engine.pump())


def _settle(group: Group, exiting: bool) -> None:
    engine, settings, start = group.engine, group.job.settings, time.monotonic()
    report_at = start + settings.report_after
    for _ in ticks(start + settings.timeout):
        if (awaited := _awaited(group)) < 0:
            break
        if time.monotonic() > report_at:
            report_at = math.inf
            sys.stderr.write(
                f"pycollective: after {settings.report_after:g} s, rank {engine.rank} is still "
                f"waiting in close() for rank {awaited} to make its last call or recv.\n"
            )
    else:
        engine.time_out(awaited)
    if engine.failed and not engine.reported and not engine.was_only_missed():
        # A lost rank is no news after a shrink() without it, nor at exit to our launcher.
        lost = {group.members[rank] for rank in engine.lost_ranks()}
        try:
            engine.raise_fault()
        except PeerError:
            if not (lost and (lost <= group.job.lost or (exiting and group.job.supervised))):
                raise


def forget(group: Group) -> None:
    """For a communicator that is garbage. It cannot wait here, so the rest is left for later."""
    if is_open(group):
        group.engine.closed = True
        if not group.engine.failed:
            group.engine.leave()
        _forgotten.append(group)


def _reap() -> None:
    """Frees the forgotten groups that have nothing left to wait for or to report."""
    with _claiming:
        for group in _forgotten[:]:
            if is_open(group):
                untold = (
                    not group.engine.reported
                    if group.engine.failed
                    else group.submit_queue.unseen()
                )
                if _awaited(group) >= 0 or untold:
                    continue
                del _open[group]
                group.release()
            _forgotten.remove(group)


def _pump() -> None:
    for group in _ours():
        group.engine.pump()


def _is_mpi_in_use_elsewhere() -> bool:
    return any(
        group.mpi_comm is not None and thread.is_alive() and thread != threading.current_thread()
        for group, thread in _closing.copy().items()
    )


def _close_and_report(groups: list[Group]) -> None:
    """MPI_Finalize comes next, so it also waits for what other threads have begun to close."""
    global _closed_badly
    try:
        close(groups, exiting=True)
        for _ in ticks(math.inf):
            if _crashed or not _is_mpi_in_use_elsewhere():
                break
    except (Exception, KeyboardInterrupt) as error:
        _closed_badly = True
        _report_echo(error)
        sys.stderr.write("At exit: " + "".join(traceback.format_exception_only(error)))


def _before_finalize() -> None:
    _close_and_report([group for group in _ours() if group.mpi_comm is not None])


def _report_echo(error: BaseException) -> None:
    if isinstance(error, PeerError):
        supervisor_link.report(supervisor_link.ECHO)


def crash(error: BaseException) -> None:
    """This process is about to end with `error`."""
    global _crashed
    if _crashed or hasattr(sys, "ps1") or sys.flags.inspect:
        return
    _crashed = True
    _report_echo(error)
    for group in _ours():
        group.engine.fail(error)


def _at_exit(pid: int) -> bool:
    """False if the process should end with a failure."""
    if os.getpid() != pid:
        return True
    # The program may have replaced our excepthook. Only an exception that reached the top counts.
    last, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    top = trace.tb_frame if trace and trace.tb_frame.f_back is None else None
    if last is not None and top and top.f_code.co_name in ("<module>", "_run_module_as_main"):
        crash(last)
    if status := exit_status.status:
        _core.IDLE_HOOKS.append(
            functools.partial(_give_up_at, time.monotonic() + LINGER_SECONDS, status)
        )
    _close_and_report(_ours())
    in_mpi = _under_mpi and mpi.is_usable()
    if in_mpi and (status or _crashed or _closed_badly):
        finalize = 0 if _crashed or _closed_badly else mpi.function_address("MPI_Finalize")
        _core.fail_at_exit(status or 1, LINGER_SECONDS, finalize)
    elif _closed_badly:
        _core.fail_at_exit(status or 1, 0, 0)
    else:
        mpi.finalize()
    return not _closed_badly


def _give_up_at(deadline: float, status: int) -> None:
    """Ends the waits of a process that is exiting with a failure, and tells the other ranks."""
    global _crashed
    if time.monotonic() > deadline:
        _crashed = True
        for group in [*_ours(), *_closing.copy()]:
            group.engine.fail(SystemExit(status))


def install() -> None:
    _install_in(os.getpid())


@functools.cache
def _install_in(pid: int) -> None:
    previous = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        previous(kind, error, trace)  # first, so that the cause is printed before its echoes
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
