"""Lets a host's ranks copy straight between each other's arrays, where Linux's Yama forbids it.

Under Yama's scope 1, a process may read only its descendants, and ranks are siblings. But each may
name one process that is let in, with all its descendants. MPI libraries name "any". We name the
launcher's process on this host, and so let in this job alone.
"""

import ctypes
import logging
import os
import re
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

from pycollective._bootstrap import launchers, supervisor_link

PR_SET_PTRACER = 0x59616D61
SCOPE_FILE = Path("/proc/sys/kernel/yama/ptrace_scope")
# Processes that start the ranks of one job and nothing else, by the names that Linux keeps.
_LAUNCHER = re.compile(
    r"slurmstepd|hydra_pmi_proxy|mpirun.*|mpiexec.*|orte(d|run)|prte(d|run)|torchrun|pt_elastic"
)


def scope() -> int:
    """Returns Yama's ptrace_scope; 0 without Yama."""
    try:
        return int(SCOPE_FILE.read_text())
    except OSError:
        return 0


def _is_launcher(pid: int) -> bool:
    try:
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return False
    return bool(_LAUNCHER.fullmatch(name)) or b"torch.distributed.run" in words


def launcher_of(pids: Sequence[int]) -> int | None:
    """Returns the launcher's process above all these ranks, of which this process is one.

    Ranks that a shell or a cluster's daemon started have none: those start other things too.
    """
    if link := supervisor_link.inherited(supervisor_link.REPORTS):
        credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        found: int = struct.unpack("3i", credentials)[0]
    elif launchers.foreign():
        found = next(filter(_is_launcher, launchers.ancestors(os.getpid())), 0)
    else:
        return None
    return found if all(found in launchers.ancestors(pid) for pid in pids) else None


def admit(rank: int, pids: Sequence[int]) -> None:
    """Lets this host's ranks, which have these pids, read and write this process's memory."""
    if len(pids) < 2 or not (level := scope()):
        return
    launcher = launcher_of(pids) if level == 1 else None
    arguments = map(ctypes.c_ulong, (launcher or 0, 0, 0, 0))
    if launcher is None or ctypes.CDLL(None).prctl(PR_SET_PTRACER, *arguments):
        logging.getLogger("pycollective").info(
            "rank %d: large copies may fall back to shared buffers, as Yama's ptrace_scope is %d%s",
            *(rank, level, " and no one launcher started this host's ranks" * (level == 1)),
        )
