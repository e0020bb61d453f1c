"""Imports point down only."""

import ast
import sys
from pathlib import Path

import pycollective as pc
from tests.processes import run

PACKAGE = Path(pc.__file__).parent

# From the bottom up.
LAYERS = [
    {"_version", "_errors"},
    {"_core"},
    {"_schedules", "_transports"},
    {"_bootstrap"},
    {"_values"},
    {"_collectives"},
    {"_diagnostics"},
    {"_comm"},
    {"_launch"},
    {"__init__"},
    {"train", "mpi", "torch", "spark", "ray", "dask"},
    {"_cli", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imports():
    """(importing part, imported part, imported module)"""
    for path in PACKAGE.rglob("*.py"):
        importer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            for name in names:
                package, part, *_ = [*name.split("."), "__init__"]
                if package == "pycollective":
                    yield importer, "__init__" if part in pc.__all__ else part, name


def test_imports_point_down():
    edges = list(imports())
    assert len(edges) > 100
    for importer, imported, name in edges:
        assert LEVEL[imported] <= LEVEL[importer], f"{importer} imports {name}"
        assert {importer, imported} != {"_schedules", "_transports"}


def test_train_uses_only_the_public_communicator():
    used = {name for importer, imported, name in imports() if importer == "train" != imported}
    allowed = "pycollective._bootstrap.cores", "pycollective._values.subclasses."
    assert all(name.startswith(allowed) for name in used if "._" in name), used


def test_importing_loads_nothing_heavy():
    code = "import sys, pycollective.train; pycollective.init(); print(*sys.modules)"
    loaded = set(run([sys.executable, "-c", code]).stdout.split())
    assert not loaded & {"mpi4py", "scipy", "sklearn", "matplotlib", "cloudpickle", "torch", "cupy"}
