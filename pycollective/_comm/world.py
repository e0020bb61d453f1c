"""Holds the communicator that `init` returns, which follows the job as it grows."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pycollective._comm.communicator import Communicator

current: "Communicator | None" = None
