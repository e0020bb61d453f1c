"""pc.run: a function on several fresh processes."""

import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import IO, Any, TypeVar

from pycollective._bootstrap.settings import JOIN_TIMEOUT, SILENCE_TIMEOUT, resolve
from pycollective._comm import lifecycle, process_exit, start
from pycollective._errors import Blame, PeerError, root_cause, writing
from pycollective._launch import task
from pycollective._launch.supervisor import Rank, Supervisor
from pycollective._launch.task import Outcome

T = TypeVar("T")

# The caller's sys.path comes first, since that may be where the package itself is.
_WORKER = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from pycollective._launch.function import work; work(*map(int, sys.argv[1:3]))"
)


def run(
    fn: Callable[..., T],
    nprocs: int,
    args: Sequence[Any] = (),
    *,
    transport: str = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
) -> list[T]:
    """Calls fn(comm, *args) in `nprocs` fresh processes, and returns the results in rank order.

    `fn` may be a lambda, a closure or a function from a notebook. If a rank fails, this raises its
    exception; but if the others go on by shrink(), its result is None. The keywords are `init`'s.
    """
    import cloudpickle

    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle)
    task.check(fn, args, settings)
    size = task.size_of(nprocs)
    if _importing:
        raise RuntimeError(
            "pc.run was called while a rank was importing the module that holds its function. Move "
            "that call into a function, or into the script that you run."
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(writing(tempfile.gettempdir()))
        order, *answers = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(size + 1)]
        with task.pickling(), writing(tempfile.gettempdir()):
            cloudpickle.dump((fn, tuple(args), settings, sys.argv), order, protocol=5)
        order.flush()

        def command(rank: int) -> tuple[list[str], list[int]]:
            fds = [order.fileno(), answers[rank].fileno()]
            return [sys.executable, "-c", _WORKER, *map(str, fds), *map(str, sys.path)], fds

        with Supervisor(size) as supervisor:
            supervisor.start_here(command)
            failed = supervisor.wait()
        outcomes = [_read(answer) for answer in answers]
    ends = list(zip(supervisor.ranks, outcomes, strict=True))
    kept = [(rank, outcome) for rank, outcome in ends if not rank.written_off]
    failures = [_failure(*end) for end in kept if end[1] is None or end[1].trace]
    if failed is not None:  # perhaps after its function had returned
        failures.append(
            (Blame.KILLED, 0, PeerError(f"rank {failed.number} {failed.fate}.", [failed.number]))
        )
    if (error := root_cause(failures)) is not None:
        raise error
    results: list[Any] = []
    for rank, outcome in ends:
        results.append(pickle.loads(outcome.pickled) if outcome and not outcome.trace else None)
        if outcome is None or outcome.trace:
            cause = f", which raised:\n{outcome.trace}" if outcome else ".\n"
            sys.stderr.write(f"pycollective: the job went on without rank {rank.number}{cause}")
    return results


def _read(answer: IO[bytes]) -> Outcome | None:
    answer.seek(0)
    try:
        outcome: Outcome = pickle.load(answer)
    except (EOFError, pickle.UnpicklingError):
        return None
    return outcome


def _failure(rank: Rank, outcome: Outcome | None) -> tuple[Blame, float, BaseException]:
    if outcome is not None:
        return outcome.failure()
    what = rank.fate if rank.status else "exited without returning a result"
    error = PeerError(f"rank {rank.number} {what}.", [rank.number])
    return Blame.KILLED if rank.killed else Blame.LOST, rank.ended, error


_importing = False


def work(task_fd: int, answer_fd: int) -> None:
    """The whole life of one rank."""
    import mmap

    global _importing
    os.set_inheritable(answer_fd, False)
    pid, rank = os.getpid(), int(os.environ["PYCOLLECTIVE_RANK"])
    try:
        _importing = True
        with mmap.mmap(task_fd, 0, access=mmap.ACCESS_READ) as order:
            fn, args, settings, sys.argv = pickle.loads(order)
        _importing = False
        os.close(task_fd)
        comm = start.init_with(settings)
        outcome = Outcome.returned(rank, fn(comm, *args))
        lifecycle.close(lifecycle.open_groups(), exiting=True)
    except BaseException as error:
        if os.getpid() != pid:
            raise
        outcome = Outcome.raised(rank, error)
        process_exit.crash(error)
    with writing(tempfile.gettempdir()), open(answer_fd, "wb") as answer:
        pickle.dump(outcome, answer, protocol=5)
    sys.exit(outcome.trace is not None)
