"""pc.run, which calls a function on several new processes."""

import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import IO, Any, TypeVar

from pycollective._bootstrap.settings import JOIN_TIMEOUT, SILENCE_TIMEOUT, resolve
from pycollective._comm import lifecycle, process_exit, start
from pycollective._comm.annotations import Transport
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
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> list[T]:
    """Calls `fn(comm, *args)` in several new processes on this host, and returns their results.

    It does not fork, and needs no `__main__` guard. The ranks' output reaches the caller's, and an
    interrupt ends them all.

    Parameters
    ----------
    fn : callable
        The function to call. Its first argument is the rank's `Communicator`. It is sent by
        cloudpickle, so it may be a lambda, a closure or a function from a notebook.
    nprocs : int
        The number of ranks.
    args : tuple, optional
        Further arguments for `fn`. Each rank gets its own copy.
    transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt
        The job's settings, as in `pycollective.init`.

    Returns
    -------
    list
        What `fn` returned on each rank, in rank order. If a rank failed and the others went on
        by `Communicator.shrink`, its result is None.

    Raises
    ------
    TypeError
        If an argument has the wrong type, or `fn`, `args` or a result cannot be pickled.
    ValueError
        If `nprocs` is less than 1, or a setting is bad. The transport cannot be "mpi".
    PeerError
        If a rank's process dies.
    Exception
        The exception of the first rank to fail, with that rank's traceback as its cause.

    Examples
    --------
    >>> import pycollective as pc
    >>> pc.run(lambda comm, x: comm.allreduce(x), nprocs=2, args=(21,))
    [42, 42]
    """
    import cloudpickle

    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    task.check(fn, args, settings)
    size = task.size_of(nprocs)
    if _importing:
        raise RuntimeError(
            "pc.run was called while a rank was importing the module that holds its function. Move "
            "that call into a function, or into the script that you run."
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(writing(tempfile.gettempdir()))
        task_file, *result_files = [
            stack.enter_context(tempfile.TemporaryFile()) for _ in range(size + 1)
        ]
        with task.pickling(), writing(tempfile.gettempdir()):
            cloudpickle.dump((fn, tuple(args), settings, sys.argv), task_file, protocol=5)
        task_file.flush()

        def command(rank: int) -> tuple[list[str], list[int]]:
            fds = [task_file.fileno(), result_files[rank].fileno()]
            return [sys.executable, "-c", _WORKER, *map(str, fds), *map(str, sys.path)], fds

        with Supervisor(size) as supervisor:
            supervisor.start_here(command)
            failed = supervisor.wait()
        outcomes = [_read(file) for file in result_files]
    ends = list(zip(supervisor.ranks, outcomes, strict=True))
    kept = [(rank, outcome) for rank, outcome in ends if not rank.excluded]
    failures = [_failure(*end) for end in kept if end[1] is None or end[1].trace]
    if failed is not None:  # perhaps after its function had returned
        failures.append(
            (
                Blame.KILLED,
                0,
                PeerError(f"rank {failed.number} {failed.exit_reason}.", [failed.number]),
            )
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


def _read(file: IO[bytes]) -> Outcome | None:
    file.seek(0)
    try:
        outcome: Outcome = pickle.load(file)
    except (EOFError, pickle.UnpicklingError):
        return None
    return outcome


def _failure(rank: Rank, outcome: Outcome | None) -> tuple[Blame, float, BaseException]:
    if outcome is not None:
        return outcome.failure()
    what = rank.exit_reason if rank.status else "exited without returning a result"
    error = PeerError(f"rank {rank.number} {what}.", [rank.number])
    return Blame.KILLED if rank.killed else Blame.LOST, rank.ended, error


_importing = False


def work(task_fd: int, result_fd: int) -> None:
    """A rank's main function: loads the task, joins the job, runs it and writes the outcome."""
    import mmap

    global _importing
    os.set_inheritable(result_fd, False)
    pid, rank = os.getpid(), int(os.environ["PYCOLLECTIVE_RANK"])
    try:
        _importing = True
        with mmap.mmap(task_fd, 0, access=mmap.ACCESS_READ) as pickled:
            fn, args, settings, sys.argv = pickle.loads(pickled)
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
    with writing(tempfile.gettempdir()), open(result_fd, "wb") as file:
        pickle.dump(outcome, file, protocol=5)
    sys.exit(outcome.trace is not None)
