"""The hand-written C: its files depend one way, and it compiles without warnings."""

import graphlib
import re
import shutil
import sysconfig

import pytest

from pycollective._core.codes import ENUMS
from tests.processes import ROOT, run

CSRC = ROOT / "csrc"
SOURCES = sorted(CSRC.rglob("*.[ch]"))

# From the bottom up.
LAYERS = ["base", "kernels", "control", "transports", "shm", "engine", "messages"]
LAYERS += ["values", "core", "mpi", "train"]


def includes(path):
    """The headers in csrc that a C or Cython file uses."""
    names = re.findall(r'^(?:#include|cdef extern from) "(\w+/\w+\.h)"', path.read_text(), re.M)
    return [CSRC / name for name in names if (CSRC / name).exists()]


def test_includes_between_folders_point_down():
    assert sorted(LAYERS) == sorted(path.name for path in CSRC.iterdir() if path.is_dir())
    files = [*SOURCES, *CSRC.rglob("*.p[xy][dix]")]
    edges = [(path, header) for path in files for header in includes(path)]
    assert len(edges) > 100
    for path, header in edges:
        assert LAYERS.index(header.parent.name) <= LAYERS.index(path.parent.name), (path, header)


def test_includes_between_files_form_no_circle():
    graph = {}
    for path in SOURCES:  # a .c file and its header count as one
        module = path.with_suffix("")
        used = {header.with_suffix("") for header in includes(path)} - {module}
        graph.setdefault(module, set()).update(used)
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(CSRC / "control/sockets") < order.index(CSRC / "control/monitor")


def test_a_function_is_declared_in_the_header_of_its_own_file():
    """Otherwise calls could go round in a circle that the includes do not show."""
    function = r"^(?!static|typedef)\w[\w *]*\b(pc_\w+)\([^;{]*\)"
    checked = 0
    for path in SOURCES:
        for name in re.findall(function + ";", path.read_text(), re.M):
            assert path.suffix == ".h", f"{path} declares {name}"
            assert name in re.findall(function + " {", path.with_suffix(".c").read_text(), re.M)
            checked += 1
    assert checked > 80


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(  # a few warnings need the optimiser
    "depth", ["-fsyntax-only", pytest.param("-O3", marks=pytest.mark.heavy)]
)
def test_no_warnings(compiler, depth, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    (tmp_path / "codes.h").write_text(
        "#pragma once\n"
        + "".join(
            f"enum pc_{enum} {{ {', '.join(f'PC_{name} = {n}' for name, n in codes.items())} }};\n"
            for enum, codes in ENUMS.items()
        )
    )
    cython = tmp_path / "cython.c"  # stands in for the only user of a header that has no .c file
    cython.write_text(
        '#include "core/exit_status.h"\nint main(void) { return pc_watch_exit_status(); }\n'
    )
    flags = ["-std=gnu11", depth, "-Wall", "-Wextra", "-Wmissing-prototypes"]
    flags += ["-I", CSRC, "-I", tmp_path, "-isystem", sysconfig.get_path("include")]
    flags += ["-c"] if depth == "-O3" else []
    files = [cython, *(path for path in SOURCES if path.suffix == ".c")]
    assert run([compiler, *flags, *files], cwd=tmp_path, timeout=170).stderr == ""
