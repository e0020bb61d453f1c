"""Starts and ends a job's trace (csrc/base/trace.h), and has its communicators record calls."""

import atexit
import contextlib
import fcntl
import functools
import json
import logging
import math
import os
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from pycollective import _core
from pycollective._bootstrap import cores
from pycollective._bootstrap.bootstrap import Bootstrap
from pycollective._bootstrap.job import Job
from pycollective._core import Connection, Engine, Trace
from pycollective._core.codes import COLLECTIVES
from pycollective._core.polling import ticks
from pycollective._errors import CollectiveError, CollectiveTimeout, PeerError

Class = TypeVar("Class", bound=type)

CLOCK_SAMPLES = 16
FAILING_SECONDS = 2  # that rank 0 waits for other hosts' events once the job has failed

# For each method, the argument that is its value, and for a message the one that names the other
# rank. None stands for the result. The value of any other collective is its first argument.
_VALUES = dict.fromkeys(["broadcast", "scatter", "barrier", "split", "empty", "grow"])
_MESSAGES = {
    "send": ("x", "dest"),
    "isend": ("x", "dest"),
    "sendrecv": ("x", "source"),
    "recv": (None, "source"),
    "irecv": (None, "source"),
    "recv_any": (None, None),
    "probe": (None, None),
}
_TIME = struct.Struct("d")
_log = logging.getLogger("pycollective")


@dataclass
class _Use:
    thread: int  # that joined the job
    communicators: int = 0
    failed: bool = False


_traces: dict[Trace, _Use] = {}
_files: dict[tuple[int, int], int] = {}  # never closed, as that would drop this process's locks


def open_file(path: str) -> tuple[int, bool]:
    """Opens a trace's file, and empties it unless a living process writes to it.

    Returns the descriptor, and whether another process does. Those hold a lock on its second byte.
    """
    if path.endswith(".py"):
        raise OSError("that is the name of a script")
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a regular file")
        if (status.st_dev, status.st_ino) in _files:
            return _files[status.st_dev, status.st_ino], False
    fd, shared = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), False
    status = os.fstat(fd)
    _files[status.st_dev, status.st_ino] = fd
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 1)
    except (BlockingIOError, PermissionError):
        shared = True
    else:
        os.ftruncate(fd, 0)
    fcntl.lockf(fd, fcntl.LOCK_SH, 1, 1)
    return fd, shared


def _take(job: Job, rank: int, dialed: bool) -> Connection:
    for _ in ticks(time.monotonic() + job.settings.join_timeout):
        if taken := job.endpoint.take(rank, _core.FOR_TRACE, job.identity, dialed=dialed):
            taken[1].settimeout(job.settings.join_timeout)
            return taken[1]
    raise CollectiveTimeout(f"rank {rank} had not connected when join_timeout ran out.", [rank])


def _measure_offset(connection: Connection) -> float:
    """What to add to our clock to get rank 0's. Each round trip bounds it from both sides."""
    low, high = -math.inf, math.inf
    for _ in range(CLOCK_SAMPLES):
        before, reply = _core.now(), b""
        connection.sendall(b"?")
        while len(reply) < _TIME.size:
            if not (part := connection.recv(_TIME.size - len(reply))):
                raise ConnectionResetError("it has closed the connection")
            reply += part
        (theirs,) = _TIME.unpack(reply)
        low, high = max(low, theirs - _core.now()), min(high, theirs - before)
    return 0 if low <= 0 <= high else (low + high) / 2


def _tell_time(connection: Connection) -> None:
    for _ in range(CLOCK_SAMPLES):
        connection.recv(1)
        connection.sendall(_TIME.pack(_core.now()))


@contextlib.contextmanager
def _blaming(rank: int) -> Iterator[None]:
    try:
        yield
    except CollectiveError:
        raise
    except OSError as error:
        reason = error.strerror or error
        raise PeerError(
            f"rank {rank} was lost while the trace was starting: {reason}.", [rank]
        ) from error


def start(job: Job, bootstrap: Bootstrap, shown_as: int) -> Trace | None:
    """Returns this rank's trace, in which it has the number `shown_as`. Collective.

    A job that the same threads join later, such as one of torch's groups, shares it.
    """
    if not job.trace_path:
        return None
    rank, thread, file, shared, problem = job.endpoint.rank, threading.get_ident(), -1, False, ""
    earlier = [one for one, use in _traces.items() if use.thread == thread and use.communicators]
    if all(bootstrap.exchange(bool(earlier))):
        return earlier[0]
    if job.hosts[rank] == 0:
        try:
            file, shared = open_file(job.trace_path)
        except OSError as error:
            problem = (
                f"PYCOLLECTIVE_TRACE: cannot write {job.trace_path}: {error.strerror or error}."
            )
    if problem := max(bootstrap.exchange(problem)):
        raise OSError(problem)
    if shared and not job.listener:  # a job of one, in a process that a rank has started
        return None

    with contextlib.ExitStack() as stack:
        collector, sources, offset = Connection(), [], 0.0
        for other, host in enumerate(job.hosts):
            if host and rank == 0:
                with _blaming(other):
                    sources.append(stack.enter_context(_take(job, other, dialed=False)))
                    if host == other:
                        _tell_time(sources[-1])
            elif host and rank == other:
                with _blaming(0):
                    job.endpoint.dial(0, _core.FOR_TRACE, job.identity)
                    collector = stack.enter_context(_take(job, 0, dialed=True))
                    offset = _measure_offset(collector) if host == rank else 0.0
        offset = bootstrap.exchange(offset)[job.hosts[rank]]
        trace = Trace(
            earlier[0].rank if earlier else shown_as,
            offset,
            min(max(job.settings.silence_timeout, 1), 30),
            file,
            os.fsencode(job.trace_path),
            collector,
            sources,
            cores.usable() > job.hosts.count(job.hosts[rank]),
        )
    _traces[trace] = _Use(thread)
    host_name, pid = job.processes[rank]
    _add_metadata(trace, "process_name", name=f"rank {trace.rank} ({host_name}, pid {pid})")
    _add_metadata(trace, "process_sort_index", sort_index=trace.rank)
    trace.flush()
    _log.info("rank %d: tracing to %s, on rank 0's host", rank, job.trace_path)
    return trace


def _add_metadata(trace: Trace, kind: str, **args: object) -> None:
    event = {"ph": "M", "name": kind, "pid": trace.rank, "args": args}
    trace.add(json.dumps(event, separators=(",", ":")).encode())


def attach(trace: Trace, engine: Engine) -> None:
    engine.trace, engine.trace_id = trace, engine.identity % 10**10
    _traces[trace].communicators += 1
    _add_metadata(trace, "communicator", comm=engine.trace_id, rank=engine.rank, size=engine.size)


def detach(engine: Engine, failed: bool) -> None:
    """Writes out the events of a communicator that has closed."""
    trace, engine.trace = engine.trace, None
    if trace is None or (use := _traces.get(trace)) is None:
        return
    use.communicators -= 1
    use.failed |= failed
    trace.flush()
    if not use.communicators and trace.finish(0.05):
        del _traces[trace]


@atexit.register  # on import, so that it runs after the closing at exit
def _finish_all() -> None:
    crashed = _core.exit_status() or hasattr(sys, "last_value")
    for trace, use in list(_traces.items()):
        deadline = time.monotonic() + (FAILING_SECONDS if crashed or use.failed else math.inf)
        while not trace.finish(0.05) and time.monotonic() < deadline:
            pass


os.register_at_fork(after_in_child=_traces.clear)
os.register_at_fork(after_in_child=_files.clear)


@functools.cache
def traced_class(cls: Class) -> Class:
    """Returns a subclass of the communicator whose calls are recorded."""
    methods: dict[str, object] = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    for name in (*COLLECTIVES, *_MESSAGES):
        method = getattr(cls, name)
        if name in _MESSAGES:
            methods[name] = _core.traced(method, False, *_MESSAGES[name])
        else:
            value = _VALUES[name] if name in _VALUES else method.__code__.co_varnames[1]
            methods[name] = _core.traced(method, True, value, None)
    return type(cls.__name__, (cls,), methods)  # type: ignore[return-value]
