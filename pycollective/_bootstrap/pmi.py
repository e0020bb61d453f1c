"""Finds out, before MPI_Init, whether mpi4py's MPI can talk to the launcher.

They talk by a process management interface: PMI, PMIx or Cray's PALS. An MPI that lacks the
launcher's may abort in MPI_Init, and no program can catch that.
"""

import ctypes
import importlib.util
import os
import sys
from typing import NamedTuple

from pycollective._bootstrap.launchers import Launch
from pycollective._errors import CollectiveError

VERSION_BYTES = 1 << 16  # more than any MPI's MPI_MAX_LIBRARY_VERSION_STRING


class Library(NamedTuple):
    name: str
    speaks: dict[str, bool]  # by interface, where that is known


def describe(version: str, links_pmix: bool) -> Library:
    """Tells what an MPI speaks, from the text of its MPI_Get_library_version."""
    if version.startswith("Open MPI"):
        return Library("Open MPI", {"PMIx": True})
    name = "MPICH" if version.startswith("MPICH") else "MPI"
    if links_pmix:
        return Library(name, {"PMIx": True})
    plain = name == "MPICH" and "pmix" not in version.lower()  # the text has configure's options
    return Library(name, {"PMI": True, "PMIx": False} if plain else {})


def _library() -> Library:
    """Asks by ctypes. An import would start MPI, or keep the program's own from starting it."""
    try:
        spec = importlib.util.find_spec("mpi4py.MPI")
        library = ctypes.CDLL(spec.origin if spec else None)
        version = ctypes.create_string_buffer(VERSION_BYTES)
        library.MPI_Get_library_version(version, ctypes.byref(ctypes.c_int()))
    except (AttributeError, ImportError, OSError, RuntimeError):  # no MPI, or a static one
        return Library("MPI", {})
    return describe(version.value.decode(errors="replace"), hasattr(library, "PMIx_Init"))


def prepare(launch: Launch, asked: bool) -> None:
    """Raises if MPI cannot start; under srun also if it might not, unless it was `asked` for."""
    module = sys.modules.get("mpi4py.MPI")
    if not launch.pmi or (module and module.Is_initialized()):
        return
    library = _library()
    speaks = library.speaks.get(launch.pmi)
    if launch.launcher == "srun":
        if speaks is False or not (speaks or asked):
            usable = "pmi2" if library.speaks.get("PMI") else "pmix"
            raise CollectiveError(
                f"srun offers {launch.pmi}, which mpi4py's {library.name} "
                f"{'lacks' if speaks is False else 'may lack'}. To join through MPI, use "
                f"srun --mpi={usable}, or that MPI's own mpirun."
            )
    elif speaks is False or (
        launch.pmi == "PMI" and library.name == "Open MPI" and launch.size != 1
    ):
        raise CollectiveError(
            f"{launch.launcher} started this process with {launch.pmi}, which mpi4py's "
            f"{library.name} lacks. They are of different MPIs: use the mpirun of mpi4py's "
            f"{library.name}, or set PYCOLLECTIVE_ADDRESS to a host:port of rank 0's, to join "
            "without MPI."
        )
    elif speaks and launch.pmi == "PMI" and "PMIX_NAMESPACE" in os.environ:
        # MPICH's mpirun came here by an srun that offers PMIx. Seeing both, MPICH would abort.
        os.environ.setdefault("MPIR_CVAR_PMI_VERSION", "1")
