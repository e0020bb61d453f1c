"""Builds the group of all a job's ranks, when the job starts and each time that it grows."""

import logging
from typing import TYPE_CHECKING

from pycollective._bootstrap import job, supervisor_link
from pycollective._bootstrap.bootstrap import Bootstrap
from pycollective._bootstrap.settings import Settings
from pycollective._comm import lifecycle, process_exit
from pycollective._comm.group import Group
from pycollective._core import Endpoint
from pycollective._diagnostics import answering, tracing
from pycollective._values import longdouble

if TYPE_CHECKING:
    from mpi4py import MPI

_log = logging.getLogger("pycollective")


def assemble(
    endpoint: Endpoint,
    bootstrap: Bootstrap,
    settings: Settings,
    mpi_comm: "MPI.Intracomm | None" = None,
    launched: bool = False,
    traced_as: int | None = None,
    step_seconds: float | None = None,
) -> Group:
    """Takes `endpoint` over. `step_seconds` limits each wait, in place of `join_timeout`."""
    process_exit.install()
    hurried = settings._replace(join_timeout=step_seconds or settings.join_timeout)
    try:
        joined = job.join(endpoint, bootstrap, hurried)._replace(supervised=launched)
        if not joined.same_longdouble:
            longdouble.refuse()
        names = bootstrap.exchange(supervisor_link.own_name() if launched else "")
        joined = joined._replace(names=tuple(names))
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
    group.job = joined._replace(settings=settings)
    _log.info(
        "rank %d: the transport is %s (%r was asked for), with %d of the %d ranks on this host",
        *(endpoint.rank, group.transport, settings.transport, len(group.on_host), endpoint.size),
    )
    if group.mpi_comm is not None and not joined.mpi_allows_threads:
        _log.info("rank %d: MPI allows no threads, so messages fall back to TCP", endpoint.rank)
    return group
