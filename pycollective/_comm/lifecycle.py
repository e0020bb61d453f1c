"""Keeps track of a process's open groups, and closes them: on request, or once they are garbage."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from pycollective import _core
from pycollective._comm.group import Group
from pycollective._core.polling import ticks
from pycollective._errors import CollectiveError, PeerError

_open: dict[Group, int] = {}  # to the process that made it
_closing: dict[Group, threading.Thread] = {}  # to the thread that is closing it
_forgotten: list[Group] = []
_claiming = threading.RLock()


def register(group: Group) -> None:
    """Records a new group, so that it is closed at exit at the latest."""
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


def open_groups() -> list[Group]:
    """Lists this process's open groups. A forked child must not act on its parent's."""
    return [group for group, pid in list(_open.items()) if pid == os.getpid()]


def close(groups: list[Group], cause: BaseException | None = None, exiting: bool = False) -> None:
    """Delivers pending messages, and compares last calls with the other ranks; it does not wait for
    them to close too. With a `cause`, it tells them of that instead."""
    with _claiming:
        groups = [one for group in groups for one in (group, group.successor) if one]
        groups = [group for group in dict.fromkeys(groups) if is_open(group)]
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
    return [group for group in open_groups() if ancestor.identity in group.ancestors]


def of_endpoint(endpoint: _core.Endpoint) -> list[Group]:
    """Lists one rank's groups, in a process that may hold other ranks and other jobs."""
    return [group for group in open_groups() if group.job.endpoint is endpoint]


def closing_groups() -> dict[Group, threading.Thread]:
    """The groups that are in the middle of `close`, and on which threads."""
    return _closing.copy()


def _awaited(group: Group) -> int:
    return -1 if group.engine.failed else max(group.engine.leave(), group.engine.pump())


def _settle(group: Group, exiting: bool) -> None:
    """Waits until the other ranks confirm our last call, and raises a fault not yet reported."""
    engine = group.engine
    with _core.Wait(engine, "close") as wait:
        for _ in ticks(time.monotonic() + group.job.settings.timeout):
            if (awaited := _awaited(group)) < 0:
                break
            wait.on(awaited)
        else:
            engine.time_out(awaited)
    if engine.failed and not engine.reported and not engine.failed_only_after_leaving():
        # A lost rank is no news after a shrink() without it, nor at exit to our launcher.
        lost = {group.members[rank] for rank in engine.lost_ranks()}
        try:
            engine.raise_fault()
        except PeerError:
            if not (lost and (lost <= group.job.lost or (exiting and group.job.supervised))):
                raise


def forget(group: Group) -> None:
    """Starts to close a group whose communicator is garbage. `_reap` finishes, without waiting."""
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
