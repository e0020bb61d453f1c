"""A rank's side of a survey (csrc/control/survey.h): its job's roster, and its threads' lines."""

import atexit
import contextlib
import json
import selectors
import threading
from typing import Any

from pycollective import _core
from pycollective._bootstrap.job import Job
from pycollective._core import frames
from pycollective._version import VERSION

# A thread whose innermost frame is in one of these waits for another thread, or for an event loop.
_PARKED = threading.__file__, selectors.__file__

_joined: list[tuple[Job, int]] = []  # with the threads that joined them


def _padded(value: object) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)


def whole(job: Job) -> Job:
    """The largest job that the same thread has joined, if `job` is part of it.

    torch's groups, and accelerated MPI communicators, are jobs of their own.
    """
    own = set(job.processes)
    thread = next((thread for other, thread in _joined if other.endpoint is job.endpoint), None)
    around = [other for other, same in _joined if same == thread and other.endpoint.is_open]
    around = [other for other in around if own.issubset(other.processes)]
    return max(around, key=lambda other: other.endpoint.size, default=job)


def take_part(job: Job) -> None:
    for ended in [one for one in _joined if not one[0].endpoint.is_open]:
        with contextlib.suppress(ValueError):  # another thread has removed it
            _joined.remove(ended)
    _joined.append((job, threading.get_ident()))
    roster = {
        "version": VERSION,
        "job": job.identity,
        "rank": job.endpoint.rank,
        "processes": job.processes,
    }
    _core.answer_surveys(job.endpoint, _padded(roster))


def _describe(line: frames.Line | None, **flags: bool) -> dict[str, Any]:
    return {"line": line and line[:3], **flags}


def _locate() -> bytes:
    origins = frames.origins.copy()
    places = {key: _describe(line, submitted=True) for key, line in origins.items()}
    daemons = {thread.ident for thread in threading.enumerate() if thread.daemon}
    for thread, file, line in _core.thread_lines():
        submitted, parked = thread in origins and line is origins[thread], file in _PARKED
        if line or not parked or thread not in daemons:
            working = not (parked or submitted) and (thread in origins or thread not in daemons)
            places[thread] = _describe(line, submitted=submitted, parked=parked, working=working)
    places.pop(threading.get_ident(), None)
    return _padded({"places": places})


_core.set_locator(_locate)
atexit.register(_core.set_locator, None)  # on import, so that it runs after the closing at exit
