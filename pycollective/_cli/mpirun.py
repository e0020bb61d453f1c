"""Finds the mpirun that goes with this Python's mpi4py."""

import os
import shutil
import subprocess
import sysconfig


def find() -> str | None:
    """Returns its path. One from a wheel comes first, as mpi4py prefers that wheel's library."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path)


def command(mpirun: str, size: int) -> list[str]:
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False)
    open_mpi = "Open MPI" in version.stdout or "OpenRTE" in version.stdout
    return [mpirun, *(["--oversubscribe"] if open_mpi else []), "-np", str(size)]
