"""Show the build, the MPI library and the interfaces, and what is wrong."""

import argparse
import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np

import pycollective as pc
from pycollective import _core
from pycollective._bootstrap import cores, launchers, network, settings, yama
from pycollective._cli import mpirun, output
from pycollective._comm.annotations import Transport
from pycollective._core import compiled
from pycollective._transports.mpi import INSTALL_HINT

_LIBRARY = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
    "print(MPI.Get_library_version().splitlines()[0], 'with mpi4py', mpi4py.__version__)"
)
_WORLD_SIZE = "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def _output(command: list[str]) -> str:
    """Asks in another process, since a broken MPI may abort or hang. Empty on failure."""
    # In an allocation, mpirun would go through srun, and wait for tasks that our shell holds.
    env = {name: text for name, text in os.environ.items() if not name.startswith(("SLURM", "PMI"))}
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return " ".join(done.stdout.replace("\0", "").split())


def _openssl() -> str:
    try:
        return _core.openssl()
    except OSError as error:
        return f"none: {error}"


def _read_each_other(comm: pc.Communicator) -> str:
    """Reads a word of the other rank's as large copies do. Returns why that fails, if it does."""
    own, copy = np.array([comm.rank]), np.array([-1])
    pid, address = comm.allgather((os.getpid(), own.ctypes.data))[1 - comm.rank]
    read = getattr(ctypes.CDLL(None, use_errno=True), "process_vm_readv", None)
    if read is None:
        return "this system has no process_vm_readv"
    local, remote = ((ctypes.c_size_t * 2)(at, own.nbytes) for at in (copy.ctypes.data, address))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    failed = read(pid, local, one, remote, one, no_flags) < 0
    reason = f"process_vm_readv fails ({os.strerror(ctypes.get_errno())})" if failed else ""
    comm.barrier()  # keeps `own` alive for the other rank
    return reason


def _large_copies(refusal: str) -> str:
    level = yama.scope()
    if refusal:
        cause = f", under Yama's ptrace_scope {level}" if level else ""
        return f"through shared buffers, in two copies: {refusal}{cause}"
    condition = ", if a launcher starts the ranks (Yama's ptrace_scope is 1)" if level == 1 else ""
    return f"straight between the ranks' arrays{condition}"


def _try_transport(transport: Transport, problems: list[str]) -> dict[str, str]:
    name = f"{transport} transport"
    try:
        refusals = pc.run(_read_each_other, 2, transport=transport, join_timeout=30, timeout=30)
    except Exception as error:
        problems.append(f"A job of 2 ranks on {transport} failed: {error}")
        return {name: "fails"}
    copies = {"large copies": _large_copies(max(refusals))} if transport == "shm" else {}
    return {name: "works", **copies}


def _try_mpi(library: str, launcher: str | None, problems: list[str]) -> str:
    if not library or not launcher:
        return f"not installed. {INSTALL_HINT}"
    sizes = _output([*mpirun.command(launcher, 2), sys.executable, "-c", _WORLD_SIZE])
    if sizes.replace(" ", "") == "22":
        return "works"
    problems.append(
        f"{launcher} and mpi4py are of different MPIs: each rank that it starts runs alone."
        if sizes
        else f"{launcher} -np 2 could not start Python with mpi4py. Run it yourself to see why."
    )
    return "fails"


def main(args: argparse.Namespace) -> int:
    problems = []
    launch = None
    try:
        settings.resolve()
        network.chosen_interface()
        launch = launchers.detect()
    except (ValueError, pc.CollectiveError) as error:
        problems.append(str(error))
    library, launcher = _output([sys.executable, "-c", _LIBRARY]), mpirun.find()
    variables = {
        name: text for name, text in os.environ.items() if name.startswith("PYCOLLECTIVE_")
    }
    rows = {
        "pycollective": f"{pc.__version__}, in {Path(pc.__file__).parent}",
        "Python": f"{platform.python_version()}, with NumPy {np.__version__}",
        "system": f"{platform.system()} {platform.machine()}, {cores.usable()} usable cores",
        "compiled core": Path(compiled.__file__).name,
        "SIMD level": _core.SIMD_LEVELS[-1],
        "OpenSSL": _openssl(),
        "MPI library": library or "none",
        "mpirun": launcher or "none",
        "launcher": f"{launch.launcher}, as rank {launch.rank}" if launch else "none",
        "interfaces": ", ".join(f"{name} {host}/{bits}" for name, host, bits in _core.interfaces()),
        **{name: "(set)" if name.endswith("TOKEN") else text for name, text in variables.items()},
    }
    if launch is None and not problems:
        rows |= _try_transport("shm", problems)
        rows |= _try_transport("tcp", problems)
        rows["mpi transport"] = _try_mpi(library, launcher, problems)
    width = max(map(len, rows))
    for name, text in rows.items():
        output.line(f"{name:{width}}  {text}")
    output.line(
        "\n".join(["", *(f"Problem: {problem}" for problem in problems)]) or "\nNo problems found."
    )
    return 1 if problems else 0
