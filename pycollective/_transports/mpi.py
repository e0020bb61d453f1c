"""Loads mpi4py, and keeps our use of MPI from disturbing the program's own."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from pycollective._core import IDLE_HOOKS, start_watchdog
from pycollective._errors import CollectiveError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

INSTALL_HINT = (
    "Install an MPI, such as the one that pip install mpich brings, and start the job with its "
    "mpirun; or use pycollective run, which needs none."
)

_ours_to_finalize = False
_probing = threading.RLock()
_finalizer: int | None = None  # the thread that is about to finalize, after which no other probes


def load() -> ModuleType:
    """Returns mpi4py's MPI module, initialised."""
    global _ours_to_finalize
    try:
        import mpi4py

        # mpi4py would finalize in a forked child too, which hangs.
        first = "mpi4py.MPI" not in sys.modules and mpi4py.rc.finalize is None
        if first:
            mpi4py.rc.finalize = False
        from mpi4py import MPI

        _ours_to_finalize |= first
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise CollectiveError(f"mpi4py could not load MPI ({reason}). {INSTALL_HINT}") from error
    if MPI.Is_finalized():
        raise CollectiveError("MPI has been finalized, so no communicator can be made from it.")
    if not MPI.Is_initialized():
        MPI.Init_thread()
    return MPI


@contextlib.contextmanager
def limiting_init(join_timeout: float, report_after: float) -> Iterator[None]:
    """Applies join_timeout and the report of a long wait to `load`.

    MPI_Init waits for every rank, and nothing can interrupt it. It must run on the thread that goes
    on to use MPI, so the process ends where it would otherwise raise.
    """
    cause = "A rank has not called pc.init(): it is slow, or it has failed or exited before that."
    report = f"pycollective: after {report_after:g} s, this rank is still waiting in MPI_Init."
    error = "pycollective.CollectiveTimeout: join_timeout ran out in MPI_Init."
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is None, or closed
            sys.stdout.flush()
        stack.callback(os.close, start_watchdog(report_after, f"{report} {cause}\n", 0))
        stack.callback(os.close, start_watchdog(join_timeout, f"{error} {cause}\n", 1))
        yield


def function_address(name: str) -> int:
    """Returns the address of an MPI C function; or 0 if it is hidden, as in a static build."""
    for path in (None, sys.modules["mpi4py.MPI"].__file__):  # as the dynamic linker looked
        if function := getattr(ctypes.CDLL(path), name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


def finalize() -> None:
    """Calls MPI_Finalize at exit, unless the program had loaded MPI itself."""
    if _ours_to_finalize and is_usable():
        load().Finalize()


def is_usable() -> bool:
    from mpi4py import MPI

    return not MPI.Is_finalized()


def is_thread_safe() -> bool:
    """May any thread call MPI? Without a running MPI, nothing forbids it."""
    MPI = sys.modules.get("mpi4py.MPI")
    if MPI is None or not MPI.Is_initialized() or MPI.Is_finalized():
        return True
    return bool(MPI.Query_thread() == MPI.THREAD_MULTIPLE)


def free(comm: "Intracomm") -> None:
    if is_usable():
        with contextlib.suppress(load().Exception):  # it holds a message that nobody received
            comm.Free()


def make_progress() -> None:
    """Moves MPI's pending messages on, and takes none of them."""
    MPI = sys.modules["mpi4py.MPI"]
    with _probing:
        if _finalizer in (None, threading.get_ident()) and not MPI.Is_finalized():
            # On COMM_SELF, MPICH would not look at the network.
            MPI.COMM_WORLD.Iprobe(MPI.COMM_WORLD.rank, 32767)


@functools.cache
def cooperate(before_finalize: Callable[[], None]) -> None:
    """Makes our waits drive MPI's progress, and closes our communicators before MPI_Finalize.

    A peer may need one of the program's pending messages before it can make the call that we wait
    in.
    """

    thread_safe, home = is_thread_safe(), threading.get_ident()

    def at_home() -> None:
        if threading.get_ident() == home and is_usable():
            make_progress()

    IDLE_HOOKS.append(make_progress if thread_safe else at_home)
    os.register_at_fork(after_in_child=IDLE_HOOKS.clear)  # a forked child must stay off MPI
    _precede_finalize(before_finalize)


def _precede_finalize(before_finalize: Callable[[], None]) -> None:
    """Wraps MPI.Finalize, so that our other threads are out of MPI before it begins.

    The standard's hook, an attribute of COMM_SELF, is too late for that: MPICH has turned its locks
    off by then, and crashes if a thread held one. So that hook only serves programs that do not go
    through MPI.Finalize.
    """
    MPI = sys.modules["mpi4py.MPI"]
    original = MPI.Finalize

    def withdraw(*_: object) -> None:
        global _finalizer
        with _probing:
            _finalizer = threading.get_ident()
        before_finalize()

    @functools.wraps(original)
    def withdraw_and_finalize() -> None:
        withdraw()
        original()

    vars(MPI)["Finalize"] = withdraw_and_finalize
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=withdraw), True)
