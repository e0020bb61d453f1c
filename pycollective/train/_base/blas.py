"""Limits BLAS threads so that the ranks of a host do not oversubscribe its cores."""

import contextlib
import importlib.util
import os
import socket
from collections.abc import Iterator

from pycollective import Communicator
from pycollective._bootstrap import cores


@contextlib.contextmanager
def shared_cores(comm: Communicator) -> Iterator[None]:
    """Limits this rank's BLAS threads to its share of the cores, unless the user has set a limit.

    Under mpirun every rank's BLAS would otherwise start a spinning thread for every core. This is
    collective, because ranks that are bound to different cores need not share.
    """
    host, own = socket.gethostname(), set(cores.affinity())
    sharers = sum(
        name == host and bool(own & theirs) for name, theirs in comm.allgather((host, own))
    )
    chosen = any(os.environ.get(name) for name in cores.THREAD_VARIABLES)
    if chosen or comm.size == 1 or not importlib.util.find_spec("threadpoolctl"):
        yield
        return
    from threadpoolctl import ThreadpoolController

    share = max(int(min(len(own) / sharers, cores.quota() / comm.local_size)), 1)
    pools = ThreadpoolController()
    limits = {pool["prefix"]: min(pool["num_threads"], share) for pool in pools.info()}
    with pools.limit(limits=limits):
        yield
