"""Gives each rank the variables that torchrun would, for torch.distributed's init_process_group."""

import os
import socket
from collections.abc import Sequence

from pycollective._bootstrap import network


def reserve_port() -> socket.socket:
    """Reserves a port for the store that torch opens in rank 0, until the socket is closed.

    The system hands out no port that is bound. With SO_REUSEADDR, torch can still listen there.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((network.LOOPBACK, 0))
    return reservation


def host_variables(host: int, store_host: str, reserved_port: int) -> dict[str, str]:
    """What the ranks of one host share. The user's MASTER_PORT stays, but not an outer job's."""
    chosen = None if "WORLD_SIZE" in os.environ else os.environ.get("MASTER_PORT")
    return {
        "GROUP_RANK": str(host),
        "MASTER_ADDR": store_host,
        "MASTER_PORT": chosen or str(reserved_port),
    }


def rank_environment(env: dict[str, str], rank: int, local_ranks: Sequence[int]) -> dict[str, str]:
    """Adds a rank's own variables. An outer torchrun's would tell rank 0 to open no store."""
    return {
        **{name: value for name, value in env.items() if not name.startswith("TORCHELASTIC_")},
        "RANK": str(rank),
        "WORLD_SIZE": env["PYCOLLECTIVE_SIZE"],
        "LOCAL_RANK": str(local_ranks.index(rank)),
        "LOCAL_WORLD_SIZE": str(len(local_ranks)),
    }
