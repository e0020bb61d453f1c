"""The ways to join a job and get its communicator: init, from_mpi, connect and join."""

import contextlib
import contextvars
import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pycollective._bootstrap import launchers, network, pmi, supervisor_link
from pycollective._bootstrap.bootstrap import Alone
from pycollective._bootstrap.launchers import Address
from pycollective._bootstrap.mpi_bootstrap import MpiBootstrap
from pycollective._bootstrap.newcomer import Newcomer
from pycollective._bootstrap.port import Port
from pycollective._bootstrap.settings import JOIN_TIMEOUT, SILENCE_TIMEOUT, Settings, resolve
from pycollective._bootstrap.token import default_token, key_of
from pycollective._collectives import calls
from pycollective._comm import founding, growth, process_exit, world
from pycollective._comm.annotations import Transport
from pycollective._comm.assembly import assemble
from pycollective._comm.communicator import Communicator
from pycollective._comm.group import Group
from pycollective._core import Endpoint, watch_exit_status
from pycollective._errors import CollectiveError
from pycollective._transports import mpi, mpi_transport

if TYPE_CHECKING:
    from mpi4py import MPI

_log = logging.getLogger("pycollective")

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
    return own_job(
        lambda: resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    )


def own_job(settings: Callable[[], Settings], rejoining: bool = False) -> Communicator:
    """With `rejoining`, a process that finds its job running already joins it as a newcomer."""
    if worker_ranks := _worker_ranks.copy():
        return _own_rank(worker_ranks)
    if world.current is None or world.current._engine.closed:
        world.current = join_launch(settings(), rejoining)
    return world.current


def init_with(settings: Settings) -> Communicator:
    world.current = join_launch(settings)
    return world.current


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
    parsed = Address.parse(address)
    size, rank = _place_in(parsed, size, rank)
    key = _key_for(parsed, token, settings)
    return Communicator(founding.found(parsed, size, rank, key, settings, None))


def join(
    address: str,
    token: str | bytes | None = None,
    *,
    transport: Transport = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> Communicator:
    """Joins a running job as a newcomer, and returns when the job calls `Communicator.grow`.

    Parameters
    ----------
    address : str
        The `Communicator.address` of any of the job's ranks. It is dialled until it answers.
    token : str or bytes, optional
        The job's secret, with the same default as in `pycollective.connect`.
    transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt
        The job's settings, as in `pycollective.init`.

    Returns
    -------
    Communicator
        The communicator of the job's members, followed by the newcomers.

    Raises
    ------
    ValueError
        If `address` or a setting is bad. The transport cannot be "mpi".
    CollectiveTimeout
        If the job has not admitted this process within `join_timeout`.
    CollectiveError
        If the job refuses the token or the settings, or ends first.

    Examples
    --------
    A thread stands in for the newcomer's process here:

    >>> from concurrent.futures import ThreadPoolExecutor
    >>> import pycollective as pc
    >>> def newcomer():
    ...     with pc.join("127.0.0.1:29400", token="a secret") as comm:
    ...         return comm.allgather("newcomer")
    >>> comm = pc.connect("127.0.0.1:29400", size=1, rank=0, token="a secret")
    >>> future = ThreadPoolExecutor().submit(newcomer)
    >>> while comm.size < 2:
    ...     comm = comm.grow()
    >>> with comm:
    ...     print(comm.allgather("founder"))
    ['founder', 'newcomer']
    """
    settings = resolve(transport, timeout, join_timeout, silence_timeout, allow_pickle, encrypt)
    parsed = Address.parse(address)
    newcomer = Newcomer(parsed, _key_for(parsed, token, settings), settings, launched=False)
    return Communicator(growth.join(newcomer))


def join_launch(settings: Settings, rejoining: bool = False) -> Communicator:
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
        group = assemble(Endpoint(secrets.token_bytes(32), 0, 1, 1), Alone(), settings)
        group.take_port(Port(None, settings, Address(network.LOOPBACK, (0,)), None))
        return Communicator(group)
    if launch.has_mpi:
        try:
            mpi_world = _mpi_world(launch, settings)
        except CollectiveError as error:
            if launch.address is None or settings.transport == "mpi":
                raise
            _log.info("rank %s: falling back to joining without MPI: %s", launch.rank, error)
        else:
            return _join_mpi(mpi_world, settings)
    return Communicator(_join_launched(launch, settings, rejoining))


def _mpi_world(launch: launchers.Launch, settings: Settings) -> "MPI.Intracomm":
    pmi.prepare(launch, asked=settings.transport == "mpi")
    with mpi.limiting_init(settings.join_timeout, settings.report_after):
        module = process_exit.load_mpi()
    comm: MPI.Intracomm = module.COMM_WORLD
    if launch.size not in (None, comm.size) or launch.rank not in (None, comm.rank):
        raise CollectiveError(
            f"{launch.launcher} started this process as rank {launch.rank} of "
            f"{launch.size or 'several'}, but mpi4py sees rank {comm.rank} of {comm.size}. They "
            f"are of different MPIs: use the mpirun of mpi4py's {module.get_vendor()[0]}, or "
            "set PYCOLLECTIVE_ADDRESS to a host:port of rank 0's, to join without MPI."
        )
    return comm


def _place_in(address: Address, size: object, rank: object) -> tuple[int, int]:
    if (count := calls.integer("size", size)) < 1:
        raise ValueError(f"size={count} must be 1 or more.")
    number = calls.rank_argument("rank", rank, count)
    _log.info("rank %d: joining a job of %d at %s", number, count, address)
    return count, number


def _key_for(address: Address, token: str | bytes | None, settings: Settings) -> bytes:
    if settings.transport == "mpi":
        raise ValueError(
            "transport='mpi' needs ranks that MPI started. Run under mpirun, or use 'auto'."
        )
    return key_of(default_token(address.spans_hosts) + address.label if token is None else token)


def _join_launched(launch: launchers.Launch, settings: Settings, rejoining: bool) -> Group:
    address = launch.address
    assert address is not None
    size, rank = _place_in(address, launch.size, launch.rank)
    key = _key_for(address, None, settings)
    listener = supervisor_link.inherited(supervisor_link.LISTENER)
    watch_exit_status()
    supervisor_link.report(supervisor_link.JOINING)
    if launch.launcher == "pycollective" and supervisor_link.is_newcomer():
        return growth.join(Newcomer(address, key, settings, launched=True))
    if rejoining:
        return founding.found_or_join(address, size, rank, key, settings, listener)
    return founding.found(address, size, rank, key, settings, listener, launched=True)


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
    group = founding.found(
        address, size, rank, key_of(token), settings, listener, False, lambda _: watch(), True
    )
    return Communicator(group)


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
    return Communicator(assemble(endpoint, bootstrap, settings, mpi_comm, traced_as=in_world))
