"""Show the build, the MPI library and the interfaces, and what is wrong."""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np

import pycollective as pc
from pycollective import _core
from pycollective._bootstrap import cores, launchers, network, settings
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
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return " ".join(done.stdout.replace("\0", "").split())


def _try_transport(transport: Transport, problems: list[str]) -> str:
    try:
        pc.run(pc.Communicator.barrier, 2, transport=transport, join_timeout=30, timeout=30)
    except Exception as error:
        problems.append(f"A job of 2 ranks on {transport} failed: {error}")
        return "fails"
    return "works"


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
        "MPI library": library or "none",
        "mpirun": launcher or "none",
        "launcher": f"{launch.launcher}, as rank {launch.rank}" if launch else "none",
        "interfaces": ", ".join(f"{name} {host}/{bits}" for name, host, bits in _core.interfaces()),
        **{name: "(set)" if name.endswith("TOKEN") else text for name, text in variables.items()},
    }
    if launch is None and not problems:
        rows["shm transport"] = _try_transport("shm", problems)
        rows["tcp transport"] = _try_transport("tcp", problems)
        rows["mpi transport"] = _try_mpi(library, launcher, problems)
    width = max(map(len, rows))
    for name, text in rows.items():
        output.line(f"{name:{width}}  {text}")
    output.line(
        "\n".join(["", *(f"Problem: {problem}" for problem in problems)]) or "\nNo problems found."
    )
    return 1 if problems else 0
