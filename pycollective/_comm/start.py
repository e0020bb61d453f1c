"""The ways to join a job and get its communicator: init, from_mpi and connect."""

import contextlib
import contextvars
import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pycollective._bootstrap import job, launchers, supervisor_link
from pycollective._bootstrap.bootstrap import Alone, Bootstrap
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.mpi_bootstrap import MpiBootstrap
from pycollective._bootstrap.relays import RelayedRendezvous
from pycollective._bootstrap.settings import JOIN_TIMEOUT, SILENCE_TIMEOUT, Settings, resolve
from pycollective._bootstrap.token import default_token, key_of
from pycollective._collectives import calls
from pycollective._comm import lifecycle, process_exit
from pycollective._comm.annotations import Transport
from pycollective._comm.communicator import Communicator
from pycollective._comm.group import Group
from pycollective._core import Endpoint, watch_exit_status
from pycollective._diagnostics import answering, tracing
from pycollective._errors import CollectiveError
from pycollective._transports import mpi, mpi_transport

if TYPE_CHECKING:
    from mpi4py import MPI

_log = logging.getLogger("pycollective")
_world: Communicator | None = None

# The ranks that run in this process as tasks of Spark, Ray or Dask. The value says whether the rank
# has the process to itself.
_worker_ranks: dict[Communicator, bool] = {}
_worker_rank: contextvars.ContextVar[Communicator] = contextvars.ContextVar("pycollective rank")


def init(
    *,
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> Communicator:
    """Joins the job that this process belongs to, and returns its communicator.

    The job may have been started by `pycollective run`, mpirun, srun, torchrun or `run`. Under
    plain `python` it has one rank, so one script serves a laptop and a cluster. Called again, this
    returns the same communicator and ignores its arguments, until that communicator is closed.

    Each keyword but `allow_pickle`, if left at its default, is read from an environment variable:
    `PYCOLLECTIVE_TRANSPORT`, `PYCOLLECTIVE_TIMEOUT` and so on.

    Parameters
    ----------
    transport : {"auto", "shm", "tcp", "mpi"}, default "auto"
        How data travels. "auto" uses shared memory within a host. Between hosts it uses MPI if
        the job was started under MPI, and otherwise TCP.
    timeout : float, optional
        The seconds that one call may wait for other ranks. By default a slow rank is waited for
        without limit, and a dead one is still noticed.
    join_timeout : float, default 300
        The seconds for all ranks to join, or to call `Communicator.shrink`.
    silence_timeout : float, default 30
        The seconds without a heartbeat after which a rank counts as failed.
    allow_pickle : bool, default True
        If False, only values that need no pickle are sent or accepted.
    encrypt : bool, default True
        Whether our own connections between hosts use TLS. Turn it off only on a network that you
        trust. All ranks must agree.

    Returns
    -------
    Communicator
        The communicator of all the job's ranks.

    Raises
    ------
    ValueError
        If a setting is unknown or out of range.
    CollectiveTimeout
        If a rank has not joined within `join_timeout`.
    CollectiveError
        If the job cannot be joined for another reason.

    Examples
    --------
    On rank 0 of 2 ranks:

    >>> import pycollective as pc
    >>> comm = pc.init()
    >>> comm.allreduce(comm.rank + 1)
    3
    """
    global _world
    if worker_ranks := _worker_ranks.copy():
        return _own_rank(worker_ranks)
    if _world is None or _world._engine.closed:
        _world = join_launch(
            resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
        )
    return _world


def init_with(settings: Settings) -> Communicator:
    global _world
    _world = join_launch(settings)
    return _world


@contextlib.contextmanager
def hosting(comm: Communicator, exclusive: bool) -> Iterator[None]:
    """Makes `init` return `comm` within the block: in this thread, or if `exclusive` in all."""
    _worker_ranks[comm], before = exclusive, _worker_rank.set(comm)
    try:
        yield
    finally:
        _worker_rank.reset(before)
        del _worker_ranks[comm]


def _own_rank(worker_ranks: dict[Communicator, bool]) -> Communicator:
    if (comm := _worker_rank.get(None)) in worker_ranks:
        return comm
    if list(worker_ranks.values()) == [True]:
        return next(iter(worker_ranks))
    raise CollectiveError(
        "pc.init() cannot tell which job this thread belongs to, since its process is a worker "
        "that runs ranks beside other tasks. Pass the thread its communicator."
    )


# A forked child does not inherit its parent's ranks.
os.register_at_fork(after_in_child=_worker_ranks.clear)


def from_mpi(
    comm: "MPI.Intracomm",
    *,
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> Communicator:
    """Returns a communicator with the ranks of an mpi4py communicator.

    Every rank of `comm` must call it, and no other rank need. The program's own messages on `comm`
    are not disturbed.

    Parameters
    ----------
    comm : mpi4py.MPI.Intracomm
        The ranks to join, such as `MPI.COMM_WORLD`.
    transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt
        The job's settings, as in `pycollective.init`.

    Returns
    -------
    Communicator
        A new communicator, whose ranks are numbered as in `comm`.

    Raises
    ------
    TypeError
        If `comm` is not an intracommunicator.
    ValueError
        If `comm` is null or freed, or a setting is bad.
    CollectiveError
        If the ranks cannot connect, or have not within `join_timeout`.

    Examples
    --------
    On rank 0 of 2 ranks, under mpirun:

    >>> from mpi4py import MPI
    >>> import pycollective as pc
    >>> with pc.from_mpi(MPI.COMM_WORLD) as comm:
    ...     print(comm.allreduce(1))
    2
    """
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    if not isinstance(comm, process_exit.load_mpi().Intracomm):
        raise TypeError(
            "from_mpi takes an mpi4py intracommunicator such as MPI.COMM_WORLD, not "
            f"{type(comm).__name__}."
        )
    if not comm:
        raise ValueError("from_mpi was given a null or freed communicator.")
    return _join_mpi(comm, settings)


def connect(
    address: str,
    size: int,
    rank: int,
    token: str | bytes | None = None,
    *,
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> Communicator:
    """Joins a job that has no launcher, at the address of its rank 0.

    Parameters
    ----------
    address : str
        Where rank 0 listens, as "host:port" or "[IPv6]:port". The others may start before it.
    size : int
        The number of ranks in the job.
    rank : int
        This process's rank, from 0 to `size - 1`.
    token : str or bytes, optional
        A secret that all ranks share. The default is `PYCOLLECTIVE_TOKEN`, or else the contents
        of `~/.pycollective/token`, which is made on first use.
    transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt
        The job's settings, as in `pycollective.init`.

    Returns
    -------
    Communicator
        The communicator of all the job's ranks.

    Raises
    ------
    ValueError
        If `address`, `size`, `rank` or a setting is bad. The transport cannot be "mpi".
    CollectiveTimeout
        If a rank has not joined within `join_timeout`.
    CollectiveError
        If the job cannot be joined for another reason.

    Examples
    --------
    Each process passes its own rank. This job has only one:

    >>> import pycollective as pc
    >>> with pc.connect("127.0.0.1:29400", size=1, rank=0, token="a secret") as comm:
    ...     print(comm.allgather(comm.rank))
    [0]
    """
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    return _join_at(Address.parse(address), size, rank, token, settings)


def join_launch(settings: Settings) -> Communicator:
    launch = launchers.detect()
    launchers.claim()
    if launch is None:
        _log.info("no launcher started this process, so it is a job of one")
    else:
        variables = " and ".join(launch.variables[:2])
        _log.info("rank %s: the launcher is %s, by %s", launch.rank, launch.launcher, variables)
    if launch is None or (launch.size == 1 and not launch.has_mpi and settings.transport == "mpi"):
        if settings.transport == "mpi":
            return _join_mpi(process_exit.load_mpi().COMM_SELF, settings)
        return _assemble(Endpoint(secrets.token_bytes(32), 0, 1, 1), Alone(), settings, None)
    if launch.has_mpi:
        try:
            world = _mpi_world(launch, settings)
        except CollectiveError as error:
            if launch.address is None or settings.transport == "mpi":
                raise
            _log.info("rank %s: falling back to joining without MPI: %s", launch.rank, error)
        else:
            return _join_mpi(world, settings)
    assert launch.address and launch.size is not None and launch.rank is not None
    return _join_at(launch.address, launch.size, launch.rank, None, settings, launched=True)


def _mpi_world(launch: launchers.Launch, settings: Settings) -> "MPI.Intracomm":
    with mpi.limiting_init(settings.join_timeout, settings.report_after):
        module = process_exit.load_mpi()
    world: MPI.Intracomm = module.COMM_WORLD
    if launch.size not in (None, world.size) or launch.rank not in (None, world.rank):
        raise CollectiveError(
            f"{launch.launcher} started this process as rank {launch.rank} of "
            f"{launch.size or 'several'}, but mpi4py sees rank {world.rank} of {world.size}. They "
            f"are of different MPIs: use the mpirun of mpi4py's {module.get_vendor()[0]}, or "
            "set PYCOLLECTIVE_ADDRESS to a host:port of rank 0's, to join without MPI."
        )
    return world


def _join_at(
    address: Address,
    size: int,
    rank: int,
    token: str | bytes | None,
    settings: Settings,
    launched: bool = False,
) -> Communicator:
    if (size := calls.integer("size", size)) < 1:
        raise ValueError(f"size={size} must be 1 or more.")
    rank = calls.rank_argument("rank", rank, size)
    if settings.transport == "mpi":
        raise ValueError(
            "transport='mpi' needs ranks that MPI started. Run under mpirun, or use 'auto'."
        )
    _log.info("rank %d: joining a job of %d at %s", rank, size, address)
    key = key_of(default_token() + address.label if token is None else token)
    listener = supervisor_link.inherited(supervisor_link.LISTENER) if launched else None
    if launched:
        watch_exit_status()
        supervisor_link.report(supervisor_link.JOINING)
    endpoint = Endpoint(key, rank, size, settings.silence_timeout, settings.encrypt)
    with RelayedRendezvous(endpoint, address, settings.join_timeout) as bootstrap:
        return _assemble(
            endpoint, bootstrap, settings, None, lambda: bootstrap.open(listener), launched
        )


def join_listening(
    address: Address,
    size: int,
    rank: int,
    token: str,
    settings: Settings,
    listener: socket.socket | None,
    watch: Callable[[], None],
) -> Communicator:
    """Joins a job whose rank 0 already listens, on `listener`.

    `watch` is called while waiting, and may raise to abandon the join.
    """
    endpoint = Endpoint(key_of(token), rank, size, settings.silence_timeout, settings.encrypt)
    with RelayedRendezvous(
        endpoint, address, settings.join_timeout, watch, already_listening=True
    ) as bootstrap:
        return _assemble(endpoint, bootstrap, settings, None, lambda: bootstrap.open(listener))


def _join_mpi(comm: "MPI.Intracomm", settings: Settings) -> Communicator:
    process_exit.use_mpi(comm.size)
    bootstrap = MpiBootstrap(comm, settings.join_timeout)
    key = bootstrap.exchange(secrets.token_bytes(32) if comm.rank == 0 else None)[0]
    usable = all(bootstrap.exchange(mpi_transport.is_available()))
    if settings.transport == "mpi" and not usable:
        raise CollectiveError(
            "transport='mpi' needs an mpi4py that is linked to a shared MPI library, and this one "
            "hides MPI's functions. Use 'auto', which then takes TCP between hosts."
        )
    _log.info("rank %d: joining a job of %d through MPI", comm.rank, comm.size)
    if not usable:
        _log.info("rank %d: mpi4py hides MPI's functions, so hosts fall back to TCP", comm.rank)
    endpoint = Endpoint(key, comm.rank, comm.size, settings.silence_timeout, settings.encrypt)
    mpi_comm, in_world = bootstrap.comm if usable else None, mpi.load().COMM_WORLD.rank
    return _assemble(endpoint, bootstrap, settings, mpi_comm, traced_as=in_world)


def _assemble(
    endpoint: Endpoint,
    bootstrap: Bootstrap,
    settings: Settings,
    mpi_comm: "MPI.Intracomm | None",
    arrive: Callable[[], None] = lambda: None,
    launched: bool = False,
    traced_as: int | None = None,
) -> Communicator:
    process_exit.install()
    try:
        arrive()
        joined = job.join(endpoint, bootstrap, settings)._replace(supervised=launched)
        answering.take_part(joined)
        shown_as = endpoint.rank if traced_as is None else traced_as
        joined = joined._replace(trace=tracing.start(joined, bootstrap, shown_as))
        group = Group(joined, joined.identity, list(range(endpoint.size)))
        with lifecycle.opening(group):
            bootstrap.exchange(None)
            over_mpi = group.spans_network and settings.transport != "tcp"
            group.connect(mpi_comm if over_mpi else None)
            bootstrap.exchange(None)
        if mpi_comm is not None and not over_mpi:
            mpi_comm.Free()
    finally:
        endpoint.release()
    _log.info(
        "rank %d: the transport is %s (%r was asked for), with %d of the %d ranks on this host",
        *(endpoint.rank, group.transport, settings.transport, len(group.on_host), endpoint.size),
    )
    if group.mpi_comm is not None and not joined.mpi_allows_threads:
        _log.info("rank %d: MPI allows no threads, so messages fall back to TCP", endpoint.rank)
    return Communicator(group)
